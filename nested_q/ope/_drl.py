"""Double reinforcement learning: a model's value, corrected by its residuals under marginal density ratios.

Q and the policy's visits come from a factored model of the transitions, fitted to other subjects. A row's
ratio is the visits to its state over the rows logged there, times that of its action's probabilities. So it
makes up for rows that are missing, whether by the end of the log or by dropout that follows the state.

References:
    Kallus and Uehara (2022), Efficiently breaking the curse of horizon in off-policy evaluation with double
    reinforcement learning, Operations Research 70(6).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.isotonic import IsotonicRegression

from .._factored import course, learning
from .._factored.course import Course
from .._fqi.qfunction import chunks
from .._fqi.rows import action_columns
from .._utils.arrays import Array, Codes, Flags
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, sampled_rows, weights_of
from ..transitions._transitions import take

Probabilities = Callable[[Array, Codes], Array]
"""From states and groups' codes to (row, action) probabilities."""

_DRAWS = 32
_MEMBERS = 4
"""Logged states of an anchor, over which a policy is averaged. Set by hand."""
_BORROWED_ROWS = 10
"""With the log's overall share of known next states, in an anchor's. Set by hand."""
_CAP, _LEAST_CAP = 0.3, 10.0
"""A weight is at most this times √rows mean weights (Ionides, 2008, Truncated importance sampling), and
the model stands for the rest. Set on the ward and "clusters"."""
_RARE, _RARE_AMONG_MANY = 0.01, 0.25
"""An action lacks support below this propensity, or this share of an even one if that is less."""


class Terms(NamedTuple):
    """One fold's part in the estimate of one policy's value."""

    rows: Codes
    starts: Array
    """(row,) the model's value of an episode's first state; 0 in its other rows."""
    weights: Array
    """(row,) the discounted visits that each stands for, times its group's episodes."""
    residuals: Array
    propensities: Array
    """(row,) 1 for usual care, which no confounder can bias."""
    unsupported: Array
    """(group,) the share of the policy's decisions that usual care hardly ever takes."""
    modelled: Array
    """(group,) the share that no row stands for, which rests on the model."""
    doubt: Array
    """(group,) the posterior standard deviation of what those add."""
    samples: Array
    """(2, sampled row, action) the probabilities of the policy and of usual care, alike in all folds."""


def is_rare(propensities: Array) -> Flags:
    """Of (row, action) ones."""
    return propensities < min(_RARE, _RARE_AMONG_MANY / propensities.shape[1])


def calibration(propensities: Array, chosen: Array, data: Transitions) -> Callable[[Array], Array]:
    """From estimated propensities to how often such actions were taken, among those that a policy takes.

    An estimate that is far too low would otherwise give one row a weight that swamps all others.

    References:
        van der Laan, Lin, Carone and Luedtke (2024), Stabilized inverse probability weighting via
        isotonic calibration.
    """
    rows, actions = chosen.nonzero()
    weights = chosen[rows, actions] * weights_of(data)[rows]
    curve = IsotonicRegression().fit(propensities[rows, actions], data.actions[rows] == actions, weights)
    return lambda estimates: np.interp(estimates, curve.X_thresholds_, curve.y_thresholds_)


def _plain(data: Transitions, gamma: float, rng: np.random.Generator) -> tuple[Transitions, float]:
    """A log with neither weights nor uneven steps but the same values, and its discount, for the model.

    Rows are resampled by their weights, and a longer wait becomes a chance that the episode ends.
    """
    if data.elapsed is not None:
        discounts = discounts_of(data, gamma)
        gamma = float(discounts.max())
        data = replace(data, terminals=data.terminals | (rng.random(len(data)) * gamma > discounts))
    if data.weights is not None:
        copies = np.diff(np.floor(rng.random() + data.weights.cumsum()), prepend=0)
        data = take(data, np.arange(len(data)).repeat(copies.astype(int)))
    return data, gamma


class MarginalFold:
    """The models that are fitted without some subjects, and what they say of those."""

    def __init__(
        self, data: Transitions, test: Flags, gamma: float, horizon: int, rng: np.random.Generator
    ) -> None:
        self._data, self._rows, self._horizon = data, np.flatnonzero(test), horizon
        self._discounts, self._weights = discounts_of(data, gamma)[test], weights_of(data)
        self._test, self._seed = take(data, test), rng.integers(2**32)
        self._is_seen = data.usable & ~data.terminals
        self._following = np.where(self._is_seen[:, None], data.next_states, data.states)[test]
        train, gamma = _plain(take(data, ~test), gamma, rng)
        view, self._support = learning.survey(train, rng)
        sizes = learning.Sizes(len(data.group_labels), len(data.action_labels), _DRAWS, horizon)
        self._planner = learning.planner(view, action_columns(data.schema), sizes, gamma, rng)
        self._scaler, self._members = view.representation.scaler, _members(view, rng)
        self._anchors, self._next_anchors = view.locate(data.states), view.locate(self._following)
        self._cells = self._test.groups, self._anchors[test]
        self._taken = np.arange(len(self._rows)), self._test.actions
        self._planner.allow_for_dropout(known := self._known_shares())
        self._known = known[self._cells]
        self._habit = self._at_anchors(self._usual_care)
        self._propensities = self._usual_care(self._test.states, self._test.groups)

    def _usual_care(self, states: Array, groups: Codes) -> Array:
        return self._support(self._scaler(states), groups, None).propensities

    def _at_anchors(self, policy: Probabilities) -> Array:
        """(group, anchor, action)"""
        (n_groups, n_anchors, _), (states, anchors) = self._planner.shape, self._members
        asked = policy(np.tile(states, (n_groups, 1)), np.arange(n_groups).repeat(len(states)))
        firsts = anchors.searchsorted(np.arange(n_anchors))
        sums = np.add.reduceat(asked.reshape(n_groups, len(states), -1), firsts, axis=1)
        return sums / sums.sum(2, keepdims=True)

    def _counts(self, rows: Flags | slice = slice(None)) -> Array:
        """(group, anchor), in all folds."""
        counts = np.zeros(self._planner.shape[:2])
        np.add.at(counts, (self._data.groups[rows], self._anchors[rows]), self._weights[rows])
        return counts

    def _rows_alike(self) -> Array:
        """In each test row's group and anchor. Its subject's later rows would tell of its outcome."""
        own = pd.Series(self._weights[self._rows]).groupby([*self._cells, self._test.subjects])
        return self._counts()[self._cells] - (own.transform("sum") - own.cumsum()).to_numpy()

    def _known_shares(self) -> Array:
        """(group, anchor) of next states, among the rows that go on."""
        seen, going_on = self._counts(self._is_seen), self._counts(~self._data.terminals)
        return (seen + _BORROWED_ROWS * seen.sum() / going_on.sum()) / (going_on + _BORROWED_ROWS)

    def _residuals(self, path: Course, present: Array, following: Array) -> Array:
        """Of the test rows, averaged over the steps at which the policy is in their states.

        `present` and `following` are the (row, action) weights of Q in each row's state and in its next.
        """
        (groups, anchors), test = self._cells, self._test
        before, expected = (
            np.einsum("tgs,tgsa->gsa", path.visits, own) for own in (path.q[:-1], path.next_values)
        )
        expected, reached = expected[groups, anchors, test.actions], np.empty(len(test))
        for rows in chunks(len(test)):
            visits, q = (
                path.visits[:, groups[rows], anchors[rows]],
                path.q[1:, groups[rows], self._next_anchors[rows]],
            )
            reached[rows] = np.einsum("tr,tra,ra->r", visits, q, following[rows])
        # A row with no next state still has its reward, and the fact that it went on.
        ahead = ~test.terminals * expected + self._is_seen[self._rows] * (reached - expected) / self._known
        changes = self._discounts * ahead - (before[self._cells] * present).sum(1)
        return test.rewards + changes / path.visits.sum(0)[self._cells].clip(1e-30)

    def terms(self, policy: Probabilities | None, propensities: Array | None = None) -> Terms:
        """None is usual care, which needs no propensities. Unless all rows' are given, they are estimated."""
        test, asked, (groups, _) = self._test, policy or self._usual_care, self._cells
        table, here = self._habit, self._propensities
        if policy is not None:
            table, here = self._at_anchors(policy), policy(test.states, groups)
        first, counts, rng = (
            self._counts(self._data.starts),
            self._counts(),
            np.random.default_rng(self._seed),
        )
        episodes, n_draws = first.sum(1), 0 if policy is None else _DRAWS
        path = course.follow(self._planner, table, first / episodes[:, None], self._horizon, n_draws, rng)
        visits = path.visits.sum(0)
        by_state, steps = visits[self._cells] / self._rows_alike(), visits.sum(1)
        most = steps * np.maximum(_CAP * np.sqrt(counts.sum(1)), _LEAST_CAP) / counts.sum(1)

        present, habit, weights, chances, lacking = (
            here,
            table,
            by_state,
            np.ones(len(test)),
            np.zeros(len(test)),
        )
        if policy is not None:
            calibrated = calibration(self._propensities, here, test)
            present, habit = np.eye(here.shape[1])[test.actions], calibrated(self._habit)
            usual = calibrated(self._propensities)
            chances = usual[self._taken] if propensities is None else propensities[self._rows]
            weights = by_state * here[self._taken] / chances.clip(1e-30)
            lacking = (here * is_rare(usual)).sum(1)
        left = (visits[:, :, None] * table - (most[:, None] * counts)[:, :, None] * habit).clip(0)
        residuals, sample = (
            self._residuals(path, present, asked(self._following, groups)),
            sampled_rows(self._data),
        )
        return Terms(
            rows=self._rows,
            starts=test.starts * (path.q[0][self._cells] * here).sum(1),
            weights=np.minimum(weights, most[groups]) * episodes[groups],
            residuals=np.where(weights > 0, residuals, 0),
            propensities=chances,
            unsupported=np.bincount(groups, by_state * lacking, len(steps))
            / np.bincount(groups, by_state, len(steps)).clip(1e-30),
            modelled=left.sum((1, 2)) / steps,
            doubt=np.sqrt((np.einsum("gsa,gsad->gd", left, path.deviations) ** 2).sum(1) / _DRAWS),
            samples=np.array(
                [
                    own(self._data.states[sample], self._data.groups[sample])
                    for own in (asked, self._usual_care)
                ]
            ),
        )


def _members(view: learning.View, rng: np.random.Generator) -> tuple[Array, Codes]:
    """A few logged states of each anchor, and their anchors, in order. A policy may know no other states."""
    steps, _, anchors = view
    states, owners = np.r_[steps.states, steps.next_states], np.r_[anchors.of_state, anchors.of_next]
    shuffled = pd.Series(owners).sample(frac=1, random_state=rng)
    chosen = shuffled.groupby(shuffled).head(1 if anchors.kind == "repeated" else _MEMBERS).sort_values()
    return states[chosen.index], chosen.to_numpy()
