"""From a censored time to an event, to the stretch of follow-up that each decision opens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._tables.columns import complete, flags, listed, numbers, pick, pick_each, refuse
from .._tables.labels import find
from .._tables.outcome import Survival
from .._tables.protocol import episode_codes
from .._tables.spelling import blanked, without_markers
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError
from ._codes import likely_codes, refuse_codes
from ._roles import Roles

REWARD, TERMINAL = "(survival)", "(follow-up ends)"
NEXT_VISIT, CENSORED, EVENT, COMPETING, SURVIVED = range(5)
"""How a stretch ends."""


class Stretches(NamedTuple):
    """Each (row,), in the table's order."""

    start: Array
    stop: Array
    ending: Codes

    def at(self, rows: Any) -> Stretches:
        return Stretches(*(part[rows] for part in self))


def _flagged(frame: pd.DataFrame, event: Any) -> pd.Series:
    """1, 0 or a blank."""
    name, code = next(iter(event.items())) if isinstance(event, Mapping) else (event, None)
    column = without_markers(pick(frame, name))
    known, values = column.dropna(), np.full(len(column), np.nan)
    if not isinstance(event, Mapping):
        values[column.notna()] = flags(known)
    elif (place := find(code, labels := known.unique().tolist())) is None:
        raise DataError(f"Column {name!r} never has the code {code!r}. It has {listed(labels)}.")
    else:
        values[column.notna()] = known == labels[place]
    return pd.Series(values, frame.index, name=name)


def _of_episode(column: pd.Series, episodes: Codes, is_last: Flags, earlier: Any, remedy: str) -> Array:
    """The last row's value, for sorted rows. The others repeat it, are blank, or hold what `earlier` has."""
    values = column.to_numpy()
    given = pd.Series(values).groupby(episodes).transform("last").to_numpy()
    complete(pd.Series(given, column.index, name=column.name)[is_last], "Fill it in, or remove the patient.")
    is_sound = (
        (values == given) | np.isnan(values) | (~is_last & np.isclose(values, earlier, rtol=1e-9, atol=0))
    )
    refuse(column, ~is_sound, "{} disagrees with the patient's last row", remedy)
    return given


def stretches(frame: pd.DataFrame, roles: Roles, survival: Survival) -> Stretches:
    episodes = episode_codes(pick_each(frame, roles.episode, "episode"))
    visits = numbers(complete(pick(frame, roles.time)))
    order = np.lexsort((visits, episodes))
    frame, episodes, start = frame.iloc[order], episodes[order], visits[order]
    is_last = np.r_[episodes[1:] != episodes[:-1], True]
    if is_last.all():
        start = 0 * start  # The time of a single decision is only a label.
    units = f"Count the visits from the first decision, at 0, in the units of {survival.time!r}."
    refuse(frame[roles.time], np.roll(is_last, 1) & (start != 0), "the first visit is at {}", units)

    cells = without_markers(blanked(pick(frame, survival.time), roles.missing_in(survival.time)))
    stops, following = pd.Series(numbers(cells), frame.index, name=survival.time), np.roll(start, -1)
    refuse(stops, stops < 0, "the time is {}", "Count it from the first decision.")
    if survival.time not in roles.real:
        refuse_codes(stops, stops.to_numpy(), likely_codes(stops.to_numpy(), codes_only=True))
    gaps = "Give the end of follow-up in every row, or start and stop times that leave no gap."
    end = _of_episode(stops, episodes, is_last, following, gaps)
    refuse(frame[roles.time], start > end, "the visit at {} is after the end of follow-up", units)
    kinds = np.full(len(frame), CENSORED)
    for kind, event in ((COMPETING, survival.competing), (EVENT, survival.event)):
        if event is not None:
            remedy = "Follow-up ends at the first event, so leave out the rows after it."
            kinds[_of_episode(_flagged(frame, event), episodes, is_last, 0, remedy) > 0] = kind

    until, stop = survival.until, np.where(is_last, end, following)
    if end.max() < until and (kinds[end == end.max()] == CENSORED).any():
        raise DataError(
            f"until={until:g}, but follow-up ends at {end.max():g} in {survival.time!r}. The table says "
            "nothing of later times. Lower it."
        )
    ending = np.where(is_last, kinds, NEXT_VISIT)
    ending[(stop > until) | ((stop == until) & (ending <= CENSORED))] = SURVIVED
    # A visit at `until` itself opens no stretch, but an event there belongs to the one before.
    is_instant = is_last & (start == until) & (end == until) & (kinds != CENSORED)
    ending[np.roll(is_instant, -1)] = kinds[is_instant]
    if not (ending[start < until] == EVENT).any():
        raise DataError(
            f"No patient has the event by {until:g}, so there is nothing to learn. Check `event`."
        )
    return Stretches(start, stop.clip(max=until), ending).at(order.argsort())


def returns(survival: Survival, start: Any, stop: Any, ending: Any) -> Array:
    """What a stretch adds to the outcome, where it ends so."""
    if survival.risk:
        return 0 - 1.0 * (ending == EVENT) + 0 * stop
    return np.where(ending == COMPETING, survival.until, stop) - start


def as_rewards(frame: pd.DataFrame, roles: Roles, found: Stretches) -> tuple[pd.DataFrame, Roles]:
    """The table and roles of an ordinary study. Time left matters, so a visit's time joins the state."""
    survival = roles.reward
    for name in ("terminal", "last_rows", "next_state", "minimize"):
        if getattr(roles, name):
            raise ValueError(f"Survival says how each episode ends, and what is better. Leave out {name}.")
    if roles.time_unit not in (None, "step") or (
        isinstance(roles.weight, Mapping) and "censoring" in roles.weight
    ):
        raise ValueError(
            "Survival is not discounted, and models its own censoring. Leave out time_unit and such weights."
        )
    events = (one for one in (survival.event, survival.competing) if one is not None)
    for name in (survival.time, *(next(iter(one)) if isinstance(one, Mapping) else one for one in events)):
        if name in roles.state:
            raise DataError(
                f"Column {name!r} is both the outcome and a state. A state is known before the action."
            )
    frame = frame.assign(**{REWARD: returns(survival, *found), TERMINAL: found.ending > CENSORED})
    state = [*roles.state, *([roles.time] if found.start.any() and roles.time not in roles.state else [])]
    missing = roles.missing
    missing = (
        {name: codes for name, codes in missing.items() if name != survival.time}
        if isinstance(missing, Mapping)
        else dict.fromkeys(roles.state, missing)
    )
    own: dict[str, Any] = {
        "reward": REWARD,
        "terminal": TERMINAL,
        "last_rows": "truncated",
        "real": [*roles.real, REWARD],
    }
    return frame, replace(roles, **own, state=state, missing=missing, time_unit="step")
