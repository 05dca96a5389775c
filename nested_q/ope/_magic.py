"""MAGIC: the blend of partial returns with the least estimated squared error.

References:
    Thomas and Brunskill (2016), Data-efficient off-policy policy evaluation for reinforcement learning,
    ICML.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from .._utils.arrays import Array, Codes
from ._bootstrap import replicate
from ._estimators import Control, Episodes, Statistic, partial_returns, weighted_doubly_robust

_REPLICATES = 200
"""The paper's number."""
_QUARTILES = (0.25, 0.75)
"""The paper's 50% interval."""
_RIDGE = 1e-8
"""Breaks ties between partial returns that are equal."""


def blend(episodes: Episodes, control: Control, subjects: Codes, low: float, high: float) -> Array:
    """Shares of the partial returns. One's bias is taken to be its distance from [low, high]."""
    shares = episodes.relative_weights / episodes.relative_weights.sum(0)
    terms = np.c_[control.start / len(subjects), shares * control.residuals * episodes.discounts].cumsum(1)
    totals = terms.sum(0)
    deviations = pd.DataFrame(terms - terms.mean(0)).groupby(subjects).sum().to_numpy()
    n = len(deviations)
    # The squared error of a blend x is |root @ x|².
    root = np.vstack([math.sqrt(n / max(n - 1, 1)) * deviations, np.abs(totals - totals.clip(low, high))])
    root /= math.sqrt(np.square(root).sum(0).mean()) or 1.0
    # A penalty on the sum of x changes the solution only by a factor.
    system = np.vstack([root, math.sqrt(_RIDGE) * np.eye(len(totals)), np.ones(len(totals))])
    solution, _ = nnls(system, np.r_[np.zeros(len(system) - 1), 1.0], maxiter=100 * len(totals))
    return solution / solution.sum()


def magic(
    episodes: Episodes, control: Control, subjects: Codes, rng: np.random.Generator
) -> Callable[[Episodes, Control], Statistic]:
    """The estimator with its blend chosen, and from then on fixed."""
    weighted = weighted_doubly_robust(episodes, control)
    value = weighted.value
    if math.isnan(value):
        return weighted_doubly_robust
    low, high = np.quantile(replicate([weighted], subjects, rng, _REPLICATES), _QUARTILES)
    shares = blend(episodes, control, subjects, min(low, value), max(high, value))

    def estimator(episodes: Episodes, control: Control) -> Statistic:
        return partial_returns(episodes, control).then(lambda returns: returns @ shares)

    return estimator
