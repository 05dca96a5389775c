"""Views of transitions that the packages need, and users do not."""

from __future__ import annotations

import numpy as np

from .._utils.arrays import Array, Codes
from ._transitions import Transitions

_SAMPLED_ROWS = 4096
"""Enough to know a share within a percent or two, in one chunk of predictions."""


def steps_of(data: Transitions) -> Codes:
    """Each row's place in its episode, from 0."""
    rows = np.arange(len(data))
    return rows - np.maximum.accumulate(rows * data.starts)


def filled_next_states(data: Transitions) -> Array:
    """The next states, where a terminal row stands in for its own."""
    return np.where(data.terminals[:, None], data.states, data.next_states)


def sampled_rows(data: Transitions) -> Codes:
    """Evenly spaced rows from every group."""
    by_group = [np.flatnonzero(data.groups == group) for group in range(len(data.group_labels))]
    return np.concatenate(
        [rows[:: max(1, -(-len(rows) * len(by_group) // _SAMPLED_ROWS))] for rows in by_group]
    )
