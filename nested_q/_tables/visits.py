"""Which visit of a known schedule each row is. The rows of a fit and new rows are placed alike."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes, Flags
from ..approximators._coding import STAGE
from ..errors import DataError
from .columns import complete, listed, numbers, pick, refuse
from .labels import find
from .protocol import Course, Protocol
from .times import kind_of, times

ON_TIME, NEAR = 1e-3, 0.3
"""Shares of the time between two visits. The first allows for single precision, the second for a week ± 2."""
_GIVE_STAGE = "give stage= (--stage), counted from 1"


class Placed(NamedTuple):
    visits: Codes
    """From 0. Two rows of an episode share one where the schedule has no room for both."""
    delays: Array
    """From each visit's planned time, as a share of the time to the neighbouring visit."""
    clashes: Flags
    """The rows that are nearest to the same visit as the row before."""


def _positions(protocol: Protocol, when: Array) -> Array:
    """Visits with fractions. The first and the last gap go on beyond the schedule."""
    planned = np.arange(len(protocol.visit_times)) if protocol.time_kind is None else protocol.visit_times
    gaps = np.diff(planned) if len(planned) > 1 else [protocol.spacing or 1]
    before, after = (when - planned[0]).clip(max=0), (when - planned[-1]).clip(0)
    within = np.interp(when, planned, np.arange(len(planned)))
    return within + before / gaps[0] + after / (protocol.spacing or gaps[-1])


def study_times(protocol: Protocol, when: Array, steps: Codes) -> Array:
    """On the clock of `visit_times`. An uneven schedule also shows who entered at its second visit."""
    if not protocol.from_entry:
        return when
    first = np.arange(len(steps)) - steps
    since = when - when[first]
    if protocol.spacing or len(protocol.visit_times) < 3:
        return since
    positions = pd.DataFrame(_positions(protocol, since[:, None] + protocol.visit_times[:2]))
    as_first, as_second = (positions - positions.round()).abs().groupby(first).transform("max").to_numpy().T
    return since + protocol.visit_times[1] * ((as_first > NEAR / 2) & (as_second < as_first / 3))


def _moves(visits: Codes, steps: Codes) -> Codes:
    """From the row before, or from before the first visit."""
    return np.where(steps > 0, np.diff(visits, prepend=0), visits + 1)


def _parted(visits: Codes, positions: Array, steps: Codes) -> Codes:
    """Of two rows at one visit, one that is far from its time takes a free visit next to it."""
    first, delays = np.arange(len(steps)) - steps, positions - visits
    by_episode = pd.DataFrame({"clash": _moves(visits, steps) == 0, "far": abs(positions - steps) > 1 - NEAR})
    has_clash, is_far = by_episode.groupby(first).transform("any").to_numpy().T
    visits = np.where(has_clash & ~is_far, steps, visits)
    moves = _moves(visits, steps)
    visits -= np.roll(moves == 0, -1) & (moves > 1) & (delays < -NEAR)
    moves = _moves(visits, steps)
    return visits + ((moves == 0) & np.roll((steps > 0) & (moves > 1), -1) & (delays > NEAR))


def place(protocol: Protocol, when: Array, steps: Codes) -> Placed:
    """Of rows in episode and time order. Each takes the nearest visit that its neighbours leave free."""
    is_later, first = steps > 0, np.arange(len(steps)) - steps
    if not protocol.visit_times:
        return Placed(steps, np.zeros(len(steps)), np.zeros(len(steps), bool))
    when = study_times(protocol, when, steps)
    positions = _positions(protocol, when)
    if protocol.drifts:
        gaps = np.where(is_later, np.diff(positions, prepend=0), positions)
        moves = gaps.round().clip(0).astype(np.int64)
        visits = moves.cumsum() - (moves.cumsum() - moves)[first]
        return Placed(visits, (gaps - moves).clip(-0.5), is_later & (moves == 0))
    if np.isnan(positions).any():  # A label that the schedule lacks lies somewhere after the row before it.
        known = pd.Series(positions)
        positions = known.fillna(known.groupby(first).ffill() + 0.4).fillna(-0.4).to_numpy()
    last = len(protocol.visit_times) - 1
    visits = positions.round().clip(0, None if protocol.spacing else last + 1).astype(np.int64)
    if (clashes := (_moves(visits, steps) == 0) & (positions <= last)).any():
        visits = _parted(visits, positions, steps)
    if protocol.window:  # The last visit may come very late.
        visits[is_later & (visits > last) & (np.roll(visits, 1) < last)] = last
    # After the last visit, each row is a further one. Where only its order says so, it is not early or late.
    least = steps + pd.Series(np.where(visits >= last, visits - steps, -len(steps))).groupby(first).cummax()
    follows = is_later & (positions > last) & ((least > visits) | (visits > last) & (not protocol.spacing))
    visits = np.where(follows, least, visits)
    return Placed(visits, np.where(follows, 0, (positions - visits).clip(-0.5, 0.5)), clashes)


def clock(column: pd.Series, protocol: Protocol, episodes: Codes) -> Array:
    """The times that `place` takes. A label's is its place among `visit_times`, or NaN."""
    if protocol.time_kind is None:
        of_row, values = pd.factorize(complete(column))
        return np.array([find(value, protocol.visit_times) for value in values.tolist()], float)[of_row]
    if (kind := kind_of(column, protocol.date_format)) != protocol.time_kind:
        raise DataError(f"Column {column.name!r} holds {kind}, but held {protocol.time_kind} in the fit.")
    return times(column, episodes, protocol.date_format)


def _locate(column: pd.Series, protocol: Protocol, steps: Codes) -> tuple[Codes, Flags, Flags]:
    """New rows' visits; the rows that fit none; and the first rows that may have others before them."""
    is_first, first = steps == 0, np.arange(len(steps)) - steps
    if not (protocol.visit_times or protocol.from_entry):
        return steps, steps < 0, steps < 0
    when = clock(column, protocol, first)
    is_sure = np.full(len(steps), not protocol.from_entry)
    if protocol.time_kind == "dates" and not protocol.from_entry:
        # A cohort that begins on other dates has a calendar of its own.
        is_sure = np.isin(when[first], protocol.visit_times)
        when = np.where(is_sure, when, when - when[first] + protocol.visit_times[0])
    visits, delays, _ = place(protocol, when, steps)
    is_off = (np.abs(delays) > max(protocol.window, ON_TIME)) | ~is_first & (visits == np.roll(visits, 1))
    if protocol.visit_times and not protocol.spacing:
        is_off |= is_first & (visits >= len(protocol.visit_times))
    is_off &= not protocol.doubt
    if protocol.first_time is not None:
        is_sure = when <= protocol.first_time
    is_unsure = is_first.all() & (is_off | ~is_sure)
    if protocol.time_kind is None and kind_of(column, protocol.date_format) != "dates":
        is_unsure |= is_off
    if protocol.latest_start is not None:
        is_unsure |= when > protocol.latest_start
    return visits, is_off, is_first & (is_unsure | (protocol.drifts and visits[is_first].all()))


def read_visits(frame: pd.DataFrame, protocol: Protocol, why: str) -> Codes:
    """Of new rows, from their times alone where that is enough."""
    has_own_clock = bool(protocol.visit_times) and not protocol.from_entry
    if has_own_clock and protocol.time not in frame.columns:
        raise DataError(
            f"{why} Say which stage each state is of: add the column {protocol.time!r}, or {_GIVE_STAGE}."
        )
    course, has_episodes = Course.apart(len(frame)), set(protocol.episode) <= set(frame.columns)
    is_enough = has_own_clock and not has_episodes
    if has_own_clock and has_episodes and not (protocol.window or protocol.doubt):
        is_enough = not np.any(_locate(pick(frame, protocol.time), protocol, course.steps)[1:])
    if not is_enough:
        course = Course.read(
            frame, protocol, f"{why} Unless you {_GIVE_STAGE}, it is counted from the first row."
        )
    if not len(frame):
        return course.steps
    column = pick(frame, protocol.time).iloc[course.order]
    visits, is_off, is_unsure = _locate(column, protocol, course.steps)
    shows = has_own_clock and protocol.time_kind in (None, "numbers")
    known = f"The visits are at {listed(protocol.visit_times)}. " if shows else ""
    refuse(column, is_off, "{} is the time of no stage", f"{why} {known}Correct the time, or {_GIVE_STAGE}.")
    advice = f"{why} Give each patient's rows from the first on, or {_GIVE_STAGE}."
    refuse(column, is_unsure, "time {} does not say which visit this is", advice)
    return course.unsorted(visits)


class Need(NamedTuple):
    why: str
    rows: Flags | bool
    """Those of a frame that need the row before them."""


@dataclass(frozen=True)
class History:
    """The course of new rows, which must hold what is needed, unless the patient missed that visit."""

    frame: pd.DataFrame
    protocol: Protocol
    _read: list[tuple[Course, Flags, Flags]] = field(default_factory=list)

    def _course(self, why: str) -> tuple[Course, Flags, Flags]:
        """With the rows that lack the visit before them, and those that may."""
        frame, protocol, is_unsure = self.frame, self.protocol, np.zeros(len(self.frame), bool)
        stages = numbers(complete(pick(frame, STAGE))) if STAGE in frame.columns else None
        if not len(frame) or (stages is not None and (stages == 1).all()):
            return Course.apart(len(frame)), is_unsure, is_unsure
        course = Course.read(frame, protocol, why)
        if stages is None:
            visits, _, is_unsure = _locate(frame[protocol.time].iloc[course.order], protocol, course.steps)
        else:
            visits = stages[course.order].astype(np.int64) - 1
        is_first = course.steps == 0
        # Some patients may miss the first visit, but if all seem to, their first rows were left out.
        is_late = (visits > 0) & (not protocol.starts_late or visits[is_first].all())
        skips = (np.diff(visits, prepend=0) > 1) & (not protocol.skips_visits)
        return course, course.unsorted(np.where(is_first, is_late, skips)), course.unsorted(is_unsure)

    def with_gaps(self) -> tuple[Course, Flags]:
        """With the rows that lack the visit before them, or may."""
        course, lacks, is_unsure = self._course("")
        return course, lacks | is_unsure

    def __call__(self, need: Need) -> Course:
        if not self._read:
            self._read.append(self._course(need.why))
        course, lacks, is_unsure = self._read[0]
        if ((lacks | is_unsure) & need.rows).any():
            column = self.frame[self.protocol.time]
            remedy = f"{need.why} Give its values, or a row for each of the patient's earlier stages too."
            refuse(column, lacks & need.rows, "the visit before time {} has no row", remedy)
            remedy += f" To say that a row is a first visit, add a column {STAGE!r} that holds 1."
            refuse(column, is_unsure & need.rows, "time {} may not be the patient's first visit", remedy)
        return course
