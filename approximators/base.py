"""The contract between the fitting loop and a function class."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from torch import Tensor

from ._actions import ActionBasis, ActionColumn
from ._blocks import spans, taken
from ._coding import Coding


class Factor(NamedTuple):
    """One of the columns whose levels make up a group."""

    components: NDArray[np.int64]
    """(group,) the component of each group's level; 0 for a background, which has none of its own."""
    is_exchangeable: bool
    """Whether its levels are a sample from one population, and so share their prior scales."""
    name: str = "group"


@dataclass(frozen=True)
class Design:
    """The rows of a nested regression: y = g_0(x, a) + g_k(x, a) for a row of group k >= 1.

    Component 0 is the shared function and covers every row; component k covers group k.
    Rows come sorted by group, then action, so that each (group, action) cell is a slice.
    Where the groups have no background, group 0 has no rows.

    With several `factors` a group is a combination of their levels, and adds up those levels' components.
    Only a class that sets `takes_factors` is given such a design.
    """

    inputs: Tensor
    """(row, input), float64, centred and scaled."""
    actions: Tensor
    """(row,) action codes."""
    counts: NDArray[np.int64]
    """(group, action) rows in each cell; a cell may be empty."""
    weights: Tensor
    """(row,) how much each row counts; 1 for a logged row."""
    clusters: NDArray[np.int64]
    """(row,) codes. The rows of a cluster are dependent, and are resampled together."""
    noise: Tensor
    """(draw, cluster) centred unit noise, held for the whole fit."""
    twicing: Tensor
    """(draw,) bias-correction weights: the multiple of the mean fit's residuals that each draw adds to its
    targets (Tukey's twicing).

    1 undoes the bias of shrinkage to first order, so a spread around 1 carries that bias into the draws.
    """
    shared: bool = True
    """False when the targets are what a frozen shared function left over: then g_0 = 0."""
    bounds: tuple[float, float] | None = None
    """The range that the targets are clipped to, where the user has stated one."""
    precision: torch.dtype = torch.float64
    """Of the targets of `refit` and the inputs of `bind`."""
    action_columns: tuple[ActionColumn, ...] = ()
    """The columns whose levels make up an action. Without any, the actions are unrelated labels."""
    factors: tuple[Factor, ...] = ()
    """By default one, whose background is group 0."""
    horizon: float = 1.0
    """How many times a difference in level adds up, where each refit's targets hold the last one's values."""
    coding: Coding | None = None
    """How the inputs were made from the user's columns, if they were."""
    subjects: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """(row,) codes; by default the clusters. What a class keeps must summarize at least five subjects."""
    effect_size: float | None = None
    """A large effect, in the targets' units, which the default priors follow. None is the targets' spread."""

    def __post_init__(self) -> None:
        if not len(self.subjects):
            object.__setattr__(self, "subjects", self.clusters)
        if not self.factors:
            object.__setattr__(self, "factors", (Factor(np.arange(self.n_groups), False),))

    @cached_property
    def membership(self) -> NDArray[np.bool_]:
        """(group, component) which components add up to each group's function."""
        is_member = np.zeros((self.n_groups, self.n_components), dtype=bool)
        is_member[:, 0] = True
        for factor in self.factors:
            is_member[np.arange(self.n_groups), factor.components] = True
        return is_member

    @cached_property
    def action_basis(self) -> ActionBasis:
        return ActionBasis.of(self.n_actions, self.action_columns)

    def perturbation(self, rows: slice = slice(None)) -> Tensor:
        """(draw, row) the noise of each row's cluster."""
        clusters = torch.as_tensor(self.clusters[rows], device=self.noise.device)
        return self.noise.index_select(1, clusters).to(self.precision)

    @property
    def n_draws(self) -> int:
        return self.noise.shape[0]

    @property
    def n_groups(self) -> int:
        return self.counts.shape[0]

    @property
    def n_components(self) -> int:
        return 1 + max(int(factor.components.max()) for factor in self.factors)

    @property
    def n_actions(self) -> int:
        return self.counts.shape[1]

    @property
    def background_dominates(self) -> bool:
        """Whether it has twice the rows of any other group. It then borrows no noise from them, or one wild
        reward there would widen its intervals."""
        background, *others = self.counts.sum(1)
        return bool(background >= 2 * max(others, default=0))

    @property
    def components(self) -> range:
        """The components to fit."""
        return range(0 if self.shared else 1, self.n_components)

    def rows(self, component: int) -> slice:
        """The rows that a component applies to, where there is one factor."""
        return slice(0, len(self.inputs)) if component == 0 else self.group_rows(component)

    def group_rows(self, group: int) -> slice:
        return slice(int(self.counts[:group].sum()), int(self.counts[: group + 1].sum()))

    def tensor(self, values: object) -> Tensor:
        """Numbers as a tensor with the dtype and device of the inputs."""
        return torch.as_tensor(values, dtype=self.inputs.dtype, device=self.inputs.device)

    def subsample(self, size: int, rng: np.random.Generator) -> tuple[Design, Tensor]:
        """About `size` rows, taken from the largest cells last, and their positions."""
        counts = self.counts.ravel()
        cap = size
        while cap > 1 and np.minimum(counts, cap).sum() > size:
            cap = cap * 9 // 10
        kept = np.minimum(counts, cap)
        starts = np.cumsum(counts) - counts
        rows = np.concatenate(
            [start + rng.permutation(n)[:k] for start, n, k in zip(starts, counts, kept, strict=True)]
        )
        return self.at(rows), torch.as_tensor(rows, device=self.inputs.device)

    def at(self, rows: NDArray[np.int64]) -> Design:
        """Some rows, which keep the order of their cells."""
        index = torch.as_tensor(rows, device=self.inputs.device)
        cells = np.repeat(np.arange(self.counts.size), self.counts.ravel())[rows]
        return replace(
            self,
            inputs=self.inputs[index],
            actions=self.actions[index],
            counts=np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape),
            weights=self.weights[index],
            clusters=self.clusters[rows],
            subjects=self.subjects[rows],
            precision=torch.float64,
        )


class Parameter(NamedTuple):
    """Draws of one named parameter, shaped (chain, draw, *axes), with a label for each position."""

    draws: NDArray[np.float64]
    axes: Mapping[str, Sequence[object]]


class Size(NamedTuple):
    rows: int
    inputs: int
    actions: int
    groups: int
    draws: int
    itemsize: int
    """The bytes of a number in the fit's precision."""


class Approximator(BaseEstimator, ABC):
    """A Bayesian nested regression whose draws can each be refitted to their own targets.

    The constructor only stores settings. The loop calls `prepare` once, `tune` a few times and
    `refit` at every iteration. Whatever makes a draw random is drawn in `prepare` or `tune` and
    then held: noise that is redrawn at each refit averages away over the iterations.
    """

    default_draws: ClassVar[int] = 128
    tunings: ClassVar[int] = 3
    """How many times the loop calls `tune`, at most."""
    method: ClassVar[str] = "posterior draws"
    """How the draws are made; printed beside every interval."""
    takes_float32: ClassVar[bool] = False
    """Whether a large fit may set `Design.precision` to float32."""
    takes_factors: ClassVar[bool] = False
    """Whether it fits a design with several factors."""
    takes_link: ClassVar[bool] = True
    """Whether a yes-or-no outcome is fitted on the logit scale, by reweighted refits."""
    link_margin: ClassVar[float] = 25
    """The link's range is wider than the outcome's by this over the number of subjects. With a handful of
    events it is then nearly straight, or a flexible class would rule out most risks. Set on the rare outcomes
    of benchmarks.generated_intervals, where 8 covered five points less."""
    takes_more_inputs: ClassVar[bool] = False
    """Whether its settings leave the number of inputs open, so that a model of a step may add some."""
    refits_exactly: ClassVar[bool] = False
    """Whether one `refit` solves for its targets, so that a second changes nothing."""
    draws_are_of_one_policy: ClassVar[bool] = False
    """Whether the default backup takes the action with the best mean in every draw."""
    memory_settings: ClassVar[tuple[str, ...]] = ()
    """Those to lower if a fit is too large."""

    @property
    def ignores_background(self) -> bool:
        """Whether its settings make every factor exchangeable, even one that has a background."""
        return False

    def memory(self, size: Size) -> float:
        """The fewest bytes that a fit holds, by which one that is too large is refused before it starts."""
        return 0

    @abstractmethod
    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        """Start afresh on these rows. `rng` is the only source of randomness allowed."""

    def resume(self, design: Design, rng: np.random.Generator) -> None:
        """`prepare` for other rows of the same problem. Override it to keep what `tune` has learned."""
        self.prepare(design, rng)

    def reweigh(self, design: Design, rng: np.random.Generator) -> None:
        """`resume` for the same rows with other weights. A `tune` follows."""
        self.resume(design, rng)

    def tune(self, targets: Tensor, final: bool) -> None:
        """Learn what all draws share (scales, features) from the (row,) mean targets."""

    @abstractmethod
    def refit(self, targets: Tensor) -> None:
        """Fit draw d to row d of the (draw, row) targets.

        A warm-started solver may take one step only, provided that repeated calls converge.
        """

    @abstractmethod
    def predict(self, inputs: Tensor, component: int) -> Tensor:
        """One component at the (state, input) inputs, as (draw, state, action)."""

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        """`predict` for fixed inputs, valid until the next `tune`. Override it to cache features."""
        return lambda: self.predict(inputs, component)

    def bind_rows(self, design: Design) -> Callable[[], Tensor]:
        """Like `bind`, for the (draw, row) fitted values of the prepared design. Override it to save time."""
        return bind_any_rows(self, design)

    def response(self, total: Tensor) -> Tensor:
        """From the (draw, ...) sum of the components to the targets' own scale."""
        return total

    def linear_response(self, total: Tensor) -> Tensor:
        """`response`, linearized about the draws' mean. The recursion takes this, since a curved one would
        bend a draw's deviation further at every step."""
        return total

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        """From inputs to the (state, action) mean of `predict`, up to the draws' Monte Carlo error.

        Rollouts call it at every step, so override it where there is a shortcut.
        """
        return lambda inputs: self.predict(inputs, component).mean(0)

    @abstractmethod
    def get_state(self) -> dict[str, Tensor]:
        """Everything that `predict` needs beyond the settings."""

    @abstractmethod
    def set_state(self, state: dict[str, Tensor]) -> None:
        """Take over a state from `get_state`, possibly on another device."""

    def snapshot(self) -> Approximator:
        """A copy that only predicts. It frees the training rows, and is the model that a file holds."""
        copy = clone(self)
        copy.set_state({name: value.clone() for name, value in self.get_state().items()})
        return copy

    def draw_prior(self, targets: Tensor) -> None:
        """After `prepare`, make `predict` give draws from the prior. The (row,) targets set its units."""
        raise ValueError(f"{type(self).__name__} has no prior to draw from.")

    def describe(self) -> dict[str, dict[str, str]]:
        """What `print(model)` shows of the terms and priors, by heading, from the settings alone."""
        return {}

    def cautions(self) -> list[str]:
        """What went wrong in the last `tune`, each with its remedy. A fit gives them as warnings."""
        return []

    def parameters(
        self, inputs: Sequence[str], actions: Sequence[object], groups: Sequence[object]
    ) -> dict[str, dict[str, Parameter]]:
        """Interpretable parameters by ArviZ group, under the given labels. Most classes have none."""
        return {}


def bind_any_rows(approximator: Approximator, design: Design) -> Callable[[], Tensor]:
    """`bind_rows` for any design, from the predictions of all actions."""
    groups, parts = np.arange(design.n_groups).repeat(design.counts.sum(1)), []
    for component in design.components:
        members = torch.as_tensor(design.membership[groups, component], device=design.inputs.device)
        members = members.nonzero()[:, 0]
        for span in spans(slice(0, len(members)), design.n_draws * design.n_actions, members.device):
            if len(rows := members[span]):
                parts.append((rows, approximator.bind(design.inputs[rows].to(design.precision), component)))

    def fitted() -> Tensor:
        total = design.inputs.new_zeros(design.n_draws, len(groups), dtype=design.precision)
        for rows, predict in parts:
            total[:, rows] += taken(predict(), design.actions[rows])
        return total

    return fitted
