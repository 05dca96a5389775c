"""The low-grade glioma model of Ribba and others (2012), with its parameters for PCV chemotherapy."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from ._batched import Actions, Array, BatchedEnv, require_share, runge_kutta, vectorized

_START = (0.0, 7.13, 41.2, 0.0)
_CLEARANCE = 0.24
_POTENCY = 0.729
_DOSE_COST = 0.5
"""Without one, dosing every month is always best."""
_SUBSTEPS = 4


def _slopes(drug: Any, growing: Any, quiet: Any, damaged: Any, potency: Any) -> list[Any]:
    """Per month."""
    kill = potency * _CLEARANCE * drug
    return [
        -_CLEARANCE * drug,
        growing * (0.121 * (1 - (growing + quiet + damaged) / 100) - 0.0295 - kill) + 0.0031 * damaged,
        0.0295 * growing - kill * quiet,
        kill * quiet - (0.0031 + 0.00867) * damaged,
    ]


class NestedGlioma(BatchedEnv):
    """Each month, give a dose or not. The reward is the tumour's shrinkage in mm, less 0.5 a dose. Simulated.

    The observation is the drug level, and the proliferating, quiescent and damaged tissue in mm.

    Args:
        resistance: The share of the drug's potency that is lost. 0 is the background, and 0.75 the usual
            foreground.
    """

    STEPS = 40

    def __init__(self, resistance: float = 0.0, *, render_mode: None = None) -> None:
        super().__init__(render_mode)
        require_share(resistance=resistance)
        self.resistance = resistance
        self.observation_space, self.action_space = Box(0, 200, (4,), np.float64), Discrete(2)

    def _start(self, n: int, rng: np.random.Generator) -> Array:
        return np.tile(_START, (n, 1))

    def _advance(
        self, states: Array, actions: Actions, rng: np.random.Generator
    ) -> tuple[Array, Array, NDArray[np.bool_]]:
        dosed = states + np.outer(actions, [1, 0, 0, 0])
        potency = np.full((len(states), 1), _POTENCY * (1 - self.resistance))
        following = runge_kutta(_slopes, dosed, potency, 1, _SUBSTEPS)
        shrinkage = (states - following)[:, 1:].sum(1)
        return following, shrinkage - _DOSE_COST * actions, np.zeros(len(states), bool)


vector = vectorized(NestedGlioma)
