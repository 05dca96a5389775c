"""One set of Bellman targets for all the models of a comparison.

A model's error against its own targets includes the variance of its own next-state values, so it
favours a flat Q. Against common targets that variance is the same for all, and cancels in differences.
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls

from .._utils.arrays import Array, Codes, Flags

_ITERATIONS = 100
"""A cap only: the damped weights settle long before."""


def _mixture(candidates: Array, targets: Array) -> Array:
    """The weights, non-negative and adding to 1, that fit the targets best up to a constant.

    References:
        Breiman (1996), Stacked regressions, Machine Learning 24.
    """
    errors = candidates - targets
    errors = errors - errors.mean(1, keepdims=True)
    errors /= np.linalg.norm(errors, axis=1).min() or 1.0
    # A penalty on the total changes the scale of the solution, but not its direction.
    weights, _ = nnls(np.c_[errors, np.ones(len(errors))].T, np.r_[np.zeros(len(targets)), 1.0])
    return weights / weights.sum()


def common_targets(
    rewards: Array, discounts: Array, q: Array, next_q: Array, next_allowed: Flags
) -> tuple[Array, Array]:
    """Targets from fitted Q-iteration over "a constant plus a mixture of the models", on held-out rows.

    With the mixture's weights. A poor model gets little or no weight, so adding one barely moves
    the others' scores.

    Args:
        q, next_q: Held-out predictions, shaped (model, row) and (model, row, action).
    """

    def targets_of(weights: Array) -> Array:
        next_values = np.where(next_allowed, np.tensordot(weights, next_q, 1), -np.inf).max(1)
        targets = rewards + discounts * next_values
        level = np.mean(targets - weights @ q) / (1 - discounts.mean())
        return targets + discounts * level

    weights = np.full(len(q), 1 / len(q))
    for _ in range(_ITERATIONS):
        step = _mixture(q, targets_of(weights)) - weights
        weights += step / 2  # Undamped, the iteration can cycle.
        if np.abs(step).max() < 1e-6:
            break
    return targets_of(weights), weights


def at_own_level(residuals: Array, own: Array, discounts: Array, folds: Codes) -> Array:
    """(model, row) residuals, with the common next values shifted to each fitted model's own mean.

    Held-out rows say little about the level of Q, since an error c in it leaves a residual of only
    (1 − γ)·c. Unshifted, a model would be charged in full for differing from the mixture's noisy level.

    Args:
        residuals, own: Against the common targets, and against each model's own.
    """
    shifted = residuals.copy()
    for fold in np.unique(folds[discounts > 0]):
        rows = folds == fold
        shifted[:, rows] += np.outer(
            (own - residuals)[:, rows].sum(1), discounts[rows] / discounts[rows].sum()
        )
    return shifted
