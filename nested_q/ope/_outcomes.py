"""A policy's Q, by sequential regression on logged rows. It uses no propensity.

All steps share one regression, which sees the step. Each has a level and a scale of its own, so that no
gain depends on the rewards' level, and an outcome that comes last does not drown the earlier steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import nnls
from scipy.sparse import csr_array
from sklearn.ensemble import HistGradientBoostingRegressor

from .._fqi.qfunction import chunks
from .._utils import products
from .._utils.arrays import Array, Codes
from .._utils.learners import fitted_copy
from .._utils.products import Factors, Table, crossed
from ._panel import GROUP, PAST, STATE, TIME, Panel, action_codings, standardized

Predictor = Callable[[Table, Codes, Array], Array]
"""From inputs, actions and the policy's probabilities to (2, row): at the action, and under the policy."""

_TRACE = 0.7
"""The share of its later residuals that a row's target keeps while the log follows the policy."""
_SEARCHES, _SWEEPS, _LEARNERS_SWEEPS = 3, 6, 3
"""They bound the time: the searches for terms, the sweeps after each, and the fits of a user's learner."""
_MOST_SLOPES = 32
"""Columns of the state that start with slopes by action, group and step. The search may add others."""
_SCALE_ROWS = 5
"""What the next step's scale counts for in a step's own."""
_FEWEST_BOOSTED = 500
"""Rows."""
_BOOSTING = HistGradientBoostingRegressor(
    max_iter=40, max_leaf_nodes=12, min_samples_leaf=30, max_features=0.5, max_bins=63, early_stopping=False
)


class _Sweep(NamedTuple):
    levels: Array
    scales: Array
    lowest: Array
    highest: Array
    """These four are (step,). Q stays within its targets' range, or an error could grow from step to step."""
    targets: Array
    """(row,) less the level, over the scale."""

    def values(self, steps: Codes | int, fitted: Array) -> Array:
        steps = np.minimum(steps, len(self.levels) - 1)
        return (self.levels[steps] + self.scales[steps] * fitted).clip(
            self.lowest[steps], self.highest[steps]
        )


def _sweep(train: Panel, followed: Array, fitted: Array) -> _Sweep:
    """Backwards, with the (2, row) regression. `followed` is the policy's chance of each logged action."""
    weights, rewards = train.sizes * train.completions, train.data.rewards
    traces, variance = _TRACE * followed * (weights > 0), float(rewards.var()) or 1.0
    sweep, ahead = (
        _Sweep._make([*np.zeros((4, len(train.by_step))), np.zeros(len(weights))]),
        np.zeros(len(weights) + 1),
    )
    for step, rows in reversed(list(enumerate(train.by_step))):
        own, shares = rewards[rows] + train.discounts[rows] * ahead[rows + 1], weights[rows]
        count, shares = np.count_nonzero(shares), shares / (shares.sum() or 1)
        variance = float(count * shares @ (own - shares @ own) ** 2 + _SCALE_ROWS * variance) / (
            count + _SCALE_ROWS
        )
        sweep.scales[step] = scale = max(variance**0.5, 1e-3 * sweep.scales.max())
        sweep.levels[step] = level = shares @ (own - scale * fitted[0, rows])
        known = own[shares > 0] if count else own
        sweep.lowest[step], sweep.highest[step] = known.min(), known.max()
        q, v = sweep.values(step, fitted[:, rows])
        ahead[rows], sweep.targets[rows] = v + traces[rows] * (own - q), (own - level) / scale
    return sweep


class _Ridge:
    """On products of inputs with at most one coding of the action, so that V needs only its mean."""

    def __init__(self, train: Panel, policy: Array, targets: Array) -> None:
        self._train, self._followed = train, train.taken(policy)
        weights = train.sizes * train.completions
        self._weights = weights / weights[weights > 0].mean()
        self._factors = factors = Factors.learn(train.inputs, targets[:, None], train.kinds != PAST)
        broad, fine = action_codings(train.data.schema)
        self._codings = np.c_[broad, fine]
        logged = np.c_[self._followed, self._codings[train.data.actions]]
        self._centre, self._spread = (
            logged.mean(0),
            np.where(standardized(logged).any(0), logged.std(0), np.inf),
        )
        # Rare actions' flags keep their size, or each would get a wide prior.
        self._spread[1 + broad.shape[1] :] = self._spread[1 + broad.shape[1] :].clip(0.5)
        self._values = self._both(train.inputs, train.data.actions, policy)

        states, groups, times, past = (
            factors.lines(np.flatnonzero(train.kinds == kind)) for kind in (STATE, GROUP, TIME, PAST)
        )
        self._actions = 1 + len(factors.column) + np.arange(len(self._centre))
        (agrees, doses, flags), few = np.split(self._actions, [1, 1 + broad.shape[1]]), states[:_MOST_SLOPES]
        main = np.r_[agrees, doses]
        blocks = [
            crossed(main), crossed(flags), crossed(np.r_[states, groups, times]), crossed(past),
            crossed(agrees, few), crossed(doses[:4], few), crossed(main, times), crossed(main, groups),
            crossed(times[:2], few), crossed(groups[:2], few), crossed(groups[:1], main[:3], few),
        ]  # fmt: skip
        self._terms = np.concatenate(blocks)
        self._blocks = 1 + np.arange(len(blocks)).repeat([len(block) for block in blocks])
        self._found = len(blocks) + 1
        self._designs = [products.design(own, self._terms) for own in self._values]
        self._means = csr_array((self._weights, (train.steps, np.arange(len(targets)))))
        self._means = csr_array(self._means / self._means.sum(1).clip(1e-30)[:, None]).astype(np.float32)
        self._slopes = np.zeros(len(self._terms), np.float32)

    def _both(self, inputs: Table, actions: Codes, policy: Array) -> list[Table]:
        values = self._factors(inputs)
        taken = np.c_[policy[np.arange(len(actions)), actions], self._codings[actions]]
        averaged = np.c_[(policy**2).sum(1), policy @ self._codings]
        return [
            np.hstack([values, (own - self._centre) / self._spread], dtype=np.float32)
            for own in (taken, averaged)
        ]

    def _within_steps(self, values: Any) -> Any:
        return values - (self._means @ values)[self._train.steps]

    def calibrate(self, targets: Array) -> None:
        """Sets each block's penalty."""
        root = np.sqrt(self._weights).astype(np.float32)
        terms, targets = (
            self._within_steps(self._designs[0]) * root[:, None],
            self._within_steps(targets) * root,
        )
        gram, self._weighted = (terms.T @ terms).astype(float), terms * root[:, None]
        moments = (terms.T @ targets.astype(np.float32)).astype(float)[:, None]
        penalties = products.penalties(
            gram, moments, targets @ targets + 1e-12, int(np.count_nonzero(root)), self._blocks
        )
        self._factor = cho_factor(gram + np.diag(penalties))

    def iterate(self, targets: Array, offsets: Array) -> tuple[_Sweep, Array]:
        """With the (2, row) fit, which adds to the `offsets`."""
        for _ in range(min(len(self._train.by_step), _SWEEPS)):
            moments = self._weighted.T @ (targets - offsets[0]).astype(np.float32)
            self._slopes = cho_solve(self._factor, moments).astype(np.float32)
            fitted = offsets + [design @ self._slopes for design in self._designs]
            targets = (sweep := _sweep(self._train, self._followed, fitted)).targets
        return sweep, fitted

    def extend(self, residuals: Array) -> bool:
        """Returns whether it found new terms."""
        parents = np.r_[crossed([0]), self._terms[np.isin(self._blocks, (1, 3, 5, 6, self._found))]]
        found = products.search(
            self._values[0], parents, self._terms, (self._weights * residuals)[:, None], self._actions
        )
        self._terms, self._blocks = (
            np.r_[self._terms, found],
            np.r_[self._blocks, [self._found] * len(found)].astype(int),
        )
        self._designs = [
            np.c_[old, products.design(own, found)]
            for old, own in zip(self._designs, self._values, strict=True)
        ]
        return bool(len(found))

    def predictor(self) -> Predictor:
        terms, slopes = self._terms, self._slopes
        return lambda *rows: np.array([products.design(own, terms) @ slopes for own in self._both(*rows)])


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
    sweep = _sweep(train, np.ones(len(policy)), nothing)
    ridge = _Ridge(train, policy, sweep.targets)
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
            own = _sweep(train, followed, _predicted(predictor, train, policy))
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
