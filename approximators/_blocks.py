"""Draws in equal blocks, where each block shares something costly: a factor, a body, some trees."""

import torch
from torch import Tensor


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
