"""Whether the visit says anything of the action, the reward or the ending that the state does not.

References:
    Shah and Peters (2020), The hardness of conditional independence testing and the generalised covariance
    measure, Annals of Statistics 48(3).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.stats import norm, rankdata
from sklearn.ensemble import ExtraTreesRegressor

from .._tables.schema import Scaler
from .._utils.arrays import Array, Codes, Flags, commonest
from ._transitions import Transitions, take

ACTION, REWARD, ENDING = "the action", "the reward", "the ending"
_LEVEL = 0.001
"""For each of the three. A false finding costs the user a column at every prediction."""
_MOST_ROWS = 8000
"""They show a partial correlation of about 0.05. A smaller one may be the regressions' own error."""
_BANDS = 12
_DETERMINED = 1e-4
"""The share of its variance below which a residual is taken for rounding error."""


def own_clock(data: Transitions) -> int | None:
    """The state column that already tells the visit, if there is one."""
    _, first, visits = np.unique(data.visits, return_index=True, return_inverse=True)
    if len(first) > 1:
        for column, values in enumerate(data.states.T):
            by_visit = values[first]
            # A few rows rule out most columns, which is far quicker than reading each in full.
            if len(np.unique(by_visit)) == len(first) and all(
                (values[rows] == by_visit[visits[rows]]).all() for rows in (slice(1000), slice(None))
            ):
                return column
    return None


def examined(data: Transitions) -> Transitions:
    """With the findings in its protocol. Its parts inherit them, so that all folds treat time alike."""
    if data.schema.protocol.time_predicts is not None:
        return data
    protocol = replace(data.schema.protocol, time_predicts=_findings(data))
    return replace(data, schema=replace(data.schema, protocol=protocol))


def covariates(data: Transitions, without: int | None) -> Array:
    """Scaled states, less one column, and groups."""
    states = data.states * (np.arange(data.states.shape[1]) != without)
    inputs = np.c_[Scaler.learn(data.schema.columns, states)(states), commonest(data.groups)]
    return inputs[:, np.ptp(inputs, axis=0) > 0]


def linear_residuals(inputs: Array, targets: Array) -> Array:
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    gram = inputs.T @ inputs + 1e-6 * np.eye(inputs.shape[1])
    return targets - inputs @ np.linalg.solve(gram, inputs.T @ targets)


def _forest_residuals(halves: Flags) -> Callable[[Array, Array], Array]:
    """Each half's, from the better of a line and a forest that are fitted to the other half."""

    def residuals(inputs: Array, targets: Array) -> Array:
        by_line = linear_residuals(inputs, targets)
        if not inputs.shape[1] or halves.all() or not halves.any():
            return by_line
        # The line's fit is an input too, so that the trees can follow a boundary that runs across columns.
        inputs, left = np.c_[inputs, targets - by_line], np.empty_like(targets)
        for test in (halves, ~halves):
            forest = ExtraTreesRegressor(20, min_samples_leaf=3, random_state=0)
            forest.fit(inputs[~test], targets[~test].squeeze())
            left[test] = targets[test] - forest.predict(inputs[test]).reshape(test.sum(), -1)
        return np.where(left.var(0) < by_line.var(0), left - left.mean(0), by_line)

    return residuals


def _earlier(visits: Codes) -> Array:
    """(row, cut) whether the visit is no later than each cut. The first and the last stand alone."""
    cuts = np.r_[0, np.quantile(visits, np.arange(1, _BANDS) / _BANDS, method="lower"), visits.max() - 1]
    return (visits[:, None] <= np.unique(cuts[cuts < visits.max()])).astype(float)


def _covary(outcomes: Array, times: Array, modifiers: Array) -> bool:
    """Whether any residual outcome goes with any residual time, over all or along any modifier."""
    if not (outcomes.size and times.size):
        return False
    bar = norm.isf(_LEVEL / (2 * outcomes.shape[1] * times.shape[1] * modifiers.shape[1]))
    for time in times.T:
        terms = time[:, None] * modifiers
        # The observed variance is too small where an event is rare, and the pooled one where noise varies.
        variances = np.maximum((outcomes**2).T @ terms**2, np.outer(outcomes.var(0), (terms**2).sum(0)))
        if ((outcomes.T @ terms) ** 2 > bar**2 * variances).any():
            return True
    return False


def _predicts(visits: Codes, inputs: Array, outcomes: Array, halves: Flags) -> bool:
    """A line screens quickly. What it finds may be a curve in the state, which the forest then explains."""
    earlier, modifiers = _earlier(visits), np.c_[np.ones(len(inputs)), inputs - inputs.mean(0)]
    outcomes = outcomes[:, np.ptp(outcomes, axis=0) > 0]
    outcomes = outcomes - outcomes.mean(0)
    for residuals in (linear_residuals, _forest_residuals(halves)):
        if not (earlier.size and outcomes.size):
            return False
        left, times = residuals(inputs, outcomes), residuals(inputs, earlier)
        times = np.c_[times, np.diff(times, axis=1)]
        left, times = left[:, left.var(0) > _DETERMINED * outcomes.var(0)], times[:, times.var(0) > 1e-9]
        if not _covary(left, times, modifiers):
            return False
    return True


def _findings(data: Transitions) -> tuple[str, ...]:
    if not np.ptp(data.visits):
        return ()
    clock, rng = own_clock(data), np.random.default_rng(0)
    halves = rng.permutation(data.subjects.max() + 1) % 2 == 0
    data = take(data, np.sort(rng.permutation(len(data))[:_MOST_ROWS]))
    before, actions = covariates(data, clock), commonest(data.actions)
    after = np.c_[before, actions[:, 1:]]
    questions = {
        ACTION: (before, actions[:, 1:] if actions.shape[1] == 2 else actions),
        REWARD: (after, rankdata(data.rewards)[:, None]),  # So that one wild value finds nothing.
        ENDING: (after, data.terminals[:, None].astype(float)),
    }
    return tuple(
        name for name, asked in questions.items() if _predicts(data.visits, *asked, halves[data.subjects])
    )
