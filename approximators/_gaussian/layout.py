"""The order in which a nested regression's coefficients are eliminated, which sets its cost.

A cell is one group's rows for one action. Coefficients lie in three tiers:

- those of one cell, which meet no other cell's;
- the blocks of the larger partition, groups or actions, which meet only through the border;
- the border, which holds the rest and is dense.

So the precision matrix is a nested block arrow, whose factor costs time in proportion to the cells.
With several factors, the levels of the largest are the blocks, and all the others lie in the border.

References:
    Bates, Mächler, Bolker and Walker (2015), Fitting linear mixed-effects models using lme4,
    Journal of Statistical Software 67(1).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._actions import ActionBasis
from ..base import Design
from .terms import StateTerms

_BASE_OPERATIONS, _OPERATIONS_PER_ROW = 2.5e8, 1e4
"""What a factorization may cost before terms are narrowed. Set on the ward, so that tuning takes
about as long as iterating, and two groups with three actions keep all of a default class's features."""
_NARROWEST = 16


class Shape(NamedTuple):
    """The tiers' sizes, in columns of the action basis."""

    by_action: bool
    cells: int
    blocks: int
    block: int
    border: int

    @classmethod
    def of(cls, design: Design) -> Shape:
        if len(design.factors) == 1:
            return cls.cheapest(design.n_components, design.action_basis)
        blocks, columns = len(_largest_factor(design)[0]), design.action_basis.whole.shape[1]
        return cls(False, 0, blocks, columns, (design.n_components - blocks) * columns)

    @classmethod
    def cheapest(cls, n_groups: int, basis: ActionBasis) -> Shape:
        (n_actions, dense), foreground = basis.dense.shape, n_groups - 1
        if not basis.one_hot:
            return cls(False, 0, foreground, dense, dense)
        by_group = cls(False, foreground * n_actions, foreground, dense, dense + n_actions)
        by_action = cls(True, foreground * n_actions, n_actions, 1, n_groups * dense)
        return min(by_group, by_action, key=lambda shape: shape.operations)

    @property
    def operations(self) -> float:
        """Of a factorization, per cubed feature."""

        def eliminating(own: int, rest: int) -> float:
            return own**3 / 3 + own**2 * rest + 2 * own * rest**2

        return (
            self.cells * eliminating(1, 1)
            + self.blocks * eliminating(self.block, self.border)
            + eliminating(self.border, 0)
        )

    def numbers(self, width: int, features: int) -> int:
        """In a factor."""
        border = (self.border - 1) * width + features
        in_cells = self.cells * width * (width + features)
        return in_cells + self.blocks * self.block * width * (self.block * width + border) + border**2

    def affordable_width(self, rows: int, features: int, effort: float) -> int:
        operations = effort * (_BASE_OPERATIONS + _OPERATIONS_PER_ROW * rows)
        return int(min(features, max(_NARROWEST, (operations / self.operations) ** (1 / 3))))


def _largest_factor(design: Design) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Its components, and (component, member) the groups in each, padded with −1."""
    factor = max(design.factors, key=lambda factor: len(np.setdiff1d(factor.components, [0])))
    levels = np.setdiff1d(factor.components, [0])
    members = [np.flatnonzero(factor.components == level) for level in levels]
    padded = np.full((len(levels), max(map(len, members), default=1)), -1)
    for line, own in zip(padded, members, strict=True):
        line[: len(own)] = own
    return levels, padded


class Layout:
    """Which cells each coefficient enters, and which scale it has.

    The shared state term has all `features`. Every other has the first `width`; the rest are the tail.
    """

    def __init__(self, design: Design, terms: StateTerms, features: int, width: int) -> None:
        basis, n_components, n_actions = design.action_basis, design.n_components, design.n_actions
        self.features, self.width, self.shape = features, width, Shape.of(design)
        (levels, members), last_part = _largest_factor(design), [basis.n_parts - 1]
        of_features, n_terms = terms.of_features(features), len(terms.names)

        def scales(components: object, parts: object) -> Tensor:
            """(component, coefficient) positions among the flattened (component, term) scales."""
            own = (n_terms * np.asarray(parts)[:, None] + of_features[:width]).ravel()
            return design.tensor(n_terms * basis.n_parts * np.asarray(components)[:, None] + own).long()

        is_crossed = len(design.factors) > 1
        dense, whole = (basis.dense, basis.dense_parts), (basis.whole, basis.whole_parts)
        if self.shape.by_action:
            outer, (columns, parts) = np.arange(n_components), dense
            block, self.block_scales = np.ones((n_components, 1)), scales([0] * n_actions, last_part)
        else:
            outer, (columns, parts) = np.setdiff1d(np.arange(n_components), levels), whole
            inner, inner_parts = whole if is_crossed else dense
            block, self.block_scales = np.tile(inner, (members.shape[1], 1)), scales(levels, inner_parts)
        tail = design.tensor(of_features[width:]).long()
        self.border_scales = torch.cat([scales(outer, parts).flatten(), tail])
        self.cell_scales = scales(levels.repeat(n_actions), last_part).view(len(levels), n_actions, width)

        def spread(belongs: NDArray[np.bool_]) -> Tensor:
            return design.tensor(np.einsum("gh,ak->gahk", belongs, columns)).flatten(2)

        self.border_effects = spread(np.arange(n_components)[:, None] == outer)
        """(component, action, column) what each column of the border adds to each component."""
        self.border_loadings = spread(design.membership[:, outer])
        """(group, action, column) likewise, to each cell."""
        self.block_loadings = design.tensor(block)
        """(cell of a block, column)"""
        self.block_components = design.tensor(levels).long() if is_crossed else slice(1, None)
        """Where the blocks are not the actions."""
        self._members = design.tensor(members).long() if is_crossed else None

    def in_blocks(self, by_cell: Tensor) -> Tensor:
        """(sample, group, action, ...) as (sample, block, cell of that block, ...)."""
        if self._members is None:
            return by_cell.transpose(1, 2) if self.shape.by_action else by_cell[:, 1:]
        return torch.cat([by_cell, torch.zeros_like(by_cell[:, :1])], dim=1)[:, self._members].flatten(2, 3)
