"""Treatment regimes that a user names, and those that a trial embeds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd

from .._fqi.constraints import Conditions
from .._tables.availability import is_available
from .._tables.columns import complete, listed
from .._tables.labels import codes, is_one_label, label_array, one_each
from .._tables.state import StateColumn
from .._utils.arrays import Array, Codes
from ..approximators._coding import STAGE
from ..errors import DataError
from ..transitions import Transitions
from ..transitions._episodes import steps_of
from ..transitions._stages import unstaged, with_stages
from ..transitions._transitions import take

_NAMED, _KEPT = "(regime)", "(regime, if ruled out)"
_NEVER_LEFT = 30
"""Next rows. If all of so many keep an action, it is a treatment that cannot be stopped. Set by hand."""
MOST_EMBEDDED, MOST_STAGES = 16, 3
_FEWEST_ROWS = 5


@dataclass(frozen=True)
class Regime:
    """A rule that is stated and not learned. It goes wherever a policy does.

    Where its action is not `available`, the patient stays on their last one, or else gets an available one
    at random. A treatment that nobody in the log ever stops is kept once it is started.

    Args:
        rule: An action's label, to take always. Or a function from a frame to a label for each row. Or a list
            of rules as `NFQI(forbid=...)` has them, such as [("treat", ("cd4", "<", 350)), ("wait",)], of
            which the first that holds and is available decides.

    A function's frame has each patient's rows in order, under the table's names: the episode (numbered
    anew), the time, the groups, the state with any `lags`, and the action before as in `dose_lag1`, which is
    blank at first. It may read a patient's earlier rows, as `groupby(...).cummin()` does, but no later.
    """

    rule: Any

    def __call__(self, *_: Any) -> Array:
        raise TypeError("A Regime reads whole episodes. Give it to assess, evaluate or analyze.")

    def _by_rules(self, data: Transitions) -> Codes:
        data, named = with_stages(data), np.full(len(data), -1)
        rules = self.rule if isinstance(self.rule, list) else [(self.rule,)]
        available, holds = (
            _available(data),
            Conditions(rules, data.schema, "the regime")(data.states, data.groups),
        )
        for only_available in (True, False):
            for action, is_met in holds:
                named[(named < 0) & is_met & (available[:, action] | (not only_available))] = action
        if (named < 0).any():
            raise DataError(
                f"None of the regime's rules holds at row {listed(data.index[named < 0], 1)}. End them with "
                "one that has no condition, as in ('wait',)."
            )
        return named

    def _by_function(self, data: Transitions) -> Codes:
        frame, labels = as_frame(data), data.action_labels
        try:
            given = self.rule(frame.copy())
        except (KeyError, AttributeError) as error:
            raise DataError(
                f"The regime failed with {error!r}. Its frame has {listed(frame.columns, 30)}."
            ) from error
        if not is_one_label(given, labels) and isinstance(given, pd.Series) and given.dtype == bool:
            given = given if isinstance(labels[0], bool) else given.astype(int)
        column = complete(
            one_each(given, frame.index, "regime", list(labels)), "Give an action for every row."
        )
        return codes(column, labels).astype(np.int64)

    def _named(self, data: Transitions) -> Codes:
        if not callable(self.rule):
            return self._by_rules(data)
        named, steps = self._by_function(data), steps_of(data)
        for last in {0, steps.max() // 2} - {steps.max()}:
            if not np.array_equal(self._by_function(take(data, steps <= last)), named[steps <= last]):
                raise DataError(
                    "The regime's action changes when later visits are left out, so it reads the future, or "
                    "other patients, or is random. Use each patient's rows so far, as cummin() does."
                )
        return named

    def _choices(self, data: Transitions) -> Array:
        """(row, 2) the action that it names, and the one before or −1."""
        named, before = self._named(data), np.where(data.starts, -1, np.roll(data.actions, 1))
        is_kept = np.isin(before, lasting_actions(data))
        return np.c_[np.where(is_kept, before, named), before].astype(float)

    def recalling(self, data: Transitions) -> Transitions:
        """Whole episodes, with its choices as their first columns, so that any part still has those."""
        if data.schema.columns[0].name == _NAMED:
            return data
        following = np.roll(choices := self._choices(data), -1, 0)
        is_new = data.usable & ~data.terminals
        is_new &= np.roll(data.starts, -1) | (data.next_states != np.roll(data.states, -1, 0)).any(1)
        if is_new.any():
            ahead, places = _at_next_states(data)
            following[places >= 0] = self._choices(ahead)[places[places >= 0]]
        columns = (StateColumn(_NAMED), StateColumn(_KEPT), *data.schema.columns)
        return replace(
            data,
            schema=replace(data.schema, columns=columns),
            states=np.c_[choices, data.states],
            next_states=np.c_[following + 0 * data.next_states[:, :1], data.next_states],
        )

    def probabilities(self, data: Transitions) -> Array:
        """(row, action)"""
        data = self.recalling(data)
        chances = _available(data).astype(float)
        for choice in data.states[:, 1::-1].T:
            is_chosen = choice[:, None] == np.arange(chances.shape[1])
            chances = np.where((is_chosen & _available(data)).any(1, keepdims=True), is_chosen, chances)
        return chances / chances.sum(1, keepdims=True)

    def changes(self, data: Transitions) -> list[str]:
        """Where it does other than it says."""
        named, (chosen, _) = self._named(data), self._choices(data).T
        rows, available, labels, notes = (
            np.arange(len(data)),
            _available(data),
            label_array(data.action_labels),
            [],
        )
        if (is_kept := (chosen != named) & available[rows, named]).any():
            notes.append(
                f"Nobody in the log stops {listed(labels[np.unique(chosen[is_kept]).astype(int)])}, so the "
                "regime keeps it once it is started. To state that yourself, give available= (--available)."
            )
        if (is_open := ~available[rows, named] & (available.sum(1) > 1)).any():
            notes.append(
                f"The regime's action is not available in {is_open.sum():,} rows that offer several "
                "others. There it keeps the last action, or else takes any. Add a rule for those rows."
            )
        return notes


def _available(data: Transitions) -> np.ndarray:
    return is_available(data.schema.columns, data.action_labels, data.states)


def lasting_actions(data: Transitions) -> Codes:
    """Those that some patients change to, and none ever leaves."""
    before, after, n = (
        np.roll(data.actions, 1)[~data.starts],
        data.actions[~data.starts],
        len(data.action_labels),
    )
    stays, leaves, joins = (
        np.bincount(own, minlength=n) for own in (before, before[before != after], after[before != after])
    )
    return np.flatnonzero((stays >= _NEVER_LEFT) & (leaves == 0) & ((joins > 0) | (before == after).all()))


def as_frame(data: Transitions) -> pd.DataFrame:
    data, index = unstaged(data), pd.RangeIndex(len(data))
    schema, protocol = data.schema, data.schema.protocol
    frame = pd.DataFrame(dict.fromkeys(protocol.episode, data.episodes), index)
    if protocol.time is not None:
        frame[protocol.time] = data.times
    for place, column in enumerate(schema.grouping.columns):
        if column.name is not None:
            frame[column.name] = label_array(column.levels)[schema.grouping.levels[data.groups, place]]
    for place, decision in enumerate(schema.action_columns):
        labels = [label[place] if len(schema.action_columns) > 1 else label for label in schema.actions]
        frame[f"{decision.name}_lag1"] = pd.Series(label_array(labels)[np.roll(data.actions, 1)]).mask(
            data.starts
        )
    for name, values in schema.decode(data.states, index).items():
        frame[name] = values
    return frame


def _at_next_states(data: Transitions) -> tuple[Transitions, Codes]:
    """Each episode's first state and then its next states, with each row's place among those or −1."""
    goes_on = data.usable & ~data.terminals
    rows = np.r_[np.flatnonzero(data.starts), np.flatnonzero(goes_on)]
    is_next = np.arange(len(rows)) >= data.starts.sum()
    order = np.lexsort((is_next, rows))
    rows, is_next = rows[order], is_next[order]
    has_row = is_next & ~np.roll(data.starts, -1)[rows]
    ahead, places = take(data, rows + has_row), np.full(len(data), -1)
    places[goes_on] = np.flatnonzero(is_next)
    states = np.where(is_next[:, None], data.next_states[rows], data.states[rows])
    times, is_beyond = ahead.times, is_next & ~has_row
    if data.times is not None and times is not None and times.dtype.kind in "iuf" and not data.starts.all():
        times = times + is_beyond * np.median(np.diff(data.times)[~data.starts[1:]])
    return replace(ahead, states=states, visits=ahead.visits + is_beyond, times=times), places


def _courses(data: Transitions, rows: np.ndarray, stage: int) -> Iterator[list[list[int]]]:
    """The actions of this stage and of each later one, for the episodes that these rows are of."""
    if not (own := rows & (data.visits == stage)).any():
        yield []
        return
    offered = _available(data) & (
        np.bincount(data.actions[own], minlength=len(data.action_labels)) >= _FEWEST_ROWS
    )
    patterns = [np.flatnonzero(one).tolist() for one in np.unique(offered[own], axis=0) if one.sum() > 1]
    forced = np.flatnonzero(offered[own][offered[own].sum(1) == 1].any(0)).tolist()
    for chosen in dict.fromkeys(tuple(dict.fromkeys(one)) for one in product(*patterns)):
        follows = np.isin(data.actions, chosen) | (offered.sum(1) == 1)
        kept = np.isin(data.episodes, data.episodes[own & follows])
        yield from ([list(chosen or forced[:1]), *later] for later in _courses(data, kept, stage + 1))


def embedded(data: Transitions) -> dict[str, Regime]:
    """Each course of treatment that a short study offers, by name; none where they are too many."""
    if data.visits.max() >= MOST_STAGES:
        return {}
    courses = list(islice(_courses(data, np.ones(len(data), bool), 0), MOST_EMBEDDED + 1))
    labels, found = data.action_labels, {}
    for course in filter(all, courses if len(courses) <= MOST_EMBEDDED else ()):
        rules: list[Any] = [
            (labels[a], (STAGE, "==", stage)) for stage, own in enumerate(course, 1) for a in own
        ]
        name = ", then ".join(
            " or ".join(data.schema.action_name(labels[action]) for action in own) for own in course
        )
        found[name] = Regime([*rules, (labels[course[-1][0]],)])
    return found
