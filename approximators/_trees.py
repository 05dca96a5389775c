"""Frozen scikit-learn trees as tensors, scores for them to split on, and node means for many draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import chdtri
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor

from ._blocks import in_spans
from ._sharing import FEWEST_SUBJECTS, Array, Codes, impersonal, shared_values

_GRID_ROWS = 20_000
"""Far more than any tree is grown on."""
_FALSE_ALARMS = 0.03
"""The chance that noise passes for a line; so too for a step and a product. Set on generated problems."""
_KNOTS, _MOST_ROUNDS, _MOST_SCORES, _EDGE = 24, 30, 3, 2.5
"""For an input's steps, a selection and a forest; and the deviations where a line levels off. Set by hand."""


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


def find_scores(inputs: Array, outputs: Array, subjects: Codes, grids: list[Array]) -> tuple[Array, Array]:
    """Regress the outputs by forward selection among the inputs' lines, steps and products of two lines.

    Returns:
        The ramps, which are the (term, 2, 3) input and bounds of each term's two clipped factors, and the
        (term, score) slopes of the fit's principal components. If no term stands out, there is no score.
    """
    n_inputs, n_outputs, levels = inputs.shape[1], outputs.shape[1], np.linspace(0, 1, _KNOTS)
    knots = [np.unique(np.quantile(grid, levels, method="nearest")) for grid in grids]
    lines = [(n, *own[[0, -1]].clip(-_EDGE, _EDGE)) for n, own in enumerate(knots)]
    steps = [(n, *ends) for n, own in enumerate(knots) for ends in pairwise(own)]
    ramps, products = np.array([*lines, *steps, (0, 1, 1)], np.float32), np.triu_indices(n_inputs)
    factors = inputs[:, ramps[:, 0].astype(int)].clip(ramps[:, 1], ramps[:, 2])
    centred = factors - np.append(factors[:, :-1].mean(0), np.float32(0))
    candidates = [*((n, -1) for n in range(len(ramps) - 1)), *zip(*products, strict=True)]
    kinds = np.array([len(lines), len(steps), len(products[0])])
    bars, squares, chosen = chdtri(n_outputs, _FALSE_ALARMS / kinds.repeat(kinds)), centred**2, {(-1, -1)}

    def sums(values: Array, by_row: Array) -> Array:
        return np.r_[by_row @ values[:, :-1], (values.T[:n_inputs] * by_row @ values[:, :n_inputs])[products]]

    for _ in range(1 + min(_MOST_ROUNDS, len(np.unique(subjects)) // FEWEST_SUBJECTS)):
        terms = factors[:, pairs := sorted(chosen)].prod(2)
        left = outputs - terms @ (slopes := np.linalg.lstsq(terms, outputs)[0])
        gains = sum(sums(centred, one) ** 2 for one in left.T) / (sums(squares, (left**2).mean(1)) + 1e-6)
        first, second = candidates[best := (gains - bars).argmax()]
        # A subject's rows are dependent, so the best candidate is tested on the subjects' sums.
        votes = np.array([np.bincount(subjects, centred[:, first] * centred[:, second] * y) for y in left.T])
        if (votes.sum(1) ** 2).sum() <= bars[best] * ((votes**2).sum() / n_outputs + 1e-6):
            break
        chosen |= {(first, second), (first, -1), (second, -1)}
    axes = np.linalg.svd(terms @ slopes - outputs.mean(0), full_matrices=False)[2]
    return ramps[pairs, :].astype(float), slopes @ axes[: min(_MOST_SCORES, len(pairs) - 1)].T


def with_scores(inputs: Tensor, ramps: Tensor, slopes: Tensor) -> Tensor:
    """In float32, the inputs and then the scores from `find_scores`."""
    (columns, lower, upper), width = ramps.unbind(2), inputs.shape[1] + 2 * len(ramps)

    def extend(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows[:, columns.long()].clamp(lower, upper).prod(2) @ slopes], 1)

    return in_spans(extend, inputs.float(), width, torch.float32)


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
            goes_right = inputs.gather(1, self.feature.take(nodes)) > self.threshold.take(nodes)
            nodes = self.left.take(nodes) + goes_right
        return nodes.T.int()


class Hierarchy:
    """Passes up and down the trees, for values shaped (node, ...)."""

    def __init__(self, trees: Trees) -> None:
        spans = [slice(*span) for span in pairwise(trees.levels)]
        self.n_nodes, self.roots = trees.levels[-1], spans[0]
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

    def are_shared(self, cells: Tensor, subjects: Tensor, n_arms: int, n_subjects: int) -> Tensor:
        """(node, arm) whether enough subjects fill it for a value of its own. A root always has one.

        Args:
            cells, subjects: Of each row that fills a tree: its leaf × `n_arms` + its arm, and whose it is.
            n_subjects: In all. Half of them fill a tree, so a tiny table must make do with fewer.
        """
        # Sets of subjects as 64 flags. Two may share a flag, which only undercounts.
        sets = cells.new_zeros(self.n_nodes * n_arms, 64, dtype=torch.bool)
        sets[cells, subjects % 64] = True
        sizes = self.add_up(sets.unflatten(0, (-1, n_arms))).sum(2, dtype=torch.uint8)
        is_shared = sizes >= min(FEWEST_SUBJECTS, n_subjects // 2)
        is_shared[self.roots] = True
        return is_shared
