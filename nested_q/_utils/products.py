"""Regressions on products of a few columns and cuts, which a search adds where residuals call for them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from .arrays import Array, Codes, Flags

Table = NDArray[Any]
"""(row, column), in single precision for speed."""

DEGREE = 4
"""The most factors of a term, which is a row of that many places among the factors. Place 0 is a constant."""
_CUTS = (-1.2, -0.6, 0.0, 0.6, 1.2)
"""In standard deviations. Being fixed, they tell nothing of any patient."""
_REACH = 4.0
"""Standard deviations, beyond which a column is held, so that no product explodes."""
_MOST_COLUMNS, _MOST_PARENTS, _ADDED = 64, 120, 10
"""They bound the time of one search."""
_FEWEST_ROWS = 15
"""That a cut or a product must rest on."""


class Factors(NamedTuple):
    """A constant, standardized columns, and what each cut of a column says beyond a line."""

    column: Codes
    cut: Array
    """NaN for the column itself."""
    slope: Array
    shift: Array
    gain: Array

    @classmethod
    def learn(cls, inputs: Array, targets: Array, may_cut: Flags | bool = True) -> Factors:
        """Of many inputs, those that go most with the (row, target) values."""
        inputs, parts = inputs.clip(-_REACH, _REACH), []
        centred = inputs - inputs.mean(0)
        relevance = np.abs(centred.T @ targets).sum(1) / np.sqrt((centred**2).sum(0) + 1e-12)
        varying = np.flatnonzero(np.ptp(inputs, axis=0) > 0)
        for column in np.sort(varying[np.argsort(-relevance[varying])[:_MOST_COLUMNS]]):
            own, line, taken = inputs[:, column], centred[:, column], set()
            parts.append((column, np.nan, 0.0, 0.0, 1.0))
            for cut in _CUTS if np.broadcast_to(may_cut, inputs.shape[1])[column] else ():
                above = 1.0 * (own > cut)
                slope = above @ line / (line @ line)
                left, count = above - slope * own, above.sum()
                if count not in taken and min(count, len(own) - count) >= _FEWEST_ROWS and left.std() > 0.05:
                    parts.append((column, cut, slope, left.mean(), 1 / left.std()))
                taken.add(count)
        columns, *others = np.reshape(parts, (-1, 5)).T
        return cls(columns.astype(np.int64), *others)

    def __call__(self, inputs: Array) -> Table:
        own = inputs.clip(-_REACH, _REACH).astype(np.float32)[:, self.column]
        slope, shift, gain = (part.astype(np.float32) for part in self[2:])
        values = (np.where(np.isnan(self.cut), own, own > self.cut) - slope * own - shift) * gain
        return np.hstack([np.ones((len(inputs), 1), np.float32), values])

    def lines(self, columns: Any) -> Codes:
        """The places of these columns themselves."""
        return 1 + np.flatnonzero(np.isnan(self.cut) & np.isin(self.column, columns))


def crossed(*places: Any) -> Codes:
    """Every term with one factor from each of these sets."""
    terms = np.stack(np.meshgrid(*places, indexing="ij"), -1).reshape(-1, len(places)).astype(np.int64)
    return np.sort(np.pad(terms, ((0, 0), (0, DEGREE - len(places)))))


def design(factors: Table, terms: Codes) -> Table:
    by_factor = np.ascontiguousarray(factors.T)
    values = by_factor[terms[:, -1]]
    for places in terms.T[:-1]:
        for term in np.flatnonzero(places):
            values[term] *= by_factor[places[term]]
    return values.T


def search(
    factors: Table, parents: Codes, known: Codes, residuals: Array, exclusive: Any = (), margin: float = 0.0
) -> Codes:
    """Terms that are not `known`, each a factor times a parent, and go with the (row, target) residuals.

    Args:
        exclusive: Places of which a term may have only one.
        margin: By which a squared score must pass the largest that chance would give.
    """
    residuals = residuals.astype(np.float32)
    parents = parents[parents[:, 0] == 0]
    # Single factors first, and then the latest finds.
    is_single = parents[:, -2] == 0
    parents = np.r_[parents[is_single], parents[~is_single][::-1]][:_MOST_PARENTS]
    left = design(factors, parents)
    squares, left_squares = factors**2, left**2
    sizes, scores = left_squares.T @ squares, np.zeros((len(parents), factors.shape[1]))
    for own in residuals.T:
        # The observed variance is too small where an event is rare, and the pooled one where noise varies.
        variances = np.maximum((left_squares * (own**2)[:, None]).T @ squares, own.var() * sizes)
        scores = np.maximum(scores, ((left * own[:, None]).T @ factors) ** 2 / (variances + 1e-20))
    scores[np.ix_(np.isin(parents, exclusive).any(1), np.array(exclusive, np.int64))] = 0
    seen, found = set(map(tuple, known.tolist())), []
    for place in np.argsort(-scores, axis=None)[: 4 * _ADDED]:
        parent, factor = np.unravel_index(place, scores.shape)
        term = tuple(sorted([int(factor), *parents[parent, 1:].tolist()]))
        # The largest of so many squared normals is seldom above this.
        if (
            scores[parent, factor] > 2 * np.log(scores.size * residuals.shape[1]) + margin
            and term not in seen
        ):
            seen.add(term)
            found.append(term)
    return np.array(found[:_ADDED], np.int64).reshape(-1, DEGREE)


def penalties(gram: Array, moments: Array, squares: float, n_rows: int, blocks: Codes) -> Array:
    """(term,) ridge penalties that make the targets likeliest, one for each block. Block 0 has next to none.

    Args:
        moments: (term, target) sums of the terms times the targets, whose `squares` are summed too.
    """
    # A Gram matrix that was summed in single precision needs the first part.
    least, n_targets = 1e-4 * (gram.diagonal() + n_rows**0.5), moments.shape[1]
    shared = 10.0 * np.bincount(blocks) + 1
    for _ in range(5):
        own = np.where(blocks, shared[blocks], 0) + least
        inverse = cho_solve(cho_factor(gram + np.diag(own)), np.eye(len(gram)))
        slopes, freedom = inverse @ moments, np.bincount(blocks, 1 - own * inverse.diagonal())
        left = squares - 2 * np.vdot(slopes, moments) + np.vdot(slopes, gram @ slopes)
        noise = max(left, 1e-6 * squares) / max(1, n_rows - freedom.sum()) / n_targets
        shared = ((noise * freedom + 1e-30) / (np.bincount(blocks, (slopes**2).mean(1)) + 1e-40)).clip(
            0, 100 * n_rows
        )
    return np.where(blocks, shared[blocks], 0) + least
