"""The model of a step: the factors' moves, the next levels, the ending and the reward."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri
from scipy.stats.qmc import Sobol

from .._fqi.qfunction import chunks
from .._utils.arrays import Array, Codes, Flags
from ..approximators.base import Approximator, Design
from . import tuning
from .context_tree import Parents
from .endings import Endings
from .features import Features
from .next_levels import NextLevels, Scenarios
from .noise import Noise
from .regressions import Regressions
from .representation import Coded, Representation, Steps, indicators

_SAMPLED_IN_FIT = 32
"""Scenarios for a logged row that ends, where its next levels have too many combinations to weigh."""
_ROUNDS, _ROUNDS_WITHOUT_LEVELS, _REGROWN = 8, 4, 3
"""Of expectation-maximization, and the one in which the parents are chosen anew. Set on the ward."""
_BINS = 3
"""Of a factor, as a parent of a discrete column."""
_FEW_GROUPS = 3
"""Up to so many are always among the parents, so that the draws allow for differences that do not show."""

Schedule = dict[int, Array]
"""For a column that counts, the mean reward at each of its levels."""


def _scheduled(schedule: Schedule, codes: Codes) -> Array | float:
    return sum((means[codes[:, column]] for column, means in schedule.items()), 0.0)


class Situations(NamedTuple):
    state: Coded
    actions: Codes
    groups: Codes

    def at(self, rows: Codes | Flags | slice) -> Situations:
        return Situations(self.state.at(rows), self.actions[rows], self.groups[rows])


class Forecast(NamedTuple):
    """What some situations may lead to."""

    situations: Situations
    centres: Array
    """(row, factor) expected next ones."""
    pools: Codes
    shocks: Array
    """(row, scenario, factor) around those."""
    scenarios: Scenarios
    chances: Array
    """(1 + ending, row, scenario) of going on and of each ending, in that scenario."""
    rewards: Array
    """(1 + ending, row)"""
    discounts: Array
    """(row,) as a multiple of gamma."""

    @property
    def shares(self) -> Array:
        """(1 + ending, row) the chances over all scenarios."""
        return (self.chances * self.scenarios.weights).sum(2)

    @property
    def next_states(self) -> tuple[Coded, Codes]:
        """With each (row, scenario)'s place among them."""
        codes, places, _ = self.scenarios
        if not self.shocks.size:
            return Coded(codes, np.zeros((len(codes), 0))), places
        factors = (self.centres[:, None] + self.shocks).reshape(places.size, -1)
        return Coded(codes[places.ravel()], factors), np.arange(places.size).reshape(places.shape)


class StepModel:
    """The next levels of a row that ends are missing, and not at random. So they are fitted together with the
    endings, by expectation-maximization (Dempster, Laird and Rubin, 1977).

    Endings and rewards read the expected next state too. What an action does to the state is learned from all
    steps, and so tells what it does to an outcome that only the last step shows.
    """

    def __init__(
        self,
        steps: Steps,
        coded: tuple[Coded, Coded],
        representation: Representation,
        design: Design,
        regression: Approximator,
        rng: np.random.Generator,
    ) -> None:
        """`coded` are the steps' states and next states, and `design` has the same rows."""
        (now, following), goes_on, self.representation = coded, steps.goes_on, representation
        logged, self._rng = Situations(now, steps.actions, steps.groups), rng
        self._features = Features(representation, now, design.action_columns, design.counts.shape, rng)

        def regressed(rows: Flags, inputs: Array, targets: Array, unit: float = 1.0) -> Regressions:
            own = replace(design.at(np.flatnonzero(rows)), inputs=design.tensor(inputs[rows]))
            has_own_columns = representation.is_plain and inputs.shape[1] == design.inputs.shape[1]
            coding = design.coding if has_own_columns else None
            return Regressions(regression, replace(own, coding=coding), targets[rows], unit, rng)

        inputs, changes = representation.regressors(now), following.factors - now.factors
        self._moves = regressed(goes_on, inputs, np.c_[changes, steps.discounts])
        centres = np.vstack([self._moved(logged.at(rows))[0] for rows in chunks(len(goes_on))])
        self.noise = Noise(self._marks(logged, centres)[goes_on], (following.factors - centres)[goes_on])

        self._ending_rewards, kinds = np.unique(steps.rewards[~goes_on], return_inverse=True)
        is_measured = len(self._ending_rewards) > tuning.IN_USE.most_endings
        outcomes = np.zeros(len(goes_on), np.int64)
        outcomes[~goes_on] = 1 + kinds * (not is_measured)
        parents, n_columns = self._parents(logged), now.codes.shape[1]
        actions = range(n_columns, n_columns + len(design.action_columns))
        groups = range(len(parents.sizes) - design.n_groups + 1, len(parents.sizes))
        always = groups if design.n_groups <= _FEW_GROUPS else ()
        self.levels = NextLevels(
            parents, following.codes, goes_on, design.weights.cpu().numpy(), actions, always
        )
        self._endings = Endings(
            self._features, logged, Coded(following.codes, centres), outcomes, design.weights.cpu().numpy()
        )
        if not goes_on.all():
            self._fit_endings(self._parents(logged.at(~goes_on)))

        by_trees = [representation.level_regressors[column].any(0) for column in self.levels.trees]
        by_moves = representation.factor_regressors[self._moves.spreads[:-1] > 1e-9].any(0)
        self._ahead = np.flatnonzero(np.any([by_moves, *by_trees], axis=0) & regression.takes_more_inputs)
        """The regressors whose next values the rewards read."""
        inputs, largest = self._reward_inputs(logged, centres), np.abs(steps.rewards).max()
        measured = [goes_on, ~goes_on] if is_measured else [goes_on]
        self._schedules = [self._schedule(now.codes[rows], steps.rewards[rows]) for rows in measured]
        self._rewards = [
            regressed(rows, inputs, (steps.rewards - _scheduled(schedule, now.codes))[:, None], largest)
            for rows, schedule in zip(measured, self._schedules, strict=True)
        ]
        self._ending_rewards = self._ending_rewards[:0] if is_measured else self._ending_rewards
        self._reward_range = steps.rewards.min(), steps.rewards.max()
        self._level_draws = self.levels.draw(design.n_draws, rng)
        self._ending_draws = self._endings.deviations(design.n_draws, rng)

    def _schedule(self, codes: Codes, rewards: Array) -> Schedule:
        """A reward that is mostly a matter of the visit would hide the rest from a regression."""
        schedule = {}
        for column in self.representation.counters[-1:]:
            means = pd.Series(rewards).groupby(codes[:, column]).mean()
            left = np.sum((rewards - means[codes[:, column]].to_numpy()) ** 2) / max(
                1, len(rewards) - len(means)
            )
            if left <= tuning.IN_USE.unscheduled * rewards.var() and len(rewards) > 2 * len(means):
                schedule[column] = np.interp(np.arange(self._features.n_levels[column]), means.index, means)
        return schedule

    def _fit_endings(self, parents: Parents) -> None:
        uniform = None
        if not self.levels.can_be_enumerated:
            shape = len(parents.codes), 1, len(self._features.n_levels)
            uniform = (Sobol(shape[2], seed=self._rng).random(_SAMPLED_IN_FIT) + self._rng.random(shape)) % 1
        for number in range(_ROUNDS if self.levels.trees else _ROUNDS_WITHOUT_LEVELS):
            scenarios = self.levels.scenarios(parents, uniform)
            self.levels.refit(scenarios, self._endings.refit(scenarios), regrow=number == _REGROWN)

    def _parents(self, situations: Situations) -> Parents:
        (codes, factors), actions, groups = situations
        by_action = [levels[actions] for levels in self._features.action_levels]
        bins = np.digitize(factors, ndtri(np.arange(1, _BINS) / _BINS))
        is_in = indicators(groups - 1, self._features.n_groups - 1).astype(np.int64)
        sizes = [*self._features.n_levels, *(int(own.max()) + 1 for own in self._features.action_levels)]
        sizes += [_BINS] * bins.shape[1] + [2] * is_in.shape[1]
        return Parents(np.column_stack([codes, *by_action, bins, is_in]), sizes)

    def _marks(self, situations: Situations, centres: Array) -> Array:
        """What the noise's size may depend on."""
        return np.c_[centres, situations.state.codes, situations.actions, situations.groups]

    def _moved(self, situations: Situations) -> tuple[Array, Array]:
        """The expected next factors, and the discounts."""
        means = self._moves(self.representation.regressors(situations.state), *situations[1:])
        return situations.state.factors + means[:, :-1], means[:, -1].clip(0)

    def _reward_inputs(self, situations: Situations, centres: Array) -> Array:
        ahead = centres @ self.representation.factor_regressors
        chances = self.levels.chances(self._parents(situations))
        for column in self.levels.trees:
            ahead += chances[column] @ self.representation.level_regressors[column]
        return np.c_[self.representation.regressors(situations.state), ahead[:, self._ahead]]

    def forecast(self, situations: Situations, uniform: Array | None) -> Forecast:
        """(row or 1, scenario, 1 + discrete column) uniform numbers pick the scenarios. Without any factors,
        None weighs all the combinations of levels."""
        centres, discounts = self._moved(situations)
        pools = self.noise.pools(self._marks(situations, centres))
        scenarios = self.levels.scenarios(
            self._parents(situations), None if uniform is None else uniform[..., 1:]
        )
        shocks = np.zeros((len(pools), 1, 0)) if uniform is None else self.noise(pools, uniform[..., 0])
        chances = self._endings.chances(self._endings.known(situations, centres), scenarios)
        inputs = self._reward_inputs(situations, centres)
        rewards = [
            own(inputs, *situations[1:]).T + _scheduled(schedule, situations.state.codes)
            for own, schedule in zip(self._rewards, self._schedules, strict=True)
        ]
        rewards.append(np.outer(self._ending_rewards, np.ones(len(pools))))
        bounded = np.vstack(rewards).clip(*self._reward_range)
        return Forecast(situations, centres, pools, shocks, scenarios, chances, bounded, discounts)

    def doubt(self, situations: Situations) -> Array:
        """(row,) the posterior's largest spread in a move, as a share of that move's logged spread."""
        deviations = self._moves.deviations(self.representation.regressors(situations.state), *situations[1:])
        shares = [own.std(1) / self._moves.spreads[move] for move, own in deviations]
        return np.max([np.zeros(len(situations.actions)), *shares], axis=0)

    def drawn_centres(self, forecast: Forecast) -> Array:
        """(draw, row, factor) each draw's expected next factors."""
        situations = forecast.situations
        centres = np.repeat(forecast.centres[None], self._ending_draws.shape[1], axis=0)
        for move, own in self._moves.deviations(
            self.representation.regressors(situations.state), *situations[1:]
        ):
            if move < centres.shape[2]:  # The last is the discount.
                centres[:, :, move] += own.T
        return centres

    def _through_rewards(self, forecast: Forecast) -> tuple[Array | float, Array]:
        """(row, draw) the rewards' own deviations, and their (row, regressor) slopes in the next state."""
        situations, total = forecast.situations, 0.0
        inputs = self._reward_inputs(situations, forecast.centres)
        slopes = np.zeros((len(inputs), width := inputs.shape[1] - len(self._ahead)))
        for rewards, shares in zip(self._rewards, forecast.shares, strict=False):
            for _, deviations in rewards.deviations(inputs, *situations[1:]):
                total += shares[:, None] * deviations
                rows = np.flatnonzero(shares > 1e-3)
                own = rewards.slopes(inputs[rows], *situations.at(rows)[1:], width)
                slopes[np.ix_(rows, self._ahead)] += shares[rows, None] * own
        return total, slopes

    def deviations(self, forecast: Forecast, values: Array) -> Array:
        """(row, draw) what each draw of the model adds to the expected return, to first order.

        `values` are the (row, scenario) ones of the next states, times gamma.
        """
        situations, centres, pools, shocks, scenarios, chances, rewards, discounts = forecast
        returns = np.repeat(rewards[:, :, None], chances.shape[2], axis=2)
        returns[0] += discounts[:, None] * values
        gains = (chances * returns).sum(0)
        by_odds = scenarios.weights * chances[1:] * (returns[1:] - gains)
        gains -= (gains * scenarios.weights).sum(1, keepdims=True)
        total, by_regressor = self._through_rewards(forecast)
        known = self._endings.known(situations, centres)
        total += self._endings.by_coefficient(by_odds, known, scenarios) @ self._ending_draws
        by_level = [by_regressor @ own.T for own in self.representation.level_regressors]
        total += self.levels.deviations(
            self._parents(situations), scenarios, gains, by_level, self._level_draws
        )
        if not self._moves.are_constant:
            slopes = by_regressor @ self.representation.factor_regressors.T
            if shocks.size:
                slopes += self.noise.slopes(pools, shocks, gains)
                slopes += self._endings.slopes(centres, by_odds.sum(2))
            slopes = np.c_[slopes, (scenarios.weights * chances[0] * values).sum(1)]
            inputs = self.representation.regressors(situations.state)
            for move, own in self._moves.deviations(inputs, *situations[1:]):
                total += slopes[:, move, None] * own
        return total - total.mean(1, keepdims=True)
