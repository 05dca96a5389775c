"""What each column of a table of decisions stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._tables.columns import as_list, pick, pick_each, plain
from .._tables.outcome import Survival
from .._tables.spelling import blanked, without_markers
from ..errors import DataError

MAX_STATE_COLUMNS = 2000
"""Above the common text and image embeddings. A linear fit's memory grows with its square."""


def check_width(n_columns: int, counted: str = "", remedy: str = "") -> None:
    if n_columns > MAX_STATE_COLUMNS:
        raise DataError(
            f"The state has {n_columns:,} columns{counted}; the limit is {MAX_STATE_COLUMNS:,}.{remedy} "
            "Choose fewer columns, or summarize them, for example by principal components."
        )


@dataclass(frozen=True)
class Roles:
    """The arguments of `Transitions.from_frame`."""

    episode: Any
    time: Hashable
    state: list[Hashable]
    action: Any
    reward: Any
    group: Any
    background: Any
    terminal: Hashable | None
    last_rows: str | None
    next_state: list[Hashable] | None
    subject: Hashable | None
    categorical: list[Hashable]
    impute: str | None
    missing: Any
    real: list[Hashable]
    scale_within_groups: list[Hashable]
    date_format: str | None
    time_unit: Any
    lags: Any
    weight: Any
    minimize: bool
    actions: Any
    available: Any

    def missing_in(self, name: Hashable) -> tuple[Any, ...]:
        """Codes that are given for no column in particular are those of the state and the reward."""
        if isinstance(self.missing, Mapping):
            return plain(tuple(as_list(self.missing.get(name, ()))))
        outcome = self.reward.time if isinstance(self.reward, Survival) else self.reward
        return plain(tuple(as_list(self.missing))) if name in (*self.state, outcome) else ()

    def cells(self, frame: pd.DataFrame, name: Hashable) -> pd.Series:
        return without_markers(blanked(pick(frame, name), self.missing_in(name)))

    def action_names(self, frame: pd.DataFrame) -> list[Hashable]:
        return [one.name for one in pick_each(frame, self.action, "action")]

    def group_names(self, frame: pd.DataFrame) -> list[Hashable]:
        return [] if self.group is None else [one.name for one in pick_each(frame, self.group, "group")]

    def check(self, frame: pd.DataFrame) -> None:
        if not self.state:
            raise DataError("The state has no columns. Name at least one, which may be a constant.")
        check_width(len(self.state))
        for name in (*self.state, self.reward, *self.real):
            pick(frame, name)
        if repeated := [name for name, count in Counter(self.state).items() if count > 1]:
            raise DataError(f"Column {repeated[0]!r} is in the state twice. Name it once.")
        outcomes = dict.fromkeys(self.action_names(frame), "action")
        for name, role in (outcomes | {self.reward: "reward"}).items():
            if name in self.state:
                raise DataError(
                    f"Column {name!r} is both the {role} and a state. A state is known before the action."
                )
        if self.next_state is not None and len(self.next_state) != len(self.state):
            raise DataError(
                f"The state has {len(self.state)} columns but the next state {len(self.next_state)}. "
                "Name one for each."
            )
        for option in ("categorical", "scale_within_groups"):
            if strangers := [name for name in getattr(self, option) if name not in self.state]:
                raise DataError(f"Column {strangers[0]!r} is listed under {option} but is not in the state.")
        for name in self.missing if isinstance(self.missing, Mapping) else ():
            if name not in (*self.state, *outcomes, self.reward, *self.group_names(frame)):
                raise DataError(
                    f"missing names {name!r}, which is not a state, action, reward or group column."
                )
        if self.last_rows not in (None, "terminal", "truncated"):
            raise ValueError(f"last_rows must be None, 'terminal' or 'truncated', not {self.last_rows!r}.")
        if self.impute not in (None, "median", "carry"):
            raise ValueError(f"impute must be None, 'median' or 'carry', not {self.impute!r}.")
        if not isinstance(self.minimize, bool | np.bool_):
            raise ValueError(f"minimize must be True or False, not {self.minimize!r}.")
