"""One term of the nested forest: honest trees whose node values are refitted for every draw."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import sklearn
import torch
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, one_hot

from . import _shrinkage
from ._actions import ActionColumn
from ._blocks import in_spans, spans
from ._resampling import device_generator
from ._trees import Hierarchy, Trees, find_scores, threshold_grids, with_scores
from .base import Design

BLOCKS = 4
"""Subsets of the trees that the draws are spread over. Set by hand, and checked on benchmarks.calibration."""
_NO_SHRINKAGE = 1e-6
_PRIOR_SHARE = 0.5
"""Of one tree's prior spread, that a forest keeps: its trees share their upper nodes only. Set for the
coverage of contrasts on benchmarks.calibration."""
_SHARE_SHRINKAGE = 200
"""Rows, by which a node's shares of the arms shrink towards its parent's. Set by hand."""
_EARLY_THINNING = 4
"""Forests that will be grown again only steer the targets, and need fewer trees. Set on benchmarks.speed."""
_NEIGHBOUR_SHARES = (0.25, 0.5, 0.75)
"""How much a row may count for the next arm in order."""
_MOST_SEARCHED = 32
"""Arms × inputs. Beyond, thresholds are drawn at random as in extra trees: on "clusters", trying them all
took three quarters of a fit."""
_FEW_SUBJECTS = 100
"""Up to this many, a node that too few subjects fill also takes the rows that chose its splits. Without
that, a group of ten has no splits. Set on benchmarks.calibration."""

Members = tuple[Tensor, Tensor]
"""The rows of all cells, and where each cell's start. A cell is a leaf and an arm."""


class TreeSettings(NamedTuple):
    trees_per_draw: int
    min_samples_leaf: int
    max_features: float
    max_samples: int
    grids: list[NDArray[np.float64]]
    """For the thresholds."""


def by_block(nodes: Tensor) -> Tensor:
    """(tree, state) as (block, state, tree in block)."""
    return nodes.unflatten(0, (BLOCKS, -1)).mT.contiguous()


class ForestTerm:
    """One forest on one component's rows: a value for each leaf and arm (a level of an action column).

    Per-draw quantities are (block, row, draw in block), in float32. A node's value is
    (its sum + shrinkage × its parent's value) / (its weight + shrinkage), and a root's parent is 0.
    Each tuning calls `grow`, `shrink` and `perturb`, in that order; each refit calls `fill`.
    """

    def __init__(
        self, design: Design, component: int, column: ActionColumn, bootstrap: Tensor, holds_level: bool
    ) -> None:
        self.component, self.rows = component, design.rows(component)
        self.inputs = design.inputs[self.rows]
        self.weights = self._given_weights = design.weights[self.rows].float()
        self._precisions: Tensor | None = None
        self.n_arms, levels = column.n_levels, design.tensor(column.levels).long()
        arms = torch.arange(self.n_arms, device=levels.device)
        # Where the arms are the actions, they keep the actions' order, which need not be the levels'.
        are_actions = self.n_arms == design.n_actions
        self.arm_of_action, self._ranks = (arms, levels) if are_actions else (levels, arms)
        self.arms = self.arm_of_action[design.actions[self.rows]]
        self._is_ordered = column.has_neighbours
        self._smoother: Tensor | None = None
        self.is_shared, self._holds_level = component == 0, holds_level
        if self.is_shared:
            self._prior = _shrinkage.SHARED_LEVEL if holds_level else _shrinkage.SHARED_ACTIONS
        else:
            self._prior = _shrinkage.GROUP_LEVEL if holds_level else _shrinkage.GROUP_ACTIONS
        _, self.clusters = np.unique(design.clusters[self.rows], return_inverse=True)
        subjects, codes = np.unique(design.subjects, return_inverse=True)
        self._subjects, self._n_subjects = codes[self.rows], len(subjects)
        self._has_few_subjects = np.count_nonzero(np.bincount(self._subjects)) <= _FEW_SUBJECTS
        self.bootstrap = bootstrap[:, self.rows]
        self.fitted: Tensor | None = None
        self.shift: Tensor | float = 0.0
        """What `perturb` adds to the sums. Bootstrapped like the targets, it would count as noise twice."""

    def weigh(self, precisions: Tensor | None) -> None:
        """Give the rows these further weights, from the next growth on."""
        self._precisions = precisions
        self.weights = self._given_weights if precisions is None else self._given_weights * precisions

    def grow(
        self, targets: Tensor, unseen: Tensor, forest: TreeSettings, final: bool, rng: np.random.Generator
    ) -> NDArray[np.float64]:
        """Choose splits on half of the clusters, and leave the other rows to fill the leaves.

        Args:
            unseen: (row,) the variance of the noise that the targets do not show.

        Returns:
            The (root is free, shrinkage) log likelihoods of the held-out rows.
        """
        arms, device = one_hot(self.arms, self.n_arms).float(), targets.device
        codes = arms / arms.mean(0).clamp_min(1e-9).sqrt()
        # Scores follow what departs from each arm's mean; where the arms are ordered, its trend along them.
        departures = (targets - arms @ (targets @ arms / arms.sum(0).clamp_min(1))) * self.weights
        doses, step = self._ranks[self.arms, None].float(), 1 + len(arms) // (2 * forest.max_samples)
        signal = departures[:, None] * (doses - doses.mean() if self._is_ordered else codes)
        x, y = (one[::step].float().cpu().numpy() for one in (self.inputs, signal))
        self.scores = [*map(self.inputs.new_tensor, find_scores(x, y, self._subjects[::step], forest.grids))]
        inputs, outputs = with_scores(self.inputs, *self.scores), targets[:, None] * codes
        grids = forest.grids + threshold_grids(inputs[:, x.shape[1] :].double().cpu().numpy(), self._subjects)
        per_block = forest.trees_per_draw if final else max(2, forest.trees_per_draw // _EARLY_THINNING)
        n_clusters, share = self.clusters.max() + 1, min(0.5, forest.max_samples / len(targets))
        ranks = (rng.permutation(n_clusters) for _ in range(BLOCKS * per_block))
        splitting = np.stack([(rank < int(share * n_clusters))[self.clusters] for rank in ranks])

        def fit(chosen: np.ndarray, seed: int) -> DecisionTreeRegressor:
            rows = torch.as_tensor(np.flatnonzero(chosen) if chosen.any() else [0], device=device)
            tree = DecisionTreeRegressor(
                splitter="best" if self.n_arms * self.inputs.shape[1] <= _MOST_SEARCHED else "random",
                min_samples_leaf=forest.min_samples_leaf * self.n_arms,
                max_features=forest.max_features,
                random_state=seed,
            )
            sample = inputs[rows], outputs[rows].double(), self.weights[rows].double()
            with sklearn.config_context(skip_parameter_validation=True):
                return tree.fit(*(values.cpu().numpy() for values in sample), check_input=False)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            fitted = list(pool.map(fit, splitting, rng.integers(2**32, size=len(splitting)).tolist()))
        self.trees = Trees.freeze(fitted, grids, device)
        self.hierarchy = Hierarchy(self.trees)
        splits = by_block(torch.as_tensor(splitting, device=device))
        self._index(inputs, splits)
        nodes = torch.arange(self.hierarchy.n_nodes, device=device)  # The roots come first, block by block.
        of_roots = (nodes // per_block).where(nodes < len(fitted), 0)
        self.block = self.hierarchy.pass_down(of_roots, torch.ones_like(nodes))
        return self._evidence(self._choose_smoother(targets, splits), unseen)

    def shrink(self, evidence: NDArray[np.float64], final: bool, rng: np.random.Generator) -> None:
        """Give each draw its own shrinkage from the posterior.

        Until the last growth all take the same, or the draws with a free root would write a group's chance
        level into the targets, where the next growth would find it as evidence.
        """
        posterior, n = self._prior.posterior(evidence), BLOCKS * self.bootstrap.shape[2]
        chosen = _shrinkage.draw(posterior, n, rng) if final else _shrinkage.central(posterior, n)
        is_free, by_draw = (self.weights.new_tensor(one).view(BLOCKS, 1, -1) for one in chosen)
        self.shrinkage_by_draw = by_draw.flatten()
        shrinkage, roots, precisions = by_draw[self.block], self.hierarchy.roots, self._precisions
        shrinkage[roots] = by_draw.where(is_free == 0, self._free_root)[self.block[roots]]
        weight = self._sums(self.bootstrap if precisions is None else self.bootstrap * precisions[:, None])
        self._shrinkage, self.inverse_weight = shrinkage, 1 / (weight + shrinkage)
        self.inherited = shrinkage * self.inverse_weight

    def _index(self, inputs: Tensor, splitting: Tensor) -> None:
        """`bags` lists each row's cells. A node has a value of its own only if enough subjects fill it."""
        leaves = in_spans(lambda x: by_block(self.trees.leaves(x)), inputs, inputs.shape[1], torch.int32)
        self.bags = leaves.mul_(self.n_arms).add_(self.arms[:, None].int())
        (self._filling, self._has_own_value), self._spare = self._members(~splitting), None
        if self._has_few_subjects:
            self._is_honest = self._has_own_value
            self._spare, self._has_own_value = self._members(torch.ones_like(splitting))

    def _members(self, chosen: Tensor) -> tuple[Members, Tensor]:
        """With (node, arm, 1) whether enough subjects fill each cell."""
        cells, order = self.bags.masked_select(chosen).sort(stable=True)
        rows = torch.repeat_interleave(chosen.sum(2).flatten().int())[order]
        every_cell = torch.arange(
            self.hierarchy.n_nodes * self.n_arms, dtype=cells.dtype, device=cells.device
        )
        subjects = cells.new_tensor(self._subjects).repeat(BLOCKS)[rows]
        are_shared = self.hierarchy.are_shared(cells, subjects, self.n_arms, self._n_subjects)
        return (rows, torch.searchsorted(cells, every_cell, out_int32=True)), are_shared[:, :, None]

    def _sums(self, values: Tensor, honest: bool = False) -> Tensor:
        """(node, arm, draw in block) sums over the rows that fill each tree; 0 where too few subjects do."""

        def over(members: Members) -> Tensor:
            sums = embedding_bag(members[0], values.flatten(0, 1), members[1], mode="sum")
            return self.hierarchy.add_up(sums.unflatten(0, (-1, self.n_arms)))

        by_arm = over(self._filling)
        if self._spare and not honest:
            by_arm = by_arm.where(self._is_honest, over(self._spare))
        by_arm.mul_(self._has_own_value)
        return by_arm if self._smoother is None else self._smoother @ by_arm

    def _held_out_errors(self, targets: Tensor, splitting: Tensor) -> Tensor:
        """(row, root is free × shrinkage) errors of the trees whose leaves the row did not fill."""
        moments = torch.stack([self.weights * targets, self.weights], dim=1)
        sums, sizes = self._sums(moments.repeat(BLOCKS, 1, 1), honest=True).split(1, dim=2)
        shrinkage = targets.new_tensor(_shrinkage.SHRINKAGES).repeat(self.hierarchy.n_nodes, 1, 2)
        shrinkage[self.hierarchy.roots, :, len(_shrinkage.SHRINKAGES) :] = _NO_SHRINKAGE
        values = self.hierarchy.pass_down(sums / (sizes + shrinkage), shrinkage / (sizes + shrinkage))
        if not self._holds_level:
            # Only the arms' differences count. What they have in common is the state's forest's to explain,
            # and how much of it that forest happened to take would swamp the evidence, either way.
            values -= self._common(values, sizes)
        votes = (
            embedding_bag(bags, values.flatten(0, 1), mode="sum", per_sample_weights=splits.float())
            for bags, splits in zip(self.bags, splitting, strict=True)
        )
        voters = (splits.sum(1, keepdim=True) for splits in splitting)
        return targets[:, None] - sum(votes, next(votes)) / sum(voters, next(voters)).clamp_min(1)

    def _losses(self, errors: Tensor) -> Tensor:
        return self.weights.double() @ errors.double().square_()

    def _choose_smoother(self, targets: Tensor, splitting: Tensor) -> Tensor:
        """Let ordered arms borrow their neighbours' rows, if that helps. Gives the held-out errors."""
        self._smoother = None
        best, errors = None, self._held_out_errors(targets, splitting)
        for share in _NEIGHBOUR_SHARES if self._is_ordered else ():
            self._smoother = share ** (self._ranks[:, None] - self._ranks).abs()
            trial = self._held_out_errors(targets, splitting)
            if self._losses(trial).min() >= self._losses(errors).min():
                break
            best, errors = self._smoother, trial
        self._smoother = best
        return errors

    def _evidence(self, errors: Tensor, unseen: Tensor) -> NDArray[np.float64]:
        """A normal likelihood, in which rows count less as far as a cluster's errors agree."""
        hidden = (self.weights * unseen).sum().item() + 1e-30
        losses = self._losses(errors).cpu().numpy() + hidden
        least = (self.weights.sqrt() * errors[:, int(losses.argmin())]).cpu().numpy()
        by_cluster = np.bincount(self.clusters * self.n_arms + self.arms.cpu().numpy(), least)
        design_effect = max(1.0, (by_cluster @ by_cluster + hidden) / losses.min())
        size = self._given_weights.sum().item()
        # A free root's prior has the targets' variance, which is 1. The overall mean has no prior.
        holds_mean = self.is_shared and self._holds_level
        self._free_root = _NO_SHRINKAGE if holds_mean else max(losses.min() / size, _NO_SHRINKAGE)
        return -size / design_effect / 2 * np.log(losses / losses.min()).reshape(2, -1)

    def perturb(self, shifts: Tensor, variances: Tensor, rng: np.random.Generator) -> None:
        """Shift each draw's targets, and shrink its nodes towards a draw from their prior.

        Without that draw, the harder the nodes shrank, the surer the forest would be.

        Args:
            shifts: (block, row, draw in block), for all later fills.
            variances: (row,) of the noise.

        References:
            Papandreou and Yuille (2010), Gaussian sampling by local perturbations, NeurIPS.
        """
        self.shift = self._sums(shifts * self.weights[:, None])
        prior = torch.empty_like(self.shift).normal_(generator=device_generator(rng, shifts.device))
        if self._smoother is not None:
            prior = normalize(self._smoother, dim=1) @ prior
        # Each tree has its own noise, which must not average away over the trees.
        variance = (self.weights * variances).sum() / self._given_weights.sum() * self.bags.shape[2]
        self.shift.addcmul_(prior, (variance * self._shrinkage).sqrt_(), value=_PRIOR_SHARE)

    def _common(self, values: Tensor, sizes: Tensor) -> Tensor:
        """(node, 1, ...) the mean over arms, by how often each is taken in and around the node."""
        total = sizes.sum(1, keepdim=True) + _SHARE_SHRINKAGE
        shares = self.hierarchy.pass_down(sizes / total, _SHARE_SHRINKAGE / total)
        return normalize(shares, p=1, dim=1).mT @ values

    def hand_over(self, state: ForestTerm) -> None:
        """Move what the arms' fits have in common to the forest on the state, before both are grown again.

        Left here, it would be error to this forest's evidence, and hidden from the other's splits.
        """
        if self.fitted is None or state.fitted is None:
            return
        sizes = self._sums(self.weights[:, None].repeat(BLOCKS, 1, 1))
        common = self._common(self.values.mean(2, keepdim=True), sizes)
        by_row = average(self.bags, common.expand(-1, self.n_arms, 1).flatten(0, 1)).mean(0)
        self.fitted.sub_(by_row)
        state.fitted.add_(by_row)

    def fill(self, targets: Tensor) -> Tensor:
        """The old fit is no longer needed, and lends its memory."""
        self.fitted = weighted = torch.mul(targets, self.bootstrap, out=self.fitted)
        if self._precisions is not None:
            weighted.mul_(self._precisions[:, None])
        own = self._sums(weighted).add_(self.shift).mul_(self.inverse_weight)
        self.values = self.hierarchy.pass_down(own, self.inherited)
        for rows in spans(slice(0, len(self.arms)), weighted[:, 0].numel(), weighted.device):
            weighted[:, rows] = average(self.bags[:, rows], self.values.flatten(0, 1))
        return weighted


def average(bags: Tensor, values: Tensor) -> Tensor:
    """Of each (block, state) bag of trees."""
    sums = embedding_bag(bags.flatten(0, 1), values, mode="sum")
    return sums.div_(bags.shape[2]).unflatten(0, bags.shape[:2])
