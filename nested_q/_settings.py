"""Checks of the estimator's settings that need no data."""

from __future__ import annotations

import math
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import torch

from ._bellman import BACKUPS
from ._schemes import SCHEMES
from .approximators.base import Approximator, require_choice, require_counts

if TYPE_CHECKING:
    from .model import NFQI


def check_settings(model: NFQI) -> None:
    if not isinstance(model.approximator, Approximator):
        raise ValueError(
            f"approximator must be an instance such as GaussianProcess(), not {model.approximator!r}."
        )
    if not (isinstance(model.gamma, Real) and 0 <= model.gamma <= 1):
        raise ValueError(f"gamma must be a number from 0 to 1, not {model.gamma!r}.")
    if not (isinstance(model.tol, Real) and model.tol > 0):
        raise ValueError(f"tol must be a positive number, not {model.tol!r}.")
    if not (isinstance(model.pessimism, Real) and 0 <= model.pessimism < math.inf):
        raise ValueError(
            f"pessimism must be a number of standard deviations from 0, not {model.pessimism!r}."
        )
    if not isinstance(model.dynamics, Approximator | None):
        raise ValueError(
            f"dynamics must be None or an instance such as GaussianProcess(), not {model.dynamics!r}."
        )
    require_choice("scheme", model.scheme, tuple(SCHEMES))
    require_choice("perturbation", model.perturbation, ("row", "episode"))
    require_choice("backup", model.backup, tuple(BACKUPS))
    require_counts(**{name: n for name in ("draws", "max_iter") if (n := getattr(model, name)) is not None})
    if model.draws == 1:
        raise ValueError("draws must be at least 2, since one draw has no spread.")
    if model.seed is not None and not (isinstance(model.seed, int | np.integer) and model.seed >= 0):
        raise ValueError(f"seed must be None or a whole number from 0, not {model.seed!r}.")
    if model.q_range is not None and not (
        np.shape(model.q_range) == (2,) and -math.inf < model.q_range[0] < model.q_range[1] < math.inf
    ):
        raise ValueError(f"q_range must be finite (low, high) with low < high, not {model.q_range!r}.")


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {name!r}.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={name!r} was asked for, but torch finds no such GPU. Use 'cpu' or 'auto'.")
    if device.type == "mps":
        raise ValueError("Apple's GPUs lack the float64 arithmetic that a fit needs. Use device='cpu'.")
    return device
