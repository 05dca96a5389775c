"""Augmented inverse probability weighting, for a few stages.

There a product of step weights is still small, and needs no model of the transitions. Each stage has its own
propensities and its own regression for Q, so the stages may differ in any way.

References:
    Zhang, Tsiatis, Laber and Davidian (2013), Robust estimation of optimal dynamic treatment regimes for
    sequential treatment decisions, Biometrika 100(3).
"""

from __future__ import annotations

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV

from .._tables.schema import Scaler
from .._utils.arrays import Array, Codes, Flags
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, products_before, sampled_rows, steps_of, weights_of
from ..transitions._transitions import take
from ._behavior import estimate_in_step
from ._drl import Probabilities, Terms, calibration, is_rare

MOST_STAGES = 4
"""With two even actions, a policy then keeps a sixteenth of the episodes. Set by hand."""
_PENALTIES = np.logspace(-2, 4, 13)
_MOST_ROWS, _MOST_TERMS = 20_000, 400
"""Of a stage's regression, which only lowers the variance. Set by hand."""
_LEAST_STAY = 0.05
"""The chance of a next row. It keeps a separated logistic regression from giving one row all the weight."""


class StagewiseFold:
    """It serves as a `MarginalFold` does."""

    def __init__(
        self, data: Transitions, test: Flags, gamma: float, horizon: int, rng: np.random.Generator
    ) -> None:
        self._data, self._test, self._seed = data, test, int(rng.integers(2**32))
        self._discounts, steps = discounts_of(data, gamma), steps_of(data)
        self._stages = [np.flatnonzero(steps == step) for step in range(steps.max() + 1)]
        self._has_next = ~np.roll(data.starts, -1)
        self._is_complete = self._has_next | data.terminals | (steps == horizon - 1)
        self._usual, self._stay = np.zeros((len(data), len(data.action_labels))), np.ones(len(data))
        for rows in self._stages:
            self._usual[rows] = self._propensities(rows)
            if not self._is_complete[rows].all():
                self._stay[rows] = self._chances_to_stay(rows)

    def _propensities(self, rows: Codes) -> Array | float:
        if self._test[rows].all():
            return 1 / len(self._data.action_labels)
        return estimate_in_step(take(self._data, rows), self._test[rows], self._seed)

    def _inputs(self, rows: Codes) -> Array:
        states, groups = self._data.states[rows], self._data.groups[rows]
        inputs = np.c_[
            Scaler.learn(self._data.schema.columns, states)(states), groups[:, None] == np.unique(groups)
        ]
        return np.c_[np.ones(len(rows)), inputs[:, np.ptp(inputs, axis=0) > 0]]

    def _chances_to_stay(self, rows: Codes) -> Array:
        """Given the state and the action, for the rows that go on."""
        goes_on, stays = ~self._data.terminals[rows], self._has_next[rows]
        train = goes_on & ~self._test[rows]
        if len(np.unique(stays[train])) < 2:
            return np.where(goes_on, max(stays[goes_on].mean(), _LEAST_STAY), 1)
        design = np.c_[self._inputs(rows), np.eye(self._usual.shape[1])[self._data.actions[rows]]]
        chances = (
            LogisticRegression(max_iter=500).fit(design[train], stays[train]).predict_proba(design)[:, 1]
        )
        return np.where(goes_on, chances.clip(_LEAST_STAY), 1)

    def _regression(self, rows: Codes, targets: Array) -> Array:
        """(row, action) a ridge regression with slopes by action, and a forest on what that leaves."""
        inputs, actions, n_actions = self._inputs(rows), self._data.actions[rows], self._usual.shape[1]
        train = np.flatnonzero(~self._test[rows] & self._is_complete[rows])[:_MOST_ROWS]
        if len(train) < 3:
            return np.zeros((len(rows), n_actions))
        by_action = inputs if inputs.shape[1] * n_actions <= _MOST_TERMS else inputs[:, :1]

        def design(own: Codes | slice, taken: Codes) -> tuple[Array, Array]:
            flags = np.eye(n_actions)[taken]
            slopes = (flags[:, :, None] * by_action[own, None]).reshape(len(taken), -1)
            return np.c_[inputs[own], slopes], np.c_[inputs[own], flags]

        (linear, plain), weights = design(train, actions[train]), weights_of(self._data)[rows][train]
        ridge = RidgeCV(_PENALTIES).fit(linear, targets[train], weights)
        forest = ExtraTreesRegressor(20, min_samples_leaf=20, random_state=self._seed)
        forest.fit(plain, targets[train] - ridge.predict(linear), weights)
        designs = (design(slice(None), np.full(len(rows), action)) for action in range(n_actions))
        return np.column_stack([ridge.predict(linear) + forest.predict(plain) for linear, plain in designs])

    def terms(self, policy: Probabilities | None, propensities: Array | None = None) -> Terms:
        data, test, taken = self._data, self._test, (np.arange(len(self._data)), self._data.actions)
        chosen = self._usual if policy is None else policy(data.states, data.groups)
        values, residuals = np.zeros((2, len(data)))
        for rows in reversed(self._stages):
            targets = (data.rewards + self._has_next * self._discounts * np.roll(values, -1))[rows]
            q = self._regression(rows, targets)
            values[rows] = (q * chosen[rows]).sum(1)
            residuals[rows] = targets - (
                values[rows] if policy is None else q[range(len(q)), data.actions[rows]]
            )

        chances = np.ones(len(data))
        if policy is not None:
            chances = self._usual[taken] if propensities is None else propensities
        ratios = np.ones(len(data)) if policy is None else chosen[taken] / chances
        # The user's censoring weights already make up for the rows that are not reached.
        reaching = 1 if "censoring" in dict(data.schema.protocol.weight) else self._stay
        reached = products_before(data, ratios * self._discounts / reaching)
        usual = calibration(self._usual[test], chosen[test], take(data, test))(self._usual)
        lacking = (chosen * is_rare(usual)).sum(1) * (policy is not None)
        n_groups, sample = len(data.group_labels), sampled_rows(data)
        lacks, visits = (
            np.bincount(data.groups[test], one[test], n_groups) for one in (reached * lacking, reached)
        )
        return Terms(
            rows=np.flatnonzero(test),
            starts=(data.starts * values)[test],
            weights=(reached * ratios * self._is_complete / self._stay)[test],
            residuals=residuals[test],
            propensities=chances[test],
            unsupported=lacks / visits.clip(1e-30),
            modelled=np.zeros(n_groups),
            doubt=np.zeros(n_groups),
            samples=np.array([chosen[sample], self._usual[sample]]),
        )
