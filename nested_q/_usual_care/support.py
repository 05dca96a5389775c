"""Which actions the log supports in a state: what usual care does there, and how many rows are near."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from sklearn.metrics import euclidean_distances

from .._tables.availability import is_available
from .._utils.arrays import Array, Codes, Flags
from .._utils.clustering import clusters, k_means, nearest
from ..approximators import _sharing
from ..transitions import Transitions
from ..transitions._episodes import weights_of
from .habit import Habit
from .sample import Sample

_LEAST_PROPENSITY, _FEWEST_ROWS = 0.01, 5
"""Both set on the problems of benchmarks.policies."""
_MOST_ROWS = 100_000
_CENTRES, _FEW_MEASUREMENTS, _FEW_VALUES = 64, 6, 8
"""A habit can be followed in so few inputs with many values. With more, the centres are the clusters'."""
_HABIT_ROWS = np.array([1, 3, 10, 30, 100, 1e9])
"""What those models may count for, beside the rows of a cluster."""
_GROUPS_SPLIT_ON = 16
"""The largest ones. The others differ only by their overall rates."""
_RATE_PRIOR = 3.0
"""Rows' worth of belief that a group takes an action as often as is expected. Set by hand."""
_COMMON = 1 / 6
"""So a ratio of 0.6 admits any action that is taken a tenth of the time. On generated problems that closed
10 points more of the gap than the ratio alone, and did no more harm."""
_SPAN = 2**13
_SAVED = ("split_groups", "cells", "sizes", "own_shares", "rates", "least_ratios", "common", "radius")


def is_rare(propensities: Array) -> Flags:
    """Of (row, action) ones: too small to support the action, unless all actions are about as rare."""
    return propensities < min(_LEAST_PROPENSITY, 0.25 / propensities.shape[1])


def centres_of(inputs: Array, rng: np.random.Generator) -> Array:
    return clusters(inputs, rng) if _is_wide(inputs) else k_means(inputs, _CENTRES, rng)


def _is_wide(inputs: Array) -> bool:
    return sum(len(np.unique(column)) > _FEW_VALUES for column in inputs[:2000].T) > _FEW_MEASUREMENTS


def is_automatic(setting: Any) -> bool:
    return isinstance(setting, bool | np.bool_) and bool(setting)


def without_deferral(setting: Any) -> Any:
    return _LEAST_PROPENSITY if is_automatic(setting) else setting


def least_propensity(setting: Any) -> float | None:
    if setting is None or isinstance(setting, bool | np.bool_):
        return _LEAST_PROPENSITY if setting else None
    return float(setting)


class UsualCare(NamedTuple):
    propensities: Array
    """(state, action)"""
    supported: Flags

    def narrow(self, permitted: Flags) -> Flags:
        """The permitted actions that are supported, or else the likeliest permitted one."""
        both = permitted & self.supported
        likeliest = np.where(permitted, self.propensities, -1).argmax(1)[:, None] == np.arange(both.shape[1])
        return np.where(both.any(1, keepdims=True), both, permitted & likeliest)


@dataclass(frozen=True)
class Support:
    """The habit, with what only the rows of a cluster or of a small group show.

    References:
        Fujimoto, Conti, Ghavamzadeh and Pineau (2019), Benchmarking batch deep reinforcement learning
        algorithms. Laroche, Trichelair and Tachet des Combes (2019), Safe policy improvement with baseline
        bootstrapping, ICML.
    """

    habit: Habit
    split_groups: Codes
    centres: Array
    """Of the inputs' clusters, for the fit to use. Some may be a single row's, so no file holds them."""
    cells: Array
    """The centres of those clusters, joined until each has enough subjects."""
    sizes: Array
    """The rows that each cell stands for."""
    own_shares: Array
    """(cell, action) what its own rows add to the propensities. The habit gives the rest."""
    rates: Array
    """(group, action) beside what those expect."""
    least_ratios: Array
    """(group,) of a propensity to the likeliest action's. A fit that can weigh the evidence raises them."""
    common: Array
    """The most that the likeliest action's propensity counts for in those ratios."""
    radius: Array
    """The median distance between two different logged states. Rows within it are near."""

    @classmethod
    def learn(
        cls, data: Transitions, scaled: Callable[[Array, Codes], Array], rng: np.random.Generator
    ) -> Support:
        """`scaled` turns states and their groups into inputs."""
        group_sizes, n_actions = np.bincount(data.groups), len(data.action_labels)
        split_groups = np.argsort(-group_sizes, kind="stable")[:_GROUPS_SPLIT_ON]
        # Of a large table, a small group keeps all its rows.
        rows = rng.permutation((rng.random(len(data)) * group_sizes[data.groups]).argsort()[:_MOST_ROWS])
        actions, groups = data.actions[rows], data.groups[rows]
        inputs = scaled(data.states[rows], groups)
        available = is_available(data.schema.columns, data.action_labels, data.states[rows])
        features = _features(inputs, groups, split_groups)
        sample = Sample.of(features, actions, available, data.subjects[rows], weights_of(data)[rows])
        (habit, logs), subjects = Habit.learn(sample, rng), sample.subjects
        held_out = habit.held_out(logs, sample)[range(len(rows)), actions]

        centres = centres_of(inputs, rng)
        cells = _sharing.pooled(inputs, nearest(inputs, centres), subjects)
        kept = _sharing.centres(inputs, cells, subjects)
        sizes = np.bincount(cells, (group_sizes / np.bincount(groups))[groups]).astype(float)
        own_shares = np.zeros((len(kept), n_actions))
        if _is_wide(inputs):
            np.add.at(own_shares, (cells, actions), sample.weights)
            total = own_shares.sum(1, keepdims=True) + _habit_rows(sample, cells, held_out)
            own_shares = (own_shares - 1).clip(0) / total  # No row vouches for its own action.
        distances = pdist(_sharing.blurred(inputs[:2000], subjects[:2000])[:200])
        radius = np.array(np.median(distances[distances > 0]) if distances.any() else 1.0)
        rates = np.ones((len(data.group_labels), n_actions))
        support = cls(
            habit,
            split_groups,
            centres,
            kept,
            sizes,
            own_shares,
            rates,
            np.zeros(len(rates)),
            np.array(_COMMON),
            radius,
        )

        seen, expected = _RATE_PRIOR * rates, _RATE_PRIOR * rates
        np.add.at(seen, (groups, actions), sample.weights)
        np.add.at(
            expected, groups, support(inputs, groups, available, None).propensities * sample.weights[:, None]
        )
        # Only the groups' ratios to each other, since all rows together have had their say.
        return replace(support, rates=seen / expected / (seen.sum(0) / expected.sum(0)))

    def __call__(self, inputs: Array, groups: Codes, available: Flags, least: float | None) -> UsualCare:
        propensities, near = np.empty(available.shape), np.empty((len(inputs), 1))
        for rows in (slice(start, start + _SPAN) for start in range(0, len(inputs), _SPAN)):
            by_habit = self.habit(_features(inputs[rows], groups[rows], self.split_groups), available[rows])
            distances = euclidean_distances(inputs[rows], self.cells, squared=True)
            own = self.own_shares[distances.argmin(1)]
            propensities[rows] = own + (1 - own.sum(1, keepdims=True)) * by_habit
            near[rows, 0] = (distances <= 1.001 * self.radius**2) @ self.sizes
        # A group that was never logged has no rates of its own.
        propensities *= np.r_[self.rates, np.ones_like(self.rates[:1])].take(groups, axis=0, mode="clip")
        propensities /= propensities.sum(1, keepdims=True)
        ratios = np.r_[self.least_ratios, self.least_ratios.max()].take(groups, mode="clip")
        is_usual = propensities >= (ratios * propensities.max(1).clip(max=self.common))[:, None]
        floor = _LEAST_PROPENSITY if least is None else least
        is_usual &= propensities >= np.where(ratios > 0, ratios.clip(max=floor), floor)[:, None]
        return UsualCare(propensities, is_usual & (propensities * near >= _FEWEST_ROWS))

    def arrays(self) -> dict[str, np.ndarray]:
        return self.habit.arrays() | {name: getattr(self, name) for name in _SAVED}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Support:
        return cls(
            Habit.from_arrays(arrays), centres=arrays["cells"], **{name: arrays[name] for name in _SAVED}
        )


def _features(inputs: Array, groups: Codes, split_groups: Codes) -> Array:
    return np.concatenate([inputs, groups[:, None] == split_groups], axis=1, dtype=float)


def _habit_rows(sample: Sample, cells: Codes, by_habit: Array) -> float:
    """The one that best predicts each subject's actions from the other subjects in the same cluster."""
    rows = pd.DataFrame({"cell": cells, "action": sample.actions, "subject": sample.subjects})

    def others(*keys: str) -> Array:
        whole, own = (rows.groupby([*keys, *more]).cell.transform("size") for more in ([], ["subject"]))
        return (whole - own).to_numpy()[:, None]

    likelihoods = (others("cell", "action") + _HABIT_ROWS * by_habit[:, None]) / (
        others("cell") + _HABIT_ROWS
    )
    return _HABIT_ROWS[np.log(likelihoods).sum(0).argmax()]
