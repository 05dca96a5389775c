"""What is particular to a state, or to an action in it: random effects, shrunk by a learned amount."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array, Codes
from . import tuning
from .anchors import Anchors

_SHARED_OVER: tuple[tuple[int, ...], ...] = ((0, 2), (2,), (0,), ())
"""Of the axes (group, anchor, action), those over which each kind of effect is the same."""
_SCALES = np.r_[0, np.geomspace(0.01, 1, 40)]
"""An effect's standard deviation beside the noise's. The prior is half on 0, and even over the others."""
_LOG_PRIOR = np.log(np.r_[0.5, np.full(len(_SCALES) - 1, 0.5 / (len(_SCALES) - 1))])
_SWEEPS = 12
_SLOPE_PRIOR = 1.0
"""The spread of an action's effect through the ending, as a multiple of that through the next state."""


class CellEffects:
    """For residuals with a variance of about 1.

    The variances come from products of different subjects' residuals in one cell: each subject is held out,
    and predicted from the others.

    References:
        Haseman and Elston (1972), The investigation of linkage between a quantitative trait and a marker
        locus, Behavior Genetics 2(1). Robinson (1991), That BLUP is a good thing, Statistical Science 6(1).
    """

    def __init__(self, cells: Codes, subjects: Codes, shape: tuple[int, ...]) -> None:
        """`cells` are the rows' flat positions in an array of that shape."""
        self._cells, self._shape = cells, shape
        self._counts = self._sums(np.ones(len(cells)))
        self._axes = [axes for axes in _SHARED_OVER if 0 in axes or self._counts.any((1, 2)).sum() > 1]
        places = np.array(np.unravel_index(cells, shape))
        self._own = {}
        for axes in _SHARED_OVER:
            keys = np.ravel_multi_index(tuple(places * ~np.isin(range(3), axes)[:, None]), shape)
            self._own[axes] = np.unique(keys + math.prod(shape) * subjects, return_inverse=True)[1]
        pairs = {axes: self._products(np.ones(len(cells)), axes) for axes in _SHARED_OVER}
        self._pairs = np.array(
            [[pairs[tuple(a for a in one if a in other)] for other in self._axes] for one in self._axes]
        )
        self._ratios, self._noise = np.zeros(len(self._axes)), 0.0

    def _sums(self, values: Array) -> Array:
        return np.bincount(self._cells, values, math.prod(self._shape)).astype(float).reshape(self._shape)

    def _products(self, values: Array, axes: tuple[int, ...]) -> float:
        return (self._sums(values).sum(axes) ** 2).sum() - (np.bincount(self._own[axes], values) ** 2).sum()

    def fit(self, residuals: Array) -> Array:
        """The (group, anchor, action) posterior means."""
        self._noise = math.sqrt((residuals**2).sum() / max(1, len(residuals)))
        standard = residuals / (self._noise or 1.0)
        products = np.array([self._products(standard, axes) for axes in self._axes])
        self._ratios[:] = 0
        for term in np.tile(np.arange(len(self._axes)), _SWEEPS):
            self._ratios[term] = 0
            left, pairs = products[term] - self._pairs[term] @ self._ratios, self._pairs[term, term]
            log_posterior = _LOG_PRIOR + (2 * left - pairs * _SCALES**2) * _SCALES**2 / 4
            self._ratios[term] = np.average(_SCALES**2, weights=np.exp(log_posterior - log_posterior.max()))
        return self._smoothed(self._sums(residuals)[..., None])[..., 0]

    def _smoothed(self, sums: Array) -> Array:
        """By backfitting, for (group, anchor, action, draw) sums."""
        counts, total = self._counts[..., None].astype(sums.dtype), np.zeros_like(sums)
        effects = [total.sum(axes, keepdims=True) for axes in self._axes]
        for term in np.tile(np.arange(len(self._axes)), _SWEEPS // 2):
            axes, ratio = self._axes[term], float(self._ratios[term])
            left = (sums - counts * total).sum(axes, keepdims=True)
            step = (ratio * left - effects[term]) / (1 + ratio * counts.sum(axes, keepdims=True))
            effects[term] += step
            total += step
        return total

    def deviations(self, n_draws: int, rng: np.random.Generator) -> Array:
        """(group, anchor, action, draw): draws from the prior, less what a fit to their own data finds."""
        prior = np.zeros((*self._shape, n_draws))
        for axes, ratio in zip(self._axes, self._ratios, strict=True):
            prior += rng.normal(0, math.sqrt(ratio), prior.sum(axes, keepdims=True).shape)
        counts = self._counts[..., None]
        sums = counts * prior + np.sqrt(counts) * rng.standard_normal(prior.shape, np.float32)
        return self._noise * (prior - self._smoothed(sums.astype(np.float32)))


class Expected(NamedTuple):
    """By the model without the cells' effects, for each flattened (group, anchor, action)."""

    shares: Array
    rewards: Array
    """Both (1 + ending, cell), of going on and of each ending."""
    value: Array
    variance: Array
    """Both of the next state's discounted value."""


class Correction:
    """What the logged rows add to the model's Q.

    They speak twice: by the value of the state that they reach, and by their ending and reward. The second is
    usually far noisier, so each has effects of its own, and the first also predicts the second.
    """

    def __init__(self, anchors: Anchors, shape: tuple[int, ...]) -> None:
        self._steps = steps = anchors.steps
        self._shape = shape
        self._width = tuning.IN_USE.widening if anchors.coded.factors.size else 1.0
        self._cells = np.ravel_multi_index((steps.groups, anchors.of_state, steps.actions), shape)
        self._reached = (steps.groups * shape[1] + anchors.of_next)[steps.goes_on]
        self._of_value, self._of_ending = (
            CellEffects(self._cells[rows], steps.clusters[rows], shape)
            for rows in (steps.goes_on, slice(None))
        )
        counts = np.bincount(self._cells, minlength=math.prod(shape)).reshape(shape) + 1e-9
        self._habit = counts / counts.sum(2, keepdims=True)

    def _advantages(self, effects: Array) -> Array:
        """Of (cell, ...) effects, over the logged actions' mean."""
        by_action = effects.reshape(*self._shape, -1)
        return (by_action - (by_action * self._habit[..., None]).sum(2, keepdims=True)).reshape(effects.shape)

    def fit(self, expected: Expected, values: Array) -> Array:
        """For each cell, given the discounted (group, anchor) values."""
        steps, cells, (shares, rewards, value, variance) = self._steps, self._cells, expected
        residuals = values[self._reached] - value[cells[steps.goes_on]]
        spreads = _spreads(variance, residuals, cells[steps.goes_on])
        self._value_unit = shares[0] * spreads
        by_value = self._value_unit * self._of_value.fit(residuals / spreads[cells[steps.goes_on]]).ravel()

        returns = np.r_[rewards[:1] + value, rewards[1:]]
        q = (shares * returns).sum(0)
        residuals = steps.rewards + steps.goes_on * value[cells] - q[cells]
        self._ending_unit = spreads = _spreads((shares * (returns - q) ** 2).sum(0), residuals, cells)
        self._leading = self._advantages(by_value)
        leading, residuals = (self._leading / spreads)[cells], residuals / spreads[cells]
        noise = (residuals**2).mean() + 1e-300
        self._slope_sd = (leading @ leading / noise + _SLOPE_PRIOR**-2) ** -0.5
        self._slope = self._slope_sd**2 * (leading @ residuals) / noise
        by_ending = spreads * self._of_ending.fit(residuals - self._slope * leading).ravel()
        return by_value + self._slope * self._leading + by_ending

    def deviations(self, n_draws: int, rng: np.random.Generator) -> Array:
        """(cell, draw)"""
        by_value, by_ending = (
            unit[:, None] * own.deviations(n_draws, rng).reshape(-1, n_draws)
            for unit, own in ((self._value_unit, self._of_value), (self._ending_unit, self._of_ending))
        )
        changes = rng.normal(0, self._slope_sd, n_draws)
        led = (self._slope + changes) * self._advantages(by_value) + changes * self._leading[:, None]
        return self._width * (by_value + led + by_ending)


def _spreads(variances: Array, residuals: Array, cells: Codes) -> Array:
    """The model's own, raised by what the residuals show beyond them, since it may be too sure."""
    seen = (residuals**2).mean()
    return np.sqrt(
        variances.clip(0) + max(seen - variances[cells].mean(), tuning.IN_USE.variance_floor * seen, 1e-100)
    )
