"""The shallow tree whose actions have the greatest total value.

Trees of depth 2 are found by trying all pairs of cuts. A deeper one tries the best few of their roots.

References:
    Sverdrup, Kanodia, Zhou, Athey and Wager (2020), policytree: policy learning via doubly robust empirical
    welfare maximization over trees, JOSS 5(50).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._fqi.constraints import COMPARISONS
from .._tables.state import StateColumn
from .._utils.arrays import Array, Flags

_MOST_COLUMNS, _CUTS, _SCREENING_CUTS = 8, 96, 3
"""The cuts of all columns, and of each in the screening. More did no better on "two doses"."""
_ROOTS, _MOST_GRADES = 4, 5
_FEWEST_ROWS, _LEAST_SHARE = 10, 0.02
_WORTH_A_SPLIT = 0.01
"""The share of what the best single action loses, that a split must win back. Set by hand."""
_OPPOSITES = {"<=": ">", "==": "!="}


class Cut(NamedTuple):
    column: int
    comparison: str
    value: float
    """A category's code, or a number in the data's units."""

    def holds(self, states: Array) -> Flags:
        return COMPARISONS[self.comparison](states[:, self.column], self.value)


Path = tuple[Cut, ...]
Tree = list[tuple[Path, int]]
"""Each leaf's conditions and action."""


def _thresholds(values: Array, most: int) -> Array:
    """Logged values where they are few, or else quantiles with no more digits than matter."""
    if len(distinct := np.unique(values)) <= most + 1:
        return distinct[:-1]
    quantiles = np.quantile(values, np.arange(1, most + 1) / (most + 1), method="inverted_cdf")
    return np.unique(quantiles.round(1 - math.floor(math.log10(np.ptp(quantiles) / 3 or values.std()))))


def _cuts(columns: Mapping[int, StateColumn], states: Array, most: int) -> Iterator[Cut]:
    for position, column in columns.items():
        if column.levels is None:
            yield from (
                Cut(position, "<=", value) for value in _thresholds(states[:, position], most).tolist()
            )
            # A grade is often normal in the middle, which would take two thresholds.
            if len(grades := np.unique(states[:, position])) <= _MOST_GRADES:
                yield from (Cut(position, "==", grade) for grade in grades[1:-1].tolist())
        else:
            levels, counts = np.unique(states[:, position], return_counts=True)
            commonest = levels[np.argsort(-counts, kind="stable")][
                : min(most, len(levels) - (len(levels) < 3))
            ]
            yield from (Cut(position, "==", level) for level in commonest.tolist())


def _best_cuts(cuts: list[Cut], states: Array, values: Array, fewest: int, looks_ahead: bool) -> list[Cut]:
    """Each column's best, if it is worth a split, from the best column down."""
    if not cuts:
        return []
    sides, gains = (
        np.column_stack([cut.holds(states) for cut in cuts]).astype(np.float32),
        values.astype(np.float32),
    )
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


def best_tree(columns: Sequence[StateColumn], states: Array, values: Array, depth: int) -> Tree:
    """From the (row, action) values."""
    values = values - values.max(1, keepdims=True)
    values /= -values.sum(0).max() or 1.0
    fewest, tried = max(_FEWEST_ROWS, round(_LEAST_SHARE * len(states))), dict(enumerate(columns))
    if len(columns) > _MOST_COLUMNS:
        useful = _best_cuts(list(_cuts(tried, states, _SCREENING_CUTS)), states, values, fewest, True)
        tried = {cut.column: columns[cut.column] for cut in useful[:_MOST_COLUMNS]}

    def grow(rows: Flags, path: Path) -> tuple[float, Tree]:
        totals, left = values[rows].sum(0), depth - len(path)
        options = [(totals.max(), [(path, int(totals.argmax()))])]
        cuts = list(_cuts(tried, states[rows], _CUTS // len(tried))) if left and tried else []
        best = _best_cuts(cuts, states[rows], values[rows], fewest, left > 1)
        for found in best[: _ROOTS if left > 2 and not path else 1]:
            cut = _simplified(found, path, states[rows])
            branches = cut, cut._replace(comparison=_OPPOSITES[cut.comparison])
            (first, own), (second, other) = (grow(rows & one.holds(states), (*path, one)) for one in branches)
            options.append((first + second - _WORTH_A_SPLIT, own + other))
        return max(options, key=lambda option: option[0])

    return grow(np.ones(len(states), bool), ())[1]
