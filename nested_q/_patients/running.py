"""Recursions over each episode's rows, which are in episode and time order. `steps` count them from 0."""

from __future__ import annotations

import numpy as np

from .._utils.arrays import Array, Codes


def sums(values: Array, steps: Codes, fading: float = 1.0) -> Array:
    """Of (row, ...) values, up to and with each row. Each step back counts `fading` times as much."""
    totals = np.array(values, float)
    for rows in np.split(steps.argsort(kind="stable"), np.bincount(steps).cumsum()[:-1])[1:]:
        totals[rows] += fading * totals[rows - 1]
    return totals


def before(after: Array, steps: Codes, start: Array | float = 0.0) -> Array:
    """What was known before each row, from what is known after it."""
    return np.where((steps > 0).reshape(-1, *[1] * (after.ndim - 1)), np.roll(after, 1, axis=0), start)


def means(values: Array, steps: Codes, typical: Array | float, fading: float = 1.0) -> Array:
    """Up to and with each row, and with one further visit at the typical value. NaN does not count."""
    is_seen = ~np.isnan(values)
    return (sums(np.where(is_seen, values, 0), steps, fading) + typical) / (sums(is_seen, steps, fading) + 1)
