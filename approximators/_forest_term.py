"""One term of the nested forest: honest trees whose node values are refitted for every draw."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import sklearn
import torch
from scipy.sparse import csr_array
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor
from torch.nn.functional import embedding_bag, one_hot

from ._actions import ActionColumn
from ._blocks import in_spans, spans
from ._trees import Hierarchy, Trees
from .base import Design

BLOCKS = 4
"""Subsets of the trees that the draws are spread over. Set by hand; benchmarks.calibration measures the
result."""
_SHRINKAGES = 2.0 ** np.arange(-2, 18, 1.5)
"""In rows: from next to none, to more than any node holds."""
_NO_SHRINKAGE = 1e-6
_UNDERSMOOTHING = 0.5
"""The shrinkage that predicts best leaves too much bias for an interval. Set by hand;
benchmarks.calibration measures the result."""
_LOG_ODDS_OF_NO_DIFFERENCE = 2.0
"""Held-out nats that a group's own forest must gain to be kept in half of the blocks. Set by hand."""
_EARLY_THINNING = 4
"""Forests that will be grown again only steer the targets, and need far fewer trees. Set on
benchmarks.speed."""


_NEIGHBOUR_SHARES = (0.25, 0.5, 0.75)
"""How much a row may count for the next arm in order."""


_MOST_SEARCHED = 32
"""Arms × inputs. Beyond, thresholds are drawn at random as in extra trees: on "clusters", trying them all
took three quarters of a fit."""


class TreeSettings(NamedTuple):
    trees_per_draw: int
    min_samples_leaf: int
    max_features: float
    max_samples: int


def by_block(nodes: Tensor) -> Tensor:
    """(tree, state) as (block, state, tree in block)."""
    return nodes.unflatten(0, (BLOCKS, -1)).mT.contiguous()


class ForestTerm:
    """One forest on one component's rows: a value for each leaf and arm (a level of an action column).

    Per-draw quantities are (block, row, draw in block), in float32. A node's value is
    (its sum + shrinkage × its parent's value) / (its weight + shrinkage), and a root's parent is 0.
    """

    def __init__(
        self, design: Design, component: int, column: ActionColumn, bootstrap: Tensor, holds_level: bool
    ) -> None:
        self.rows = design.rows(component)
        self.inputs = design.inputs[self.rows]
        self.weights = self._given_weights = design.weights[self.rows].float()
        self._precisions: Tensor | None = None
        self.n_arms, levels = column.n_levels, design.tensor(column.levels).long()
        arms = torch.arange(self.n_arms, device=levels.device)
        # Where the arms are the actions, they keep the actions' order, which need not be the levels'.
        self.arm_of_action, self._ranks = (
            (arms, levels) if self.n_arms == design.n_actions else (levels, arms)
        )
        self.arms = self.arm_of_action[design.actions[self.rows]]
        self._is_ordered = column.has_neighbours
        self._smoother: Tensor | None = None
        self.is_shared, self.holds_level = component == 0, holds_level
        _, self.clusters = np.unique(design.clusters[self.rows], return_inverse=True)
        self.bootstrap = bootstrap[:, self.rows]
        self.fitted: Tensor | None = None
        self.bias_correction: Tensor | float = 0.0
        """Twicing enters the sums unweighted; bootstrapped, its residuals would count as noise twice."""

    def weigh(self, precisions: Tensor | None) -> None:
        """Give the rows these further weights, from the next growth on."""
        self._precisions = precisions
        self.weights = self._given_weights if precisions is None else self._given_weights * precisions

    def _fit_tree(
        self, rows: Tensor, outputs: Tensor, forest: TreeSettings, seed: int
    ) -> DecisionTreeRegressor:
        tree = DecisionTreeRegressor(
            splitter="best" if self.n_arms * self.inputs.shape[1] <= _MOST_SEARCHED else "random",
            min_samples_leaf=forest.min_samples_leaf * self.n_arms,
            max_features=forest.max_features,
            random_state=seed,
        )
        sample = self.inputs[rows].float(), outputs[rows].double(), self.weights[rows].double()
        with sklearn.config_context(skip_parameter_validation=True):
            return tree.fit(*(values.cpu().numpy() for values in sample), check_input=False)

    def grow(self, targets: Tensor, forest: TreeSettings, final: bool, rng: np.random.Generator) -> None:
        """Choose splits on half of the clusters, and leave the other rows to fill the leaves."""
        arms, device = one_hot(self.arms, self.n_arms).float(), targets.device
        outputs = targets[:, None] * arms / arms.mean(0).clamp_min(1e-9).sqrt()
        per_block = forest.trees_per_draw if final else max(2, forest.trees_per_draw // _EARLY_THINNING)
        n_clusters, share = self.clusters.max() + 1, min(0.5, forest.max_samples / len(targets))
        splitting = np.zeros((BLOCKS * per_block, n_clusters), dtype=bool)
        for chosen in splitting:
            chosen[rng.choice(n_clusters, int(share * n_clusters), replace=False)] = True
        splitting = splitting[:, self.clusters]

        def fit(chosen: np.ndarray, seed: int) -> DecisionTreeRegressor:
            rows = torch.as_tensor(np.flatnonzero(chosen) if chosen.any() else [0], device=device)
            return self._fit_tree(rows, outputs, forest, seed)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            fitted = list(pool.map(fit, splitting, rng.integers(2**32, size=len(splitting)).tolist()))
        self.trees = Trees.freeze(fitted, device)
        self.hierarchy = Hierarchy(self.trees)
        splits = by_block(torch.as_tensor(splitting, device=device))
        self._index(splits)
        shrinkage, free_level = self._choose_shrinkage(targets, splits, final, rng)
        block = self.block = self.hierarchy.tree_of_node(device) // per_block
        self.shrinkage = shrinkage[block, None, None]
        self.shrinkage[self.hierarchy.roots][free_level[block[self.hierarchy.roots]]] = _NO_SHRINKAGE
        precisions = self._precisions
        weight = self._sums(self.bootstrap if precisions is None else self.bootstrap * precisions[:, None])
        self.inverse_weight = 1 / (weight + self.shrinkage)
        self.inherited = 1 / (1 + weight / self.shrinkage)

    def _index(self, splitting: Tensor) -> None:
        """`bags` lists each row's cells, and `members` each cell's rows, but none that chose splits."""
        leaves = in_spans(
            lambda inputs: by_block(self.trees.leaves(inputs)),
            self.inputs,
            self.inputs.shape[1],
            torch.int32,
        )
        self.bags = leaves.mul_(self.n_arms).add_(self.arms[:, None].int())
        size = self.bags.numel()
        starts = np.arange(0, size + 1, self.bags.shape[2], dtype=np.int32 if size < 2**31 else np.int64)
        by_row = csr_array(
            ((~splitting).flatten().cpu().numpy(), self.bags.flatten().cpu().numpy(), starts),
            shape=(len(starts) - 1, self.hierarchy.n_nodes * self.n_arms),
        )
        by_cell = by_row.tocsc()
        by_cell.eliminate_zeros()
        self.members, self.offsets = (
            torch.as_tensor(index, device=leaves.device) for index in (by_cell.indices, by_cell.indptr[:-1])
        )

    def _sums(self, values: Tensor) -> Tensor:
        """(node, arm, draw in block) sums over the rows that fill each tree."""
        sums = embedding_bag(self.members, values.flatten(0, 1), self.offsets, mode="sum")
        by_arm = self.hierarchy.add_up(sums.unflatten(0, (-1, self.n_arms)))
        return by_arm if self._smoother is None else self._smoother @ by_arm

    def _held_out_losses(self, targets: Tensor, splitting: Tensor) -> Tensor:
        """(row, shrinkage) squared errors of the trees whose leaves the row did not fill."""
        moments = torch.stack([self.weights * targets, self.weights], dim=1)
        sums, sizes = self._sums(moments.repeat(BLOCKS, 1, 1)).split(1, dim=2)
        shrinkage = targets.new_tensor(_SHRINKAGES).repeat(self.hierarchy.n_nodes, 1, 1)
        if self.is_shared and self.holds_level:
            shrinkage[self.hierarchy.roots] = _NO_SHRINKAGE
        values = self.hierarchy.pass_down(sums / (sizes + shrinkage), shrinkage / (sizes + shrinkage))
        votes = (
            embedding_bag(bags, values.flatten(0, 1), mode="sum", per_sample_weights=splits.float())
            for bags, splits in zip(self.bags, splitting, strict=True)
        )
        voters = (splits.sum(1, keepdim=True) for splits in splitting)
        held_out = sum(votes, next(votes)) / sum(voters, next(voters)).clamp_min(1)
        return (self.weights[:, None] * (targets[:, None] - held_out).square()).double()

    def _choose_smoother(self, targets: Tensor, splitting: Tensor) -> Tensor:
        """Let ordered arms borrow their neighbours' rows, if that helps. Gives the held-out losses."""
        self._smoother = None
        best, losses = None, self._held_out_losses(targets, splitting)
        for share in _NEIGHBOUR_SHARES if self._is_ordered else ():
            self._smoother = share ** (self._ranks[:, None] - self._ranks).abs()
            if (trial := self._held_out_losses(targets, splitting)).sum(0).min() >= losses.sum(0).min():
                break
            best, losses = self._smoother, trial
        self._smoother = best
        return losses

    def _choose_shrinkage(
        self, targets: Tensor, splitting: Tensor, final: bool, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """For each block, the best on its own bootstrap of held-out rows, and whether its roots go free.

        A group's forest that gains little is switched off in most blocks. The others then keep
        the group's level free: a difference too small to detect can still add up over many refits.
        """
        losses = self._choose_smoother(targets, splitting)
        bootstrap = losses.new_tensor(
            rng.exponential(size=(BLOCKS, self.clusters.max() + 1))[:, self.clusters]
        )
        shrinkage = targets.new_tensor(_SHRINKAGES)[(bootstrap @ losses).argmin(1)] * _UNDERSMOOTHING
        if self.is_shared:
            return shrinkage, torch.full_like(shrinkage, self.holds_level, dtype=torch.bool)
        totals = losses.sum(0) + 1e-30
        alike = (
            (_LOG_ODDS_OF_NO_DIFFERENCE - len(losses) / 2 * (totals[-1] / totals.min()).log())
            .sigmoid()
            .item()
        )
        # Until the last growth all blocks agree, or the free one would write its level into the targets.
        merged = min(round(alike * BLOCKS), BLOCKS - 1) if final else BLOCKS * round(alike)
        shrinkage[:merged] = torch.inf
        return shrinkage, shrinkage.isfinite() & (self.holds_level and alike > 0.5)

    def correct_bias(self, twicing: Tensor, residuals: Tensor) -> None:
        """From each (block, draw in block) multiple of the (row,) residuals."""
        sums = self._sums((residuals * self.weights)[:, None].repeat(BLOCKS, 1, 1))
        self.bias_correction = sums * twicing[self.block, None]

    def fill(self, targets: Tensor) -> Tensor:
        """The old fit is no longer needed, and lends its memory."""
        weighted = torch.mul(targets, self.bootstrap, out=self.fitted)
        if self._precisions is not None:
            weighted.mul_(self._precisions[:, None])
        own = self._sums(weighted).add_(self.bias_correction).mul_(self.inverse_weight)
        self.values = self.hierarchy.pass_down(own, self.inherited)
        for rows in spans(slice(0, len(self.arms)), weighted[:, 0].numel(), weighted.device):
            weighted[:, rows] = average(self.bags[:, rows], self.values.flatten(0, 1))
        self.fitted = weighted
        return weighted


def average(bags: Tensor, values: Tensor) -> Tensor:
    """Of each (block, state) bag of trees."""
    sums = embedding_bag(bags.flatten(0, 1), values, mode="sum")
    return sums.div_(bags.shape[2]).unflatten(0, bags.shape[:2])
