"""Draws in equal blocks, where each block shares something costly: a factor, a body, some trees.

Rows likewise come in spans, so that no temporary is as large as the data.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CPU_SPAN, _GPU_SPAN = 2**20, 2**27
"""Numbers. Set on benchmarks.speed: on an H100, the loop took 1.9 s from 2²⁵ to 2²⁹, and 3.0 s at 2²³."""


def block_size(draws: int, blocks: int) -> int:
    return -(-draws // blocks)


def to_blocks(values: Tensor, blocks: int) -> Tensor:
    """(draw, ...) as (block, draw in block, ...). Early draws pad the end where needed."""
    size = block_size(len(values), blocks)
    if blocks * size != len(values):
        values = values[torch.arange(blocks * size, device=values.device) % len(values)]
    return values.unflatten(0, (blocks, size))


def from_blocks(values: Tensor, draws: int) -> Tensor:
    return values.flatten(0, 1)[:draws]


def per_draw(values: Tensor, draws: int) -> Tensor:
    """One value per block, repeated for each draw of that block."""
    return values.repeat_interleave(block_size(draws, len(values)), dim=0)[:draws]


def spans(rows: slice, width: int, device: torch.device) -> list[slice]:
    """At least one run of rows, each small enough to stay in a CPU's cache or to keep a GPU busy."""
    size = max(1, (_CPU_SPAN if device.type == "cpu" else _GPU_SPAN) // width)
    return [slice(at, min(at + size, rows.stop)) for at in range(rows.start, rows.stop, size)] or [rows]


def in_spans(function: Callable[[Tensor], Tensor], inputs: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """`function(inputs)`, shaped (..., row, column), without its temporaries for all rows at once."""
    shape = function(inputs[:1]).shape
    whole = inputs.new_empty((*shape[:-2], len(inputs), shape[-1]), dtype=dtype)
    for rows in spans(slice(0, len(inputs)), width, inputs.device):
        whole[..., rows, :] = function(inputs[rows])
    return whole


def add_at(totals: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """`totals[places] += values` with repeats, in a fixed order, so that a seed gives one result.

    Each of these two adds in the order in which its threads arrive, on the other's device.
    """
    if totals.device.type == "cpu":
        return totals.index_add_(0, places, values)
    return totals.index_put_((places,), values, accumulate=True)


def row_keys(values: Tensor, precision: torch.dtype = torch.float64) -> Tensor:
    """A weighted sum that tells rows apart at that precision, since sorting whole rows is far slower."""
    weights = torch.arange(1, values.shape[1] + 1, dtype=torch.float64, device=values.device).cos()
    return in_spans(
        lambda rows: (rows.to(precision) * weights).sum(1, True), values, len(weights), weights.dtype
    )[:, 0]


def distinct_rows(values: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first of each distinct row, in order, and each row's place among those."""
    _, first, place = np.unique(row_keys(values).cpu().numpy(), return_index=True, return_inverse=True)
    return np.sort(first), first.argsort().argsort()[place]


def taken(values: Tensor, actions: Tensor) -> Tensor:
    """(draw, row, action) at each row's own action."""
    return values.gather(2, actions[None, :, None].expand(len(values), -1, 1)).squeeze(2)
