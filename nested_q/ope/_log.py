"""The logged rows that lie within the horizon, with what the evaluated policy would do in them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError
from ..transitions import Transitions
from ..transitions._checks import check_horizon
from ..transitions._episodes import discounts_of, products_before, steps_of, weights_of
from ..transitions._transitions import splitter, take
from ._estimators import Control, Episodes, Statistic, logged_value


def choose_horizon(data: Transitions, horizon: int | None, extrapolate: bool) -> int:
    ends = np.roll(data.starts, -1)
    lengths, is_truncated = steps_of(data)[ends] + 1, ~data.terminals[ends]
    longest = int(lengths.max())
    shortest = int(lengths[is_truncated].min(initial=longest))
    if horizon is None:
        return longest if extrapolate else shortest
    check_horizon(horizon, longest)
    if is_truncated.any() and horizon > (longest if extrapolate else shortest):
        raise DataError(
            f"horizon={horizon} is beyond {np.sum(lengths[is_truncated] < horizon)} episodes that are "
            f"truncated, not terminal, so their later rewards are unknown. Lower it to {shortest}, "
            f"or let a model fill in up to {longest} steps with extrapolate=True (--extrapolate)."
        )
    return int(horizon)


def without_policy(data: Transitions, horizon: int, gamma: float = 1.0) -> Log:
    no_policy = np.zeros((len(data), len(data.action_labels)))
    return Log(data, horizon, gamma, no_policy, no_policy)


def within(data: Transitions, horizon: int) -> Transitions:
    """The first steps of each episode. The horizon's last one is terminal, as nothing after it counts."""
    kept = take(data, steps_of(data) < horizon)
    return replace(kept, terminals=kept.terminals | (steps_of(kept) == horizon - 1))


@dataclass(frozen=True)
class Log:
    data: Transitions
    horizon: int
    gamma: float
    policy: Array
    """(row, action) probabilities."""
    next_policy: Array
    """The same at each row's next state; arbitrary where there is none."""

    def __getitem__(self, rows: Flags) -> Log:
        """Whole episodes."""
        return replace(
            self, data=take(self.data, rows), policy=self.policy[rows], next_policy=self.next_policy[rows]
        )

    @cached_property
    def cells(self) -> tuple[Codes, Codes]:
        """Each row's episode, counted from 0, and its step."""
        return self.data.starts.cumsum() - 1, steps_of(self.data)

    @cached_property
    def ends(self) -> Flags:
        return np.roll(self.data.starts, -1)

    @cached_property
    def is_open(self) -> Flags:
        """For each episode, whether it is cut off before the horizon."""
        return ~self.data.terminals[self.ends]

    @property
    def subjects(self) -> Codes:
        """For each episode."""
        return self.data.subjects[self.ends]

    @cached_property
    def weights(self) -> Array:
        """For each episode. A censoring weight is the last row's, unless a model fills in what is lost."""
        return weights_of(self.data)[self.data.starts if self.is_open.any() else self.ends]

    @cached_property
    def discounts(self) -> Array:
        """From each row to the next."""
        return discounts_of(self.data, self.gamma)

    def _by_step(self, amounts: Array) -> tuple[Array, float]:
        """Padded, with the discount that is left to apply for each step: none, where the steps are uneven."""
        if self.data.elapsed is None:
            return self.padded(amounts), self.gamma
        return self.padded(amounts * products_before(self.data, self.discounts)), 1.0

    @cached_property
    def is_alone(self) -> Flags:
        """For each row, whether its group has just one subject, and so cannot be cross-fitted."""
        pairs = np.unique(np.c_[self.data.groups[self.ends], self.subjects], axis=0)
        return np.bincount(pairs[:, 0])[self.data.groups] < 2

    def folds(self, seed: int, n_folds: int | None = None) -> list[tuple[Flags, Flags]]:
        """Training and test rows, by default in as many folds as suit. Rows that are alone are in neither."""
        if not (others := ~self.is_alone).any():
            return []
        among = splitter(take(self.data, others))
        parts = among.cross_fitting_folds(seed) if n_folds is None else among.folds(n_folds, seed)
        tests = np.zeros((len(parts), len(others)), bool)
        tests[:, others] = parts
        return [(others & ~test, test) for test in tests]

    def time_left(self, ahead: int = 0) -> Array:
        """The discounted number of steps that remain, as a share of the whole: Q is roughly in proportion."""
        sums = np.r_[0, np.cumsum(self.gamma ** np.arange(self.horizon, dtype=float))]
        return sums[self.horizon - self.cells[1] - ahead] / sums[-1]

    def padded(self, values: Array) -> Array:
        """(row,) as (episode, step), with zeros after an episode's end."""
        episode, step = self.cells
        table = np.zeros((episode[-1] + 1, step.max() + 1))
        table[episode, step] = values
        return table

    def taken(self, by_action: Array) -> Array:
        """(..., row, action) at the logged actions."""
        return by_action[..., np.arange(len(self.data)), self.data.actions]

    def episodes(self, propensities: Array) -> Episodes:
        with np.errstate(divide="ignore"):
            log_ratios = np.log(self.taken(self.policy)) - np.log(propensities)
        rewards, gamma = self._by_step(self.data.rewards)
        return Episodes(rewards, self.padded(log_ratios), gamma)

    def logged_value(self) -> Statistic:
        rewards, gamma = self._by_step(self.data.rewards)
        as_logged = Episodes(rewards, np.zeros_like(rewards), gamma)
        return logged_value(as_logged, self.cells[1][self.ends] + 1, self.is_open).weighted(self.weights)

    def control(self, q: Array, v: Array, tails: Array | float = 0.0) -> Control:
        """From a model's Q of each row, V of its state, and `tails`, for each episode: what the model
        expects after its last reward, discounted to that step."""
        to_come = self.discounts * np.roll(v, -1)
        to_come[self.ends] = tails
        return Control(v[self.data.starts], self._by_step(self.data.rewards + to_come - q)[0])
