"""Which last rows end their episodes, and which were cut off or lost their outcome."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from .._tables.columns import listed, numbers, refuse
from .._utils.arrays import Array, Codes, Flags
from .._utils.messages import outside
from ..errors import DataError, DataWarning
from ._codes import likely_codes_in_rewards, refuse_codes
from ._roles import Roles

# All set by hand, so that the simulators' cut-off logs and heavy-tailed rewards stay truncated.
_APART = 0.1
"""A reward is unlike others if it is this share of their range from the nearest."""
_CHANCE = 1e-4
_STEEPEST_TREND = 3
"""In ranges of the earlier rewards. A larger last jump is an outcome, even after other jumps."""
_STRAYS = 0.25
"""The share of outcomes that may equal a step's reward by coincidence."""
_MOST_LOST = 2 / 3
"""Of the rows. A log of two steps loses half."""
_FEWEST_EPISODES = 20
_FEWEST_EVENTS = 5
_SAY_WHICH = (
    "Mark each row that ends its episode in a terminal column, and leave a dropout's last reward blank; "
    "or give last_rows='terminal' or 'truncated' (--last-rows) for all of them."
)


def _gaps(values: Array, others: Array) -> Array:
    """From each value to the nearest of the others, in units of their range."""
    known = np.unique(others)
    above = known.searchsorted(values)
    gaps = np.abs(known.take([above - 1, above], mode="clip") - values).min(0)
    return gaps / max(known[-1] - known[0], 1e-12 * np.abs(values).max(), 1e-100)


def _stand_apart(values: Array, others: Array) -> bool:
    """Whether chance, even with tails as heavy as Cauchy's, would not put the odd rewards on these rows."""
    if not len(values) or not len(others):
        return False
    if not others.any():
        return bool(values.any())
    # The range of a few rewards says little.
    gaps = np.sort(_gaps(values, others).clip(max=len(others)))[::-1]
    # The chance that a reward so far out is one of `values`, and not one of the others.
    chances = len(values) / (len(values) + len(others) * (1 + gaps[gaps > _APART]))
    return bool((np.arange(1, len(chances) + 1) * np.log(chances) < np.log(_CHANCE)).any())


@dataclass(frozen=True)
class Endings:
    """Of rows in episode and time order."""

    column: pd.Series
    """The rewards, with NaN for all that means missing."""
    marked: Flags
    """By the terminal column."""
    steps: Codes
    when: Array
    roles: Roles

    @cached_property
    def _is_last(self) -> Flags:
        return np.roll(self.steps, -1) == 0

    @cached_property
    def _given(self) -> Array:
        return numbers(self.column)

    @cached_property
    def _is_only_at_ends(self) -> bool:
        """Whether every earlier row is blank. One value among blanks is a flag, whose blanks mean "no"."""
        earlier, last = self._given[~self._is_last], self._given[self._is_last]
        is_flag = np.isnan(last).any() and len(np.unique(last[~np.isnan(last)])) < 2
        return bool(len(earlier) and np.isnan(earlier).all() and not is_flag)

    @cached_property
    def _is_early(self) -> Flags:
        """Before the visit at which the longest episodes stop, but for a few that outlast the plan."""
        elapsed = self.when - self.when[np.arange(len(self.steps)) - self.steps]
        by_steps, by_time = (
            lengths < np.quantile(lengths[self._is_last & ~self.marked], 0.9, method="lower")
            for lengths in (self.steps, elapsed)
        )
        return by_steps & by_time

    def read(self) -> tuple[Array, Flags, Flags]:
        """The rewards, the terminal rows, and the rows that are decisions with a known reward."""
        if self.roles.reward not in self.roles.real:
            refuse_codes(self.column, self._given, likely_codes_in_rewards(self._given, self._is_last))
        rewards = np.where(~self._is_last & self._is_only_at_ends, 0.0, self._given)
        kept = self._kept(np.isnan(rewards))
        self._refuse_repeated_outcome(rewards)
        is_open = self._is_last & kept & ~self.marked
        if self.roles.last_rows is not None or not is_open.any():
            return rewards, self.marked | is_open & (self.roles.last_rows == "terminal"), kept
        if self._carry_outcomes(rewards, is_open):
            ends = is_open
        else:
            ends = is_open & self._beside_marked_events(rewards, self.marked & kept)
            self._refuse_losing_most_rows(is_open)
        is_plain = self._is_only_at_ends or rewards[ends].all() or not self._is_early[ends].any()
        if ends.any() and (self.roles.terminal is not None or rewards[~self._is_last].any() or not is_plain):
            warnings.warn(
                f"Column {self.column.name!r} holds an outcome in the last row of {ends.sum():,} episodes "
                "that are not marked as terminal. They count as terminal, since that outcome would be lost. "
                "To confirm or undo this, give last_rows='terminal' or 'truncated' (--last-rows).",
                DataWarning,
                stacklevel=outside(),
            )
        return rewards, self.marked | ends, kept

    def _kept(self, is_blank: Flags) -> Flags:
        """A blank last row is censored, unless that would hide that its episode had ended."""

        def at_its_step(rows: Flags) -> Flags:
            return np.bincount(self.steps, rows)[self.steps] > 0

        # A column that marks every last row does not tell an end from a dropout.
        only_dropouts_stop = self.marked[self._is_last].all() & ~at_its_step(self.marked & ~is_blank)
        is_lost = is_blank & np.where(
            self.marked,
            ~at_its_step(~self.marked) | only_dropouts_stop,
            self._is_last & (self.roles.next_state is None),
        )
        remedy = (
            "Fill it in. If the patient dropped out there, end the episode with this row, as not terminal."
        )
        refuse(self.column, is_blank & (~is_lost | is_lost.all()), "the value is missing", remedy)
        if is_lost.any():
            warnings.warn(
                f"Column {self.column.name!r} is blank in the last row of {is_lost.sum():,} truncated "
                f"episodes: row {listed(self.column.index[is_lost], 3)}. They count as dropouts: such a row "
                "is left out, and only gives any row before it its next state. If a blank stands for an "
                "outcome, such as death, give that a reward and mark the row as terminal.",
                DataWarning,
                stacklevel=outside(),
            )
        return ~is_lost

    def _carry_outcomes(self, rewards: Array, is_open: Flags) -> bool:
        if self._is_last.all():
            return self.roles.next_state is None
        if self._is_only_at_ends:
            return True
        last, earlier = rewards[is_open], rewards[~self._is_last]
        # Zeros alone are what fills a row after which nothing was measured.
        if not last.any() or not _stand_apart(last, earlier):
            return False
        gaps, is_next_to_last = _gaps(last, earlier), np.roll(self._is_last, -1) & ~self._is_last
        before = rewards[~self._is_last & ~is_next_to_last]
        is_trend = len(np.unique(before)) > 1 and _stand_apart(rewards[is_next_to_last], before)
        if is_trend and gaps.max() < _STEEPEST_TREND:
            return False
        self._refuse_doubtful_ends(rewards, np.flatnonzero(is_open), gaps > _APART)
        return True

    def _beside_marked_events(self, rewards: Array, marked: Flags) -> Flags:
        """The last visit's rows, if only its deaths, say, are marked. Without its survivors all would die."""
        events, earlier = rewards[marked], rewards[~self._is_last]
        is_one_result = (
            len(events) >= _FEWEST_EVENTS
            and _stand_apart(events, earlier)
            and np.ptp(events) <= 2 * np.ptp(earlier)
        )
        if not is_one_result or self.roles.next_state is not None or self._is_early[marked].any():
            return np.zeros_like(marked)
        return ~self._is_early & (self.steps >= self.steps[marked].min())

    def _refuse_doubtful_ends(self, rewards: Array, rows: Codes, is_outcome: Flags) -> None:
        """An episode that stops early with a reward like any step's may have been censored."""
        is_early = self._is_early[rows]
        doubtful, outcomes = rows[is_early & ~is_outcome], rewards[rows[is_outcome]]
        are_amid = (outcomes.min() < rewards[doubtful]) & (rewards[doubtful] < outcomes.max())
        if len(doubtful) > (_STRAYS * is_early.sum() if are_amid.all() else 0):
            raise DataError(
                f"Column {self.column.name!r} holds an outcome on last rows that are not marked as terminal, "
                f"but {len(doubtful):,} episodes stop early with a reward like any step's: row "
                f"{listed(self.column.index[doubtful], 3)}. They may have ended, or been censored. "
                + _SAY_WHICH
            )

    def _refuse_losing_most_rows(self, is_open: Flags) -> None:
        is_unsaid = self.roles.terminal is None and self.roles.next_state is None
        if is_unsaid and is_open.sum() > max(_MOST_LOST * len(is_open), _FEWEST_EPISODES):
            raise DataError(
                f"{is_open.sum():,} of {len(is_open):,} rows are the last of their episodes, and nothing "
                f"says whether those ended. If they were cut off, these rows are left out. {_SAY_WHICH}"
            )

    def _refuse_repeated_outcome(self, rewards: Array) -> None:
        """A merge copies a patient's outcome to each visit, where it would count once for each."""
        later = np.flatnonzero((self.steps > 0) & ~np.isnan(rewards))
        if self.roles.reward in self.roles.real or (rewards[later] != rewards[later - 1]).any():
            return
        counts = np.unique(rewards[self.steps == 1], return_counts=True)[1]
        if counts.sum() - counts.max(initial=0) >= _FEWEST_EPISODES:
            raise DataError(
                f"Column {self.column.name!r} never changes within an episode, so one outcome would count "
                "once for each row. Keep it on the last row, with 0 or a blank before. If each step does "
                "earn it, list the column under `real` (--real)."
            )
