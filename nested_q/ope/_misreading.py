"""Propensities that are not those of the logged actions."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.stats import chi2

from .._tables.schema import Scaler
from .._utils.arrays import Array, Flags
from ..transitions import Transitions
from ..transitions._transitions import take
from ._behavior import Behavior
from ._calibration import miscalibration

_REFUTED, _FITS, _BETTER = 1e-3, 1e-5, 10
"""A p-value that refutes the given reading. A misreading explains that if its own is above the second, and
this many times as large."""
_LEAST_MEAN_INVERSE = 1.6
"""With two possible actions, inverse propensities average 2. A user's own model may be off by a fifth."""
_MOST_ROWS = 20_000
"""Enough to know a share within a percent."""
_LEAST_VARIANCE = 0.05
"""Of a row's action. It keeps the scores near normal, and can only hide a misfit."""


def _fit(is_second: Flags, chances: Array, inputs: Array) -> float:
    """A p-value for the chances of the second action: score tests against themselves, and the state too."""
    spread = np.maximum(chances * (1 - chances), _LEAST_VARIANCE) ** 0.5
    own, p_values = np.c_[np.ones(len(chances)), chances], []
    for terms in (own * spread[:, None], np.c_[own, inputs] * spread[:, None]):
        slopes, _, rank, _ = np.linalg.lstsq(terms, (is_second - chances) / spread)
        p_values.append(chi2.sf(np.sum((terms @ slopes) ** 2), rank))
    return float(2 * min(p_values))


def _of_one_action(data: Transitions, behavior: Behavior) -> str | None:
    """With two actions the rival reading is known, so a small table can tell."""
    if len(logged := np.unique(data.actions)) != 2:
        return None
    rows = slice(None, None, -(-len(data) // _MOST_ROWS))
    states, given, is_second = data.states[rows], behavior.propensities[rows], data.actions[rows] == logged[1]
    inputs = Scaler.learn(data.schema.columns, states)(states)
    as_given = np.where(is_second, given, 1 - given)
    if (own := _fit(is_second, as_given, inputs)) > _REFUTED:
        return None
    needed = max(_FITS, _BETTER * own)
    if behavior.probabilities is not None:
        is_swapped = _fit(is_second, 1 - as_given, inputs) > needed
        return (
            "The propensities look swapped. Check that each column is that of its action."
            if is_swapped
            else None
        )
    fits = [_fit(is_second, chances, inputs) for chances in (1 - given, given)]
    if max(fits) < needed:
        inverses = 1 / given[given * (1 - given) > _LEAST_VARIANCE]
        if inverses.sum() >= _LEAST_MEAN_INVERSE * len(inverses):
            return None
        return (
            "The propensities do not fit the logged actions: they are too large to add up to 1. Give the "
            "probability of the action that each row took, or let behavior=None estimate it."
        )
    return (
        "The propensities do not fit the logged actions. They fit as the probability of action "
        f"{data.action_labels[logged[np.argmax(fits)]]!r} in every row, as P(treated) does. Use 1 − p in the "
        "other action's rows, or let behavior=None estimate them."
    )


def misreading(data: Transitions, behavior: Behavior) -> str | None:
    """An error's text. Weighted rows may fit as they are, or once they stand for the population."""
    message = _of_one_action(data, behavior)
    if message or data.weights is None:
        return message or miscalibration(data, behavior)
    # Rows that are kept in proportion to their weights are an unweighted sample.
    kept = np.random.default_rng(0).random(len(data)) * data.weights.max() < data.weights
    known = None if behavior.probabilities is None else behavior.probabilities[kept]
    thinned = replace(behavior, propensities=behavior.propensities[kept], probabilities=known)
    return miscalibration(data, behavior) and misreading(replace(take(data, kept), weights=None), thinned)
