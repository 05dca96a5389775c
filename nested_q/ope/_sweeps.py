"""Sequential regression: targets that go backwards through the steps, and a ridge regression on them.

All steps share one regression, which sees the step. Each has a level and a scale of its own, so that no
gain depends on the rewards' level, and an outcome that comes last does not drown the earlier steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array

from .._utils import products
from .._utils.arrays import Array, Codes
from .._utils.products import Factors, Table, crossed
from ._panel import GROUP, PAST, STATE, TIME, Panel, action_codings, standardized

Predictor = Callable[[Table, Codes, Array], Array]
"""From inputs, actions and the policy's probabilities to (2, row): at the action, and under the policy."""

_TRACE = 0.7
"""The share of its later residuals that a row's target keeps while the log follows the policy. On generated
problems 0.3 did as well, and 1 worse."""
_SWEEPS = 6
"""After each change of the terms. On generated problems 20 did no better."""
_MOST_SLOPES = 32
"""Columns of the state that start with slopes by action, group and step. The search may add others."""
_SCALE_ROWS = 5
"""What the next step's scale counts for in a step's own."""


class Sweep(NamedTuple):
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


def backwards(train: Panel, followed: Array, fitted: Array) -> Sweep:
    """Backwards, with the (2, row) regression. `followed` is the policy's chance of each logged action."""
    weights, rewards = train.sizes * train.completions, train.data.rewards
    traces, variance = _TRACE * followed * (weights > 0), float(rewards.var()) or 1.0
    sweep = Sweep._make([*np.zeros((4, len(train.by_step))), np.zeros(len(weights))])
    ahead = np.zeros(len(weights) + 1)
    for step, rows in reversed(list(enumerate(train.by_step))):
        own, shares = rewards[rows] + train.discounts[rows] * ahead[rows + 1], weights[rows]
        count, shares = np.count_nonzero(shares), shares / (shares.sum() or 1)
        squares = float(count * shares @ (own - shares @ own) ** 2)
        variance = (squares + _SCALE_ROWS * variance) / (count + _SCALE_ROWS)
        sweep.scales[step] = scale = max(variance**0.5, 1e-3 * sweep.scales.max())
        sweep.levels[step] = level = shares @ (own - scale * fitted[0, rows])
        known = own[shares > 0] if count else own
        sweep.lowest[step], sweep.highest[step] = known.min(), known.max()
        q, v = sweep.values(step, fitted[:, rows])
        ahead[rows], sweep.targets[rows] = v + traces[rows] * (own - q), (own - level) / scale
    return sweep


class Ridge:
    """On products of inputs with at most one coding of the action, so that V needs only its mean."""

    def __init__(self, train: Panel, policy: Array, targets: Array) -> None:
        self._train, self._followed = train, train.taken(policy)
        weights = train.sizes * train.completions
        self._weights = weights / weights[weights > 0].mean()
        self._factors = factors = Factors.learn(train.inputs, targets[:, None], train.kinds != PAST)
        broad, fine = action_codings(train.data.schema)
        self._codings = np.c_[broad, fine]
        logged = np.c_[self._followed, self._codings[train.data.actions]]
        self._centre = logged.mean(0)
        self._spread = np.where(standardized(logged).any(0), logged.std(0), np.inf)
        # Rare actions' flags keep their size, or each would get a wide prior.
        self._spread[1 + broad.shape[1] :] = self._spread[1 + broad.shape[1] :].clip(0.5)
        self._values = self._both(train.inputs, train.data.actions, policy)

        states, groups, times, past = (
            factors.lines(np.flatnonzero(train.kinds == kind)) for kind in (STATE, GROUP, TIME, PAST)
        )
        self._actions = 1 + len(factors.column) + np.arange(len(self._centre))
        (agrees, doses, flags), few = np.split(self._actions, [1, 1 + broad.shape[1]]), states[:_MOST_SLOPES]
        main = np.r_[agrees, doses]
        own, inputs = crossed(main), crossed(np.r_[states, groups, times])
        slopes = [crossed(agrees, few), crossed(doses[:4], few)]
        # Each block has a penalty of its own. The search extends only the likeliest terms.
        blocks = [
            own,
            crossed(flags),
            inputs,
            crossed(past),
            *slopes,
            crossed(main, times),
            crossed(main, groups),
        ]
        blocks += [crossed(times[:2], few), crossed(groups[:2], few), crossed(groups[:1], main[:3], few)]
        self._parents = np.concatenate([crossed([0]), own, inputs, *slopes])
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
        terms = self._within_steps(self._designs[0]) * root[:, None]
        targets = self._within_steps(targets) * root
        gram, self._weighted = (terms.T @ terms).astype(float), terms * root[:, None]
        moments = (terms.T @ targets.astype(np.float32)).astype(float)[:, None]
        penalties = products.penalties(
            gram, moments, targets @ targets + 1e-12, int(np.count_nonzero(root)), self._blocks
        )
        self._factor = cho_factor(gram + np.diag(penalties))

    def iterate(self, targets: Array, offsets: Array) -> tuple[Sweep, Array]:
        """With the (2, row) fit, which adds to the `offsets`."""
        for _ in range(min(len(self._train.by_step), _SWEEPS)):
            moments = self._weighted.T @ (targets - offsets[0]).astype(np.float32)
            self._slopes = cho_solve(self._factor, moments).astype(np.float32)
            fitted = offsets + [design @ self._slopes for design in self._designs]
            targets = (sweep := backwards(self._train, self._followed, fitted)).targets
        return sweep, fitted

    def extend(self, residuals: Array) -> bool:
        """Returns whether it found new terms."""
        found = products.search(
            self._values[0], self._parents, self._terms, (self._weights * residuals)[:, None], self._actions
        )
        self._terms, self._parents = np.r_[self._terms, found], np.r_[self._parents, found]
        self._blocks = np.r_[self._blocks, np.full(len(found), self._found)]
        self._designs = [
            np.c_[old, products.design(own, found)]
            for old, own in zip(self._designs, self._values, strict=True)
        ]
        return bool(len(found))

    def predictor(self) -> Predictor:
        terms, slopes = self._terms, self._slopes
        return lambda *rows: np.array([products.design(own, terms) @ slopes for own in self._both(*rows)])
