"""The order in which a nested regression's coefficients are eliminated, which sets its cost.

A cell is one group's rows for one action. Coefficients lie in three tiers:

- those of one cell, which meet no other cell's;
- the blocks of the larger partition, groups or actions, which meet only through the border;
- the border, which holds the rest and is dense.

So the precision matrix is a nested block arrow, whose factor costs time in proportion to the cells.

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

from .._actions import PARTS, ActionBasis
from ..base import Design

_BASE_OPERATIONS, _OPERATIONS_PER_ROW = 2.5e8, 1e4
"""What a factorization may cost before terms are narrowed. Set on the ward, so that tuning takes
about as long as iterating, and two groups with three actions keep all of a default class's features."""
_NARROWEST = 16


def term_names(codes: NDArray[np.int64]) -> list[str]:
    """Term 2·p is part p of the action basis, and term 2·p + 1 its product with the state."""
    parts = [PARTS[code] for code in codes]
    return ["intercept", "state", *(name for part in parts for name in (part, f"state:{part}"))]


class Shape(NamedTuple):
    """The tiers' sizes, in columns of the action basis."""

    by_action: bool
    cells: int
    blocks: int
    block: int
    border: int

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


class Layout:
    """Which cells each coefficient enters, and which scale it has.

    The shared state term has all `features`. Every other has the first `width`; the rest are the tail.
    """

    def __init__(self, design: Design, features: int, width: int) -> None:
        basis, n_groups, n_actions = design.action_basis, design.n_components, design.n_actions
        self.features, self.width = features, width
        self.shape = Shape.cheapest(n_groups, basis)
        foreground, last_part = np.arange(1, n_groups), [basis.n_parts - 1]

        def scales(components: object, parts: object) -> Tensor:
            """(component, coefficient) positions among the flattened (component, term) scales."""
            terms = (2 * np.asarray(parts)[:, None] + (np.arange(width) > 0)).ravel()
            return design.tensor(2 * basis.n_parts * np.asarray(components)[:, None] + terms).long()

        if self.shape.by_action:
            effects = np.einsum("gh,ak->gahk", np.eye(n_groups), basis.dense).reshape(n_groups, n_actions, -1)
            border, block = scales(np.arange(n_groups), basis.dense_parts), np.ones((n_groups, 1))
            self.block_scales = scales([0] * n_actions, last_part)
        else:
            effects = np.pad(basis.whole[None], [(0, n_groups - 1), (0, 0), (0, 0)])
            border, block = scales([0], basis.whole_parts), basis.dense
            self.block_scales = scales(foreground, basis.dense_parts)
        self.border_scales = torch.cat([border.flatten(), border.new_ones(features - width)])
        self.cell_scales = scales(foreground.repeat(n_actions), last_part).view(
            n_groups - 1, n_actions, width
        )

        self.border_effects = design.tensor(effects)
        """(component, action, column) what each column of the border adds to each component."""
        self.border_loadings = design.tensor(effects + effects[0] * (np.arange(n_groups) > 0)[:, None, None])
        """(group, action, column) likewise, to each cell."""
        self.block_loadings = design.tensor(block)
        """(cell of a block, column)"""

    def in_blocks(self, by_cell: Tensor) -> Tensor:
        """(sample, group, action, ...) as (sample, block, cell of that block, ...)."""
        return by_cell.transpose(1, 2) if self.shape.by_action else by_cell[:, 1:]
