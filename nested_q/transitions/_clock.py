"""How a model with one Q for all visits uses the visit, where that matters."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes, commonest
from ._episodes import discounts_of
from ._plans import lengths_are_planned
from ._stages import with_stages
from ._time_effects import ENDING, covariates, examined, own_clock
from ._transitions import Transitions, take

FEWEST_SUBJECTS = 5
"""At a visit that is told from its neighbours. No saved number may summarize fewer."""


def time_matters(data: Transitions, gamma: float) -> bool:
    """Of data that are `examined`. Without a future, how an episode ends is of no concern."""
    return bool(set(data.schema.protocol.time_predicts or ()) - ({ENDING} if gamma == 0 else set()))


def timed(data: Transitions, gamma: float = 1.0) -> Transitions:
    """With the visit in the state, if it matters and is not there yet."""
    data = examined(data)
    return with_stages(data) if time_matters(data, gamma) and own_clock(data) is None else data


class Clock(NamedTuple):
    """The part of Q that depends on the visit alone: about what usual care earns from there on.

    The regression fits only the rest. So it need not learn how much of a constant reward is still to come,
    and its errors in that cannot outweigh the actions' effects. This is potential-based shaping, which
    changes no contrast between actions.
    """

    column: int
    times: Array
    """That column's values, in rising order."""
    levels: Array

    @classmethod
    def learn(cls, data: Transitions, gamma: float) -> Clock | None:
        """From data that are `timed`. At gamma = 0 a time column of the user's keeps its whole effect."""
        column = data.states.shape[1] - 1 if data.schema.has_stages else own_clock(data) if gamma else None
        if column is None or not time_matters(data, gamma):
            return None
        data = take(data, data.usable)
        visits = _distinguished(data, gamma)
        places = np.searchsorted(visits, data.visits).clip(max=len(visits) - 1)
        times = data.states[[np.argmax(data.visits == visit) for visit in visits], column]
        order = times.argsort()
        reached = order[np.searchsorted(times[order], data.next_states[:, column]).clip(max=len(times) - 1)]
        moves, sizes = np.zeros((len(times), len(times))), np.bincount(places)
        np.add.at(moves, (places, reached), discounts_of(data, gamma) * ~data.terminals / sizes[places])
        levels = np.linalg.lstsq(np.eye(len(times)) - moves, _mean_rewards(data, places, column))[0]
        return cls(column, times[order], levels[order].astype(float))

    def __call__(self, states: Array) -> Array:
        return np.interp(states[:, self.column], self.times, self.levels)

    def held(self, states: Array) -> Array:
        """With any later visit taken for the last that it knows. The visit is the last column."""
        return np.c_[states[:, :-1], np.minimum(states[:, -1], self.times[-1])]

    def held_data(self, data: Transitions) -> Transitions:
        if not data.schema.has_stages:
            return data
        return replace(data, states=self.held(data.states), next_states=self.held(data.next_states))

    def shaped(self, data: Transitions, gamma: float) -> Transitions:
        """With the rewards whose Q is the rest."""
        levels, goes_on = self(data.states), ~data.terminals
        ahead = pd.Series(discounts_of(data, gamma) * self(data.next_states)).where(goes_on)
        # A row with no next state takes what the others of its visit have ahead.
        ahead = ahead.fillna(ahead.groupby(levels).transform("mean")).fillna(0) * goes_on
        choices = [ahead]
        if np.ptp(data.rewards) and lengths_are_planned(data):
            # Who stays longer is then luck, which no action should get credit for. It is averaged out, unless
            # it offsets an outcome that comes last.
            choices.append(ahead.groupby(levels).transform("mean"))
        return replace(
            data, rewards=min((data.rewards + one.to_numpy() - levels for one in choices), key=np.var)
        )


def _distinguished(data: Transitions, gamma: float) -> Codes:
    """The visits that enough subjects have. Undiscounted, the last must be one from which episodes end."""
    sizes = np.bincount(np.unique(np.c_[data.visits, data.subjects], axis=0)[:, 0])
    visits = np.flatnonzero(sizes >= min(FEWEST_SUBJECTS, sizes.max()))
    return visits[visits <= max(visits[0], data.visits[data.terminals].max())] if gamma == 1 else visits


def _mean_rewards(data: Transitions, places: Codes, column: int) -> Array:
    """Of each place, at an average state and action. Raw means would hold some of the actions' effects."""
    inputs = np.c_[covariates(data, column), commonest(data.actions)]
    values = np.c_[inputs - inputs.mean(0), data.rewards]
    means = np.column_stack([np.bincount(places, own) for own in values.T]) / np.bincount(places)[:, None]
    within = values - means[places]
    products = within.T @ within
    # A ridge of one row settles the inputs that the visit determines.
    slopes = np.linalg.solve(products[:-1, :-1] + np.eye(inputs.shape[1]), products[:-1, -1])
    return means[:, -1] - means[:, :-1] @ slopes
