"""Steps that any function class, or any caller of one, may need."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
import scipy.special
import torch
from torch import Tensor

from .base import Approximator, Design

Noise = TypeVar("Noise", Tensor, np.ndarray)


def location_and_scale(design: Design, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The origin and unit of the targets, which make every prior follow the data's scale."""
    share = design.weights / design.weights.sum()
    centre = (share * targets).sum() * design.shared
    spread = (share * (targets - centre) ** 2).sum().sqrt()
    # Constant targets have no spread but rounding, which must not become the unit.
    return centre, torch.maximum(spread, 1e-6 * centre.abs()).clamp_min(1e-100)


def bootstrap_weights(noise: Noise) -> Noise:
    """Standard normal noise, mapped to the exponential weights of the Bayesian bootstrap.

    References:
        Rubin (1981), The Bayesian bootstrap, Annals of Statistics 9(1).
    """
    special: Any = torch.special if isinstance(noise, Tensor) else scipy.special
    return -special.log_ndtr(-noise)


@torch.no_grad()
def tune_and_refit(
    approximator: Approximator, targets: Tensor, tunings: int, refits: int, final: bool = True
) -> None:
    """Fit a prepared approximator to (draw, row) targets that stay as they are."""
    for remaining in reversed(range(tunings)):
        approximator.tune(targets.mean(0), final=final and not remaining)
        for _ in range(refits):
            approximator.refit(targets.clone())


def device_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """For noise that is drawn where it is used, with torch's global state left alone."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**62)))
