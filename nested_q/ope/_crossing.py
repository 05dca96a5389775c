"""A log, prepared for double reinforcement learning: its folds, and each group's gain from their terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._utils.arrays import Array, Codes, Flags
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, products_before, sampled_rows, steps_of, weights_of
from ..transitions._stages import with_stages
from ..transitions._transitions import splitter, take
from ._centring import centred
from ._drl import MarginalFold, Probabilities, Terms
from ._fqe import of_groups
from ._gains import Gain, Side, instability
from ._log import within
from ._policies import PolicyLike, in_order, query
from ._stagewise import MOST_STAGES, StagewiseFold

Fold = MarginalFold | StagewiseFold

_BY_CHANCE = 1e-3


def subject_folds(data: Transitions, n_folds: int, seed: int) -> Array:
    """(fold, row) flags of the held-out rows. A group with fewer subjects than folds is in none."""
    pairs = np.unique(np.c_[data.groups, data.subjects], axis=0)
    is_large = np.bincount(pairs[:, 0])[data.groups] >= n_folds
    tests = np.zeros((n_folds, len(data)), bool)
    if is_large.any():
        tests[:, is_large] = splitter(take(data, is_large)).folds(n_folds, seed)
    return tests


def _without_planned_end(data: Transitions, horizon: int) -> Transitions:
    """Where follow-up ends for all at the horizon, that is no risk of any state, and the stage matters."""
    steps = steps_of(data)
    ends, earlier = data.terminals[steps == horizon - 1], data.terminals[steps < horizon - 1]
    if not ends.all() or earlier.mean() ** len(ends) > _BY_CHANCE:
        return data
    return with_stages(replace(data, terminals=data.terminals & (steps != horizon - 1)))


class Crossing:
    """Of the rows within the horizon, in the groups that are ever held out."""

    def __init__(
        self, data: Transitions, tests: Array, actions: tuple[Any, ...], gamma: float, horizon: int, seed: int
    ) -> None:
        """`tests` has (fold, row) flags, and `actions` all that the log or any policy knows."""
        data, self._horizon, levels, rewards = centred(data, gamma, horizon if gamma else 1)
        if self._horizon > MOST_STAGES:
            data = _without_planned_end(data, self._horizon)
        self._whole, self._gamma, self._seed = take(data, slice(1)), gamma, seed
        held_out = np.isin(data.groups, data.groups[tests.any(0)])
        self._kept = held_out & (steps_of(data) < self._horizon)
        self._tests, kept = tests[:, self._kept].astype(bool), take(data, self._kept)
        self._levels, self._rewards = levels[self._kept] * kept.starts, rewards[self._kept]
        self.groups = np.unique(kept.groups)
        """Their codes in the whole log. Empty where too little is left to fit on."""
        if self._horizon > MOST_STAGES and not all(
            (kept.usable & ~kept.terminals)[~test].any() for test in self._tests
        ):
            self.groups = self.groups[:0]
        if not len(self.groups):
            return
        self._is_open = np.roll(kept.starts, -1) & ~within(kept, self._horizon).terminals
        codes = np.array([actions.index(label) for label in data.action_labels])[kept.actions]
        kept = replace(kept, schema=replace(kept.schema, actions=actions), actions=codes)
        if kept.schema.has_stages:  # No model has a stage after the last, whose next states never count.
            kept.next_states[:, -1] = kept.next_states[:, -1].clip(max=self._horizon)
        self._data = of_groups(kept, self.groups)

    @property
    def numbers(self) -> range:
        """Of the folds."""
        return range(len(self._tests) if len(self.groups) else 0)

    def fold(self, number: int) -> Fold:
        rng = np.random.default_rng([self._seed, number])
        kind = StagewiseFold if self._horizon <= MOST_STAGES else MarginalFold
        return kind(self._data, self._tests[number], self._gamma, self._horizon, rng)

    def terms(self, fold: Fold, policy: PolicyLike | None, propensities: Array | None = None) -> Terms:
        """None is usual care. The propensities are for the rows of the whole log."""
        known = None if propensities is None else propensities[self._kept]
        return fold.terms(None if policy is None else self._probabilities(policy), known)

    def _probabilities(self, policy: PolicyLike) -> Probabilities:
        def probabilities(states: Array, groups: Codes) -> Array:
            rows = take(self._whole, np.zeros(len(states), np.int64))
            asked = replace(rows, states=states, groups=self.groups[groups])
            return in_order(query(policy, asked, "policy"), self._data.action_labels).to_numpy()

        return probabilities

    def _side(self, terms: Sequence[Terms], group: int, rows: Flags) -> Side:
        def by_row(name: str) -> Array:
            values = np.zeros(len(rows))
            for own in terms:
                values[own.rows] = getattr(own, name)
            return values[rows]

        def averaged(name: str) -> float:
            sizes = [rows[own.rows].sum() for own in terms]
            return float(np.average([getattr(own, name)[group] for own in terms], weights=sizes))

        samples = np.array([own.samples for own in terms])[
            :, :, self._data.groups[sampled_rows(self._data)] == group
        ]
        return Side(
            (by_row("starts") + self._levels[rows]) * weights_of(self._data)[rows],
            by_row("weights") * weights_of(self._data)[rows],
            by_row("residuals"),
            by_row("propensities"),
            averaged("unsupported"),
            averaged("modelled"),
            averaged("doubt"),
            instability(samples[:, 0], samples[:, 1].mean(0)),
        )

    def gains(
        self, own: Sequence[Terms], usual: Sequence[Terms], against: Sequence[Terms] | None = None
    ) -> dict[int, Gain]:
        """By each group's code in the whole log, from each fold's terms."""
        gains = {}
        for group, code in enumerate(self.groups.tolist()):
            rows = (self._data.groups == group) & self._tests.any(0)
            data, sides = take(self._data, rows), (own, usual if against is None else against, usual)
            weights, discounts = weights_of(data), products_before(data, discounts_of(data, self._gamma))
            returns = None if self._is_open[rows].any() else self._rewards[rows] * discounts * weights
            first, second, third = (self._side(terms, group, rows) for terms in sides)
            by_episode = data.subjects[data.starts], weights[data.starts]
            gains[code] = Gain(first, second, third, returns, data.starts.cumsum() - 1, *by_episode)
        return gains
