"""The HIV model of Adams and others (2004), with the treatment task of Ernst and others (2006)."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from ._batched import Actions, Array, BatchedEnv, require_share, runge_kutta, vectorized

_START = (163573.0, 5.0, 11945.0, 46.0, 63919.0, 24.0)
_EFFICACIES = np.array([[0.0, 0.0], [0.7, 0.0], [0.0, 0.3], [0.7, 0.3]])
_DRUG_COSTS = _EFFICACIES**2 @ [20000, 2000]
_DAYS = 5
_SUBSTEPS = 500
"""Viral rebound is stiff: RK4 diverges with half as many."""


def _slopes(t1: Any, t2: Any, i1: Any, i2: Any, virus: Any, effectors: Any, rti: Any, pi: Any) -> list[Any]:
    """Per day, for healthy and infected cells of two kinds, free virus and immune effectors."""
    infected, dying = i1 + i2, 0.7 + 1e-5 * effectors
    first, second = 8e-7 * (1 - rti) * virus * t1, (1e-4 - 0.34e-4 * rti) * virus * t2
    return [
        1e4 - 0.01 * t1 - first,
        31.98 - 0.01 * t2 - second,
        first - dying * i1,
        second - dying * i2,
        70 * (1 - pi) * infected - 13 * virus - first - second,
        1 + (infected * (0.3 / (infected + 100) - 0.25 / (infected + 500)) - 0.1) * effectors,
    ]


class NestedHIV(BatchedEnv):
    """Every five days: no drug, a reverse transcriptase inhibitor, a protease inhibitor, or both. Simulated.

    The observation is log10 of (T1, T2, infected T1, infected T2, virus, immune effectors).

    Args:
        resistance: The share of the first drug's efficacy that is lost, at the same cost.
            0 is the background, and 0.75 the usual foreground.
    """

    STEPS = 40

    def __init__(self, resistance: float = 0.0, *, render_mode: None = None) -> None:
        super().__init__(render_mode)
        require_share(resistance=resistance)
        self.resistance = resistance
        self.observation_space, self.action_space = Box(-300, 10, (6,), np.float64), Discrete(4)

    def _start(self, n: int, rng: np.random.Generator) -> Array:
        return np.tile(_START, (n, 1))

    def _advance(
        self, states: Array, actions: Actions, rng: np.random.Generator
    ) -> tuple[Array, Array, NDArray[np.bool_]]:
        efficacies = _EFFICACIES[actions] * [1 - self.resistance, 1]
        following = runge_kutta(_slopes, states, efficacies, _DAYS, _SUBSTEPS)
        rewards = 1000 * following[:, 5] - 0.1 * following[:, 4] - _DRUG_COSTS[actions]
        return following, rewards, np.zeros(len(states), bool)

    def _observe(self, states: Array) -> Array:
        return np.log10(states)


vector = vectorized(NestedHIV)
