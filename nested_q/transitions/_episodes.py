"""Views of transitions that the packages need, and users do not."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes
from ._transitions import Transitions

_SAMPLED_ROWS = 4096
"""Enough to know a share within a percent or two, in one chunk of predictions."""


def steps_of(data: Transitions) -> Codes:
    """Each row's place in its episode, from 0."""
    rows = np.arange(len(data))
    return rows - np.maximum.accumulate(rows * data.starts)


def weights_of(data: Transitions) -> Array:
    return np.ones(len(data)) if data.weights is None else data.weights


def discounts_of(data: Transitions, gamma: float) -> Array:
    """From each row to the next, whether or not there is one."""
    return np.full(len(data), float(gamma)) if data.elapsed is None else gamma**data.elapsed


def products_before(data: Transitions, factors: Array) -> Array:
    """Of the factors of each episode's earlier rows."""
    earlier = np.where(data.starts, 1.0, np.roll(factors, 1))
    return pd.Series(earlier).groupby(data.starts.cumsum()).cumprod().to_numpy()


def filled_next_states(data: Transitions) -> Array:
    """The next states, where a terminal row stands in for its own."""
    return np.where(data.terminals[:, None], data.states, data.next_states)


def sampled_rows(data: Transitions) -> Codes:
    """Evenly spaced rows from every group."""
    by_group = [np.flatnonzero(data.groups == group) for group in range(len(data.group_labels))]
    return np.concatenate(
        [rows[:: max(1, -(-len(rows) * len(by_group) // _SAMPLED_ROWS))] for rows in by_group]
    )
