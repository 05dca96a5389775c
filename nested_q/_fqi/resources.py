"""Where a fit runs, the precision that it can afford, and whether it fits in memory."""

from __future__ import annotations

from typing import Any

import torch

from .._utils.memory import free_memory
from ..approximators.base import Approximator, Size
from ..errors import TooLargeError
from ..transitions import Transitions

_FEWEST_FOR_SINGLE = 2**19
"""Draws × rows. Below it, single precision would save little. Set by hand."""
_ROUNDING = 4 * torch.finfo(torch.float32).eps
"""Relative, of one iteration: an allowance of four roundings."""
_SAFE_UNITS = (1e-8, 1e8)
"""Squares and their sums then stay far inside float32's range."""


def precision(
    approximator: Approximator,
    data: Transitions,
    draws: int,
    horizon: float,
    tol: float,
    device: torch.device,
) -> torch.dtype:
    """Single where the fit is large, and rounding its values cannot hide convergence."""
    spread = data.rewards.std()
    level = (abs(data.rewards.mean()) + spread) * horizon
    is_safe = _SAFE_UNITS[0] < spread < _SAFE_UNITS[1] and _ROUNDING * level * horizon < tol * spread
    is_large = draws * len(data) >= _FEWEST_FOR_SINGLE
    # Where the user has allowed TF32 or bfloat16, a float32 product keeps only three digits.
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    is_safe &= backend.matmul.fp32_precision in ("none", "ieee")
    return torch.float32 if approximator.takes_float32 and is_large and is_safe else torch.float64


def _available(device: torch.device) -> int:
    if device.type != "cuda":
        return free_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def require_memory(needed: float, device: torch.device, job: str, remedy: str) -> None:
    if needed > 1e8 and needed > (free := _available(device)):
        raise TooLargeError(
            f"{job} needs at least {needed / 1e9:,.1f} GB, "
            f"and {free / 1e9:,.1f} GB are free on {device}. {remedy}"
        )


def require_memory_to_fit(
    approximator: Approximator, data: Transitions, draws: int, dtype: torch.dtype, device: torch.device
) -> None:
    inputs = sum(len(column.indicated) or 1 for column in data.schema.columns)
    size = Size(
        len(data), inputs, len(data.action_labels), len(data.group_labels), int(draws), dtype.itemsize
    )
    loop = size.rows * (3 * size.draws * size.itemsize + inputs * (8 + size.itemsize))
    require_memory(
        loop + approximator.memory(size),
        device,
        f"A fit of {size.rows:,} rows, {inputs:,} inputs, {size.actions} actions and {size.groups} groups "
        f"with {size.draws:,} draws",
        f"Lower {' or '.join(['draws', *approximator.memory_settings])}, "
        "or use fewer rows, columns or categories.",
    )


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
