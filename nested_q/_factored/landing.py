"""How the values of the anchors give that of any next state."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import block_diag, csr_array
from scipy.spatial import KDTree

from .._utils.arrays import Array, Codes
from .anchors import Anchors
from .representation import Coded, Representation

_AROUND_CLUSTER, _AROUND_GRID = 8, 16
_RIDGE = 0.02
"""On a slope, relative to the neighbours' spread. Set by hand."""


def by_rows(weights: Array, columns: NDArray[np.integer], width: int) -> csr_array:
    """From (row, ...) weights and their columns. Those in one place add up."""
    starts = np.arange(len(weights) + 1) * (weights.size // len(weights))
    matrix = csr_array((weights.flatten(), columns.flatten(), starts), (len(weights), width))
    matrix.sum_duplicates()
    return matrix


class Landing:
    """A state's value is its nearest anchor's, plus a slope on a grid. Without that, the rounding would
    differ from action to action, and the best action would be the one with the luckiest.

    Where the factors do not tell which cluster is reached, it is any of those around, by their sizes.
    """

    def __init__(self, anchors: Anchors, representation: Representation, n_groups: int) -> None:
        self._representation, self._n_anchors = representation, len(anchors.states)
        self._tree = KDTree(positions := representation.positions(anchors.coded))
        is_grid, self._factors = anchors.kind == "grid", anchors.coded.factors * representation.factor_weights
        around = _AROUND_GRID if is_grid else _AROUND_CLUSTER if representation.is_reduced else 1
        near = self._tree.query(positions, range(1, 1 + min(around, self._n_anchors)))[1]
        if is_grid:
            offsets = positions[near] - positions[:, None]
            gram, self._reach = offsets.mT @ offsets, np.sqrt((offsets**2).sum(2).mean(1))
            ridge = (_RIDGE * self._reach**2 + 1e-18)[:, None, None] * np.eye(gram.shape[1])
            slopes = np.linalg.solve(gram + ridge, offsets.mT)[:, gram.shape[1] - self._factors.shape[1] :]
            slopes[:, :, 0] -= slopes.sum(2)
            weights = np.concatenate(
                [np.broadcast_to(np.eye(near.shape[1])[0], near[:, None].shape), slopes], 1
            )
        else:
            sizes = 1.0 + np.bincount(anchors.of_next, minlength=self._n_anchors)[near]
            weights = (sizes / sizes.sum(1, keepdims=True))[:, None]
        self._width = weights.shape[1]
        own = by_rows(weights.reshape(-1, near.shape[1]), near.repeat(self._width, 0), self._n_anchors)
        self.terms = block_diag([own] * n_groups, "csr")
        """From the (group, anchor) values to each anchor's level and slopes."""

    def __call__(
        self, states: Coded, places: Codes, groups: Codes
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """(row, scenario, term) numbers of `terms`, and their multiples, for the states at those places."""
        nearest = self._tree.query(self._representation.positions(states), eps=0.2)[1]
        multiples = np.ones((len(nearest), self._width), np.float32)
        if self._width > 1:
            offsets = states.factors * self._representation.factor_weights - self._factors[nearest]
            # No slope is followed further than it was measured.
            lengths = np.linalg.norm(offsets, axis=1)
            multiples[:, 1:] = offsets / np.maximum(1, lengths / (self._reach[nearest] + 1e-300))[:, None]
        first = self._width * (nearest[places] + self._n_anchors * groups[:, None])
        return (first[:, :, None] + np.arange(self._width)).astype(np.int32), multiples[places]
