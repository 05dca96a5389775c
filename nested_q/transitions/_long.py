"""From a table with one row per decision to the arrays of `Transitions`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._tables.actions import ActionColumn, learn_actions, with_declared
from .._tables.availability import is_available
from .._tables.columns import flags, listed, numbers, pick, pick_each, plain, refuse
from .._tables.groups import Grouping, learn_groups
from .._tables.labels import identities
from .._tables.protocol import Course, Protocol, episode_codes
from .._tables.schedule import learn_schedule
from .._tables.schema import Schema
from .._tables.times import check_distinct, in_units, times
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError
from . import _weights
from ._codes import likely_codes, refuse_codes
from ._endings import Endings
from ._roles import Roles
from ._states import Reader
from ._suspects import warn_of_groups_apart


def arrays(frame: pd.DataFrame, roles: Roles) -> dict[str, Any]:
    """The fields of `Transitions`."""
    roles.check(frame)
    keys, kinds = pick_each(frame, roles.episode, "episode"), _weights.as_kinds(roles.weight, frame)
    episodes, key_names = episode_codes(keys), listed(key.name for key in keys)
    when = times(pick(frame, roles.time), episodes, roles.date_format)
    order = np.lexsort((when, episodes))
    frame, episodes, when = frame.iloc[order], episodes[order], when[order]
    is_later = np.r_[False, episodes[1:] == episodes[:-1]]
    check_distinct(frame[roles.time], when, is_later, key_names)

    grouping, groups = _groups(frame, roles)
    subjects = episodes if roles.subject is None else identities(pick(frame, roles.subject))
    terminals = np.zeros(len(frame), bool) if roles.terminal is None else flags(pick(frame, roles.terminal))
    levels = {c.name: own[groups] for c, own in zip(grouping.columns, grouping.levels.T, strict=True)}
    _check_episodes(frame, roles, levels | {roles.subject: subjects}, terminals, is_later, key_names)
    if repeats := _weights.repeats(frame, kinds, episodes):
        rows, copies = repeats
        frame = frame.iloc[rows]
        when = when[rows]
        order = order[rows]
        groups = groups[rows]
        terminals = terminals[rows]
        episodes, subjects = (
            episode_codes([pd.Series(x[rows]), pd.Series(copies)]) for x in (episodes, subjects)
        )
    course = Course.in_order(episodes)
    continues = np.roll(course.steps, -1) > 0

    rewards, terminals, kept = Endings(
        roles.cells(frame, roles.reward), terminals, course.steps, when, roles
    ).read()
    outcomes = rewards[kept]
    decisions = [roles.cells(frame, name)[kept] for name in roles.action_names(frame)]
    action_labels, actions = learn_actions(decisions)
    for column in decisions:
        if column.dtype.kind in "iuf" and column.name not in roles.real and roles.actions is None:
            refuse_codes(column, values := numbers(column), likely_codes(values, codes_only=True))
    if roles.actions is not None:
        coded = pd.Series(actions, decisions[0].index, name=decisions[0].name)
        action_labels, actions = with_declared(action_labels, coded, roles.actions)
    elapsed = _elapsed(frame, roles, when, continues)
    available = tuple(roles.available.items()) if isinstance(roles.available, Mapping) else roles.available
    states = Reader(frame, roles, course, terminals, groups, subjects, grouping.labels).read(
        action_labels, available, needs_next_row=elapsed is not None or available is not None
    )
    if available is not None:
        is_offered = is_available(states.columns, action_labels, states.now[kept])[
            range(len(actions)), actions
        ]
        refuse(decisions[0], ~is_offered, "{} was taken, but is not available", "Correct one of them.")
    protocol = Protocol(
        episode=tuple(key.name for key in keys),
        time=roles.time,
        date_format=roles.date_format,
        time_unit=plain(roles.time_unit)
        if isinstance(roles.time_unit, int | float | None)
        else str(roles.time_unit),
        lags=states.lags,
        open_to_history=roles.lags is None,
        carries=roles.impute == "carry",
        available=available,
        weight=kinds,
        reward=roles.reward,
        minimize=bool(roles.minimize),
        terminal=roles.terminal,
        subject=roles.subject,
        next_state=tuple(roles.next_state or ()),
        last_rows=roles.last_rows,
        real=tuple(roles.real),
        missing_rewards=roles.missing_in(roles.reward),
        unmeasured=states.unmeasured,
    )
    protocol, visits = learn_schedule(protocol, frame[roles.time], when, course.steps)
    schema = Schema(
        states.columns, action_labels, grouping, tuple(map(ActionColumn.learn, decisions)), protocol
    )
    warn_of_groups_apart(schema, states.now, groups, episodes)
    by_row = {
        "states": states.now,
        "next_states": states.following,
        "terminals": terminals,
        "groups": groups,
        "episodes": episodes,
        "subjects": subjects,
        "visits": visits,
        "imputed": states.imputed,
        "index": frame.index,
        "positions": order,
        "elapsed": elapsed,
        "times": frame[roles.time].to_numpy(),
    }
    fields = {
        "schema": schema,
        "actions": actions,
        "rewards": 0 - outcomes if roles.minimize else outcomes,
        "weights": _weights.row_weights(frame[kept], kinds, course.steps[kept] > 0, groups[kept])
        if kinds
        else None,
    }
    return fields | {name: values[kept] for name, values in by_row.items() if values is not None}


def _check_episodes(
    frame: pd.DataFrame, roles: Roles, lasting: dict[Any, Codes], terminals: Flags, is_later: Flags, keys: str
) -> None:
    for name, ids in lasting.items():
        if name is not None:
            remedy = f"Correct it, or give each stretch its own id in {keys}."
            changes = is_later & (ids != np.roll(ids, 1))
            refuse(frame[name], changes, "the value changes to {} within an episode", remedy)
    if roles.terminal is not None:
        remedy = f"Mark only the last row, or give later rows a new id in {keys}."
        goes_on = terminals & np.roll(is_later, -1)
        refuse(frame[roles.terminal], goes_on, "the row is terminal but its episode goes on", remedy)


def _elapsed(frame: pd.DataFrame, roles: Roles, when: Array, continues: Flags) -> Array | None:
    """Until the next row. A last row gets the median."""
    if roles.time_unit in (None, "step"):
        return None
    gaps = np.diff(in_units(frame[roles.time], when, roles.time_unit, roles.date_format), append=0)
    return np.where(continues, gaps, np.median(gaps[continues]) if continues.any() else 1.0)


def _groups(frame: pd.DataFrame, roles: Roles) -> tuple[Grouping, Codes]:
    if names := roles.group_names(frame):
        return learn_groups([roles.cells(frame, name) for name in names], roles.background)
    if roles.background is not None:
        raise DataError(
            f"The background is {roles.background!r}, but no groups are given. Name the group column."
        )
    return Grouping(), np.zeros(len(frame), dtype=np.int64)
