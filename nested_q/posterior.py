"""Joint draws of Q, and everything derived from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ._arviz import export
from ._columns import listed
from .approximators.base import Parameter
from .errors import DataError

Array = NDArray[np.float64]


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


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {level!r}.")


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

    def __repr__(self) -> str:
        table = self.summary()
        return f"{len(self.draws)} draws; {table.attrs['interval']}\n{table}"


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Draws):
    """Draws of Q shaped (draw, state, action), joint over states and actions."""

    actions: NDArray[Any]
    """The user's labels, sorted."""
    allowed: NDArray[np.bool_]
    """(state, action): False where an action may not be recommended."""

    def _eligible(self, values: Array) -> Array:
        return np.where(self.allowed, values, -np.inf)

    @property
    def prob_best(self) -> Array:
        """(state, action) share of the draws in which each action is best; exact ties split a draw."""
        eligible = self._eligible(self.draws)
        best = eligible == eligible.max(2, keepdims=True)
        return (best / best.sum(2, keepdims=True)).mean(0)

    def _position(self, action: Any) -> int:
        known = self.actions.tolist()
        if action not in known:
            raise DataError(f"There is no action {action!r}. Use one of {listed(known)}.")
        return known.index(action)

    def contrast(self, action: Any, baseline: Any) -> Draws:
        """Q(action) − Q(baseline) at each state, draw by draw."""
        difference = self.draws[:, :, self._position(action)] - self.draws[:, :, self._position(baseline)]
        return Draws(difference, self.index, self.method)

    def recommend(
        self, rule: str = "mean", *, level: float = 0.9, seed: int | np.random.Generator | None = None
    ) -> NDArray[Any]:
        """A label for each state; see `NFQI.predict` for the rules."""
        if rule == "mean":
            score = self.mean
        elif rule == "lcb":
            score = self.interval(level)[0]
        elif rule == "thompson":
            n_draws, n_states = self.draws.shape[:2]
            score = self.draws[
                np.random.default_rng(seed).integers(n_draws, size=n_states), np.arange(n_states)
            ]
        else:
            raise ValueError(f"rule must be 'mean', 'lcb' or 'thompson', not {rule!r}.")
        return self.actions[self._eligible(score).argmax(1)]

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """One line per state and action. `attrs["interval"]` says what the interval is."""
        keys = {
            "row": self.index.to_flat_index().repeat(len(self.actions)),
            "action": np.tile(self.actions, len(self.index)),
        }
        return self._table(level, keys, {"prob_best": self.prob_best})

    def to_arviz(self) -> Any:
        """The draws as the variable `Q` of one chain, with dimensions `state` and `action`."""
        axes = {"state": list(self.index.to_flat_index()), "action": self.actions.tolist()}
        return export({"posterior": {"Q": Parameter(self.draws[None], axes)}}, {"method": self.method})
