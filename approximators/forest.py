"""Nested random forests."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import sklearn
import torch
from scipy.sparse import csr_array
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor
from torch.nn.functional import embedding_bag, one_hot

from ._blocks import from_blocks, in_spans, spans, to_blocks
from ._regression import location_and_scale
from ._trees import Hierarchy, Trees
from .base import Approximator, Design, Size, require_counts

_BLOCKS = 4
_SHRINKAGES = 2.0 ** np.arange(-2, 18, 1.5)
_NO_SHRINKAGE = 1e-6
_UNDERSMOOTHING = 0.5
"""The shrinkage that predicts best leaves too much bias for an interval."""
_COST_OF_DIFFERING = 2.0
"""Held-out nats that a group's own forest must gain to be kept in half of the blocks."""
_SETTLING_SWEEPS = 3
_EARLY_THINNING = 4
"""Forests that will be grown again only steer the targets, and need far fewer trees."""
_TERMS = ("state", "action")


def _by_block(nodes: Tensor) -> Tensor:
    """(tree, state) as (block, state, tree in block)."""
    return nodes.unflatten(0, (_BLOCKS, -1)).mT.contiguous()


class _Term:
    """One forest on one component's rows: a value for each leaf, or for each leaf and action.

    Per-draw quantities are (block, row, draw in block), in float32. A node's value is
    (its sum + shrinkage × its parent's value) / (its weight + shrinkage), and a root's parent is 0.
    """

    def __init__(self, design: Design, component: int, by_action: bool, bootstrap: Tensor) -> None:
        self.rows = design.rows(component)
        self.inputs = design.inputs[self.rows]
        self.weights = design.weights[self.rows].float()
        self.n_arms = design.n_actions if by_action else 1
        self.arms = design.actions[self.rows] * by_action
        self.is_shared, self.holds_level = component == 0, not by_action
        _, self.clusters = np.unique(design.clusters[self.rows], return_inverse=True)
        self.bootstrap = bootstrap[:, self.rows]
        self.fitted: Tensor | None = None
        self.extra: Tensor | float = 0.0
        """Twicing enters the sums unweighted; bootstrapped, its residuals would count as noise twice."""

    def _fit_tree(
        self, rows: Tensor, outputs: Tensor, forest: RandomForest, seed: int
    ) -> DecisionTreeRegressor:
        tree = DecisionTreeRegressor(
            min_samples_leaf=forest.min_samples_leaf * self.n_arms,
            max_features=forest.max_features,
            random_state=seed,
        )
        sample = self.inputs[rows].float(), outputs[rows].double(), self.weights[rows].double()
        with sklearn.config_context(skip_parameter_validation=True):
            return tree.fit(*(values.cpu().numpy() for values in sample), check_input=False)

    def grow(self, targets: Tensor, forest: RandomForest, final: bool, rng: np.random.Generator) -> None:
        """Choose splits on half of the clusters, and leave the other rows to fill the leaves."""
        arms, device = one_hot(self.arms, self.n_arms).float(), targets.device
        outputs = targets[:, None] * arms / arms.mean(0).clamp_min(1e-9).sqrt()
        per_block = forest.trees_per_draw if final else max(2, forest.trees_per_draw // _EARLY_THINNING)
        n_clusters, share = self.clusters.max() + 1, min(0.5, forest.max_samples / len(targets))
        splitting = np.zeros((_BLOCKS * per_block, n_clusters), dtype=bool)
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
        splits = _by_block(torch.as_tensor(splitting, device=device))
        self._index(splits)
        shrinkage, free_level = self._choose_shrinkage(targets, splits, final, rng)
        block = self.block = self.hierarchy.tree_of_node(device) // per_block
        self.shrinkage = shrinkage[block, None, None]
        self.shrinkage[self.hierarchy.roots][free_level[block[self.hierarchy.roots]]] = _NO_SHRINKAGE
        weight = self._sums(self.bootstrap)
        self.inverse_weight = 1 / (weight + self.shrinkage)
        self.inherited = 1 / (1 + weight / self.shrinkage)

    def _index(self, splitting: Tensor) -> None:
        """`bags` lists each row's cells, and `members` each cell's rows, but none that chose splits."""
        leaves = in_spans(
            lambda inputs: _by_block(self.trees.leaves(inputs)),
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
        return self.hierarchy.add_up(sums.unflatten(0, (-1, self.n_arms)))

    def _held_out_losses(self, targets: Tensor, splitting: Tensor) -> Tensor:
        """(row, shrinkage) squared errors of the trees whose leaves the row did not fill."""
        moments = torch.stack([self.weights * targets, self.weights], dim=1)
        sums, sizes = self._sums(moments.repeat(_BLOCKS, 1, 1)).split(1, dim=2)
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

    def _choose_shrinkage(
        self, targets: Tensor, splitting: Tensor, final: bool, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """For each block, the best on its own bootstrap of held-out rows, and whether its roots go free.

        A group's forest that gains little is switched off in most blocks. The others then keep
        the group's level free: a difference too small to detect can still add up over many refits.
        """
        losses = self._held_out_losses(targets, splitting)
        bootstrap = losses.new_tensor(
            rng.exponential(size=(_BLOCKS, self.clusters.max() + 1))[:, self.clusters]
        )
        shrinkage = targets.new_tensor(_SHRINKAGES)[(bootstrap @ losses).argmin(1)] * _UNDERSMOOTHING
        if self.is_shared:
            return shrinkage, torch.full_like(shrinkage, self.holds_level, dtype=torch.bool)
        totals = losses.sum(0) + 1e-30
        alike = (_COST_OF_DIFFERING - len(losses) / 2 * (totals[-1] / totals.min()).log()).sigmoid().item()
        # Until the last growth all blocks agree, or the free one would write its level into the targets.
        merged = min(round(alike * _BLOCKS), _BLOCKS - 1) if final else _BLOCKS * round(alike)
        shrinkage[:merged] = torch.inf
        return shrinkage, shrinkage.isfinite() & (self.holds_level and alike > 0.5)

    def twice(self, twicing: Tensor, residuals: Tensor) -> None:
        """From each (block, draw in block) multiple of the (row,) residuals."""
        sums = self._sums((residuals * self.weights)[:, None].repeat(_BLOCKS, 1, 1))
        self.extra = sums * twicing[self.block, None]

    def fill(self, targets: Tensor) -> Tensor:
        """The old fit is no longer needed, and lends its memory."""
        weighted = torch.mul(targets, self.bootstrap, out=self.fitted)
        own = self._sums(weighted).add_(self.extra).mul_(self.inverse_weight)
        self.values = self.hierarchy.pass_down(own, self.inherited)
        for rows in spans(slice(0, len(self.arms)), weighted[:, 0].numel(), weighted.device):
            weighted[:, rows] = _average(self.bags[:, rows], self.values.flatten(0, 1))
        self.fitted = weighted
        return weighted


def _average(bags: Tensor, values: Tensor) -> Tensor:
    """Of each (block, state) bag of trees."""
    sums = embedding_bag(bags.flatten(0, 1), values, mode="sum")
    return sums.div_(bags.shape[2]).unflatten(0, bags.shape[:2])


class RandomForest(Approximator):
    """Honest scikit-learn forests for g_s and each g_k, joined by backfitting.

    Each component has one forest for what all actions share and one for how they differ. Leaves
    shrink towards their ancestors, and those towards zero, by an amount chosen on held-out rows.
    A draw is a Bayesian bootstrap of the rows over a subset of the trees, not a posterior draw
    under a prior on functions: beyond the data its intervals stay as they are at the edge.

    Args:
        trees_per_draw: Trees that one draw averages; each forest has four times as many.
        min_samples_leaf: Fewest splitting rows in a leaf, per action where leaves tell actions apart.
        max_features: Share of the inputs tried at each split.
        max_samples: Most rows that one tree's splits are chosen on.
    """

    method = "Bayesian bootstrap over subsets of trees"
    takes_float32 = True
    memory_settings = ("trees_per_draw",)

    def __init__(
        self,
        trees_per_draw: int = 16,
        *,
        min_samples_leaf: int = 5,
        max_features: float = 1.0,
        max_samples: int = 4096,
    ) -> None:
        self.trees_per_draw = trees_per_draw
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.max_samples = max_samples

    def memory(self, size: Size) -> float:
        require_counts(trees_per_draw=self.trees_per_draw)
        return 4 * size.rows * (5 * size.draws + 5 * _BLOCKS * self.trees_per_draw)

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        require_counts(
            trees_per_draw=self.trees_per_draw,
            min_samples_leaf=self.min_samples_leaf,
            max_samples=self.max_samples,
        )
        if not isinstance(self.max_features, float) or not 0 < self.max_features <= 1:
            raise ValueError(f"max_features must be a float in (0, 1], not {self.max_features!r}.")
        self._design, self._rng = design, rng
        # The normal noise, mapped to the exponential weights of the Bayesian bootstrap.
        by_cluster = to_blocks(-torch.special.log_ndtr(-design.noise).float(), _BLOCKS).mT.contiguous()
        clusters = torch.as_tensor(design.clusters, device=by_cluster.device)
        bootstrap = by_cluster.index_select(1, clusters).mul_(design.weights[:, None].float())
        self._terms = {
            f"{name}_{component}": _Term(design, component, name == "action", bootstrap)
            for name in _TERMS
            for component in design.components
        }
        self._residuals = torch.empty_like(bootstrap)
        self._trees: dict[str, Trees] = {}
        self._state = {"draws": torch.tensor(design.n_draws, device=design.inputs.device)}
        self._n_draws = design.n_draws

    def _sweep(self, targets: Tensor, regrow: bool = False, final: bool = False) -> Tensor:
        """Refit each forest to what the others leave of the (..., row) targets. Gives the residuals."""
        residuals = self._residuals
        for span in spans(slice(0, residuals.shape[1]), self._n_draws, targets.device):
            standard = (targets[..., span] - self._state["centre"]).div_(self._state["unit"])
            residuals[:, span] = to_blocks(standard.expand(self._n_draws, -1), _BLOCKS).mT
        for term in self._terms.values():
            if term.fitted is not None:
                residuals[:, term.rows].sub_(term.fitted)
        for name, term in self._terms.items():
            partial = residuals[:, term.rows]
            if term.fitted is not None:
                partial.add_(term.fitted)
            if regrow:
                term.grow(partial.mean((0, 2)), self, final, self._rng)
                self._trees[name] = term.trees
            partial.sub_(term.fill(partial))
            self._state[f"{name}_values"] = term.values
        return residuals

    def tune(self, targets: Tensor, final: bool) -> None:
        self._state["centre"], self._state["unit"] = location_and_scale(self._design, targets)
        for term in self._terms.values():
            term.extra = 0.0
        # New splits should chase what the other forests cannot explain, not how far the targets moved.
        for _ in range(_SETTLING_SWEEPS if self._trees else 0):
            self._sweep(targets)
        self._sweep(targets, regrow=True, final=final)
        for _ in range(_SETTLING_SWEEPS):
            residuals = self._sweep(targets).mean((0, 2))
        for term in self._terms.values():
            term.twice(to_blocks(self._design.twicing.float(), _BLOCKS), residuals[term.rows])

    def refit(self, targets: Tensor) -> None:
        self._sweep(targets)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        names = [f"{name}_{component}" for name in _TERMS]
        bags = [_by_block(self._trees[name].leaves(inputs)) for name in names]

        def predict() -> Tensor:
            values = [self._state[f"{name}_values"] for name in names]
            by_state, by_action = (
                _average(bag, value.flatten(1)).unflatten(2, value.shape[1:])
                for bag, value in zip(bags, values, strict=True)
            )
            total = by_action.add_(by_state).permute(0, 3, 2, 1)
            total = total.to(inputs.dtype, memory_format=torch.contiguous_format).mul_(self._state["unit"])
            if component == 0:
                total += self._state["centre"]
            return from_blocks(total, self._n_draws).transpose(1, 2)

        return predict

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def get_state(self) -> dict[str, Tensor]:
        state = dict(self._state)
        for name, trees in self._trees.items():
            state |= {
                f"{name}_feature": trees.feature,
                f"{name}_threshold": trees.threshold,
                f"{name}_left": trees.left,
                f"{name}_levels": trees.left.new_tensor(trees.levels),
            }
        return state

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state = dict(state)
        self._n_draws = int(state["draws"])
        names = [key.removesuffix("_levels") for key in state if key.endswith("_levels")]
        self._trees = {
            name: Trees(
                state[f"{name}_feature"],
                state[f"{name}_threshold"],
                state[f"{name}_left"],
                state[f"{name}_levels"].tolist(),
            )
            for name in names
        }
