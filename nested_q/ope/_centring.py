"""A log whose rewards leave out what the visit alone predicts, so that no gain depends on their level."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array
from ..transitions import Transitions
from ..transitions._clock import FEWEST_SUBJECTS, Clock, timed
from ..transitions._episodes import discounts_of, products_before, steps_of
from ..transitions._plans import lengths_are_planned
from ._log import within


class Centred(NamedTuple):
    data: Transitions
    """With every row of the log, and with the visit where that matters."""
    horizon: int
    levels: Array
    """(row,) what the centred rewards leave out of the value of each state."""
    rewards: Array
    """(row,) as logged, over the same steps."""


def centred(data: Transitions, gamma: float, horizon: int) -> Centred:
    """Where a few patients outstay a planned end, their later rewards count as those of its visit."""
    data, steps = timed(data, gamma), steps_of(data)
    counted, logged = within(data, horizon), data.rewards * (steps < horizon)
    if horizon == 1 or not (clock := Clock.learn(counted, gamma)):
        return Centred(data, horizon, np.zeros(len(data)), logged)
    rewards, terminals = np.zeros(len(data)), data.terminals
    rewards[steps < horizon] = clock.shaped(counted, gamma).rewards
    common = int(np.sum(np.bincount(steps)[:horizon] >= FEWEST_SUBJECTS))
    if 0 < common <= steps_of(counted).max() and lengths_are_planned(counted):
        is_last, discounts = steps == common - 1, discounts_of(data, gamma)
        onward = products_before(data, np.where(steps >= common - 1, discounts, 1)) * (steps >= common)
        for own in (rewards, logged):
            own[is_last] += np.bincount(data.episodes, own * onward)[data.episodes[is_last]]
        horizon, terminals = common, terminals | (is_last & ~np.roll(data.starts, -1))
    return Centred(replace(data, rewards=rewards, terminals=terminals), horizon, clock(data.states), logged)
