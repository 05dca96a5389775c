"""How a step ends: a multinomial logit on the next state, which is never logged where the episode ends."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from .._utils.arrays import Array, Codes
from .features import Blocks, Features, block_numbers, updated_variances
from .next_levels import Scenarios
from .regression import covariance_root

_USUAL_CONSTANT, _USUAL_NOW, _USUAL_NEXT = 5.0**2, 0.05**2, 1.0
"""The variances of a block's log odds before any data: the next state mostly decides. Set on the ward."""
_USUAL_GROUP = 0.3**2
"""A group's overall risk often differs, and shrinking it hard biases all of its Q. Set on "clusters"."""
_STEPS = 12
"""Of L-BFGS between two updates of the variances."""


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
        self, now: Blocks, ahead: Blocks, levels: Codes, features: Features, outcomes: Codes
    ) -> None:
        """`outcomes` is 0 where a row goes on, and only there are its next `levels` read."""
        self._of_levels, self._outcomes, n_endings = (
            features.of_levels,
            outcomes[outcomes > 0],
            outcomes.max(),
        )
        parts = [*now, *ahead, features.of_levels(levels)]
        terms, blocks = np.concatenate(parts, axis=1, dtype=np.float32), block_numbers(parts)
        self._n_known = len(blocks) - parts[-1].shape[1]
        self._going_on, self._ending = (
            terms[outcomes == 0],
            terms[outcomes > 0, : self._n_known].astype(float),
        )
        usual = np.select([blocks == 0, blocks < len(now)], [_USUAL_CONSTANT, _USUAL_NOW], _USUAL_NEXT)
        usual[blocks == features.group_block] = _USUAL_GROUP
        self._usual = np.tile(usual, n_endings)
        self._blocks = (blocks + len(parts) * np.arange(n_endings)[:, None]).ravel()
        self._prior = 4 * self._usual
        self._weights = np.zeros((n_endings, len(blocks)))
        self._weights[:, 0] = np.log(np.bincount(outcomes)[1:] / len(self._going_on))
        self._root = np.diag(np.sqrt(self._prior))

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
        total = np.log(going_on[0]).sum() + np.log(joint.sum(1)).sum()
        return total, -going_on[1:].astype(np.float32), posterior * (observed - chances[1:]), posterior

    def refit(self, scenarios: Scenarios) -> Array:
        """Given those of the rows that end. Returns their weights, given how each row ended."""
        # The curvature, by the outer products of the rows' scores (Berndt, Hall, Hall and Hausman, 1974).
        _, going_on, ending, _ = self._likelihood(scenarios)
        scores = (going_on.T[:, :, None] * self._going_on[:, None]).reshape(len(self._going_on), -1)
        others = self.by_coefficient(ending, self._ending, scenarios)
        self._root = covariance_root(scores.T @ scores + others.T @ others + np.diag(1 / self._prior))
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
        variances = (self._root**2).sum(1)
        self._prior = updated_variances(
            self._weights.ravel(), variances, self._prior, self._blocks, self._usual
        )
        return self._likelihood(scenarios)[3]

    def deviations(self, n_draws: int, rng: np.random.Generator) -> Array:
        """(coefficient, draw), by Laplace's approximation."""
        return self._root @ rng.standard_normal((len(self._root), n_draws))
