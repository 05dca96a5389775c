"""The estimators' formulas, on (episode, step) arrays.

Each returns a `Statistic`, so that an estimate and its bootstrap replicates come from one formula.

References:
    Importance sampling: Precup, Sutton and Singh (2000), Eligibility traces for off-policy policy
    evaluation, ICML.
    DR: Jiang and Li (2016), Doubly robust off-policy value evaluation for reinforcement learning, ICML.
    WDR: Thomas and Brunskill (2016), Data-efficient off-policy policy evaluation for reinforcement
    learning, ICML.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array, Codes, Flags


class Statistic(NamedTuple):
    """A function of sums over the episodes."""

    terms: Array
    """(episode, term)"""
    combine: Callable[[Array], Array]
    """From (replicate, term) sums to each replicate's estimate; NaN where it is undefined."""

    def __call__(self, counts: Array) -> Array:
        """For (replicate, episode) multiplicities."""
        return self.combine(counts @ self.terms)

    def weighted(self, weights: Array) -> Statistic:
        """With one for each episode."""
        return Statistic(self.terms * weights[:, None], self.combine)

    def then(self, function: Callable[[Array], Array]) -> Statistic:
        return Statistic(self.terms, lambda sums: function(self.combine(sums)))

    @property
    def value(self) -> float:
        value = float(self.combine(self.terms.sum(0, keepdims=True))[0])
        return value if math.isfinite(value) else math.nan


@dataclass(frozen=True)
class Episodes:
    """After an episode's end, rewards and log ratios are 0: its weight stays in every later denominator."""

    rewards: Array
    log_ratios: Array
    """Of the evaluated policy's probability of the logged action to the logging policy's."""
    gamma: float

    @cached_property
    def discounts(self) -> Array:
        return self.gamma ** np.arange(self.rewards.shape[1], dtype=float)

    @cached_property
    def returns(self) -> Array:
        return self.rewards @ self.discounts

    @cached_property
    def log_weights(self) -> Array:
        return self.log_ratios.cumsum(1)

    @cached_property
    def weights(self) -> Array:
        return np.exp(self.log_weights)

    @cached_property
    def relative_weights(self) -> Array:
        """As shares of each step's largest, which neither overflow nor all vanish."""
        largest = self.log_weights.max(0)
        return np.exp(self.log_weights - np.where(np.isneginf(largest), 0, largest))

    @cached_property
    def effective_sizes(self) -> Array:
        """Kish's effective number of episodes at each step."""
        weights = self.relative_weights
        return weights.sum(0) ** 2 / np.square(weights).sum(0).clip(1)


class Control(NamedTuple):
    """What a model of Q says of the episodes."""

    start: Array
    """(episode,) the first state's value."""
    residuals: Array
    """(episode, step) r + γ·V(s′) − Q(s, a)."""


def _weighted_means(weights: Array, values: Array) -> Statistic:
    """One for each column."""

    def ratios(sums: Array) -> Array:
        totals, sizes = np.split(sums, 2, axis=1)
        return np.divide(totals, sizes, out=np.full_like(totals, np.nan), where=sizes > 0)

    return Statistic(np.c_[weights * values, weights], ratios)


def mean(values: Array, weights: Array | None = None) -> Statistic:
    return _weighted_means(np.ones_like(values) if weights is None else weights, values).then(np.ravel)


def importance(episodes: Episodes) -> Statistic:
    return mean(episodes.weights[:, -1] * episodes.returns)


def per_decision(episodes: Episodes) -> Statistic:
    return mean((episodes.weights * episodes.rewards) @ episodes.discounts)


def weighted_importance(episodes: Episodes) -> Statistic:
    return mean(episodes.returns, episodes.relative_weights[:, -1])


def weighted_per_decision(episodes: Episodes) -> Statistic:
    by_step = _weighted_means(episodes.relative_weights, episodes.rewards)
    return by_step.then(lambda means: means @ episodes.discounts)


def direct(episodes: Episodes, control: Control) -> Statistic:
    return mean(control.start)


def doubly_robust(episodes: Episodes, control: Control) -> Statistic:
    """Also MRDR and SCOPE, which differ only in the model: SCOPE's Q ignores the action."""
    return mean(control.start + (episodes.weights * control.residuals) @ episodes.discounts)


def partial_returns(episodes: Episodes, control: Control) -> Statistic:
    """(replicate, 1 + step): the model's value, corrected by the weights for 0, 1, 2, ... steps."""
    weights = np.c_[np.ones_like(control.start), episodes.relative_weights]
    by_step = _weighted_means(weights, np.c_[control.start, control.residuals * episodes.discounts])
    return by_step.then(lambda means: means.cumsum(1))


def weighted_doubly_robust(episodes: Episodes, control: Control) -> Statistic:
    return partial_returns(episodes, control).then(lambda returns: returns[:, -1])


def logged_value(episodes: Episodes, lengths: Codes, is_open: Flags) -> Statistic:
    """The mean return. Open episodes, cut off before the horizon, count as in a Kaplan-Meier curve."""
    if not is_open.any():
        return mean(episodes.returns)
    steps_left = lengths[:, None] - np.arange(len(episodes.discounts))
    seen, ends = (steps_left > 0) * 1.0, ((steps_left == 1) & ~is_open[:, None]) * 1.0

    def value(means: Array) -> Array:
        rewards, hazards = np.split(means, 2, axis=1)
        running = np.c_[np.ones(len(means)), 1 - hazards[:, :-1]]
        # Once every episode has ended, later steps pay nothing, though none is seen.
        has_ended = np.logical_or.accumulate(running == 0, axis=1)
        return np.where(has_ended, 0, running.cumprod(1) * rewards) @ episodes.discounts

    return _weighted_means(np.c_[seen, seen], np.c_[episodes.rewards, ends]).then(value)
