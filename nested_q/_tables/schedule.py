"""A study's schedule of visits, as its table shows it.

A few readings of the times are tried: on the table's own clock or since each episode's first row, and as
windows around planned times or as multiples of a usual gap. Where none fits, the times are irregular, and a
row's visit is its place in its episode. The shares below were set on simulated studies of each kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes, Flags
from .columns import plain
from .protocol import Protocol
from .times import kind_of, warn_of_missed_visits, warn_of_uneven_gaps
from .visits import NEAR, ON_TIME, Placed, clock, place, study_times

_LEAST_SUBJECTS = 5
"""Behind any time that a model's file keeps."""
_MOST_VISIT_TIMES = 100
"""Later visits are placed by the spacing, or else by their order."""
_LEAST_ATTENDED = 0.1
"""A time at which a smaller share of the patients come is no planned visit."""


@dataclass(frozen=True)
class _Rows:
    when: Array
    steps: Codes
    subjects: Codes

    @cached_property
    def is_later(self) -> Flags:
        return self.steps > 0

    @cached_property
    def is_last(self) -> Flags:
        return ~np.roll(self.is_later, -1)

    @cached_property
    def usual_gap(self) -> float:
        """The mean of those near the median, which missed visits pull upwards."""
        gaps = np.diff(self.when)[self.is_later[1:]]
        return float(gaps[np.round(gaps / np.quantile(gaps, 0.5, method="lower")) == 1].mean())

    def typical(self, when: Array, rows: Codes) -> float | None:
        """The time of these rows that is no one patient's: what most of them share, or else their mean."""
        own = when[rows]
        shared = rows[own == np.quantile(own, 0.5, method="lower")] if len(rows) else rows
        for some in (shared, rows) if 2 * len(shared) > len(rows) else (rows,):
            # A count from 0 or 1 says nothing of anyone.
            is_count = some is shared and when[some[0]] in (0, 1)
            if is_count or len(pd.unique(self.subjects[some])) >= _LEAST_SUBJECTS:
                return float(when[some[0]] if some is shared else own.mean())
        return None


@dataclass(frozen=True)
class _Reading:
    protocol: Protocol
    rows: _Rows

    def changed(self, **fields: Any) -> _Reading:
        return _Reading(replace(self.protocol, **fields), self.rows)

    @cached_property
    def placed(self) -> Placed:
        return place(self.protocol, self.rows.when, self.rows.steps)

    @cached_property
    def moves(self) -> Codes:
        """From each row to the next of its episode."""
        return np.diff(self.placed.visits)[self.rows.is_later[1:]]

    @cached_property
    def misfits(self) -> Array:
        return np.abs(self.placed.delays[self.rows.is_later])

    @cached_property
    def attendance(self) -> float:
        """How often the next visit is kept. It counts as always, where a good few patients keep them all."""
        is_last = self.rows.is_last
        is_full = self.rows.steps[is_last] >= np.quantile(self.placed.visits[is_last], 0.95)
        return 1.0 if is_full.sum() >= max(_LEAST_SUBJECTS, 0.05 * len(is_full)) else (self.moves <= 1).mean()

    @property
    def numbers_visits(self) -> bool:
        """Whether the column counts or names the visits, and so leaves no doubt."""
        protocol = self.protocol
        counts = protocol.visit_times[0] == protocol.spacing == 1 or protocol.time_kind == "categories"
        return counts and not (protocol.from_entry or protocol.window)

    @property
    def fits(self) -> bool:
        (visits, delays, clashes), rows, drifts = self.placed, self.rows, self.protocol.drifts
        if drifts and (np.abs(delays[~rows.is_later]) <= NEAR).mean() < 0.85:
            return False
        # Windows may be wide, if many rows show that they do not overlap.
        are_apart = not drifts and clashes.sum() + 1 <= 0.02 * len(self.moves)
        if (self.misfits <= NEAR).mean() < 0.85 and not are_apart:
            return False
        if not (skips := self.moves > 1).any():
            return True
        # A missed visit doubles a gap, unlike the long gaps among irregular ones.
        gaps = self.moves + (delays[1:] if drifts else np.diff(delays))[rows.is_later[1:]]
        # Two times that no patient has both of are one visit, which comes early or late.
        reached = visits[rows.is_later]
        unlinked = np.setdiff1d(reached[skips], reached[~skips])
        passing = np.sort(reached - self.moves).searchsorted(unlinked) - np.sort(reached).searchsorted(
            unlinked
        )
        has_fixed_length = not np.ptp(rows.steps[rows.is_last]) and np.ptp(visits[rows.is_last]) > 1
        return bool(
            np.median(gaps[skips]) > 1.7
            and np.sum(passing >= min(_LEAST_SUBJECTS, rows.is_last.sum() / 2)) <= 0.02 * visits.max()
            and not has_fixed_length
            and self.attendance > (0.4 if self.misfits.max() <= NEAR else 0.6)
        )

    @property
    def doubt(self) -> str:
        if extra := np.sum(self.moves == 0):
            return f"the planned visits leave no room for {extra:,} of the rows"
        if self.attendance <= 0.6 and not self.numbers_visits:
            return "about half of the gaps are long, and may be missed visits or irregular ones"
        if self.protocol.drifts and (self.moves > 1).any() and (self.misfits > 0.4).mean() > 0.002:
            return "some gaps are midway between a late visit and a missed one"
        return self.protocol.doubt


def _spacing(planned: Sequence[float]) -> float | None:
    """Months count as even."""
    gaps = np.diff(planned)
    return float(gaps.mean()) if len(gaps) and np.abs(gaps / gaps.mean() - 1).max() < NEAR / 2 else None


def _rough_times(when: Array, rows: _Rows) -> list[float]:
    """A visit's window lasts until patients begin to come back for the next."""
    before, after = np.where(rows.is_later, np.roll(when, 1), -np.inf), np.roll(when, -1)
    early = rows.steps < _MOST_VISIT_TIMES
    now, before, after, is_last = when[early], before[early], after[early], rows.is_last[early]
    start = now.min()
    rough: list[float] = []
    while start < np.inf and len(rough) < _MOST_VISIT_TIMES:
        own = np.flatnonzero((before < start) & (start <= now))
        returns = after[own[~is_last[own]]]
        start = np.quantile(returns, _LEAST_ATTENDED, method="lower") if len(returns) else np.inf
        rough.append(np.quantile(now[own][now[own] < start], 0.5, method="lower"))
    return rough


def _windows(protocol: Protocol, rows: _Rows) -> _Reading:
    """From rough times to those of the rows that are nearest to each, a few times over."""
    rough = _rough_times(study_times(protocol, rows.when, rows.steps), rows)
    reading = _Reading(replace(protocol, visit_times=tuple(rough), spacing=_spacing(rough), window=0.5), rows)
    for _ in range(3):
        rough, when = list(reading.protocol.visit_times), study_times(reading.protocol, rows.when, rows.steps)
        members = pd.Series(when).groupby(reading.placed.visits).indices
        planned = [rows.typical(when, members.get(visit, rows.steps[:0])) for visit in range(len(rough))]
        # From a thinly attended visit on, an even schedule needs only its spacing.
        thin = [*planned, None].index(None)
        spacing = _spacing(rough[: thin + 2]) if len(rough) > 1 else reading.protocol.spacing
        kept = sorted({one for one in planned[: thin if thin and spacing else None] if one is not None})
        if len(kept) > 1:
            spacing = _spacing(kept)
        elif not spacing:
            spacing = rows.usual_gap
        if (kept, spacing) == (rough, reading.protocol.spacing):
            break
        reading = reading.changed(visit_times=tuple(kept), spacing=spacing)
        if not kept:
            break
    return reading.changed(visit_times=tuple(map(float, reading.protocol.visit_times)))


def _on_one_clock(protocol: Protocol, rows: _Rows) -> _Reading | None:
    if not (planned := (windows := _windows(protocol, rows)).protocol.visit_times):
        return None
    drifting = windows.changed(visit_times=planned[:1], spacing=rows.usual_gap, drifts=True)
    if not windows.fits:
        return drifting if drifting.fits else None
    for window in (0.0, NEAR):
        narrow = windows.changed(window=window)
        if np.abs(narrow.placed.delays).max() <= max(window, ON_TIME):
            return narrow if narrow.fits else windows
    is_tighter = drifting.misfits.mean() < 0.8 * windows.misfits.mean()
    return drifting if is_tighter and (drifting.moves != windows.moves).any() and drifting.fits else windows


def _best_reading(protocol: Protocol, rows: _Rows) -> _Reading | None:
    """A late start is a missed first visit on the study's own clock, and means nothing on a running one."""
    own, is_dated = _on_one_clock(replace(protocol, from_entry=False), rows), protocol.time_kind == "dates"
    if own and is_dated and own.protocol.window:
        own = None
    first = np.flatnonzero(~rows.is_later)
    if not is_dated and not np.ptp(rows.when[first]) and rows.typical(rows.when, first) is not None:
        return own
    since_entry = _on_one_clock(protocol, rows)
    if not own or (since_entry and own.misfits.mean() > 1.2 * since_entry.misfits.mean() + ON_TIME):
        return since_entry
    starts, ends = own.placed.visits[first], own.placed.visits[rows.is_last]
    if not (is_late := starts > 0).any():
        return own
    if (starts <= 1).mean() < 0.5 or is_late.all():
        return since_entry
    usual_end, last_end = np.quantile(ends[~is_late], [0.95, 1])
    if (ends[is_late] > usual_end).mean() > 0.25 or np.sum(ends > last_end) >= _LEAST_SUBJECTS:
        return since_entry
    has_planned_end = (ends == np.median(ends)).mean() > 0.5 and not is_dated
    if is_late.mean() < 0.4 or has_planned_end or own.numbers_visits or not own.protocol.spacing:
        return own
    doubt = f"{is_late.mean():.0%} of the episodes start late, and may have missed visits or entered later"
    return (since_entry or own).changed(doubt=doubt)


def _with_entry(protocol: Protocol, rows: _Rows) -> Protocol:
    """Where all episodes begin at about one time, a much later row cannot be a first."""
    first = np.flatnonzero(~rows.is_later)
    starts, usual = rows.when[first], rows.typical(rows.when, first)
    if usual is None or protocol.time_kind == "dates":
        return protocol
    if np.ptp(starts) > (rows.when[rows.is_last] - starts).mean() / 2:
        return protocol
    slack = np.ceil((starts.max() - usual) / rows.usual_gap + 0.5) * rows.usual_gap if np.ptp(starts) else 0
    return replace(
        protocol, first_time=usual if usual <= starts.min() else None, latest_start=float(usual + slack)
    )


def learn_schedule(
    protocol: Protocol, column: pd.Series, when: Array, steps: Codes, subjects: Codes | None = None
) -> tuple[Protocol, Codes]:
    """The protocol with what places a new row in the study, and each row's visit, counted from 0.

    The rows are in episode and time order, and `when` is what `times` made of the column.
    """
    rows = _Rows(when, steps, (steps == 0).cumsum() if subjects is None else subjects)
    kind = kind_of(column, protocol.date_format)
    if not rows.is_later.any():
        only = None if np.ptp(when) or kind != "numbers" else rows.typical(when, np.arange(len(when)))
        return protocol if only is None else replace(protocol, visit_times=(only,)), steps
    protocol = replace(protocol, time_kind=kind, from_entry=True)
    numbers_rows = np.array_equal(np.sort(when), when.min() + np.arange(len(when)))
    reading = None if numbers_rows and rows.is_last.sum() > 1 else _best_reading(protocol, rows)
    if reading and not (reading.doubt and protocol.time_unit == "step"):
        protocol = replace(reading.protocol, doubt=reading.doubt)
    if protocol.from_entry:
        protocol = _with_entry(protocol, rows)
    elif kind == "categories" and not (protocol.window or protocol.doubt):
        labels = tuple(map(plain, column.cat.categories[np.array(protocol.visit_times, int)]))
        if all(isinstance(one, int | float | str) for one in labels):
            protocol = replace(protocol, visit_times=labels, time_kind=None, spacing=None)
            when = clock(column, protocol, steps)
    visits = place(protocol, when, steps).visits
    skips = rows.is_later & (np.diff(visits, prepend=0) > 1)
    if protocol.time_unit is None and not protocol.visit_times and not numbers_rows:
        warn_of_uneven_gaps(column, rows.when, rows.is_later)
    elif protocol.time_unit is None and not protocol.next_state and kind != "categories":
        warn_of_missed_visits(column, skips)
    starts_late = bool(visits[~rows.is_later].any())
    return replace(protocol, starts_late=starts_late, skips_visits=bool(skips.any())), visits
