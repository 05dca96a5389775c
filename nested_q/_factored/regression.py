"""Bayesian linear regression of several outputs, with a learned prior variance for each block of terms."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg import cholesky, lapack

from .._fqi.qfunction import chunks
from .._utils.arrays import Array, Codes
from .features import Blocks, block_numbers, updated_variances

_USUAL = 0.05**2
"""The variance of a block's function beside the output's, before any data. Set on "two doses"."""
_UPDATES = 8


def covariance_root(precision: Array) -> Array:
    """R, with R Rᵀ the inverse."""
    return np.triu(lapack.dtrtri(cholesky(precision, check_finite=False))[0])


def _fit(gram: Array, moments: Array, blocks: Codes, n_rows: int) -> tuple[Array, Array]:
    """The posterior mean and a root of its covariance, for targets with variance 1."""
    prior, noise = np.full(len(blocks), 0.1), 0.5
    for _ in range(_UPDATES):
        root = covariance_root(gram / noise + np.diag(1 / prior))
        mean, variance = root @ (moments @ root) / noise, (root**2).sum(1)
        squares = n_rows - 2 * mean @ moments + mean @ gram @ mean
        noise = max(float(squares / max(n_rows - (1 - variance / prior).sum(), 1)), 1e-6)
        prior = updated_variances(mean, variance, prior, blocks, np.where(blocks, _USUAL, 1.0))
    return mean, root


class Regression:
    def __init__(self, design: Callable[[slice], Blocks], targets: Array) -> None:
        """`design` gives the terms of a span of the rows; the first is the constant."""
        blocks = block_numbers(design(slice(1)))
        self._centre, self._unit = targets.mean(0), targets.std(0)
        is_constant = self._unit <= 1e-9 * np.abs(targets).max(0, initial=1e-3)
        self._unit[is_constant] = 0.0
        standard = (targets - self._centre) / np.where(is_constant, np.inf, self._unit)
        gram, moments = np.zeros((len(blocks), len(blocks))), np.zeros((len(blocks), targets.shape[1]))
        for rows in chunks(len(targets)) if not is_constant.all() else ():
            terms = np.hstack(design(rows))
            gram += terms.T @ terms
            moments += terms.T @ standard[rows]
        self._weights, self._roots = np.zeros_like(moments), np.zeros((len(is_constant), *gram.shape))
        for output in np.flatnonzero(~is_constant):
            self._weights[:, output], self._roots[output] = _fit(
                gram, moments[:, output], blocks, len(targets)
            )
        fitted = self._weights.T @ moments
        squares = standard.T @ standard - fitted - fitted.T + self._weights.T @ gram @ self._weights
        self.covariance = squares / len(targets) * np.outer(self._unit, self._unit)
        """Of the residuals."""

    @property
    def is_constant(self) -> bool:
        return not self._unit.any()

    def __call__(self, terms: Array) -> Array:
        """(row, output) posterior means."""
        if self.is_constant:
            return np.tile(self._centre, (len(terms), 1))
        return self._centre + terms @ self._weights * self._unit

    def deviations(self, n_draws: int, rng: np.random.Generator) -> Array:
        """(output, term, draw) the draws of the coefficients, less their mean."""
        return (
            self._unit[:, None, None] * self._roots @ rng.standard_normal((*self._roots.shape[:2], n_draws))
        )
