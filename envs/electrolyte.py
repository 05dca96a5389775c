"""Simulated potassium repletion in intensive care. Its numbers are invented, not fitted to patients."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray
from scipy.special import expit, softmax

from ._batched import Actions, Array, BatchedEnv, require_share, vectorized
from .potassium import PotassiumReward

_LOW, _HIGH = np.array([1.5, 0.2, 0.8, 0, 0, 18]), np.array([9.0, 15, 4, 1, 1, 95])
_RISE = np.array([0.0, 0.35, 0.8])
"""In mmol/L, with healthy kidneys."""
_EXPLORATION = 0.06


class NestedElectrolyte(BatchedEnv):
    """Simulated. Every six hours, give no potassium, a low dose by mouth, or a high one by vein.

    Potassium returns to its set point at a rate that falls as creatinine rises. Diuretics, insulin and
    low magnesium lower it. A stay ends in discharge or, more often far from the range, in death.

    Args:
        impairment: The share of kidney function that is lost: clearance is slower, a dose does more, and
            creatinine is higher. 0 is the background, and 0.6 the usual foreground.
    """

    STEPS = 40
    STATE = ("potassium", "creatinine", "magnesium", "loop_diuretics", "insulin", "age")
    ACTIONS = ("none", "low", "high")

    def __init__(
        self, impairment: float = 0.0, reward: PotassiumReward | None = None, *, render_mode: None = None
    ) -> None:
        super().__init__(render_mode)
        require_share(impairment=impairment)
        self.impairment, self.reward = impairment, reward or PotassiumReward()
        self.observation_space, self.action_space = Box(_LOW, _HIGH, dtype=np.float64), Discrete(3)

    @staticmethod
    def clinician(states: Array, groups: Any = None) -> Array:
        """(state, action) probabilities of a logging policy that is warier where creatinine is high."""
        potassium, creatinine, _, diuretics, *_ = np.asarray(states, dtype=float).T
        need = 3.6 - potassium + 0.2 * diuretics - 0.2 * np.log(creatinine)
        preference = softmax(np.c_[np.zeros(len(need)), 2.5 * need - 0.3, 4 * need - 1.2], axis=1)
        return (1 - _EXPLORATION) * preference + _EXPLORATION / 3

    def _start(self, n: int, rng: np.random.Generator) -> Array:
        states = np.c_[
            rng.normal(3.7 + 0.5 * self.impairment, 0.6, n),
            rng.lognormal(1.3 * self.impairment, 0.35, n),
            rng.normal(2.0, 0.3, n),
            rng.random((n, 2)) < (0.35, 0.2),
            rng.normal(62 + 10 * self.impairment, 14, n),
        ]
        return states.clip(_LOW, _HIGH)

    def _advance(
        self, states: Array, actions: Actions, rng: np.random.Generator
    ) -> tuple[Array, Array, NDArray[np.bool_]]:
        potassium, creatinine, magnesium, diuretics, insulin, age = states.T
        n, lost = len(states), self.impairment
        noise = rng.standard_normal((3, n))
        clearance = 0.25 * (1 - 0.7 * lost) / np.sqrt(creatinine.clip(0.5))
        losses = 0.25 * diuretics + 0.12 * insulin + 0.15 * expit(8 * (1.7 - magnesium))
        drift = clearance * (3.9 + lost - potassium) - (1 - 0.7 * lost) * losses
        following = np.c_[
            potassium + drift + (1 + 1.5 * lost) * _RISE[actions] + 0.22 * noise[0],
            creatinine**0.95 * np.exp(0.05 * 1.3 * lost + 0.1 * noise[1]),
            magnesium + 0.1 * (2.0 - 0.3 * diuretics - magnesium) + 0.1 * noise[2],
            rng.random((n, 2)) < np.c_[0.07 + 0.8 * diuretics, 0.05 + 0.75 * insulin],
            age,
        ].clip(_LOW, _HIGH)
        danger = expit(3 * (np.abs(following[:, 0] - 4.2) - 2.2))
        died = rng.random(n) < 0.0005 * np.exp((age - 60) / 25) + 0.05 * danger
        discharged = rng.random(n) < 0.08 * (1 - danger)
        return following, self.reward(following[:, 0], actions == 1, actions == 2, died), died | discharged


vector = vectorized(NestedElectrolyte)
