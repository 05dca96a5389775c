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

CORRECTIONS = 3
"""The cells' effects depend on the values, which depend on them. A further round changes little."""
_ROUGH = 1e-4
"""Of the largest reward. The loop takes the values from there."""
_SLACK = 0.5
"""The share of the rewards' range by which a value may pass its bounds, and be no runaway. Set by hand."""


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
        self.shape = shape
        self.discounts = gamma * self._shares[0]
        """For each row, with its chance of going on."""
        self.smooth_rewards = (self._shares * self._rewards).sum(0)
        """Without the cells' effects."""
        self.is_levelled = np.zeros(shape[:2], bool)
        """(group, anchor) whose slopes were taken away."""
        self._is_slope = np.arange(self._terms.shape[0]) % (self._terms.shape[0] // self.is_levelled.size) > 0
        self._horizon = (gamma ** np.arange(max_iter)).sum()

    def look_ahead(self, rewards: Array, values: Array) -> Array:
        """As `expected`, in a recursion. A slope at an outlying anchor can feed its own value without bound
        (Gordon, 1995, Stable function approximation in dynamic programming). So where a row would earn more
        or less than any sequence of rewards, the anchors that it reaches lose their slopes for good."""
        expected, slack = self.expected(values), _SLACK * np.ptp(rewards) + _ROUGH * np.abs(rewards).max()
        least, most = self._horizon * min(rewards.min(), 0), self._horizon * max(rewards.max(), 0)
        q = rewards + self.discounts * expected
        if not len(runaway := np.flatnonzero((q < least - slack) | (q > most + slack))):
            return expected
        is_cut = self._is_slope & (
            np.bincount(self._moves[runaway].indices, minlength=len(self._is_slope)) > 0
        )
        self._terms = csr_array(self._terms.multiply(~is_cut[:, None]))
        self.is_levelled = self.is_levelled | is_cut.reshape(*self.shape[:2], -1).any(2)
        return self.expected(values)

    def _forecasts(self) -> Iterator[Forecast]:
        for rows in chunks(len(self._situations.actions)):
            yield self._model.forecast(self._situations.at(rows))

    def expected(self, values: Array) -> Array:
        """For each row, the next state's value, given that the episode goes on."""
        return self._moves @ (self._terms @ values)

    def advance(self, taken: Array) -> Array:
        """From (group, anchor, action) chances to the discounted (group, anchor) ones a step later."""
        return (self.discounts * taken.ravel() @ self._moves @ self._terms).reshape(taken.shape[:2])

    def rewards(self, values: Array) -> Array:
        """With the effects of the cells that the logged rows show, where the states have these values."""
        values = self._gamma * values
        mean, square = self.expected(values), self.expected(values**2)
        expected = Expected(self._shares, self._rewards, mean, square - mean**2)
        return self.smooth_rewards + self._correction.fit(expected, values)

    def solve(self, rewards: Array, allowed: Flags) -> Array:
        """The mean model's Q, shaped like `allowed`: (group, anchor, action)."""
        barred = np.where(allowed, 0, -math.inf)
        for _ in range(self._max_iter):
            q = (rewards + self.discounts * self.look_ahead(rewards, self._values)).reshape(barred.shape)
            self._values, before = (q + barred).max(2).ravel(), self._values
            if np.abs(self._values - before).max() <= _ROUGH * np.abs(rewards).max():
                break
        return q

    def occupancy(self, policy: Array, starts: Array) -> Array:
        """The expected discounted visits to each (group, anchor, action), from (group, anchor) chances."""
        present, total = starts, np.zeros(policy.shape)
        for _ in range(self._max_iter):
            total += (taken := present[:, :, None] * policy)
            present = self.advance(taken)
            if np.abs(present).sum() <= _ROUGH:
                break
        return total

    def _model_deviations(self, values: Array, n_draws: int) -> Array:
        draws, by_term = self._model.draw(n_draws), self._terms @ values
        return np.vstack(
            [
                self._model.deviations(forecast, (by_term[terms] * multiples).sum(2), draws)
                for forecast, (terms, multiples) in zip(self._forecasts(), self._landings, strict=True)
            ]
        )

    def _residuals(self, q: Array, values: Array) -> Array:
        """Of the logged rows' Bellman equations."""
        steps, anchors = self._steps, self._anchors
        reached = values.reshape(q.shape[:2])[steps.groups, anchors.of_next]
        expected = q[steps.groups, anchors.of_state, steps.actions]
        return steps.rewards + self._gamma * steps.goes_on * reached - expected

    def deviations(self, q: Array, values: Array, n_draws: int, rng: np.random.Generator) -> Array:
        """(row, draw) what each posterior draw adds to the last `rewards`, to first order about this Q."""
        by_model = self._model_deviations(self._gamma * values, n_draws) + self._correction.deviations(
            n_draws, rng
        )
        residuals = self._residuals(q, values)
        by_subjects = subject_effects.deviations(self._steps, residuals, self.shape[::2], n_draws, rng)
        return (by_model.reshape(*self.shape, n_draws) + by_subjects[:, None]).reshape(-1, n_draws)

    def process(self, allowed: Flags, n_draws: int, rng: np.random.Generator) -> Process:
        """Its draws are linearized about the mean model's best policy among the allowed actions."""
        q = self.solve(self.smooth_rewards, allowed)
        for _ in range(CORRECTIONS):
            rewards = self.rewards(self._values)
            q = self.solve(rewards, allowed)
        deviations = self.deviations(q, self._values, math.ceil(n_draws / 2), rng)
        # In pairs of opposite sign, so that the draws' mean is the mean model's.
        paired = np.stack([deviations, -deviations], axis=-1).reshape(len(rewards), -1)[:, :n_draws]
        return Process(rewards[:, None] + paired, self._shares[0], self._moves, self._terms, q)
