"""Nested random forests."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ._actions import ActionColumn
from ._blocks import from_blocks, spans, to_blocks
from ._cell_noise import CellNoise, by_row
from ._checks import require_counts
from ._forest_term import BLOCKS, ForestTerm, TreeSettings, average, by_block
from ._resampling import bootstrap_weights, device_generator, location_and_scale
from ._trees import Trees, threshold_grids, with_scores
from .base import Approximator, Design, Parameter, Size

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


def _batches(design: Design) -> list[list[int]]:
    """The components, in sets that cover different rows and have one posterior for their shrinkage."""
    groups = [k for k in range(1, design.n_components) if design.counts[k].any()]
    own = [groups] if groups and design.factors[0].is_exchangeable else [[k] for k in groups]
    return [[0], *own] if design.shared else own


class RandomForest(Approximator):
    """Honest scikit-learn forests for g_s and each g_k, joined by backfitting.

    Each component has one forest for what all actions share and one for how they differ, and one for
    the main effects of each action column, if there are several. Trees split on the inputs and on scores:
    sums of the lines, steps and products that a regression on all the rows selects. Leaves shrink towards
    their ancestors, and those towards zero. A draw is a Bayesian bootstrap of the rows over a subset of the
    trees, with its own shrinkage from a posterior on held-out rows, and its own draw of the nodes' prior.
    Noise is pooled over groups and actions. Beyond the data, the intervals stay as they are at the edge.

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
    takes_more_inputs = True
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
        sizes = {name: getattr(self, name) for name in ("trees_per_draw", "min_samples_leaf", "max_samples")}
        require_counts(**sizes)
        if not isinstance(self.max_features, float) or not 0 < self.max_features <= 1:
            raise ValueError(f"max_features must be a float in (0, 1], not {self.max_features!r}.")
        self._design, self._rng, self._n_draws = design, rng, design.n_draws
        grids = threshold_grids(design.inputs.cpu().numpy(), design.subjects)
        self._settings = TreeSettings(**sizes, max_features=self.max_features, grids=grids)
        by_cluster = to_blocks(bootstrap_weights(design.noise).float(), BLOCKS).mT.contiguous()
        clusters = torch.as_tensor(design.clusters, device=by_cluster.device)
        bootstrap = by_cluster.index_select(1, clusters).mul_(design.weights[:, None].float())
        self._batches = [
            {f"{name}_{k}": ForestTerm(design, k, column, bootstrap, name == "state") for k in batch}
            for name, column in _arms(design).items()
            for batch in _batches(design)
        ]
        self._terms = {name: term for batch in self._batches for name, term in batch.items()}
        self._residuals = torch.empty_like(bootstrap)
        self._trees: dict[str, Trees] = {}
        self._state = {"draws": torch.tensor(design.n_draws, device=design.inputs.device)}
        self._state |= {f"{name}_arms": term.arm_of_action for name, term in self._terms.items()}

    def _sweep(self, targets: Tensor, regrow: Callable[[dict], None] | None = None) -> Tensor:
        """Refit each forest to what the others leave of the (..., row) targets. Gives the residuals."""
        residuals = self._residuals
        for span in spans(slice(0, residuals.shape[1]), self._n_draws, targets.device):
            standard = (targets[..., span] - self._state["centre"]).div_(self._state["unit"])
            residuals[:, span] = to_blocks(standard.expand(self._n_draws, -1), BLOCKS).mT
        first, *later = self._terms.values()
        for term in later:
            if term.fitted is not None:
                residuals[:, term.rows].sub_(term.fitted)
        for batch in self._batches:
            for term in batch.values():
                if term.fitted is not None and term is not first:
                    residuals[:, term.rows].add_(term.fitted)
            if regrow:
                regrow(batch)
            for name, term in batch.items():
                residuals[:, term.rows].sub_(term.fill(residuals[:, term.rows]))
                self._state[f"{name}_values"] = term.values
        return residuals

    def _regrow(self, batch: dict[str, ForestTerm], unseen: Tensor, final: bool) -> None:
        evidence = []
        for name, term in batch.items():
            targets = self._residuals[:, term.rows].mean((0, 2))
            evidence.append(term.grow(targets, unseen[term.rows], self._settings, final, self._rng))
            self._trees[name] = term.trees
            self._state |= dict(zip((f"{name}_ramps", f"{name}_slopes"), term.scores, strict=True))
        for name, term in batch.items():
            term.shrink(np.sum(evidence, axis=0), final, self._rng)
            self._state[f"{name}_shrinkage"] = term.shrinkage_by_draw[: self._n_draws]

    def _weigh_groups(self, noise: CellNoise) -> None:
        """Count a noisy group's rows less in g_s, or one wild reward there would move the background."""
        design = self._design
        sizes = design.counts.sum(1)
        variances = (design.counts * noise.pooled).sum(1) / sizes.clip(1) + 1e-30
        usual = variances[0] if sizes[0] else np.median(variances[sizes > 0])
        shares = (_NOISIER * usual / variances).clip(1e-3, 1)
        precisions = None if shares.min() == 1 else by_row(design, shares[:, None]).float()
        for term in self._terms.values():
            if term.is_shared:
                term.weigh(precisions)

    def _perturb(self, residuals: Tensor) -> None:
        """Give each draw its twicing, the noise that the rows do not show, and its draw from the prior."""
        design, noise = self._design, CellNoise.of(self._design, residuals)
        shifts = self._residuals.normal_(generator=device_generator(self._rng, residuals.device))
        shifts.mul_(by_row(design, noise.unseen).sqrt().float()[:, None])
        shifts.addcmul_(to_blocks(design.twicing.float(), BLOCKS)[:, None], residuals[:, None])
        variances = by_row(design, noise.seen + noise.unseen).float()
        for term in self._terms.values():
            term.perturb(shifts[:, term.rows], variances[term.rows], self._rng)

    def tune(self, targets: Tensor, final: bool) -> None:
        if final and not self._trees:
            # In a first growth, what the later forests will explain passes for noise and hides the evidence.
            self.tune(targets, final=False)
        centre, unit = self._state["centre"], self._state["unit"] = location_and_scale(self._design, targets)
        for term in self._terms.values():
            term.shift = 0.0
        # New splits should chase what the other forests cannot explain, not how far the targets moved.
        residuals = (targets - centre) / unit
        for _ in range(_SETTLING_SWEEPS if self._trees else 0):
            residuals = self._sweep(targets).mean((0, 2))
        for term in self._terms.values():
            if term is not (state := self._terms[f"state_{term.component}"]):
                term.hand_over(state)
        noise = CellNoise.of(self._design, residuals)
        self._weigh_groups(noise)
        unseen = by_row(self._design, noise.unseen)
        self._sweep(targets, lambda batch: self._regrow(batch, unseen, final))
        for _ in range(_SETTLING_SWEEPS):
            residuals = self._sweep(targets).mean((0, 2))
        self._perturb(residuals)

    def refit(self, targets: Tensor) -> None:
        self._sweep(targets)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        names = [name for name in self._trees if name.endswith(f"_{component}")]
        if not names:  # A level without rows is a typical one.
            return lambda: inputs.new_zeros(self._n_draws, len(inputs), 1)
        bags = []
        for name in names:
            scores = [self._state[key] for key in (f"{name}_ramps", f"{name}_slopes") if key in self._state]
            columns = with_scores(inputs, *scores) if scores else inputs
            bags.append(by_block(self._trees[name].leaves(columns)))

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

    def bind_rows(self, design: Design) -> Callable[[], Tensor]:
        def fitted() -> Tensor:
            total = torch.zeros_like(self._residuals)
            for term in self._terms.values():
                assert term.fitted is not None
                total[:, term.rows] += term.fitted
            values = from_blocks(total.mT, self._n_draws).to(design.precision)
            return values.mul_(self._state["unit"]).add_(self._state["centre"])

        return fitted

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def parameters(
        self, inputs: Sequence[str], actions: Sequence[object], groups: Sequence[object]
    ) -> dict[str, dict[str, Parameter]]:
        """The rows that a node's parent counts for, in each forest. A file may not hold them."""
        owners, found = ["shared", *groups[1:]], {}
        for name in (name for name in self._trees if f"{name}_shrinkage" in self._state):
            term, _, component = name.rpartition("_")
            found[f"{term}, {owners[int(component)]}"] = (
                self._state[f"{name}_shrinkage"].double().cpu().numpy()
            )
        if not found:
            return {}
        return {"posterior": {"shrinkage": Parameter(np.dstack([*found.values()]), {"forest": [*found]})}}

    def get_state(self) -> dict[str, Tensor]:
        state = dict(self._state)
        for name, trees in self._trees.items():
            state |= {f"{name}_{part}": getattr(trees, part) for part in ("feature", "threshold", "left")}
            state[f"{name}_levels"] = trees.left.new_tensor(trees.levels)
        return state

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state, self._n_draws, self._trees = dict(state), int(state["draws"]), {}
        for name in (key.removesuffix("_levels") for key in state if key.endswith("_levels")):
            feature, threshold, left = (state[f"{name}_{part}"] for part in ("feature", "threshold", "left"))
            self._trees[name] = Trees(feature, threshold, left, state[f"{name}_levels"].tolist())
