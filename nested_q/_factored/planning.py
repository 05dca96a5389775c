"""The model as a finite decision process on its anchors, with a table of rewards for each posterior draw."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from .._fqi.qfunction import chunks
from .._utils.arrays import Array, Flags
from . import subject_effects
from .anchors import Anchors
from .cell_effects import Correction, Expected
from .landing import Landing, by_rows
from .representation import Steps
from .transitions import Forecast, Situations, TransitionModel

_CORRECTIONS = 3
"""The cells' effects depend on the values, which depend on them. A further round changes little."""
_ROUGH = 1e-4
"""Of the largest reward. The loop takes the values from there."""


class Process(NamedTuple):
    """A row is a (group, anchor, action), and a state a (group, anchor), both flattened."""

    rewards: Array
    """(row, draw)"""
    continues: Array
    moves: csr_array
    terms: csr_array
    """`moves @ terms` has the (row, state) probabilities, given that the episode goes on."""
    q: Array
    """(group, anchor, action) of the mean model."""


class Planner:
    def __init__(
        self,
        model: TransitionModel,
        steps: Steps,
        anchors: Anchors,
        shape: tuple[int, int, int],
        landing: Landing,
        gamma: float,
        max_iter: int,
    ) -> None:
        """`shape` is the number of groups, anchors and actions."""
        self._model, self._terms, self._gamma, self._max_iter = model, landing.terms, gamma, max_iter
        groups, places, actions = np.indices(shape).reshape(3, -1)
        self._situations = Situations(anchors.coded.at(places), actions, groups)
        self._landings, shares, rewards, moves = [], [], [], []
        for forecast in self._forecasts():
            terms, multiples = landing(*model.next_states(forecast), forecast.situations.groups)
            self._landings.append((terms, multiples))
            weights = forecast.chances * forecast.scenarios.weights
            shares.append(weights.sum(2))
            rewards.append(forecast.rewards)
            going_on = weights[0] / shares[-1][0, :, None]
            moves.append(by_rows(going_on[:, :, None] * multiples, terms, self._terms.shape[0]))
        self._shares, self._rewards, self._moves = np.hstack(shares), np.hstack(rewards), vstack(moves, "csr")
        self._correction, self._steps, self._anchors = Correction(steps, anchors, shape), steps, anchors
        self._values = np.zeros(self._terms.shape[1])

    def _forecasts(self) -> Iterator[Forecast]:
        for rows in chunks(len(self._situations.actions)):
            yield self._model.forecast(self._situations.at(rows))

    def _expected(self, values: Array) -> Array:
        return self._moves @ (self._terms @ values)

    def solve(self, rewards: Array, allowed: Flags) -> Array:
        """The mean model's Q, shaped like `allowed`: (group, anchor, action)."""
        barred, discounts = np.where(allowed, 0, -math.inf), self._gamma * self._shares[0]
        for _ in range(self._max_iter):
            q = (rewards + discounts * self._expected(self._values)).reshape(barred.shape)
            self._values, before = (q + barred).max(2).ravel(), self._values
            if np.abs(self._values - before).max() <= _ROUGH * np.abs(rewards).max():
                break
        return q

    def occupancy(self, policy: Array, starts: Array) -> Array:
        """The expected discounted visits to each (group, anchor, action), from (group, anchor) chances."""
        present, total = starts, np.zeros(policy.shape)
        for _ in range(self._max_iter):
            total += (taken := present[:, :, None] * policy)
            going_on = self._gamma * self._shares[0] * taken.ravel()
            present = (going_on @ self._moves @ self._terms).reshape(starts.shape)
            if np.abs(present).sum() <= _ROUGH:
                break
        return total

    def _deviations(self, values: Array, n_draws: int) -> Array:
        draws, by_term = self._model.draw(n_draws), self._terms @ values
        return np.vstack(
            [
                self._model.deviations(forecast, (by_term[terms] * multiples).sum(2), draws)
                for forecast, (terms, multiples) in zip(self._forecasts(), self._landings, strict=True)
            ]
        )

    def _residuals(self, q: Array) -> Array:
        """Of the logged rows' Bellman equations."""
        steps, anchors = self._steps, self._anchors
        reached = self._values.reshape(q.shape[:2])[steps.groups, anchors.of_next]
        expected = q[steps.groups, anchors.of_state, steps.actions]
        return steps.rewards + self._gamma * steps.goes_on * reached - expected

    def process(self, allowed: Flags, n_draws: int, rng: np.random.Generator) -> Process:
        """Its draws are linearized about the mean model's best policy among the allowed actions."""
        smooth = (self._shares * self._rewards).sum(0)
        q = self.solve(smooth, allowed)
        for _ in range(_CORRECTIONS):
            values = self._gamma * self._values
            mean, square = self._expected(values), self._expected(values**2)
            rewards = smooth + self._correction.fit(
                Expected(self._shares, self._rewards, mean, square - mean**2), values
            )
            q = self.solve(rewards, allowed)
        half = math.ceil(n_draws / 2)
        deviations = self._deviations(self._gamma * self._values, half) + self._correction.deviations(
            half, rng
        )
        by_subjects = subject_effects.deviations(self._steps, self._residuals(q), q.shape[::2], half, rng)
        deviations = deviations.reshape(*q.shape, half) + by_subjects[:, None]
        # In pairs of opposite sign, so that the draws' mean is the mean model's.
        paired = np.stack([deviations, -deviations], axis=-1).reshape(len(rewards), -1)[:, :n_draws]
        return Process(rewards[:, None] + paired, self._shares[0], self._moves, self._terms, q)
