"""The range in which Q must lie, and whether it is fitted on the logit scale of that range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._utils.arrays import Array
from ..transitions import Transitions
from ..transitions._episodes import discounts_of
from . import bellman

Bounds = tuple[float, float]

_FEW_VALUES, _REPEATS = 12, 4
"""Rewards are scores or events if they have so few values, each about so many times. Set by hand."""


class Range(NamedTuple):
    bounds: Bounds | None
    """None where the rewards are measurements, whose logged extremes bound nothing."""
    link: Bounds | None
    """The same, where the return is one outcome that reaches them. A sum of many rewards is near normal, and
    its actions' effects add."""


def held_within(q: Tensor, bounds: Bounds) -> Tensor:
    """In place. Values beyond a bound keep their order just inside it, or they would all tie."""
    width = bounds[1] - bounds[0] if math.isfinite(bounds[1] - bounds[0]) else 1.0
    for bound, outwards, is_beyond in ((bounds[0], -1, q < bounds[0]), (bounds[1], 1, q > bounds[1])):
        q[is_beyond] = bound - outwards * 1e-9 * width / (1 + (q[is_beyond] - bound).abs() / width)
    return q


def return_range(data: Transitions, gamma: float) -> Bounds:
    """A return is some rewards that go on, and at most one that ends the episode.

    It lies between the extremes of ending at once and of going on for as long as possible.
    """
    going_on, ending = data.rewards[~data.terminals], data.rewards[data.terminals]
    if not (len(going_on) and gamma):
        return float(data.rewards.min()), float(data.rewards.max())
    lengths, discount = np.unique(data.episodes, return_counts=True)[1], discounts_of(data, gamma).max()
    # The longest episode is a limit if most reach it, as with a trial's stages.
    if len(ending) == len(lengths) and np.median(lengths) == lengths.max() and data.elapsed is None:
        *before, last = gamma ** np.arange(lengths.max(), dtype=float)
        steps, at_last = sum(before), last * _extremes(ending)
    elif discount == 1:
        steps, at_last = math.inf, _extremes(ending) if len(ending) else np.zeros(2)
    else:
        steps, at_last = 1 / (1 - discount), np.zeros(2)
    low, high = bellman.return_bounds(going_on.min(), going_on.max(), steps) + at_last
    return float(ending.min(initial=low)), float(ending.max(initial=high))


def _extremes(values: Array) -> Array:
    return np.array([values.min(), values.max()])


def range_of(data: Transitions, gamma: float, stated: Sequence[float] | None) -> Range:
    if stated is None and (survival := data.schema.protocol.follow_up):
        return Range((-1, 0), (-1, 0)) if survival.risk else Range((0, survival.until), None)
    values = np.unique(data.rewards)
    if stated is not None:
        low, high = map(float, stated)
        reaches_ends = low in values or high in values
    elif 1 < len(values) <= min(_FEW_VALUES, len(data) / _REPEATS):
        low, high = return_range(data, gamma)
        reaches_ends = bool(np.isin(values, [low, 0, high]).all())
    else:
        return Range(None, None)
    is_one_outcome = not (gamma and data.rewards[~data.terminals].any())
    is_linked = is_one_outcome and reaches_ends and 0 < high - low < math.inf
    return Range((low, high) if low < high else None, (low, high) if is_linked else None)
