"""A linear mixed model with correlated effects for each episode, and the filter that follows from it.

References:
    Bates, Mächler, Bolker and Walker (2015), Fitting linear mixed-effects models using lme4, Journal of
    Statistical Software 67(1).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.optimize import approx_fprime, minimize

from .._utils.arrays import Array, Codes
from . import running

_RIDGE = 1e-6
"""Relative. It settles collinear terms."""


class Belief(NamedTuple):
    """Of a patient's effects."""

    means: Array
    """(row, effect)"""
    covariances: Array


class MixedModel(NamedTuple):
    slopes: Array
    """Of the fixed terms."""
    root: Array
    """The effects' covariance is noise² × root @ root.T."""
    noise: float
    doubt: Array
    """The covariance of the estimates of the root's lower triangle, and last of the noise's logarithm."""

    @classmethod
    def fit(cls, terms: Array, loadings: Array, outcomes: Array, episodes: Codes) -> tuple[MixedModel, float]:
        """By maximum likelihood, with the slopes and the noise profiled out. With its deviance.

        That likelihood is the product of each row's, given the rows before it. So it is right also where the
        state and the action follow earlier outcomes.
        """
        (n_rows, size), both = loadings.shape, np.c_[terms, outcomes]
        starts, lower = np.flatnonzero(np.diff(episodes, prepend=-1)), np.tril_indices(size)
        grams = np.add.reduceat(loadings[:, :, None] * loadings[:, None], starts)
        crosses = np.stack([np.add.reduceat(own[:, None] * both, starts) for own in loadings.T], axis=1)
        products = both.T @ both
        ridge = np.diag(_RIDGE * products.diagonal()[:-1] + 1e-12)

        def profile(entries: Array) -> tuple[float, Array, MixedModel]:
            root = np.zeros((size, size))
            root[lower] = entries
            factors = np.linalg.cholesky(np.eye(size) + root.T @ grams @ root)
            inverses = np.linalg.inv(factors)
            whitened = inverses @ root.T @ crosses
            flat = whitened.reshape(-1, both.shape[1])
            left = products - flat.T @ flat
            weights = np.r_[-np.linalg.solve(left[:-1, :-1] + ridge, left[:-1, -1]), 1]
            squares = max(weights @ left @ weights, 1e-12 * products[-1, -1])
            scores = inverses.mT @ (whitened @ weights)[..., None]
            misfit = (crosses @ weights)[..., None] - grams @ root @ scores
            slope = grams @ root @ inverses.mT @ inverses - n_rows / squares * misfit @ scores.mT
            loss = np.log(factors.diagonal(0, 1, 2)).sum() + n_rows / 2 * np.log(squares)
            noise = float(np.sqrt(squares / max(1, n_rows - terms.shape[1])))
            return loss, slope.sum(0)[lower], cls(-weights[:-1], root, noise, np.zeros(0))

        start = np.diag(0.5 / np.sqrt((loadings**2).mean(0) + 1e-12))[lower]
        found = minimize(lambda entries: profile(entries)[:2], start, jac=True, method="BFGS", tol=1e-3).x
        curvature = approx_fprime(found, lambda entries: profile(entries)[1], 1e-5).reshape(len(found), -1)
        doubt = np.diag(np.r_[0 * found, 0.5 / max(1, n_rows - len(starts))])
        # A scale at 0 leaves its correlations undetermined. One episode's worth of curvature bounds that.
        values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
        doubt[:-1, :-1] = axes / values.clip(1) @ axes.T
        loss, _, model = profile(found)
        return model._replace(doubt=doubt), 2 * loss

    @property
    def covariance(self) -> Array:
        return self.noise**2 * self.root @ self.root.T

    def filtered(self, loadings: Array, residuals: Array, steps: Codes) -> Belief:
        """After each row, from that row and those before it. A residual that is NaN says nothing."""
        rotated = np.where(np.isnan(residuals)[:, None], 0, loadings @ self.root)
        information = running.sums(rotated[:, :, None] * rotated[:, None], steps)
        shares = self.root @ np.linalg.inv(np.eye(len(self.root)) + information)
        moments = running.sums(rotated * np.nan_to_num(residuals)[:, None], steps)
        return Belief((shares @ moments[..., None])[..., 0], self.noise**2 * shares @ self.root.T)

    def draws(self, n_draws: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """(draw, effect, effect) covariances and (draw,) noise, from a normal approximation."""
        lower, roots = np.tril_indices(len(self.root)), np.zeros((n_draws, *self.root.shape))
        centre = np.r_[self.root[lower], np.log(self.noise)]
        drawn = rng.multivariate_normal(centre, self.doubt, n_draws)
        roots[:, *lower], noise = drawn[:, :-1], np.exp(drawn[:, -1])
        return noise[:, None, None] ** 2 * roots @ roots.mT, noise
