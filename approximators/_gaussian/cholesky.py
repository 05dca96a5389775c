"""The block Cholesky factor of a nested regression's posterior precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, einsum
from torch.linalg import solve_triangular

from .layout import Layout


class Scales(NamedTuple):
    prior: Tensor
    """(sample, component, term) prior standard deviations."""
    noise: Tensor
    """(sample, group) residual standard deviations."""


class Tier(NamedTuple):
    """Independent blocks of coefficients, each in units of its prior scale."""

    scales: Tensor
    """(..., coefficient) the position of each one's scale."""
    spread: Tensor
    """(sample, ..., coefficient, 1) that scale."""
    precision: Tensor
    """What the data add to the prior's, once the earlier tiers are integrated out. Kept for autograd only."""
    root: Tensor
    cross: Tensor
    """root⁻¹ times the precision between these coefficients and what they meet, which is not yet scaled."""

    @classmethod
    def eliminate(cls, scales: Tensor, prior: Tensor, own: Tensor, cross: Tensor) -> Tier:
        spread = prior.flatten(1)[:, scales, None]
        precision = spread * own * spread.mT
        # Rounding grows with the diagonal, and nearly noise-free targets make it huge.
        ridge = 1 + 1e-13 * precision.diagonal(dim1=-2, dim2=-1).detach().abs().amax(-1, keepdim=True)
        root = torch.linalg.cholesky(precision + torch.diag_embed(ridge.expand(precision.shape[:-1])))
        kept = precision if precision.requires_grad else precision.new_empty(0)
        return cls(
            scales, spread, kept, root, solve_triangular(root, spread * cross, upper=False).contiguous()
        )

    def forward(self, statistics: Tensor, prior_draws: Tensor | float) -> Tensor:
        return solve_triangular(self.root, self.spread * statistics + prior_draws, upper=False)

    def backward(self, halfway: Tensor) -> Tensor:
        return solve_triangular(self.root.mT, halfway, upper=True)


def _pairs(left: Tensor, right: Tensor) -> Tensor:
    return left[..., :, None] * right[..., None, :]


class BlockCholesky:
    """For each sample of the scales. `tiers` runs from the border to the cells, if those have any."""

    def __init__(self, layout: Layout, grams: Tensor, scales: Scales) -> None:
        """`grams` is (group, action, feature, feature)."""
        self._layout, width = layout, layout.width
        self._noise_precision = scales.noise[:, :, None, None, None] ** -2
        grams, cells = self._noise_precision * grams, []
        if layout.shape.cells:
            own = grams[:, 1:, :, :width]
            cells.append(Tier.eliminate(layout.cell_scales, scales.prior, own[..., :width], own))
            grams = torch.cat([grams[:, :1], grams[:, 1:] - cells[0].cross.mT @ cells[0].cross], dim=1)

        inner, outer = layout.block_loadings, layout.in_blocks(layout.border_loadings[None])[0]
        head, tail = layout.in_blocks(grams)[..., :width, :].split([width, layout.features - width], dim=-1)
        own = einsum("yij,sxypq->sxipjq", _pairs(inner, inner), head).flatten(4).flatten(2, 3)
        crosses = [
            einsum("xyij,sxypq->sxipjq", _pairs(inner, outer), head).flatten(4),
            einsum("yi,sxypt->sxipt", inner, tail),
        ]
        blocks = Tier.eliminate(layout.block_scales, scales.prior, own, torch.cat(crosses, -1).flatten(2, 3))

        outer, cross = layout.border_loadings, blocks.cross.flatten(1, 2)
        own = einsum("gaij,sgapq->sipjq", _pairs(outer, outer), grams[..., :width, :width])
        to_tail = self._to_border(grams[..., width:])
        n_head = outer.shape[2] * width
        own = torch.cat([own.flatten(3).flatten(1, 2), to_tail[:, :n_head].mT], dim=1)
        own = torch.cat([own, to_tail], dim=2) - cross.mT @ cross
        self.tiers = [Tier.eliminate(layout.border_scales, scales.prior, own, own[..., :0]), blocks, *cells]

    def _to_border(self, by_cell: Tensor) -> Tensor:
        """(sample, group, action, feature, ...) sums, as (sample, coefficient of the border, ...)."""
        width = self._layout.width
        head = einsum("gai,sgapd->sipd", self._layout.border_loadings, by_cell[..., :width, :])
        return torch.cat([head.flatten(1, 2), by_cell[..., width:, :].sum((1, 2))], dim=1)

    def half_log_determinant(self) -> Tensor:
        diagonals = [tier.root.diagonal(dim1=-2, dim2=-1).flatten(1) for tier in self.tiers]
        return torch.cat(diagonals, dim=1).log().sum(1)

    def forward(self, statistics: Tensor, prior_draws: Sequence[Tensor | float] = (0, 0, 0)) -> list[Tensor]:
        """Forward substitution in each tier, from (sample, group, action, feature, draw) XᵀWy."""
        layout, (border, blocks, *cells) = self._layout, self.tiers
        statistics, by_cell = self._noise_precision * statistics, []
        if cells:
            by_cell.append(cells[0].forward(statistics[:, 1:, :, : layout.width], prior_draws[2]))
            statistics = torch.cat([statistics[:, :1], statistics[:, 1:] - cells[0].cross.mT @ by_cell[0]], 1)
        own = layout.in_blocks(statistics)[..., : layout.width, :]
        by_block = blocks.forward(
            einsum("yi,sxypd->sxipd", layout.block_loadings, own).flatten(2, 3), prior_draws[1]
        )
        rest = self._to_border(statistics) - blocks.cross.flatten(1, 2).mT @ by_block.flatten(1, 2)
        return [border.forward(rest, prior_draws[0]), by_block, *by_cell]

    def backward(self, halfway: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Each tier's solution, and the (sample, component, action, feature, draw) coefficients."""
        layout, (border, blocks, *cells) = self._layout, self.tiers
        width, n_head = layout.width, layout.shape.border * layout.width
        solved = [border.backward(halfway[0])]
        outer = border.spread * solved[0]
        head = einsum("gai,sipd->sgapd", layout.border_effects, outer[:, :n_head].unflatten(1, (-1, width)))
        coefficients = torch.nn.functional.pad(head, (0, 0, 0, layout.features - width))
        coefficients[:, 0, :, width:] = outer[:, None, n_head:]

        met = (blocks.cross.flatten(1, 2) @ outer).view_as(halfway[1])
        solved.append(blocks.backward(halfway[1] - met))
        inner = (blocks.spread * solved[1]).unflatten(2, (layout.shape.block, width))
        if layout.shape.by_action:
            coefficients[:, 0, :, :width] += inner[:, :, 0]
        else:
            loadings = layout.block_loadings[: coefficients.shape[2]]
            coefficients[:, layout.block_components, :, :width] += einsum("ai,sgipd->sgapd", loadings, inner)
        if cells:
            met = cells[0].cross @ (coefficients[:, :1] + coefficients[:, 1:])
            solved.append(cells[0].backward(halfway[2] - met))
            coefficients[:, 1:, :, :width] += cells[0].spread * solved[2]
        return solved, coefficients
