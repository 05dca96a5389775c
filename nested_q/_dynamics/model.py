"""The nested form, fitted to the transitions themselves: where an action leads, and what it pays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import clone

from .._fqi.qfunction import QFunction
from .._fqi.rows import Rows
from .._fqi.schemes import Phase, require_factors
from .._fqi.setup import Setup
from .._tables.units import Units
from .._utils.arrays import Array, Codes, Flags
from ..approximators._blocks import taken
from ..approximators._resampling import tune_and_refit
from ..approximators.base import Approximator
from ..errors import DataError
from ..transitions import Transitions
from ..transitions._transitions import splitter
from .outcomes import Noise, StateCode, TerminationModel, tree_features

_HELD_OUT = 0.2
"""One fold of the usual five."""
_REFITS = 6
"""Enough for a warm-started solver to settle on fixed targets."""
_NOISE_REACH = 4
"""In standard deviations. Normal noise passes it once in 30,000 steps."""
_MOST_UNCERTAINTY = 0.5
"""The posterior's spread, as a share of a quantity's logged spread, beyond which the model is uncertain.
Set by hand."""


class _Output:
    """One regression on state and action, with an approximator for each phase."""

    def __init__(self, zero: QFunction, approximator: Approximator, plan: Sequence[Phase]) -> None:
        self._zero, self._is_prepared = zero, False
        self._phases = [(phase, clone(approximator)) for phase in plan]

    def fit(self, rows: Rows, targets: Array, rng: np.random.Generator, final: bool) -> None:
        self.centre, self.spread, self.q = targets.mean(), targets.std(), replace(self._zero, phases=[])
        # A constant is exact as it is, and an approximator would only add uncertainty.
        if self.spread <= 1e-12 * max(1.0, abs(self.centre)):
            return
        for phase, approximator in self._phases:
            order = rows.order(phase)
            own = rows[order]
            design = own.design(phase, self.q)
            left = self.q.tensor(targets[order] - self.centre).expand(design.n_draws, -1)
            left = left - taken(self.q(own.states, own.groups), design.actions)
            (approximator.resume if self._is_prepared else approximator.prepare)(design, rng)
            tune_and_refit(approximator, left, max(1, approximator.tunings // 2), _REFITS, final)
            self.q.phases.append((phase, approximator))
        self._is_prepared = True


@dataclass(frozen=True)
class Forecast:
    """What the model expects of some rows. An output is a number of the coded state, or the reward."""

    outputs: Array
    """(row, output)"""
    features: NDArray[np.float32]
    """What the trees read."""


class Dynamics:
    """The model as one phase sees it: with that phase's groups, and without the later phases.

    States come and go in their own groups' units. Changes and ranges are in the background's.
    """

    def __init__(self, outputs: Sequence[_Output], number: int, phase: Phase, rows: Rows) -> None:
        self._functions = [replace(output.q, phases=output.q.phases[: number + 1]) for output in outputs]
        self._means = [function.quick_mean() for function in self._functions]
        self._centres, self._spreads = np.array([(output.centre, output.spread) for output in outputs]).T
        self._q = self._functions[0]
        self._fitted_as = np.array([phase.fitted_as.get(group, 0) for group in range(len(self._q.supported))])
        self.code = StateCode(self._q.scaler.columns)
        self.units = self._q.units
        self._reward_levels = _reward_levels(rows)

        rows = rows[rows.order(phase)]
        expected, goes_on = self.forecast(rows.states, rows.actions, rows.groups), rows.continues[:, 0] > 0
        self._termination = TerminationModel(
            expected.features, ~goes_on, rows.noise.T[rows.clusters].astype(float)
        )
        residuals = _changes(self.code, self.units, rows) - expected.outputs[:, :-1]
        self._noise = Noise(expected.features[goes_on], residuals[goes_on] * self.code.is_number)
        seen = np.concatenate(
            [self.units.to_background(s, rows.groups) for s in (rows.states, rows.next_states)]
        )
        self._lowest, self._highest = seen.min(0), seen.max(0)
        self._slack = _NOISE_REACH * np.bincount(self.code.column, residuals[goes_on].std(0))

    def forecast(self, states: Array, actions: Codes, groups: Codes) -> Forecast:
        inputs = self._q.inputs(states, groups)
        by_action = torch.stack([mean(inputs, groups) for mean in self._means], dim=2).cpu().numpy()
        outputs = by_action[np.arange(len(states)), actions] + self._centres
        coded = self.code(self.units.to_background(states, groups))
        in_group = self._fitted_as[groups][:, None] == np.arange(1, self._fitted_as.max() + 1)
        chosen = actions[:, None] == np.arange(by_action.shape[1])
        return Forecast(outputs, tree_features(coded, outputs[:, :-1], chosen, in_group))

    def deviations(self, states: Array, actions: Codes, groups: Codes) -> Array:
        """(draw, row, output): how far each posterior draw lies from the mean."""
        draws = torch.stack([taken(f(states, groups), self._q.tensor(actions)) for f in self._functions], 2)
        return (draws - draws.mean(0)).cpu().numpy()

    def is_uncertain(self, deviations: Array) -> Flags:
        return (deviations.std(0) > _MOST_UNCERTAINTY * self._spreads).any(1)

    def is_outside(self, states: Array, groups: Codes) -> Flags:
        """Beyond the logged range, where not every class of model knows that it is uncertain."""
        lowest, highest = (self.units.from_background(end, groups) for end in (self._lowest, self._highest))
        # A change of units rounds, which must not put a logged extreme outside.
        rounding = 1e-9 * (highest - lowest) * self.units.differ
        return np.any((states < lowest - rounding) | (states > highest + rounding), axis=1)

    def endings(self, expected: Forecast) -> Array:
        """(row, tree) draws of the probability that the episode ends."""
        return self._termination(expected.features)

    def rewards(self, expected: Forecast, ends: Array) -> Array:
        """The expected reward for each of the (row, ...) probabilities of ending."""
        going_on, ending = self._reward_levels
        return expected.outputs[:, -1:] + going_on + ends * (ending - going_on)

    def next_states(self, states: Array, groups: Codes, expected: Forecast, uniform: Array) -> Array:
        """Given that the episode goes on. The (row, 1 + column) uniform numbers decide what is random."""
        states = self.units.to_background(states, groups)
        coded = self.code(states) + expected.outputs[:, :-1] + self._noise(expected.features, uniform[:, 0])
        following = self.code.sample(coded, uniform[:, 1:])
        # Many columns are bounded, and noise alone must not carry a state out of the data.
        inside = following.clip(self._lowest, self._highest)
        following = np.where(np.abs(following - inside) <= self._slack, inside, following)
        return self.units.from_background(following, groups)


def _changes(code: StateCode, units: Units, rows: Rows) -> Array:
    before, after = (code(units.to_background(s, rows.groups)) for s in (rows.states, rows.next_states))
    return after - before


def _reward_levels(rows: Rows) -> tuple[float, float]:
    """The mean reward of rows that go on, and of rows that end. A smooth class would blur that step."""
    rewards, goes_on = rows.rewards[:, 0], rows.continues[:, 0] > 0
    return rewards[goes_on].mean(), rewards[~goes_on].mean() if (~goes_on).any() else 0.0


def _held_out_error(model: Dynamics, rows: Rows) -> pd.DataFrame:
    """Of one group's rows. The baseline is the error of their own mean."""
    expected = model.forecast(rows.states, rows.actions, rows.groups)
    ends, goes_on = model.endings(expected).mean(1, keepdims=True), rows.continues[:, 0] > 0
    slope = model.units.slope[rows.groups[:, None], model.code.column]
    changes = _changes(model.code, model.units, rows) / slope
    changes[~goes_on] = np.nan
    observed = pd.DataFrame(np.c_[changes, rows.rewards, ~goes_on])
    errors = observed - np.c_[expected.outputs[:, :-1] / slope, model.rewards(expected, ends), ends]
    table = pd.DataFrame({"rmse": (errors**2).mean() ** 0.5, "baseline": observed.std(ddof=0)})
    return table.set_axis([*(f"change in {name}" for name in model.code.names), "reward", "terminal"])


def _held_out_rows(data: Transitions, rows: Rows, rng: np.random.Generator) -> Flags:
    held_out = splitter(data).held_out(_HELD_OUT, int(rng.integers(2**32)))[data.usable]
    for group, label in enumerate(data.group_labels):
        if not rows.continues[~held_out & (rows.groups == group)].any():
            raise DataError(
                f"Group {label!r} has too few rows with a next state to learn its dynamics from. "
                "Use dynamics=None."
            )
    return held_out


def learn_dynamics(
    approximator: Approximator, setup: Setup, rng: np.random.Generator
) -> tuple[list[Dynamics], pd.DataFrame]:
    """A model for each phase, and each group's error on rows that a first fit has not seen."""
    zero, plan, rows = setup.zero, setup.phases, setup.logged_rows()
    require_factors(approximator, plan)
    held_out = _held_out_rows(setup.data, rows, rng)
    code = StateCode(zero.scaler.columns)
    *changes, reward = outputs = [_Output(zero, approximator, plan) for _ in range(len(code.names) + 1)]

    def fit(rows: Rows, final: bool) -> list[Dynamics]:
        goes_on = rows.continues[:, 0] > 0
        moving = rows[goes_on]
        for output, targets in zip(changes, _changes(code, zero.units, moving).T, strict=True):
            output.fit(moving, targets, rng, final)
        reward.fit(rows, rows.rewards[:, 0] - np.where(goes_on, *_reward_levels(rows)), rng, final)
        return [Dynamics(outputs, number, phase, rows) for number, phase in enumerate(plan)]

    trial = zip(plan, fit(rows[~held_out], final=False), strict=True)
    last_to_fit = {group: model for phase, model in trial for group in phase.fitted_as}
    errors = {
        group: _held_out_error(model, rows[held_out & (rows.groups == group)])
        for group, model in sorted(last_to_fit.items())
        if held_out[rows.groups == group].any()
    }
    table = pd.concat(errors, names=["group", "quantity"]).reset_index()
    labels = [setup.data.group_labels[group] for group in table["group"]]
    return fit(rows, final=True), table.assign(group=labels)
