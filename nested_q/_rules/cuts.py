"""The questions that a tree may ask of one column."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from .._fqi.constraints import COMPARISONS
from .._tables.state import StateColumn
from .._utils.arrays import Array, Codes, Flags
from ..approximators._sharing import FEWEST_SUBJECTS, count_subjects, means

_MOST_GRADES = 5
"""Of so few values or categories, every way to part them is worth trying. Set by hand."""
_OPPOSITES = {"<=": ">", "==": "!=", "in": "not in"}


def _single(value: float) -> float:
    """As a file in single precision holds it: 5.1 is 5.0999999 there. Whole numbers are exact."""
    return value if value % 1 == 0 else float(np.float32(value))


def _typed(value: float) -> float | None:
    """The number of up to six digits, or the whole one, that stands for this value in either precision."""
    short = value if value % 1 == 0 else float(f"{value:.6g}")
    return short if value in (short, _single(short)) else None


class Cut(NamedTuple):
    column: int
    comparison: str
    value: Any
    """A number in the data's units, or the codes of some categories."""
    only: float | None = None
    """The one logged value that passes, where the cut reads better as that."""

    def holds(self, states: Array) -> Flags:
        values = states[:, self.column]
        if self.comparison in ("in", "not in"):
            return np.isin(values, self.value, invert=self.comparison == "not in")
        return COMPARISONS[self.comparison](
            np.where(values == _single(self.value), self.value, values), self.value
        )

    @property
    def opposite(self) -> Cut:
        return self._replace(comparison=_OPPOSITES[self.comparison])


class Values(NamedTuple):
    """A column's distinct values in the whole log."""

    common: Array
    rare: Array
    """Those of fewer than five subjects, which a rule's file must not give away."""

    @classmethod
    def of(cls, values: Array, subjects: Codes) -> Values:
        is_known = ~np.isnan(values)
        distinct, ranks = np.unique(values[is_known], return_inverse=True)
        is_common = count_subjects(ranks, subjects[is_known]) >= FEWEST_SUBJECTS
        return cls(distinct[is_common], distinct[~is_common])

    def is_rare(self, value: float) -> bool:
        both = [value, _single(value)]
        return bool((self.rare.searchsorted(both, "right") > self.rare.searchsorted(both)).any())

    def rounded(self, value: float, digits: int) -> float:
        """With further digits where that would be a rare value."""
        moved = value = round(value, digits)
        for more in range(digits + 1, digits + 16):
            if not self.is_rare(moved):
                break
            moved = round(value + 5 * 10.0**-more, more)
        return moved

    def worded(self, cut: Cut) -> Cut:
        """So that a flag reads "on = 0" and "on = 1", and a dose "dose = 0" and "dose > 0"."""
        every = np.r_[self.common, self.rare]
        passing = every[cut._replace(column=0).holds(every[:, None])].tolist()
        is_plain = cut.comparison in ("<=", ">") and len(passing) == 1 and (len(every) == 2 or passing == [0])
        return cut._replace(only=_typed(passing[0])) if is_plain and not self.is_rare(passing[0]) else cut


def _thresholds(values: Array, known: Values, most: int) -> list[float]:
    """Common values where there are few, or else quantiles with no more digits than matter."""
    distinct, found = np.unique(values).tolist(), []
    if len(distinct) > most + 1:
        rough = np.quantile(values, np.arange(1, most + 1) / (most + 1), method="inverted_cdf").tolist()
    else:
        rough = []
        for value, following in pairwise(distinct):
            if known.is_rare(value):
                rough.append(value)
            elif (typed := _typed(value)) is not None:
                found.append(typed)
            elif not math.isclose(
                value, following, rel_tol=1e-6
            ):  # A third, say, is parted from what follows.
                found.append(
                    known.rounded((value + following) / 2, -math.floor(math.log10((following - value) / 2)))
                )
    if rough:
        digits = 1 - math.floor(math.log10(np.ptp(rough) / 3 or values.std()))
        found += [known.rounded(value, digits) for value in rough]
    return sorted(set(found))


def _sets(codes: Codes, states: Array, values: Array, most: int) -> Iterator[Codes]:
    """Of the categories 0, 1, …: all sets if there are few, or else those whose actions' values are alike."""
    sizes = np.bincount(codes)
    if len(sizes) <= max(_MOST_GRADES, 1 + math.log2(most + 1)):
        for size in range(1, 1 + len(sizes) // 2):
            yield from map(np.array, combinations(range(len(sizes)), size))
        return
    # The best last split gives each category the better of two actions.
    totals = means(values, codes) * sizes[:, None]
    first, second = divmod(np.maximum(totals[:, None], totals[..., None]).sum(0).argmax(), values.shape[1])
    yield np.flatnonzero(totals[:, first] > totals[:, second])
    yield from np.argsort(-sizes, kind="stable")[: most // 2, None]
    # An earlier split also parts categories in which the other columns matter differently.
    gains = values - values.mean(1, keepdims=True)
    halves = np.c_[codes >= 0, states > np.median(states, axis=0)]
    profiles: Array = np.hstack([means(gains * (half[:, None] - 0.5), codes) for half in halves.T])
    profiles -= np.average(profiles, axis=0, weights=sizes)
    order = np.argsort(
        profiles @ np.linalg.svd(profiles * np.sqrt(sizes)[:, None], full_matrices=False).Vh[0]
    )
    yield from (order[:end] for end in np.linspace(0, len(sizes), most + 2)[1:-1].round().astype(int))


def cuts_of(
    position: int, column: StateColumn, known: Values, states: Array, values: Array, most: int
) -> Iterator[Cut]:
    """About `most`, for rows with these (row, action) values."""
    own = states[:, position]
    if column.levels is None:
        yield from (Cut(position, "<=", value) for value in _thresholds(own, known, most))
        # A grade is often normal in the middle, which would take two thresholds.
        if len(grades := np.unique(own).tolist()) <= _MOST_GRADES:
            typed = (_typed(grade) for grade in grades[1:-1] if not known.is_rare(grade))
            yield from (Cut(position, "==", grade) for grade in typed if grade is not None)
    elif column.order:
        ranks = np.argsort(column.order)[own.astype(int)].astype(float)
        if len(ends := np.unique(ranks)[:-1]) > most:
            ends = np.unique(np.quantile(ranks, np.arange(1, most + 1) / (most + 1), method="inverted_cdf"))
        yield from (Cut(position, "in", column.order[: int(end) + 1]) for end in ends)
    else:
        levels, codes = np.unique(own.astype(int), return_inverse=True)
        for chosen in _sets(codes, states, values, most):
            # A category that these rows lack goes with the greater part of them.
            is_in = np.isin(np.arange(len(levels)), chosen)
            yield Cut(position, "in", tuple(levels[is_in ^ (is_in[codes].mean() > 0.5)].tolist()))
