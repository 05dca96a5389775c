"""A proportional hazards model for stretches of time at risk."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from .._utils.arrays import Array, Codes, Flags

_SPREADS = (0.02, 0.06, 0.2, 0.6)
"""Prior standard deviations of a log hazard ratio, among which held-out subjects choose."""
_FOLDS = 3


class _RiskSets:
    """A row is at risk after its start, and up to its stop."""

    def __init__(self, start: Array, stop: Array, happens: Flags, weights: Array) -> None:
        self.times, places = np.unique(stop[happens], return_inverse=True)
        self.counts, self._events = np.bincount(places, weights[happens], len(self.times)), weights * happens
        self._first, self._beyond = (self.times.searchsorted(ends, "right") for ends in (start, stop))
        self._weights = weights

    def totals(self, values: Array | float) -> Array:
        """(time,) over those at risk."""
        joined, left = (
            np.bincount(at, self._weights * values, len(self.times) + 1) for at in (self._first, self._beyond)
        )
        return (joined - left).cumsum()[:-1].clip(1e-300)

    def loss(self, logs: Array) -> tuple[float, Array]:
        """Minus the partial log likelihood with Breslow's ties, and its slope in each row's log hazard."""
        totals = self.totals(scores := np.exp(logs.clip(-15, 15)))
        cumulative = np.r_[0, (self.counts / totals).cumsum()]
        expected = self._weights * scores * (cumulative[self._beyond] - cumulative[self._first])
        return float(self.counts @ np.log(totals) - self._events @ logs), expected - self._events


def _slopes(terms: Array, sets: _RiskSets, spread: float) -> Array:
    def loss(slopes: Array) -> tuple[float, Array]:
        value, by_row = sets.loss(terms @ slopes)
        return value + float(slopes @ slopes) / spread**2 / 2, by_row @ terms + slopes / spread**2

    return minimize(loss, np.zeros(terms.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 60}).x


class Hazard(NamedTuple):
    """Cox's model with a ridge. With no slopes it is the estimate of Kaplan and Meier.

    References:
        Cox (1972), Regression models and life-tables, JRSS B 34(2).
    """

    slopes: Array
    times: Array
    log_stays: Array
    """Before the first time, and then after each, for a score of 1."""

    @classmethod
    def learn(
        cls,
        terms: Array,
        spreads: Array,
        start: Array,
        stop: Array,
        happens: Flags,
        weights: Array,
        subjects: Codes,
    ) -> Hazard:
        """`spreads` are the terms' prior ones, beside each other."""
        terms, folds = (
            terms * spreads,
            np.random.default_rng(0).permutation(subjects.max() + 1)[subjects] % _FOLDS,
        )
        whole = _RiskSets(start, stop, happens, weights)
        parts = [
            _RiskSets(start, stop, happens & (folds != one), weights * (folds != one))
            for one in range(_FOLDS)
        ]

        def held_out_loss(spread: float) -> float:
            logs = [terms @ _slopes(terms, part, spread) for part in parts]
            return sum(whole.loss(own)[0] - part.loss(own)[0] for own, part in zip(logs, parts, strict=True))

        slopes = _slopes(terms, whole, min(_SPREADS, key=held_out_loss))
        at_risk, scores = whole.totals(1.0), whole.totals(np.exp((terms @ slopes).clip(-15, 15)))
        steps = np.log1p(-(whole.counts / at_risk).clip(max=1 - 1e-9)) * at_risk / scores
        return cls(slopes * spreads, whole.times, np.r_[0, steps.cumsum()])

    def scores(self, terms: Array) -> Array:
        return np.exp((terms @ self.slopes).clip(-15, 15))

    def stay(self, scores: Array, start: Any, stop: Any) -> Array:
        """The chance that nothing happens after `start` and up to `stop`."""
        first, last = (self.log_stays[self.times.searchsorted(ends, "right")] for ends in (start, stop))
        return np.exp(scores * np.minimum(last - first, 0))
