"""From a table with one row per decision to the arrays of `Transitions`."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from .._tables.actions import ActionColumn, learn_actions
from .._tables.columns import complete, flags, listed, numbers, pick, pick_each, plain, refuse
from .._tables.groups import Grouping, learn_groups
from .._tables.labels import identities
from .._tables.schema import Schema
from .._tables.spelling import blanked, without_markers
from .._tables.state import StateColumn
from .._tables.times import check_steps, times
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError, DataWarning
from ._suspects import warn_of_far_values, warn_of_groups_apart


def as_list(given: Any) -> list[Any]:
    return list(given) if is_list_like(given) else [given]


@dataclass(frozen=True)
class Roles:
    """The arguments of `Transitions.from_frame`."""

    episode: Any
    time: Hashable
    state: list[Hashable]
    action: Any
    reward: Hashable
    group: Any
    background: Any
    terminal: Hashable | None
    next_state: list[Hashable] | None
    subject: Hashable | None
    categorical: list[Hashable]
    impute: str | None
    missing: Any
    scale_within_groups: list[Hashable]
    date_format: str | None

    def missing_in(self, name: Hashable) -> tuple[Any, ...]:
        """Codes that are given for no column in particular are those of the state and the reward."""
        if isinstance(self.missing, Mapping):
            return plain(tuple(as_list(self.missing.get(name, ()))))
        return plain(tuple(as_list(self.missing))) if name in (*self.state, self.reward) else ()

    def cells(self, frame: pd.DataFrame, name: Hashable) -> pd.Series:
        return without_markers(blanked(pick(frame, name), self.missing_in(name)))

    def group_names(self, frame: pd.DataFrame) -> list[Hashable]:
        return [] if self.group is None else [one.name for one in pick_each(frame, self.group, "group")]

    def check(self, frame: pd.DataFrame) -> None:
        if not self.state:
            raise DataError("The state has no columns. Name at least one, which may be a constant.")
        for name in (*self.state, self.reward):
            pick(frame, name)
        if repeated := [name for name, count in Counter(self.state).items() if count > 1]:
            raise DataError(f"Column {repeated[0]!r} is in the state twice. Name it once.")
        outcomes = {column.name: "action" for column in pick_each(frame, self.action, "action")}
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
        if self.impute not in (None, "median"):
            raise ValueError(f"impute must be None or 'median', not {self.impute!r}.")


def arrays(frame: pd.DataFrame, roles: Roles) -> dict[str, Any]:
    """The fields of `Transitions`."""
    if not len(frame):
        raise DataError("The table has no rows.")
    roles.check(frame)
    keys = pick_each(frame, roles.episode, "episode")
    episodes, key_names = _episodes(keys), listed(key.name for key in keys)
    when = times(pick(frame, roles.time), episodes, roles.date_format)
    order = np.lexsort((when, episodes))
    frame, episodes, when = frame.iloc[order], episodes[order], when[order]
    continues = np.r_[episodes[1:] == episodes[:-1], False]
    check_steps(frame[roles.time], when, continues, key_names, links_rows=roles.next_state is None)

    grouping, groups = _groups(frame, roles)
    subjects = episodes if roles.subject is None else identities(pick(frame, roles.subject))
    levels = ((c.name, own[groups]) for c, own in zip(grouping.columns, grouping.levels.T, strict=True))
    for name, ids in (*levels, (roles.subject, subjects)):
        if name is not None:
            changes = np.r_[False, continues[:-1] & (np.diff(ids) != 0)]
            remedy = f"Correct it, or give each stretch its own id in {key_names}."
            refuse(frame[name], changes, "the value changes to {} within an episode", remedy)
    terminals = np.zeros(len(frame), bool) if roles.terminal is None else flags(pick(frame, roles.terminal))
    if roles.terminal is not None:
        remedy = f"Mark only the last row, or give later rows a new id in {key_names}."
        refuse(
            frame[roles.terminal],
            terminals & continues,
            "the row is terminal but its episode goes on",
            remedy,
        )

    rewards, kept = _rewards(
        roles.cells(frame, roles.reward), ~continues & ~terminals & (roles.next_state is None)
    )
    decisions = [roles.cells(frame, one.name)[kept] for one in pick_each(frame, roles.action, "action")]
    action_labels, actions = learn_actions(decisions)
    columns = _state_columns(frame, roles, terminals, groups, grouping.labels)
    schema = Schema(columns, action_labels, grouping, tuple(map(ActionColumn.learn, decisions)))
    states = schema.parse(frame, groups)
    imputed = np.sum([column.cells(frame[column.name]).isna() for column in columns], axis=0)
    next_states = np.full_like(states, np.nan)
    if roles.next_state is None:
        next_states[continues] = states[1:][continues[:-1]]
    else:
        following = [
            column.cells(frame[name]) for column, name in zip(columns, roles.next_state, strict=True)
        ]
        blanks = np.sum([cells.isna() for cells in following], axis=0)
        known = ~terminals & (continues | (blanks < len(columns)))
        for position, (column, cells) in enumerate(zip(columns, following, strict=True)):
            next_states[known, position] = column.parse(cells[known], groups[known])
        imputed += blanks * known

    # An explicit next state may hold a value that no state does.
    rows = np.flatnonzero(~np.isnan(next_states[:, 0]) & (roles.next_state is not None))
    index = frame.index.append(frame.index[rows])
    for column, now, later in zip(columns, states.T, next_states.T, strict=True):
        if column.levels is None:
            warn_of_far_values(column.name, np.r_[now, later[rows]], index)
    warn_of_far_values(roles.reward, rewards, frame.index[kept], codes_only=True)
    warn_of_groups_apart(schema, states, groups, episodes)
    by_row = {
        "states": states,
        "next_states": next_states,
        "terminals": terminals,
        "groups": groups,
        "episodes": episodes,
        "subjects": subjects,
        "imputed": imputed,
        "index": frame.index,
        "positions": order,
    }
    fields = {"schema": schema, "actions": actions, "rewards": rewards}
    return fields | {name: values[kept] for name, values in by_row.items()}


def _episodes(keys: list[pd.Series]) -> Codes:
    first, *others = map(identities, keys)
    return np.unique(np.c_[first, *others], axis=0, return_inverse=True)[1].ravel() if others else first


def _groups(frame: pd.DataFrame, roles: Roles) -> tuple[Grouping, Codes]:
    if names := roles.group_names(frame):
        return learn_groups([roles.cells(frame, name) for name in names], roles.background)
    if roles.background is not None:
        raise DataError(
            f"The background is {roles.background!r}, but no groups are given. Name the group column."
        )
    return Grouping(), np.zeros(len(frame), dtype=np.int64)


def _rewards(column: pd.Series, is_truncated: Flags) -> tuple[Array, Flags | slice]:
    """Of the rows that are kept, and those rows. A dropout's last row may lack its reward."""
    is_lost = is_truncated & column.isna().to_numpy()
    kept: Flags | slice = slice(None)
    if is_lost.any() and not is_lost.all():
        kept = ~is_lost
        warnings.warn(
            f"Column {column.name!r} is blank in the last row of {is_lost.sum():,} truncated episodes: row "
            f"{listed(column.index[is_lost], 3)}. They count as dropouts: such a row is no decision, and "
            "only gives the row before it its next state. If an episode ended there, give it a reward and "
            "mark it as terminal.",
            DataWarning,
            stacklevel=4,
        )
    remedy = "Fill it in. If the patient dropped out there, end the episode with this row, as not terminal."
    return numbers(complete(column[kept], remedy)), kept


def _state_columns(
    frame: pd.DataFrame, roles: Roles, terminals: Flags, groups: Codes, group_labels: tuple[Any, ...]
) -> tuple[StateColumn, ...]:
    columns = []
    for position, name in enumerate(roles.state):
        also = None if roles.next_state is None else pick(frame, roles.next_state[position])[~terminals]
        is_scaled = name in roles.scale_within_groups
        column = StateColumn(name, missing=roles.missing_in(name), scaled_within_groups=is_scaled)
        column = column.typed(frame[name], also, name in roles.categorical)
        columns.append(column.imputing(frame[name], groups, group_labels) if roles.impute else column)
    return tuple(columns)
