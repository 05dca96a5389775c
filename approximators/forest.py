"""Nested random forests."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ._actions import ActionColumn
from ._blocks import from_blocks, spans, to_blocks
from ._checks import require_counts
from ._forest_term import BLOCKS, ForestTerm, TreeSettings, average, by_block
from ._resampling import bootstrap_weights, location_and_scale
from ._trees import Trees
from .base import Approximator, Design, Size

_SETTLING_SWEEPS = 3
"""Of backfitting, before and after trees are grown. Set by hand."""
_NOISIER = 2.0
"""The ratio of a group's residual variance to the background's above which its rows count less in g_s."""


def _arms(design: Design) -> dict[str, ActionColumn]:
    """What the leaves of each of a component's forests tell apart."""
    columns, actions = design.action_columns, np.arange(design.n_actions)
    main_effects = {f"column{n}": one for n, one in enumerate(columns) if 1 < one.n_levels < len(actions)}
    each = next((one for one in columns if one.n_levels == len(actions)), ActionColumn(actions, False))
    return {"state": ActionColumn(0 * actions, False), **main_effects, "action": each}


class RandomForest(Approximator):
    """Honest scikit-learn forests for g_s and each g_k, joined by backfitting.

    Each component has one forest for what all actions share and one for how they differ, and one for
    the main effects of each action column, if there are several. Leaves
    shrink towards their ancestors, and those towards zero, by an amount chosen on held-out rows.
    A draw is a Bayesian bootstrap of the rows over a subset of the trees, not a posterior draw
    under a prior on functions: beyond the data its intervals stay as they are at the edge.

    Args:
        trees_per_draw: Trees that one draw averages; each forest has four times as many.
        min_samples_leaf: Fewest splitting rows in a leaf, per action where leaves tell actions apart.
        max_features: Share of the inputs tried at each split.
        max_samples: Most rows that one tree's splits are chosen on.

    References:
        Honest trees: Wager and Athey (2018), Estimation and inference of heterogeneous treatment effects
        using random forests, JASA 113.
        Shrinkage along a tree: Hastie and Pregibon (1990), Shrinking trees, AT&T Bell Laboratories.
        Backfitting: Buja, Hastie and Tibshirani (1989), Linear smoothers and additive models, Annals of
        Statistics 17(2).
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
        return 4 * size.rows * (5 * size.draws + 5 * BLOCKS * self.trees_per_draw)

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        require_counts(
            trees_per_draw=self.trees_per_draw,
            min_samples_leaf=self.min_samples_leaf,
            max_samples=self.max_samples,
        )
        if not isinstance(self.max_features, float) or not 0 < self.max_features <= 1:
            raise ValueError(f"max_features must be a float in (0, 1], not {self.max_features!r}.")
        self._design, self._rng = design, rng
        by_cluster = to_blocks(bootstrap_weights(design.noise).float(), BLOCKS).mT.contiguous()
        clusters = torch.as_tensor(design.clusters, device=by_cluster.device)
        bootstrap = by_cluster.index_select(1, clusters).mul_(design.weights[:, None].float())
        self._terms = {
            f"{name}_{component}": ForestTerm(design, component, column, bootstrap, name == "state")
            for name, column in _arms(design).items()
            for component in design.components
        }
        self._residuals = torch.empty_like(bootstrap)
        self._trees: dict[str, Trees] = {}
        self._state = {"draws": torch.tensor(design.n_draws, device=design.inputs.device)}
        self._state |= {f"{name}_arms": term.arm_of_action for name, term in self._terms.items()}
        self._n_draws = design.n_draws

    def _sweep(self, targets: Tensor, regrow: bool = False, final: bool = False) -> Tensor:
        """Refit each forest to what the others leave of the (..., row) targets. Gives the residuals."""
        residuals = self._residuals
        for span in spans(slice(0, residuals.shape[1]), self._n_draws, targets.device):
            standard = (targets[..., span] - self._state["centre"]).div_(self._state["unit"])
            residuals[:, span] = to_blocks(standard.expand(self._n_draws, -1), BLOCKS).mT
        first, *later = self._terms.values()
        for term in later:
            if term.fitted is not None:
                residuals[:, term.rows].sub_(term.fitted)
        for name, term in self._terms.items():
            partial = residuals[:, term.rows]
            if term.fitted is not None and term is not first:
                partial.add_(term.fitted)
            if regrow:
                settings = TreeSettings(
                    self.trees_per_draw, self.min_samples_leaf, self.max_features, self.max_samples
                )
                term.grow(partial.mean((0, 2)), settings, final, self._rng)
                self._trees[name] = term.trees
            partial.sub_(term.fill(partial))
            self._state[f"{name}_values"] = term.values
        return residuals

    def _weigh_groups(self, residuals: Tensor) -> None:
        """Count a noisy group's rows less in g_s, or one wild reward there would move the background."""
        design = self._design
        if not design.shared or design.counts[0].sum() < 2:
            return
        groups = [residuals[design.group_rows(group)] for group in range(design.n_components)]
        variances = np.array([own.var(correction=0).item() if len(own) else 0 for own in groups]) + 1e-30
        shares = (_NOISIER * variances[0] / variances).clip(1e-3, 1)
        precisions = None if shares.min() == 1 else design.tensor(shares.repeat(design.counts.sum(1))).float()
        for term in self._terms.values():
            if term.is_shared:
                term.weigh(precisions)

    def tune(self, targets: Tensor, final: bool) -> None:
        self._state["centre"], self._state["unit"] = location_and_scale(self._design, targets)
        for term in self._terms.values():
            term.bias_correction = 0.0
        # New splits should chase what the other forests cannot explain, not how far the targets moved.
        residuals = targets
        for _ in range(_SETTLING_SWEEPS if self._trees else 0):
            residuals = self._sweep(targets).mean((0, 2))
        self._weigh_groups(residuals)
        self._sweep(targets, regrow=True, final=final)
        for _ in range(_SETTLING_SWEEPS):
            residuals = self._sweep(targets).mean((0, 2))
        for term in self._terms.values():
            term.correct_bias(to_blocks(self._design.twicing.float(), BLOCKS), residuals[term.rows])

    def refit(self, targets: Tensor) -> None:
        self._sweep(targets)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        names = [name for name in self._trees if name.endswith(f"_{component}")]
        bags = [by_block(self._trees[name].leaves(inputs)) for name in names]

        def predict() -> Tensor:
            values = [self._state[f"{name}_values"] for name in names]
            by_state, *main_effects, by_action = (
                average(bag, value.flatten(1)).unflatten(2, value.shape[1:])
                for bag, value in zip(bags, values, strict=True)
            )
            for name, effects in zip(names[1:-1], main_effects, strict=True):
                by_action.add_(effects.index_select(2, self._state[f"{name}_arms"]))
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
