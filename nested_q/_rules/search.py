"""The shallow tree whose actions have the greatest total value.

Trees of depth 2 are found by trying all pairs of cuts. A deeper one tries the best few of their roots.

References:
    Sverdrup, Kanodia, Zhou, Athey and Wager (2020), policytree: policy learning via doubly robust empirical
    welfare maximization over trees, JOSS 5(50).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._tables.state import StateColumn
from .._utils.arrays import Array, Codes, Flags
from ..approximators._sharing import FEWEST_SUBJECTS
from .cuts import Cut, Values, cuts_of

_MOST_COLUMNS, _CUTS, _SCREENING_CUTS = 8, 96, 3
"""The cuts of all columns, and of each in the screening. More did no better on "two doses"."""
_ROOTS = 4
_FEWEST_ROWS, _LEAST_SHARE = 10, 0.02
_WORTH_A_SPLIT = 0.01
"""The share of what the best single action loses, that a split must win back. Set by hand."""

Path = tuple[Cut, ...]
Tree = list[tuple[Path, int]]
"""Each leaf's conditions and action."""


class Log(NamedTuple):
    """The logged rows that a tree's leaves will describe. Each leaf must hold five of their subjects."""

    states: Array
    subjects: Codes
    values: Sequence[Values]
    """Of each column."""

    def within(self, cut: Cut) -> Log:
        rows = cut.holds(self.states)
        return self._replace(states=self.states[rows], subjects=self.subjects[rows])

    def allows(self, cut: Cut) -> bool:
        side = cut.holds(self.states)
        return all(
            np.count_nonzero(np.bincount(self.subjects[own])) >= FEWEST_SUBJECTS for own in (side, ~side)
        )


def _best_cuts(cuts: list[Cut], states: Array, values: Array, fewest: int, looks_ahead: bool) -> list[Cut]:
    """Each column's best, if it is worth a split, from the best column down."""
    if not cuts:
        return []
    sides = np.column_stack([cut.holds(states) for cut in cuts]).astype(np.float32)
    gains = values.astype(np.float32)
    sizes, sums, total = sides.sum(0), sides.T @ gains, gains.sum(0)
    halves = [(sizes, sums), (len(sides) - sizes, total - sums)]
    worth = [own.max(1) for _, own in halves]
    if looks_ahead:
        both = sides.T @ sides, np.stack([(sides.T * action) @ sides for action in gains.T], axis=2)
        for half, (inner_sizes, inner) in enumerate([both, (sizes - both[0], sums - both[1])]):
            outer_sizes, outer = halves[half]
            is_large = np.minimum(inner_sizes, outer_sizes[:, None] - inner_sizes) >= fewest
            split = inner.max(2) + (outer[:, None] - inner).max(2) - _WORTH_A_SPLIT
            worth[half] = np.maximum(worth[half], np.where(is_large, split, -np.inf).max(1))
    scores = np.where(np.minimum(sizes, len(sides) - sizes) >= fewest, sum(worth) - _WORTH_A_SPLIT, -np.inf)
    best: dict[int, Cut] = {}
    for place in np.argsort(-scores, kind="stable")[: np.sum(scores > total.max())]:
        best.setdefault(cuts[place].column, cuts[place])
    return list(best.values())


def _simplified(cut: Cut, path: Path, states: Array) -> Cut:
    """A threshold moves onto a grade that the path leaves out, to read "x > 1" and not "x > 0 and x ≠ 1"."""
    gaps = (cut._replace(value=one.value) for one in path if one[:2] == (cut.column, "!="))
    return next((moved for moved in gaps if np.array_equal(moved.holds(states), cut.holds(states))), cut)


def best_tree(columns: Sequence[StateColumn], states: Array, values: Array, depth: int, log: Log) -> Tree:
    """From the (row, action) values."""
    values = values - values.max(1, keepdims=True)
    values /= -values.sum(0).max() or 1.0
    fewest, tried = max(_FEWEST_ROWS, round(_LEAST_SHARE * len(states))), list(range(len(columns)))

    def best_cuts(rows: Flags, log: Log, most: int, looks_ahead: bool) -> list[Cut]:
        own = states[rows], values[rows]
        cuts = (cut for at in tried for cut in cuts_of(at, columns[at], log.values[at], *own, most))
        return _best_cuts(list(filter(log.allows, dict.fromkeys(cuts))), *own, fewest, looks_ahead)

    def grow(rows: Flags, log: Log, path: Path) -> tuple[float, Tree]:
        totals, left = values[rows].sum(0), depth - len(path)
        options = [(totals.max(), [(path, int(totals.argmax()))])]
        best = best_cuts(rows, log, _CUTS // len(tried), left > 1) if left and tried else []
        for found in best[: _ROOTS if left > 2 and not path else 1]:
            cut = _simplified(found, path, np.r_[states[rows], log.states])
            (first, own), (second, other) = (
                grow(rows & one.holds(states), log.within(one), (*path, log.values[one.column].worded(one)))
                for one in (cut, cut.opposite)
            )
            options.append((first + second - _WORTH_A_SPLIT, own + other))
        return max(options, key=lambda option: option[0])

    every = np.ones(len(states), bool)
    if len(columns) > _MOST_COLUMNS:
        tried = [cut.column for cut in best_cuts(every, log, _SCREENING_CUTS, True)[:_MOST_COLUMNS]]
    return grow(every, log, ())[1]
