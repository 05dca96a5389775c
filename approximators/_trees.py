"""Frozen scikit-learn trees as tensors, with shrunken node means for many draws at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor

from ._sharing import FEWEST_SUBJECTS, Array, Codes, impersonal, shared_values

_GRID_ROWS = 20_000
"""Far more than any tree is grown on."""


def threshold_grids(inputs: Array, subjects: Codes) -> list[Array]:
    """For each input, the values between which a tree may split."""
    rows = slice(None, None, 1 + len(inputs) // _GRID_ROWS)
    return [shared_values(column, subjects[rows]) for column in impersonal(inputs[rows], subjects[rows]).T]


def _move_thresholds(tree: Any, grids: Sequence[Array]) -> None:
    """In place, to the middle of a gap in the grid. scikit-learn's lie midway between two logged values."""
    for feature in np.unique(tree.feature[tree.feature >= 0]):
        grid, nodes = grids[feature], tree.feature == feature
        above = np.searchsorted(grid[:-1], tree.threshold[nodes], "right").clip(min(1, len(grid) - 1))
        tree.threshold[nodes] = (grid[above - 1] + grid[above]) / 2


@dataclass(frozen=True)
class Trees:
    """All nodes of several trees in breadth-first order: a depth is a slice, and siblings are adjacent."""

    feature: Tensor
    threshold: Tensor
    left: Tensor
    """The left child. A leaf is its own, and its threshold is infinite."""
    levels: list[int]
    """Where each depth starts, and where the last one ends."""
    grown: Sequence[tuple[Any, NDArray[np.int32]]] = ()
    """During a fit, scikit-learn's own trees, which are quicker on a CPU, with their nodes' numbers here."""

    @classmethod
    def freeze(
        cls, fitted: Sequence[DecisionTreeRegressor], grids: Sequence[Array], device: torch.device
    ) -> Trees:
        trees = [estimator.tree_ for estimator in fitted]
        for tree in trees:
            _move_thresholds(tree, grids)
        sizes = np.array([tree.node_count for tree in trees])
        roots = np.cumsum(sizes) - sizes
        children = np.concatenate([np.c_[tree.children_left, tree.children_right] for tree in trees])
        splits = children[:, 0] >= 0
        children += np.repeat(roots, sizes)[:, None]
        depths = [roots]
        while splits[depths[-1]].any():
            depths.append(children[depths[-1][splits[depths[-1]]]].ravel())
        order = np.concatenate(depths)
        renumbered = np.argsort(order)
        columns = (
            np.where(splits, np.concatenate([tree.feature for tree in trees]), 0),
            np.where(splits, np.concatenate([tree.threshold for tree in trees]), np.inf),
            renumbered[np.where(splits, children[:, 0], np.arange(len(order)))],
        )
        feature, threshold, left = (torch.as_tensor(column[order], device=device) for column in columns)
        levels = [0, *np.cumsum([len(depth) for depth in depths]).tolist()]
        grown = list(zip(trees, np.split(renumbered.astype(np.int32), roots[1:]), strict=True))
        return cls(feature, threshold, left, levels, grown)

    def leaves(self, inputs: Tensor) -> Tensor:
        """(tree, state) node numbers, in int32."""
        inputs = inputs.float()  # As the trees were grown.
        if self.grown and inputs.device.type == "cpu":
            rows = inputs.contiguous().cpu().numpy()
            found = np.stack([numbers[tree.apply(rows)] for tree, numbers in self.grown])
            return torch.as_tensor(found, device=inputs.device)
        nodes = torch.arange(self.levels[1], device=inputs.device).expand(len(inputs), -1)
        for _ in self.levels[2:]:
            nodes = self.left.take(nodes) + (
                inputs.gather(1, self.feature.take(nodes)) > self.threshold.take(nodes)
            )
        return nodes.T.int()


class Hierarchy:
    """Passes up and down the trees, for values shaped (node, ...)."""

    def __init__(self, trees: Trees) -> None:
        spans = [slice(*span) for span in pairwise(trees.levels)]
        self.n_nodes = trees.levels[-1]
        self.roots = spans[0]
        self.steps = [
            (above.start + trees.threshold[above].isfinite().nonzero().squeeze(1), below)
            for above, below in pairwise(spans)
        ]

    def add_up(self, sums: Tensor) -> Tensor:
        """Fill the inner nodes from their leaves, in place."""
        for parents, children in reversed(self.steps):
            sums.index_copy_(0, parents, sums[children][0::2] + sums[children][1::2])
        return sums

    def pass_down(self, own: Tensor, inherited: Tensor) -> Tensor:
        """value = own + inherited × the parent's value, in place of `own`."""
        for parents, children in self.steps:
            pairs = own[children].unflatten(0, (-1, 2))
            pairs.addcmul_(inherited[children].unflatten(0, (-1, 2)), own.index_select(0, parents)[:, None])
        return own

    def are_shared(self, cells: Codes, subjects: Codes, n_arms: int, n_subjects: int) -> Tensor:
        """(node, arm) whether enough subjects fill it for a value of its own. A root always has one.

        Args:
            cells, subjects: Of each row that fills a tree: its leaf × `n_arms` + its arm, and whose it is.
            n_subjects: In all. Half of them fill a tree, so a tiny table must make do with fewer.
        """
        # Sets of subjects as 64 bits. Two may share a bit, which only undercounts.
        bits = np.zeros(self.n_nodes * n_arms, np.uint64)
        np.bitwise_or.at(bits, cells, np.uint64(1) << (subjects % 64).astype(np.uint64))
        sets = bits.reshape(-1, n_arms)
        for parents, children in reversed(self.steps):
            sets[parents.cpu().numpy()] = sets[children][0::2] | sets[children][1::2]
        is_shared = np.bitwise_count(sets) >= min(FEWEST_SUBJECTS, n_subjects // 2)
        is_shared[self.roots] = True
        return torch.as_tensor(is_shared, device="cpu")

    def tree_of_node(self, device: torch.device) -> Tensor:
        tree = torch.arange(self.n_nodes, device=device)
        for parents, children in self.steps:
            tree[children] = tree[parents].repeat_interleave(2)
        return tree
