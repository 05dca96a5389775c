"""How a step ends: a multinomial logit on the next state, which is never logged where the episode ends."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize

from .._utils.arrays import Array, Codes
from . import tuning
from .features import Blocks, Features
from .next_levels import Scenarios
from .representation import Coded

_USUAL_CONSTANT = 5.0**2
_STEPS = 12
"""Of L-BFGS between two updates of the variances."""
_KNOTS = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])
"""In standard deviations."""


def _ahead(centres: Array) -> Blocks:
    """An ending reads the expected next factors. Were it to read latent ones, as it does levels, it would
    take every gap in their distribution for patients who left."""
    bends = np.maximum(0, (centres[:, :, None] - _KNOTS) * np.where(_KNOTS < 0, -1, 1))
    return [*centres.T[:, :, None], *bends.transpose(1, 0, 2)]


def _chances(log_odds: Array) -> Array:
    """From (ending, ...) log odds against going on, to the chances of going on and of each ending."""
    odds = np.exp(log_odds.clip(-30, 30))
    going_on = 1 / (1 + odds.sum(0, keepdims=True))
    return np.concatenate([going_on, odds * going_on])


class Endings:
    """Death and discharge usually follow from the state that a patient reaches, by a rule that is far simpler
    than their dependence on the last state and action. Those have terms too, for where it is not so.
    """

    def __init__(
        self,
        features: Features,
        now: tuple[Coded, Codes, Codes],
        ahead: Coded,
        outcomes: Codes,
        weights: Array,
    ) -> None:
        """`outcomes` is 0 where a row goes on, and only there are the levels `ahead` read."""
        self._features, self._of_levels = features, features.of_levels
        self._outcomes, n_endings = outcomes[outcomes > 0], outcomes.max()
        self._shares = weights[outcomes == 0].astype(np.float32), weights[outcomes > 0]
        present, counters = features.of_step(*now, interactions=False), features.of_counters(now[0].codes)
        parts = [*present, *counters, *_ahead(ahead.factors), features.of_levels(ahead.codes)]
        terms = np.concatenate(parts, axis=1, dtype=np.float32)
        blocks = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
        self._n_known = len(blocks) - parts[-1].shape[1]
        self._going_on = terms[outcomes == 0]
        self._ending = terms[outcomes > 0, : self._n_known].astype(float)
        usual = [
            _USUAL_CONSTANT,
            *[tuning.IN_USE.usual_now] * (len(present) - 1),
            *[_USUAL_CONSTANT] * len(counters),
        ]
        width = ahead.factors.shape[1]
        usual += [
            own / width**1.5
            for own in (tuning.IN_USE.usual_next, tuning.IN_USE.usual_bend)
            for _ in range(width)
        ] + [tuning.IN_USE.usual_next]
        by_term = np.where(blocks == features.group_block, tuning.IN_USE.usual_group, np.take(usual, blocks))
        self._usual = np.tile(by_term, n_endings)
        self._blocks = (blocks + len(parts) * np.arange(n_endings)[:, None]).ravel()
        self._prior = 4 * self._usual
        self._weights = np.zeros((n_endings, len(blocks)))
        self._weights[:, 0] = np.log(np.bincount(outcomes)[1:] / len(self._going_on))
        self._root = np.diag(np.sqrt(self._prior))

    def known(self, now: tuple[Coded, Codes, Codes], centres: Array) -> Array:
        """(row, term) those that are known before the step."""
        present = self._features.of_step(*now, interactions=False)
        return np.hstack([*present, *self._features.of_counters(now[0].codes), *_ahead(centres)])

    def slopes(self, centres: Array, by_odds: Array) -> Array:
        """(row, factor) in the expected next factors, from (ending, row) slopes in the log odds."""
        width = centres.shape[1]
        by_term = by_odds.T @ self._weights[:, self._n_known - width * (1 + len(_KNOTS)) : self._n_known]
        signs = np.where(_KNOTS < 0, -1, 1)
        bends = signs * ((centres[:, :, None] - _KNOTS) * signs > 0)
        return by_term[:, :width] + (by_term[:, width:].reshape(bends.shape) * bends).sum(2)

    def log_odds(self, known: Array) -> Array:
        """(ending, row) what the terms that are known before the step add."""
        return self._weights[:, : self._n_known] @ known.T

    def chances(self, known: Array, scenarios: Scenarios) -> Array:
        """(1 + ending, row, scenario)"""
        by_levels = self._weights[:, self._n_known :] @ self._of_levels(scenarios.codes).T
        return _chances(self.log_odds(known)[:, :, None] + by_levels[:, scenarios.places])

    def by_coefficient(self, slopes: Array, known: Array, scenarios: Scenarios) -> Array:
        """(row, coefficient), from (ending, row, scenario) slopes in the log odds."""
        terms = self._of_levels(scenarios.codes)
        parts = [np.c_[own.sum(1)[:, None] * known, scenarios.add_up(own) @ terms] for own in slopes]
        return np.hstack([known[:, :0], *parts])

    def _likelihood(self, scenarios: Scenarios) -> tuple[float, NDArray[np.float32], Array, Array]:
        """Its logarithm; the slopes of that in the log odds of the rows that go on, and of the others'
        scenarios; and the posterior weights of those."""
        going_on = _chances((self._weights.astype(np.float32) @ self._going_on.T).astype(float))
        chances = self.chances(self._ending, scenarios)
        joint = scenarios.weights * chances[self._outcomes, np.arange(len(self._outcomes))]
        posterior = joint / joint.sum(1, keepdims=True)
        observed = np.equal.outer(1 + np.arange(len(self._weights)), self._outcomes)[:, :, None]
        staying, leaving = self._shares
        total = staying @ np.log(going_on[0]) + leaving @ np.log(joint.sum(1))
        ending = leaving[:, None] * posterior * (observed - chances[1:])
        return total, -staying * going_on[1:].astype(np.float32), ending, posterior

    def refit(self, scenarios: Scenarios) -> Array:
        """Given those of the rows that end. Returns their weights, given how each row ended."""
        # The curvature, by the outer products of the rows' scores (Berndt, Hall, Hall and Hausman, 1974).
        _, going_on, ending, _ = self._likelihood(scenarios)
        scores = (going_on.T[:, :, None] * self._going_on[:, None]).reshape(len(self._going_on), -1)
        others = self.by_coefficient(ending, self._ending, scenarios)
        precision = scores.T @ scores + others.T @ others + np.diag(1 / self._prior)
        self._root = np.triu(lapack.dtrtri(cholesky(precision, check_finite=False))[0])
        start, terms = self._weights, self._of_levels(scenarios.codes)

        def loss(step: Array) -> tuple[float, Array]:
            self._weights = start + (self._root @ step).reshape(start.shape)
            total, going_on, ending, _ = self._likelihood(scenarios)
            by_levels = [np.bincount(scenarios.places.ravel(), own.ravel(), len(terms)) for own in ending]
            slope = going_on @ self._going_on + np.c_[ending.sum(2) @ self._ending, by_levels @ terms]
            pull = self._weights.ravel() / self._prior
            return self._weights.ravel() @ pull / 2 - total, (pull - slope.ravel()) @ self._root

        options = {"maxiter": _STEPS, "gtol": 0.03}
        loss(minimize(loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options).x)
        # MacKay's (1992) update, in which a block's usual variance counts for one coefficient.
        determined = np.bincount(self._blocks, 1 - (self._root**2).sum(1) / self._prior)[self._blocks]
        squares = np.bincount(self._blocks, self._weights.ravel() ** 2)[self._blocks]
        self._prior = (squares + self._usual) / (determined + 1)
        return self._likelihood(scenarios)[3]

    def deviations(self, n_draws: int, rng: np.random.Generator) -> Array:
        """(coefficient, draw), by Laplace's approximation."""
        return self._root @ rng.standard_normal((len(self._root), n_draws))
