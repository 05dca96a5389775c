"""Choices and effects that are read off a cross-fit's held-out scores."""

from __future__ import annotations

import numpy as np
from scipy import stats

from .._utils.arrays import Array, Flags
from ..approximators._sharing import FEWEST_SUBJECTS
from ._errors_in_q import Fit
from ._gains import kish
from ._panel import Panel

_QUANTILES = np.arange(1, 200) / 200
_LEAST_PROPENSITY = 0.01


def best(scores: Array) -> int:
    """From (option, episode) scores."""
    return int(scores.sum(1).argmax())


def first_as_good(scores: Array) -> int:
    """The first option that trails the best by no more than a standard error.

    References:
        Breiman, Friedman, Olshen and Stone (1984), Classification and Regression Trees, section 3.4.
    """
    behind = scores[best(scores)] - scores
    return int(np.argmax(behind.mean(1) <= behind.std(1) / np.sqrt(scores.shape[1])))


def effect(panel: Panel, fit: Fit, usual: Array, rows: Flags, action: int) -> tuple[int, Array] | None:
    """The commonest other action in these rows, and quantiles of the gain over it, for one decision with the
    policy to follow."""
    data, rows = panel.data, rows & (panel.completions > 0)
    other = int(np.bincount(data.actions[rows & (data.actions != action)], minlength=1).argmax())
    rows &= usual[:, [action, other]].min(1) >= _LEAST_PROPENSITY
    surprises, shares = fit.residuals + fit.advantages, []
    for one in (action, other):
        if (
            other == action
            or len(np.unique(data.subjects[own := rows & (data.actions == one)])) < FEWEST_SUBJECTS
        ):
            return None
        weights = own * panel.sizes * panel.completions / usual[:, one].clip(_LEAST_PROPENSITY)
        shares.append(weights / weights.sum())
    first, second = (own * (surprises - own @ surprises) for own in shares)
    count = max(2.0, min(kish(np.bincount(data.subjects, own).astype(float)) for own in shares))
    error = np.sqrt(np.sum(np.bincount(data.subjects, first - second) ** 2) * count / (count - 1))
    return other, (shares[0] - shares[1]) @ surprises + error * stats.t.ppf(_QUANTILES, count - 1)
