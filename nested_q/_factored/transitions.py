"""One step of the model: the next state column by column, then the ending, then the reward."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats.qmc import Sobol

from .._fqi.qfunction import chunks
from .._utils.arrays import Array, Codes, Flags
from .context_tree import Parents
from .endings import Endings
from .features import Blocks, Features
from .next_levels import NextLevels, Scenarios
from .regression import Regression
from .representation import Coded, Steps, indicators

_MOST_ENDINGS = 4
"""With more rewards than this at the end, they are a measurement and not kinds of ending. Set by hand."""
_SHOCKS, _SAMPLED, _SAMPLED_IN_FIT = 32, 128, 32
"""Scenarios, where only the factors are random; where levels are too; and for a logged row that ends."""
_ROUNDS, _ROUNDS_WITHOUT_LEVELS, _REGROWN = 8, 4, 3
"""Of expectation-maximization, and the one in which the parents are chosen anew. Set on the ward."""
_BINS = 3
"""Of a factor, as a parent of a discrete column."""
_FEW_GROUPS = 3
"""Up to so many are always among the parents, so that the draws allow for differences that do not show."""
_NUDGE = 1e-3


class Situations(NamedTuple):
    state: Coded
    actions: Codes
    groups: Codes

    def at(self, rows: Codes | Flags | slice) -> Situations:
        return Situations(self.state.at(rows), self.actions[rows], self.groups[rows])


class Forecast(NamedTuple):
    """What some situations may lead to."""

    situations: Situations
    terms: Array
    """(row, term) of the regressions."""
    centres: Array
    """(row, factor) expected next ones."""
    scenarios: Scenarios
    chances: Array
    """(1 + ending, row, scenario) of going on and of each ending, in that scenario."""
    rewards: Array
    """(1 + ending, row)"""


class Draws(NamedTuple):
    """Of the model's parameters, each along its last axis."""

    levels: dict[int, Array]
    moves: Array
    final: Array
    endings: Array


class TransitionModel:
    """The next levels of a row that ends are missing, and not at random. So they are fitted together with the
    endings, by expectation-maximization (Dempster, Laird and Rubin, 1977).
    """

    def __init__(
        self, steps: Steps, now: Coded, following: Coded, features: Features, rng: np.random.Generator
    ) -> None:
        logged, goes_on = Situations(now, steps.actions, steps.groups), steps.goes_on
        self._features, self._rng = features, rng
        changes = following.factors - now.factors
        self._moves = self._regression(logged.at(goes_on), np.c_[steps.rewards, changes][goes_on])
        """The reward of going on, and the change in each factor."""

        self._ending_rewards, kinds = np.unique(steps.rewards[~goes_on], return_inverse=True)
        self._final = None
        if len(self._ending_rewards) > _MOST_ENDINGS:
            self._final, kinds = (
                self._regression(logged.at(~goes_on), steps.rewards[~goes_on, None]),
                0 * kinds,
            )
        outcomes = np.zeros(len(goes_on), np.int64)
        outcomes[~goes_on] = 1 + kinds

        parents, n_columns = self._parents(logged), now.codes.shape[1]
        actions = range(n_columns, n_columns + len(features.action_levels))
        groups = range(len(parents.sizes) - features.n_groups + 1, len(parents.sizes))
        always = groups if features.n_groups <= _FEW_GROUPS else ()
        self._levels = NextLevels(parents, following.codes, goes_on, actions, always)
        centres = np.vstack([self._centres(logged.at(rows))[1] for rows in chunks(len(goes_on))])
        known = features.of_step(*logged, interactions=False), self._ahead(logged, centres)
        self._endings = Endings(*known, following.codes, features, outcomes)
        if not goes_on.all():
            self._fit_endings(self._parents(logged.at(~goes_on)))
        self._choose_scenarios(n_columns)

    def _fit_endings(self, parents: Parents) -> None:
        uniform = None
        if not self._levels.can_be_enumerated:
            shape = len(parents.codes), 1, len(self._features.n_levels)
            uniform = (Sobol(shape[2], seed=self._rng).random(_SAMPLED_IN_FIT) + self._rng.random(shape)) % 1
        for number in range(_ROUNDS if self._levels.trees else _ROUNDS_WITHOUT_LEVELS):
            scenarios = self._levels.scenarios(parents, uniform)
            self._levels.refit(scenarios, self._endings.refit(scenarios), regrow=number == _REGROWN)

    def _choose_scenarios(self, n_columns: int) -> None:
        """All forecasts share their random numbers, so that actions differ by their effects alone."""
        variances, axes = np.linalg.eigh(self._moves.covariance[1:, 1:])
        self._uniform, self._shocks = None, np.zeros((1, 0))
        if len(variances) or not self._levels.can_be_enumerated:
            count = _SAMPLED if self._levels.trees else _SHOCKS
            half = Sobol(len(variances) + n_columns, seed=self._rng).random(count // 2).clip(1e-9)
            normal, uniform = np.split(np.r_[half, 1 - half], [len(variances)], axis=1)
            normal = ndtri(normal) / ndtri(normal).std(0)
            self._uniform, self._shocks = uniform[None], normal @ (axes * np.sqrt(variances.clip(0))).T[::-1]

    def _regression(self, situations: Situations, targets: Array) -> Regression:
        return Regression(lambda rows: self._features.of_step(*situations.at(rows)), targets)

    def _parents(self, situations: Situations) -> Parents:
        (codes, factors), actions, groups = situations
        by_action = [levels[actions] for levels in self._features.action_levels]
        bins = np.digitize(factors, ndtri(np.arange(1, _BINS) / _BINS))
        is_in = indicators(groups - 1, self._features.n_groups - 1).astype(np.int64)
        sizes = [*self._features.n_levels, *(int(own.max()) + 1 for own in self._features.action_levels)]
        sizes += [_BINS] * bins.shape[1] + [2] * is_in.shape[1]
        return Parents(np.column_stack([codes, *by_action, bins, is_in]), sizes)

    def _centres(self, situations: Situations) -> tuple[Array, Array]:
        """The regressions' terms, and the expected next factors."""
        terms = np.zeros((len(situations.actions), 0))
        if self._final or not self._moves.is_constant:
            terms = np.hstack(self._features.of_step(*situations))
        return terms, situations.state.factors + self._moves(terms)[:, 1:]

    def _ahead(self, situations: Situations, centres: Array) -> Blocks:
        """An ending reads the expected next factors. Were it to read latent ones, as it does levels, it
        would take every gap in their normal distribution for patients who left."""
        return self._features.of_factors(Coded(situations.state.codes, centres))

    def _known(self, situations: Situations, centres: Array) -> Array:
        now = self._features.of_step(*situations, interactions=False)
        return np.hstack([*now, *self._ahead(situations, centres)])

    def forecast(self, situations: Situations) -> Forecast:
        terms, centres = self._centres(situations)
        scenarios = self._levels.scenarios(self._parents(situations), self._uniform)
        going_on = self._moves(terms)[:, 0]
        ending = (
            self._final(terms).T if self._final else np.outer(self._ending_rewards, np.ones_like(going_on))
        )
        chances = self._endings.chances(self._known(situations, centres), scenarios)
        return Forecast(situations, terms, centres, scenarios, chances, np.r_[going_on[None], ending])

    def next_states(self, forecast: Forecast) -> tuple[Coded, Codes]:
        """With each (row, scenario)'s place among them."""
        codes, places, _ = forecast.scenarios
        if not self._shocks.size:
            return Coded(codes, np.zeros((len(codes), 0))), places
        factors = (forecast.centres[:, None] + self._shocks).reshape(places.size, -1)
        return Coded(codes[places.ravel()], factors), np.arange(places.size).reshape(places.shape)

    def draw(self, n_draws: int) -> Draws:
        rng = self._rng
        final = self._final.deviations(n_draws, rng)[0] if self._final else np.zeros(0)
        moves, endings = self._moves.deviations(n_draws, rng), self._endings.deviations(n_draws, rng)
        return Draws(self._levels.draw(n_draws, rng), moves, final, endings)

    def deviations(self, forecast: Forecast, values: Array, draws: Draws) -> Array:
        """(row, draw) what each draw of the model adds to the expected return, to first order.

        `values` are the (row, scenario) discounted ones of the next states.
        """
        situations, terms, centres, scenarios, chances, rewards = forecast
        returns = np.repeat(rewards[:, :, None], chances.shape[2], axis=2)
        returns[0] += values
        gains, shares = (chances * returns).sum(0), (chances * scenarios.weights).sum(2)
        by_odds = scenarios.weights * chances[1:] * (returns[1:] - gains)
        gains -= (gains * scenarios.weights).sum(1, keepdims=True)
        known = self._known(situations, centres)
        total = self._endings.by_coefficient(by_odds, known, scenarios) @ draws.endings
        total += self._levels.deviations(self._parents(situations), scenarios, gains, draws.levels)
        if self._final:
            total += shares[1, :, None] * (terms @ draws.final)
        if not self._moves.is_constant:
            total += shares[0, :, None] * (terms @ draws.moves[0])
            for factor, nudge in enumerate(_NUDGE * np.eye(centres.shape[1])):
                odds = self._endings.log_odds(self._known(situations, centres + nudge) - known) / _NUDGE
                slope = gains @ np.linalg.pinv(self._shocks, rcond=1e-3)[factor] + (
                    by_odds.sum(2) * odds
                ).sum(0)
                total += slope[:, None] * (terms @ draws.moves[1 + factor])
        return total
