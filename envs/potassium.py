"""The reward of potassium repletion, for real and simulated patients alike."""

from __future__ import annotations

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from ._batched import Array

_WORST = 10.0


@dataclass(frozen=True)
class PotassiumReward:
    """Minus a weighted sum of four costs, and of a penalty for death.

    Args:
        weights: Of an oral dose, an IV dose, high potassium and low potassium.
        sigma: How steeply the potassium costs rise to 10. They reach 5 at 1 mmol/L outside the range.
        target: The range of potassium that costs nothing.
        death: No reward is positive, so without this an early death would score best. The default is
            what the worst potassium would cost for ever at γ = 0.9; 0 gives the NFQI paper's reward.
    """

    weights: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
    sigma: float = 3.5
    target: tuple[float, float] = (3.5, 4.5)
    death: float = 100.0

    def __post_init__(self) -> None:
        if np.shape(self.weights) != (4,) or np.shape(self.target) != (2,):
            raise ValueError(f"Give four weights and a target of (low, high), not {self}.")
        settings = np.hstack(astuple(self))
        if not np.isfinite(settings).all() or settings.min() < 0 or self.target[0] > self.target[1]:
            raise ValueError(
                f"The settings must be finite and not negative, and the target in order: {self}."
            )

    def __call__(
        self, potassium: ArrayLike, oral: ArrayLike, iv: ArrayLike, died: ArrayLike = False
    ) -> Array:
        """`potassium` is that after the step; NaN, for unknown, costs nothing."""
        level = np.asarray(potassium, dtype=float)
        outside = (level - self.target[1], self.target[0] - level)
        costs = (oral, iv, *(np.where(by > 0, _WORST * expit(self.sigma * (by - 1)), 0) for by in outside))
        total = sum(weight * np.asarray(cost) for weight, cost in zip(self.weights, costs, strict=True))
        return 0.0 - total - self.death * np.asarray(died)
