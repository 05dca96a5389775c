"""A policy's Q, from a stack of sequential regressions on logged rows. It uses no propensity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import nnls
from sklearn.ensemble import HistGradientBoostingRegressor

from .._fqi.qfunction import chunks
from .._utils.arrays import Array, Codes
from .._utils.learners import fitted_copy
from .._utils.products import Table
from ._panel import Panel
from ._sweeps import Predictor, Ridge, backwards

_SEARCHES, _LEARNERS_SWEEPS = 3, 3
"""They bound the time: the searches for terms, and the fits of a user's learner."""
_FEWEST_BOOSTED = 500
"""Rows. With fewer, its leaves would hold little but noise."""
_BOOSTING = HistGradientBoostingRegressor(
    max_iter=40, max_leaf_nodes=12, min_samples_leaf=30, max_features=0.5, max_bins=63, early_stopping=False
)


def _learned(
    learner: Any, train: Panel, policy: Array, targets: Array, rng: np.random.Generator
) -> Predictor:
    """It sees the inputs, the codings of the action, and the policy's chance of that action."""
    weights, codings = train.sizes * train.completions, train.codings
    inputs, known = np.c_[train.inputs, codings[train.data.actions], train.taken(policy)], weights > 0
    model = fitted_copy(learner, inputs[known], targets[known], weights[known], rng)

    def predict(inputs: Table, actions: Codes, policy: Array) -> Array:
        is_taken, q = actions[:, None] == np.arange(policy.shape[1]), np.zeros(policy.shape)
        rows, asked = np.nonzero(is_taken | (policy > 0))
        q[rows, asked] = np.ravel(model.predict(np.c_[inputs[rows], codings[asked], policy[rows, asked]]))
        return np.array([q[is_taken], (q * policy).sum(1)])

    return predict


def _predicted(predictor: Predictor, panel: Panel, policy: Array) -> Array:
    return np.hstack(
        [predictor(panel.inputs[r], panel.data.actions[r], policy[r]) for r in chunks(len(policy))]
    )


def regress(
    train: Panel,
    test: Panel,
    policies: tuple[Array, Array],
    learners: Sequence[Any],
    rng: np.random.Generator,
) -> Array:
    """(learner, 2, test row): Q at the logged action, and V. `policies` has the probabilities in both parts.

    The default learners are a ridge regression, and the same beside boosted trees. The first also gives
    the targets from which a user's own start.
    """
    (policy, tested), nothing = policies, np.zeros((2, len(train.data)))
    if not train.completions.any():
        return np.zeros((max(1, len(learners)), 2, len(tested)))

    followed = train.taken(policy)
    sweep = backwards(train, np.ones(len(policy)), nothing)
    ridge = Ridge(train, policy, sweep.targets)
    for searches_left in reversed(range(_SEARCHES + 1)):
        ridge.calibrate(sweep.targets)
        sweep, fitted = ridge.iterate(sweep.targets, nothing)
        is_new = searches_left and ridge.extend(sweep.targets - fitted[0])
        # The first targets were usual care's, so the first penalties are never the last.
        if not is_new and searches_left < _SEARCHES:
            break

    members = []
    for learner in learners:
        own = sweep
        for _ in range(min(len(train.by_step), _LEARNERS_SWEEPS)):
            predictor = _learned(learner, train, policy, own.targets, rng)
            own = backwards(train, followed, _predicted(predictor, train, policy))
        members.append(own.values(test.steps, _predicted(predictor, test, tested)))
    if not learners:
        members.append(sweep.values(test.steps, _predicted(ridge.predictor(), test, tested)))
        if np.count_nonzero(train.completions) >= _FEWEST_BOOSTED:
            trees = _learned(_BOOSTING, train, policy, sweep.targets - fitted[0], rng)
            sweep, _ = ridge.iterate(sweep.targets, _predicted(trees, train, policy))
            both = _predicted(ridge.predictor(), test, tested) + _predicted(trees, test, tested)
            members.append(sweep.values(test.steps, both))
    return np.array(members)


def stacked(panel: Panel, members: Array) -> Array:
    """(2, row): the mean of the learners' held-out predictions that is nearest to their common targets."""
    errors = (members[:, 0] - panel.targets(members[:, 1].mean(0))) * np.sqrt(panel.sizes * panel.completions)
    errors /= np.linalg.norm(errors) + 1e-300
    # With a row that asks for a sum of 1, the solution is in proportion to the best shares.
    shares = nnls(np.r_[errors.T, np.ones((1, len(members)))], np.r_[np.zeros(errors.shape[1]), 1])[0]
    return np.tensordot(shares / shares.sum(), members, 1)
