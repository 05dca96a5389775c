"""Joint draws of Q, and everything derived from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from .._fqi.constraints import require_an_action
from .._tables.columns import complete, flags, listed
from .._tables.frames import aligned, as_pandas
from .._tables.labels import codes, find, one_each, position_of
from .._utils.arrays import Array, Codes, Flags
from .._utils.html import captioned
from ..approximators._checks import check_level, require_choice
from ..approximators.base import Parameter
from ..errors import DataError
from ._arviz import export

RULES = ("mean", "lcb", "thompson", "keep")


class Interval(tuple[Array, Array]):
    """(lower, upper), which also says what kind of interval it is."""

    level: float
    method: str
    pointwise: bool

    @property
    def description(self) -> str:
        kind = "pointwise" if self.pointwise else "simultaneous"
        return f"{100 * self.level:g}% {kind} intervals: {self.method}"

    def __repr__(self) -> str:
        return f"{self.description}\n{super().__repr__()}"


@dataclass(frozen=True, eq=False, repr=False)
class Draws:
    """Draws of one number per state, such as a contrast between two actions."""

    draws: Array
    """Draws along the first axis; the same draw means the same function at every state."""
    index: pd.Index
    """A label for each state."""
    method: str

    @property
    def mean(self) -> Array:
        return self.draws.mean(0)

    @property
    def sd(self) -> Array:
        return self.draws.std(0, ddof=1)

    @property
    def prob_positive(self) -> Array:
        return (self.draws > 0).mean(0)

    def interval(self, level: float = 0.9, *, simultaneous: bool = False) -> Interval:
        """Equal-tailed credible intervals, or a band that holds all the values at once."""
        check_level(level)
        # Weibull positions hold the stated probability however few draws there are.
        lower, upper = np.quantile(self.draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull")
        if simultaneous and lower.size:
            reach = self._band_multiple(level) * self.sd
            lower, upper = np.minimum(lower, self.mean - reach), np.maximum(upper, self.mean + reach)
        interval = Interval((lower, upper))
        interval.level, interval.method, interval.pointwise = level, self.method, not simultaneous
        return interval

    def _band_multiple(self, level: float) -> float:
        """The quantile of each draw's largest standardized distance from the other draws."""
        n, sd = len(self.draws), self.sd
        if n * (1 - level) < level:
            raise ValueError(f"{n} draws are too few for a {level:.1%} band. Fit with more draws.")
        distances = np.abs(self.draws - self.mean) / np.where(sd > 0, sd, np.inf)
        largest = np.quantile(distances.reshape(n, -1).max(1), level, method="weibull")
        # A draw pulls the mean and the spread towards itself; the truth does not.
        return float(largest * n / (n - 1) * np.sqrt((n - 2) / max(n - 1 - largest**2 * n / (n - 1), 1e-3)))

    def _table(self, level: float, keys: dict[str, Any], extra: dict[str, Array]) -> pd.DataFrame:
        lower, upper = interval = self.interval(level)
        values = {"mean": self.mean, "sd": self.sd, "lower": lower, "upper": upper, **extra}
        table = pd.DataFrame(keys | {name: column.ravel() for name, column in values.items()})
        table.attrs["interval"] = interval.description
        return table

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """One line per state. `attrs["interval"]` says what the interval is."""
        return self._table(level, {"row": self.index.to_flat_index()}, {"prob_positive": self.prob_positive})

    def _shown(self) -> tuple[str, pd.DataFrame]:
        table = self.summary()
        return f"{len(self.draws)} draws; {table.attrs['interval']}", table

    def __repr__(self) -> str:
        return "\n".join(map(str, self._shown()))

    def _repr_html_(self) -> str:
        return captioned(*self._shown())


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Draws):
    """Draws of Q shaped (draw, state, action), joint over states and actions."""

    actions: NDArray[Any]
    """The user's labels, sorted."""
    allowed: Flags
    """(state, action): False where an action may not be recommended."""
    usual_care: Array | None = None
    """(state, action) the probabilities with which usual care takes each."""

    def _eligible(self, values: Array) -> Array:
        require_an_action(self.allowed, self.index)
        return np.where(self.allowed, values, -np.inf)

    def restrict(self, allowed: ArrayLike) -> Posterior:
        """The same draws, choosing only among `allowed`: booleans shaped (state, action) or (action,).

        A frame is matched by index and action label, and a series by label. This restricts the present
        choice; for a restriction that also holds in the future, see `NFQI(forbid=...)`.
        """
        allowed = as_pandas(allowed)
        if isinstance(allowed, pd.DataFrame):
            table = aligned(allowed, self.index, "allowed")
            allowed = np.column_stack([flags(table.iloc[:, place]) for place in self._places(table.columns)])
        elif isinstance(allowed, pd.Series) and not allowed.index.equals(pd.RangeIndex(len(allowed))):
            allowed = flags(allowed.iloc[self._places(allowed.index)])
        mask = np.asarray(allowed)
        if mask.dtype != bool or mask.shape not in (self.allowed.shape, self.allowed.shape[1:]):
            raise DataError(
                f"allowed must hold booleans shaped {self.allowed.shape}, for the actions "
                f"{listed(self.actions)}; got {mask.dtype} shaped {mask.shape}."
            )
        return replace(self, allowed=self.allowed & mask)

    def _places(self, labels: pd.Index) -> list[int]:
        """Of each action among the labels."""
        known = self.actions.tolist()
        named = [find(label, known) for label in labels.tolist()]
        if wrong := [action for code, action in enumerate(known) if named.count(code) != 1]:
            raise DataError(f"allowed must name action {listed(wrong)} once; it names {listed(labels)}.")
        return [named.index(code) for code in range(len(known))]

    @property
    def prob_best(self) -> Array:
        """(state, action) share of the draws in which each action is best; exact ties split a draw."""
        eligible = self._eligible(self.draws)
        best = eligible == eligible.max(2, keepdims=True)
        return (best / best.sum(2, keepdims=True)).mean(0)

    def _of(self, chosen: Codes) -> Array:
        """(draw, state, 1) draws of one chosen action in each state."""
        return np.take_along_axis(self.draws, chosen[None, :, None], axis=2)

    def plausible(self, level: float = 0.9) -> Flags:
        """(state, action): the allowed actions that are not worse than the best with probability `level`.

        The best is the one with the highest posterior mean, and is always among them.
        """
        check_level(level)
        best = self._of(self._eligible(self.mean).argmax(1))
        return self.allowed & ((best > self.draws).mean(0) < level)

    def contrast(self, action: Any, baseline: Any) -> Draws:
        """Q(action) − Q(baseline) at each state, draw by draw."""
        own, other = (
            self.draws[:, :, position_of(label, self.actions, "action")] for label in (action, baseline)
        )
        return Draws(own - other, self.index, self.method)

    def _baseline(self, usual: Any) -> Array:
        """(state, action) the probabilities of what is done where a cautious rule changes nothing."""
        if usual is not None:
            column = one_each(usual, self.index, "usual", self.actions.tolist())
            kept = codes(complete(column, "Name the usual action."), self.actions.tolist())
            return np.eye(len(self.actions))[kept.astype(np.int64)]
        if self.usual_care is None:
            raise ValueError(
                "These draws have no model of usual care, which a file of format 1 lacks. Fit the model "
                "again, or name the usual action with rule='keep'."
            )
        return self.usual_care

    def _sure_gains(self, baseline: Array, level: float) -> Flags:
        """(state, action): the allowed actions that beat the baseline with probability `level`."""
        check_level(level)
        usual = np.einsum("dsa,sa->ds", self.draws, baseline)
        return self.allowed & ((self.draws > usual[:, :, None]).mean(0) >= level)

    def defers(self, level: float = 0.9) -> Flags:
        """For each state, whether the rule "lcb" leaves the decision to usual care."""
        return self._sure_gains(self._baseline(None), level).sum(1) == 0

    def probabilities(self, rule: str = "mean", *, level: float = 0.9, usual: Any = None) -> Array:
        """(state, action) the chance that `recommend` gives each action."""
        require_choice("rule", rule, RULES)
        if (rule == "keep") != (usual is not None):
            raise ValueError("rule='keep' needs the usual action as usual=, and no other rule takes one.")
        if rule == "thompson":
            return self.prob_best
        one_hot, means = np.eye(len(self.actions)), self._eligible(self.mean)
        if rule == "mean":
            return one_hot[means.argmax(1)]
        is_sure = self._sure_gains(baseline := self._baseline(usual), level)
        total = (baseline := baseline * self.allowed).sum(1, keepdims=True)
        # Where the usual action is ruled out, there is nothing to keep to.
        is_sure |= self.allowed & (total == 0)
        departures = one_hot[np.where(is_sure, means, -np.inf).argmax(1)]
        return np.where(is_sure.any(1, keepdims=True), departures, baseline / total.clip(1e-300))

    def recommend(
        self,
        rule: str = "mean",
        *,
        level: float = 0.9,
        usual: Any = None,
        seed: int | np.random.Generator | None = None,
    ) -> NDArray[Any]:
        """An allowed action's label for each state.

        Args:
            rule: "mean" takes the highest posterior mean. "lcb" takes that among the actions that beat usual
                care with probability `level`, and so whose gain has a positive lower credible bound. Where
                there is none it `defers`, and the label is drawn as usual care would choose. "keep" does the
                same against the `usual` action, and keeps that. "thompson" draws each action with its
                probability of being best.
            usual: One label, or one per state.
        """
        reached = self.probabilities(rule, level=level, usual=usual).cumsum(1)
        uniform = np.random.default_rng(seed).random((len(reached), 1))
        return self.actions[(reached > uniform * reached[:, -1:]).argmax(1)]

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """One line per state and action. `attrs["interval"]` says what the interval is."""
        keys = {
            "row": self.index.to_flat_index().repeat(len(self.actions)),
            "action": np.tile(self.actions, len(self.index)),
        }
        # A state where nothing is allowed still has a Q to show.
        stuck = ~self.allowed.any(1, keepdims=True)
        prob_best = np.where(stuck, np.nan, replace(self, allowed=self.allowed | stuck).prob_best)
        return self._table(level, keys, {"prob_best": prob_best})

    def to_arviz(self) -> Any:
        """The draws as the variable `Q` of one chain, with dimensions `state` and `action`."""
        axes = {"state": list(self.index.to_flat_index()), "action": self.actions.tolist()}
        return export({"posterior": {"Q": Parameter(self.draws[None], axes)}}, {"method": self.method})
