"""How a study was run, as far as a model must remember it to read new rows."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._utils.arrays import Codes
from ..errors import DataError
from .columns import listed, pick
from .labels import identities
from .outcome import Outcome, Survival, of_survival
from .times import check_distinct, times


@dataclass(frozen=True)
class Protocol:
    """Mostly arguments of `Transitions.from_frame`, each in one form."""

    episode: tuple[Hashable, ...] = ()
    time: Hashable = None
    date_format: str | None = None
    visit_times: tuple[Any, ...] = ()
    """The planned time of each visit. Without any, a row's visit is its place in its episode."""
    time_unit: float | str | None = None
    lags: tuple[tuple[Hashable, int | str], ...] = ()
    carries: bool = False
    available: Any = None
    """A column, or pairs of an action and its column."""
    weight: tuple[tuple[str, Hashable], ...] = ()
    """Pairs of a kind and its column."""
    reward: Hashable = None
    minimize: bool = False
    terminal: Hashable = None
    subject: Hashable = None
    next_state: tuple[Hashable, ...] = ()
    last_rows: str | None = None
    real: tuple[Hashable, ...] = ()
    missing_rewards: tuple[Any, ...] = ()
    unmeasured: tuple[Hashable, ...] = ()
    """State columns that are blank throughout some steps."""
    time_predicts: tuple[str, ...] | None = None
    """What the visit says that the state does not; None until that is examined."""
    time_kind: str | None = None
    """What the time column holds, as `kind_of` names it; None where `visit_times` are labels to look up."""
    from_entry: bool = False
    """Whether visits are counted from each episode's first row, so that a time alone says nothing."""
    spacing: float | None = None
    """The time between visits, where they are even."""
    window: float = 0.0
    """How far a visit may be from its planned time, as a share of the time to its neighbour."""
    drifts: bool = False
    """Whether each visit is planned from the one before."""
    first_time: float | None = None
    """With `from_entry`: a time up to which a row is surely a first."""
    latest_start: float | None = None
    """With `from_entry`: a time after which no episode begins."""
    starts_late: bool = False
    skips_visits: bool = False
    """Whether any logged episode missed its first visit, and any a later one."""
    doubt: str = ""
    """Why the visits are only a guess, which is not good enough for stages."""
    open_to_history: bool = True
    """Whether the user gave no `lags`, and so left it to a fit to find what the past adds."""
    survival: tuple[Any, ...] = ()
    """The fields of a `Survival`."""
    is_single: bool = False
    """Whether each episode is one decision."""
    is_yes_or_no: bool = False
    """Whether the outcome is 0 or 1, and comes once."""
    rows_set_aside: int = field(default=0, compare=False)
    """Of the table: those with a blank outcome, or beyond the follow-up that counts."""

    @property
    def follow_up(self) -> Survival | None:
        if not self.survival:
            return None
        time, event, until, competing, risk = self.survival
        return Survival(time, event, until, competing=competing, risk=risk)

    def outcome(self, gamma: float, horizon: float = math.inf) -> Outcome:
        """Of values with this discount, over so many steps."""
        name, sign = self.reward or "reward", -1 if self.minimize else 1
        is_whole = self.is_single or gamma == 1
        if (survival := self.follow_up) and is_whole:
            return of_survival(survival)
        if self.is_yes_or_no and is_whole:
            return Outcome(f"{'risk' if self.minimize else 'chance'} of {name}", sign, True)
        if self.is_single:
            return Outcome(f"mean {name}", sign)
        if horizon == 1 or not gamma:
            return Outcome(f"mean {name} after the first decision", sign)
        steps = "" if math.isinf(horizon) else f" over {horizon} decisions"
        return Outcome(
            f"mean total {name}{steps}" + (f", discounted by {gamma:g}" if gamma < 1 else ""), sign
        )

    def describe(self) -> dict[str, str]:
        """What changes the meaning of a value."""
        lines = {"weights": ", ".join(f"{column} ({kind})" for kind, column in self.weight)}
        if self.minimize:
            lines["reward"] = f"−{self.reward}, so a gain is a fall in {self.reward}"
        if survival := self.follow_up:
            lines["reward"] = ("minus the " if survival.risk else "") + of_survival(survival).name
        if self.time_unit not in (None, "step"):
            lines["discount"] = f"per {self.time_unit} of {self.time}"
        return {name: text for name, text in lines.items() if text}


def episode_codes(keys: list[pd.Series]) -> Codes:
    first, *others = map(identities, keys)
    return np.unique(np.c_[first, *others], axis=0, return_inverse=True)[1].ravel() if others else first


class Course(NamedTuple):
    """A frame's rows in episode and time order."""

    order: Codes
    steps: Codes
    """In that order: each row's place in its episode, from 0."""

    @classmethod
    def in_order(cls, episodes: Codes) -> Course:
        rows = np.arange(len(episodes))
        return cls(rows, rows - np.maximum.accumulate(rows * (episodes != np.roll(episodes, 1))))

    @classmethod
    def apart(cls, n_rows: int) -> Course:
        """Each row is the first of an episode."""
        return cls(np.arange(n_rows), np.zeros(n_rows, np.int64))

    @classmethod
    def read(cls, frame: pd.DataFrame, protocol: Protocol, why: str) -> Course:
        needed = [*protocol.episode, protocol.time]
        if not all(name in frame.columns for name in needed):
            raise DataError(f"{why} Give each patient's rows so far, with the columns {listed(needed)}.")
        if not len(frame):
            return cls.apart(0)
        episodes = episode_codes([pick(frame, name) for name in protocol.episode])
        when = times(column := pick(frame, protocol.time), episodes, protocol.date_format)
        order = np.lexsort((when, episodes))
        steps = cls.in_order(episodes[order]).steps
        check_distinct(column.iloc[order], when[order], steps > 0, listed(protocol.episode))
        return cls(order, steps)

    def unsorted(self, values: np.ndarray) -> np.ndarray:
        """From this order to the frame's."""
        return values[self.order.argsort()]
