"""The regressions that ask whether a term says more of an outcome than the state does."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from sklearn.neighbors import NearestNeighbors

from .._utils import products
from .._utils.arrays import Array, Codes, Flags

LEAST_CORRELATION = 0.04
"""A partial one. Below it, a regression's own errors pass for history: set on Markov generated problems."""
FOLDS = 5
_DETERMINED = 0.005
"""The share of its variance, below which a quantity is taken to follow from the state."""
_SEARCHES = 4
_NEIGHBOURS = 10
"""Their noise then adds a tenth to a test's variance."""


def _orthonormal(design: Array, norms: Array | None = None) -> Array:
    """A basis of the columns, less what is only rounding beside their norms."""
    design = design / ((np.linalg.norm(design, axis=0) if norms is None else norms) + 1e-300)
    values, axes = np.linalg.eigh(design.T @ design)
    return design @ (axes[:, values > 1e-8] / np.sqrt(values[values > 1e-8]))


def _less(values: Array, basis: Array) -> Array:
    return values - basis @ (basis.T @ values)


def _beyond(design: Array, basis: Array) -> Array:
    return _orthonormal(_less(design, basis), np.linalg.norm(design, axis=0))


class Curve(NamedTuple):
    """One outcome's regression on the present row, with the cuts and products that it calls for."""

    factors: products.Factors
    terms: Codes
    n_lines: int
    """The first terms, which no search had to find."""
    basis: Array
    residuals: Array

    @classmethod
    def search(cls, predictors: Array, values: Array, may_cut: Flags, lines: range) -> Curve:
        values = values / values.std()  # The search works in single precision.
        factors = products.Factors.learn(predictors, values[:, None], may_cut)
        table, terms = factors(predictors), products.crossed([0, *factors.lines(lines)])
        basis, n_lines = _orthonormal(products.design(table, terms).astype(float)), len(terms)
        for _ in range(_SEARCHES):
            if not len(found := products.search(table, terms, terms, _less(values, basis)[:, None])):
                break
            terms = np.r_[terms, found]
            basis = np.c_[basis, _beyond(products.design(table, found).astype(float), basis)]
        return cls(factors, terms, n_lines, basis, _less(values, basis))


class Screen:
    """Of the outcomes that some rows have, on all that the state holds so far.

    Args:
        outcomes: Their places among `Coding.outcomes`; −1 is the ending.
        values, design, terms: For those rows. The terms are the candidates'.
        subjects, folds, positions: For all rows. Like states have near positions.
    """

    def __init__(
        self,
        rows: Codes,
        outcomes: Codes,
        values: Array,
        design: Array,
        terms: Array,
        subjects: Codes,
        folds: Codes,
        positions: Array,
    ) -> None:
        self._subjects, self._folds, self._positions = subjects[rows], folds[rows], positions[rows]
        self.rows, self.outcomes, self.values, self.terms = rows, outcomes, values - values.mean(0), terms
        self._basis, self._sizes = _orthonormal(design), (terms**2).sum(0)
        self._free = self._sizes - ((self._basis.T @ terms) ** 2).sum(0)
        self.left = _less(self.values, self._basis)
        self.curves: dict[int, Curve] = {}

    def add(self, design: Array) -> None:
        """Columns that have joined the state."""
        new = _beyond(design[self.rows], self._basis)
        self._basis = np.c_[self._basis, new]
        self._free = self._free - ((new.T @ self.terms) ** 2).sum(0)
        self.left = _less(self.values, self._basis)
        for place, curve in self.curves.items():
            self.bend(place, curve)

    def bend(self, place: int, curve: Curve) -> None:
        """Allow for a curve in one outcome."""
        self.curves[place] = curve
        self.left[:, place] = _less(self.left[:, place], _beyond(curve.basis, self._basis))

    def scores(self, own_terms: Array) -> Array:
        """(outcome, test) z-scores: of the (row, outcome, term) own terms, then of the candidates."""
        variances = (self.left**2).sum(0) / max(1, len(self.rows) - self._basis.shape[1])
        noise = np.sqrt(np.where(variances > _DETERMINED * self.values.var(0), variances, np.inf))
        free = np.where(self._free > _DETERMINED * self._sizes, self._free, np.inf)
        sizes = np.linalg.norm(_less(own_terms.reshape(len(own_terms), -1), self._basis), axis=0)
        # A patient's own effects can only make the residuals agree, so that test has one side.
        own = np.einsum("ro,rot->ot", self.left, own_terms) / (sizes.reshape(own_terms.shape[1:]) + 1e-300)
        scores = np.c_[own, np.abs(self.left.T @ self.terms) / np.sqrt(free)] / noise[:, None]
        return np.where(scores > LEAST_CORRELATION * np.sqrt(len(self.rows)), scores, 0)

    @cached_property
    def _neighbours(self) -> tuple[Codes, Array]:
        """(row, neighbour) other subjects' rows in like states, and their weights."""
        # Without the jitter, all rows in one discrete state would have the same few.
        positions = self._positions + np.random.default_rng(0).normal(0, 0.01, self._positions.shape)
        search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(positions) - 1))
        rows = search.fit(positions.astype(np.float32)).kneighbors(return_distance=False)
        are_others = self._subjects[rows] != self._subjects[:, None]
        return rows, are_others / are_others.sum(1, keepdims=True).clip(1)

    def helps(self, place: int, term: Array, bar: float) -> bool:
        """Whether the term is clear beside the subjects' own spread, and lowers the held-out error."""
        left, subjects, folds = self.left[:, place], self._subjects, self._folds
        term = _less(_less(term, self._basis), _beyond(self.curves[place].basis, self._basis))
        # What the regression misses of a state, other subjects in that state show too.
        near, weights = self._neighbours
        term = term - (term[near] * weights).sum(1)
        by_subject = np.bincount(subjects, term * left)
        pooled = (term @ term) * (left @ left) / (len(left) - self._basis.shape[1])
        moments, sizes = (own.sum() - own for own in (np.bincount(folds, term * x) for x in (left, term)))
        missed = left - (moments / (sizes + 1e-300))[folds] * term
        is_clear = by_subject.sum() ** 2 > bar**2 * max(by_subject @ by_subject, pooled)
        return bool(is_clear and missed @ missed < (1 - LEAST_CORRELATION**2) * (left @ left))
