"""A model of a step, learned from logged rows, and run on states as the table has them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._fqi.qfunction import QFunction
from .._fqi.rows import Rows
from .._fqi.schemes import Phase
from .._utils.arrays import Array, Codes, Flags
from ..approximators.base import Approximator
from . import tuning
from .representation import Coded, Steps, learn
from .step import Forecast, Situations, StepModel

_NOISE_REACH = 4
"""In standard deviations. Normal noise passes it once in 30,000 steps."""
_SCENARIOS = 8


class Outcomes(NamedTuple):
    forecast: Forecast
    next_states: Array
    """(row, scenario, column), given that the episode goes on."""
    rewards: Array
    """(row,) expected."""
    continues: Array
    """(row, scenario) the chance of going on, times the discount as a multiple of gamma."""


class Expectations(NamedTuple):
    """In each draw of the model, to first order."""

    rewards: Array
    ends: Array
    """(draw, row), as are the rewards."""
    next_states: Array
    """(draw, row, column), of which the discrete ones are left as they were."""


class Simulator:
    """States come and go in their own groups' units. The model has them in the background's."""

    def __init__(
        self,
        rows: Rows,
        phase: Phase,
        q: QFunction,
        gamma: float,
        regression: Approximator,
        is_plain: bool,
        rng: np.random.Generator,
    ) -> None:
        """The rows are the phase's, in order. A plain model reads the table's own columns."""
        steps = Steps.of(rows, phase, q.units, gamma)
        representation = learn(steps, q.scaler, is_plain)
        coded = representation(steps.states), representation(steps.next_states)
        self.model = StepModel(steps, coded, representation, rows.design(phase, q), regression, rng)
        self._units, seen = q.units, np.r_[steps.states, steps.next_states]
        self._fitted_as = np.array([phase.fitted_as.get(group, 0) for group in range(len(q.supported))])
        self._lowest, self._highest = seen.min(0), seen.max(0)

    def situations(self, states: Array, actions: Codes, groups: Codes) -> Situations:
        coded = self.model.representation(self._units.to_background(states, groups))
        return Situations(coded, actions, self._fitted_as[groups])

    def __call__(self, states: Array, actions: Codes, groups: Codes, uniform: Array) -> Outcomes:
        """The (row, scenario, 1 + column) uniform numbers decide what is random."""
        representation, count = self.model.representation, uniform.shape[1]
        situations = self.situations(states, actions, groups)
        forecast = self.model.forecast(situations, uniform[..., np.r_[0, 1 + representation.discrete]])
        reached, places = forecast.next_states
        changes = Coded(reached.codes[places.ravel()], reached.factors[places.ravel()])
        following = representation.moved(
            self._units.to_background(states, groups).repeat(count, 0),
            changes,
            _NOISE_REACH * self.model.noise.spreads,
            uniform[..., 1:].reshape(places.size, -1),
        )
        following = self._units.from_background(following, groups.repeat(count))
        return Outcomes(
            forecast,
            following.reshape(len(states), count, -1),
            (forecast.shares * forecast.rewards).sum(0),
            forecast.chances[0] * forecast.discounts[:, None],
        )

    def expectations(
        self, states: Array, actions: Codes, groups: Codes, rng: np.random.Generator
    ) -> Expectations:
        model, representation = self.model, self.model.representation
        situations, middle = self.situations(states, actions, groups), np.full(states.shape, 0.5)
        uniform = rng.random((len(states), _SCENARIOS, 1 + len(representation.discrete)))
        forecast = model.forecast(situations, uniform)
        # The chance of going on is what a next value of 1 adds to the return.
        nothing = np.zeros(forecast.scenarios.weights.shape)
        alone, with_next = (model.deviations(forecast, nothing + value).T for value in (0, 1))
        rewards = (forecast.shares * forecast.rewards).sum(0) + alone
        ends = 1 - forecast.shares[0] - (with_next - alone) / forecast.discounts.clip(1e-9)
        states = self._units.to_background(states, groups)
        following = [
            representation.moved(states, Coded(situations.state.codes, own), 0 * model.noise.spreads, middle)
            for own in model.drawn_centres(forecast)
        ]
        return Expectations(
            rewards, ends, np.array([self._units.from_background(own, groups) for own in following])
        )

    def is_uncertain(self, states: Array, actions: Codes, groups: Codes) -> Flags:
        return self.model.doubt(self.situations(states, actions, groups)) > tuning.IN_USE.most_doubt

    def is_outside(self, states: Array, groups: Codes) -> Flags:
        """Beyond the logged range, where not every class of model knows that it is uncertain."""
        states, rounding = self._units.to_background(states, groups), 1e-9 * (self._highest - self._lowest)
        return np.any((states < self._lowest - rounding) | (states > self._highest + rounding), axis=1)
