"""Whether given propensities can be those of the logged actions."""

from __future__ import annotations

import numpy as np

from .._tables.schema import Scaler
from .._utils.arrays import Array, Codes
from ..transitions import Transitions
from ..transitions._transitions import take
from ._behavior import Behavior

_MOST_ROWS = 20_000
"""Enough to know a share within a percent."""
_DEVIATIONS = 4.5
"""Chance passes it once in 150,000, and a table makes some hundred comparisons."""
_SLACK = 0.1
"""A user's own model of the propensities may be off by this share without a warning. Set by hand."""
_LEAST = 0.05
"""Smaller propensities count as this, which keeps the sums near normal and can only hide an excess."""


def miscalibration(data: Transitions, behavior: Behavior) -> str | None:
    """A warning's text, if some action was taken far more or less often than the propensities allow.

    True propensities balance every set of states. These are tried: all, each group, and each input's halves.
    """
    rows = np.random.default_rng(0).permutation(len(data))[:_MOST_ROWS]
    data, given, labels = take(data, rows), behavior.propensities[rows], data.action_labels
    inputs = Scaler.learn(data.schema.columns, data.states)(data.states)
    groups = data.groups[:, None] == np.unique(data.groups)
    sets = np.c_[np.ones(len(data)), groups, inputs > 0, inputs < 0].T
    is_taken = data.actions[:, None] == np.arange(len(labels))
    remedy = "Give the probability of the action that each row took, or let behavior=None estimate it."
    if behavior.probabilities is not None:
        is_sound = _is_calibrated(sets, is_taken, behavior.probabilities[rows])
        remedy = "Check that each column is that of its action, and each row that of its decision."
    elif len(logged := np.unique(data.actions)) == 2:
        is_taken, column = is_taken[:, logged], given[:, None]
        is_sound = _is_calibrated(sets, is_taken, np.where(is_taken, column, 1 - column))
        remedy = _reading(sets, is_taken, given, logged, labels) + remedy
    else:
        is_sound = not _has_excess(sets, is_taken / given.clip(_LEAST)[:, None])
        remedy = f"They may be P(treated), or those of one action in every row. {remedy}"
    if is_sound:
        return None
    return (
        "The propensities do not fit the logged actions: some action is taken far more or less often than "
        f"they allow, so every estimate but fqe may be biased. {remedy}"
    )


def _is_calibrated(sets: Array, is_taken: np.ndarray, probabilities: Array) -> bool:
    """Each action's count in each set, against its expectation."""
    residuals, expected = is_taken - probabilities, sets @ probabilities
    # The larger of two estimates, since either is too small where an action is rare.
    variance = np.maximum(sets @ residuals**2, sets @ (probabilities * (1 - probabilities)))
    return bool(
        (np.abs(sets @ residuals) <= np.maximum(_DEVIATIONS * variance**0.5, _SLACK * expected)).all()
    )


def _has_excess(sets: Array, inverses: Array) -> bool:
    """An action's inverse propensities average 1, or less where it is not always possible; never more."""
    allowed = np.maximum(
        _DEVIATIONS * (sets @ (inverses - 1) ** 2) ** 0.5, _SLACK * sets.sum(1, keepdims=True)
    )
    return bool((sets @ (inverses - 1) > allowed).any())


def _reading(sets: Array, is_taken: np.ndarray, given: Array, logged: Codes, labels: tuple) -> str:
    """For two actions: the one whose probability the column would fit as."""
    for action, probabilities in zip(logged, (np.c_[given, 1 - given], np.c_[1 - given, given]), strict=True):
        if _is_calibrated(sets, is_taken, probabilities):
            return (
                f"They fit as the probability of action {labels[action]!r} in every row, as P(treated) does: "
                "use 1 − p in the other action's rows. "
            )
    return ""
