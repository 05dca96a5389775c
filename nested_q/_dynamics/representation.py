"""A state as the factored model sees it: the levels of its discrete columns, and continuous factors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._fqi.rows import Rows
from .._fqi.schemes import Phase
from .._tables.schema import Scaler
from .._tables.units import Units
from .._utils.arrays import Array, Codes, Flags
from . import tuning
from .warping import learn_warps, unwarped, warped

_MOST_RULED = 200
"""Values of a column that follows from its last value or from the action, as a count of visits does."""
_FEWEST_FACTORS, _FEWEST_SUMMED = 2, 7
"""Of those that sum up noisy columns, and of such columns."""
_LOOKAHEAD, _FADING = 10, 0.9
"""How far ahead a column's influence on the outcomes is followed. Only ratios of it are used."""


class Coded(NamedTuple):
    codes: Codes
    """(state, discrete column)"""
    factors: Array
    """(state, factor), each with variance 1."""

    def at(self, rows: Codes | Flags | slice) -> Coded:
        return Coded(self.codes[rows], self.factors[rows])


class Steps(NamedTuple):
    """Logged rows, in the background's units. A row that ends stands in for its own next state."""

    states: Array
    actions: Codes
    groups: Codes
    """As they are fitted; 0 has no terms of its own."""
    next_states: Array
    rewards: Array
    goes_on: Flags
    clusters: Codes
    subjects: Codes
    discounts: Array
    """As multiples of gamma, where time passes unevenly."""

    @classmethod
    def of(cls, rows: Rows, phase: Phase, units: Units, gamma: float) -> Steps:
        now, following = (units.to_background(s, rows.groups) for s in (rows.states, rows.next_states))
        discounts = np.ones(len(rows)) if rows.elapsed is None or not gamma else gamma ** (rows.elapsed - 1)
        outcomes = rows.rewards[:, 0], rows.continues[:, 0] > 0
        return cls(
            now,
            rows.actions,
            rows.fitted_as(phase),
            following,
            *outcomes,
            rows.clusters,
            rows.owners,
            discounts,
        )


def indicators(codes: Codes, n_levels: int) -> Array:
    return (codes[:, None] == np.arange(n_levels)).astype(float)


def least_squares(inputs: Array, targets: Array) -> Array:
    """With a ridge of one row, which settles collinear inputs."""
    return np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ targets).astype(float)


def _whitening(values: Array) -> Array:
    variances, axes = np.linalg.eigh(values.T @ values / len(values))
    kept = variances > 1e-6 * variances.max(initial=1e-6)
    return (axes[:, kept] / np.sqrt(variances[kept]))[:, ::-1]


def _bands(size: int) -> Codes:
    return np.log2(1 + np.arange(size)).astype(int)


def predictive_directions(inputs: Array, targets: list[Array], controls: Array) -> Array:
    """(input, direction): those that predict any of the sets of targets by more than chance does.

    Correlated columns mostly act through their leading components, and the many others add only noise. So
    the components' correlations are shrunk in bands, before their singular vectors are taken.

    References:
        Hotelling (1936), Relations between two sets of variates, Biometrika 28.
        Cai (1999), Adaptive wavelet estimation: a block thresholding and oracle inequality approach,
        Annals of Statistics 27(3).
    """
    inputs, *targets = (part - controls @ least_squares(controls, part) for part in (inputs, *targets))
    whitening, shrunken, count = _whitening(inputs), [], _FEWEST_FACTORS
    for own in targets:
        scores = whitening.T @ (inputs.T @ own) @ _whitening(own) / np.sqrt(len(inputs))
        bands = np.add.outer(64 * _bands(len(scores)), _bands(scores.shape[1]))
        sizes, energies = (np.bincount(bands.ravel(), part.ravel()) for part in (0 * scores + 1, scores**2))
        by_noise = sizes + tuning.IN_USE.clear * np.sqrt(2 * sizes)
        shrunken.append(scores * (1 - by_noise / (energies + 1e-300)).clip(1e-3)[bands])
        by_chance = tuning.IN_USE.chance_margin * np.sqrt(scores.shape).sum()
        count = max(count, (np.linalg.svd(scores, compute_uv=False) > by_chance).sum())
    axes, strengths, _ = np.linalg.svd(np.hstack(shrunken), full_matrices=False)
    return whitening @ axes[:, : max(count, (strengths > tuning.IN_USE.clear).sum())]


def _influence(now: Array, following: Array, outcomes: Array, goes_on: Flags, controls: Array) -> Array:
    """(feature, feature): how much each direction says of present and later outcomes, in a linear model.

    References:
        The observability Gramian of Moore (1981), Principal component analysis in linear systems, IEEE
        Transactions on Automatic Control 26(1).
    """
    inputs, width = np.c_[now, controls], now.shape[1]
    effects = least_squares(inputs, outcomes)[:width]
    transition = least_squares(inputs[goes_on], following[goes_on])[:width]
    gramian = np.zeros((width, width))
    for _ in range(_LOOKAHEAD):
        gramian += effects @ effects.T
        effects = _FADING * transition @ effects
    return gramian


@dataclass(frozen=True)
class Representation:
    scaler: Scaler
    warps: Array
    column_of_input: Codes
    values: list[Array | None]
    """Those that each column takes, if they are few."""
    discrete: Codes
    """The positions of the columns that move from level to level."""
    counters: Codes
    """Of those, the places of the ones that count, as the visit does."""
    projection: Array
    """(input, factor)"""
    lift: Array
    """(factor, input)"""
    bounds: Array
    """(2, input) the logged range."""
    level_inputs: list[Array]
    """For each discrete column, the (level, input) coordinates."""
    metric: Array
    """From inputs to `positions`, in which near states have like futures."""
    to_regressors: Array
    """(input, regressor)"""
    is_plain: bool
    """Whether the regressors are the inputs themselves, with no warp."""

    @property
    def is_reduced(self) -> bool:
        """Whether the factors leave out some of the continuous columns' variation."""
        return self.to_regressors.shape[1] < len(self.to_regressors)

    @cached_property
    def levels(self) -> list[Array]:
        return [np.asarray(self.values[column]) for column in self.discrete]

    @cached_property
    def level_regressors(self) -> list[Array]:
        return [own @ self.to_regressors for own in self.level_inputs]

    @cached_property
    def factor_regressors(self) -> Array:
        return (self.lift @ self.to_regressors).round(9)

    def __call__(self, states: Array) -> Coded:
        return Coded(_codes(states, self.discrete, self.levels), self.inputs(states) @ self.projection)

    def inputs(self, states: Array) -> Array:
        return warped(self.scaler(states), self.warps)

    def _through(self, matrix: Array, coded: Coded) -> Array:
        by_level = (
            (own @ matrix)[codes] for own, codes in zip(self.level_inputs, coded.codes.T, strict=True)
        )
        return sum(by_level, coded.factors @ (self.lift @ matrix))

    def positions(self, coded: Coded) -> Array:
        return self._through(self.metric, coded)

    def regressors(self, coded: Coded) -> Array:
        return self._through(self.to_regressors, coded)

    def moved(self, states: Array, reached: Coded, slack: Array, uniform: Array) -> Array:
        """The states that are nearest to these and are coded as `reached`.

        Many columns are bounded, so noise of up to the (factor,) slack does not leave the logged range. A
        number with few values is rounded at random, by (state, column) uniform numbers, which keeps its mean.
        """
        inputs = self.inputs(states)
        inputs = inputs + (reached.factors - inputs @ self.projection) @ self.lift
        inside = inputs.clip(*self.bounds)
        inputs = unwarped(
            np.where(np.abs(inputs - inside) <= slack @ np.abs(self.lift), inside, inputs), self.warps
        )
        following, moves = states.copy(), self.lift.any(0)
        following[:, self.column_of_input[moves]] = (
            inputs[:, moves] / self.scaler.inverse_scale[moves] + self.scaler.mean[moves]
        )
        for column in self.column_of_input[moves]:
            if (values := self.values[column]) is not None:
                places = np.interp(following[:, column], values, np.arange(len(values))) + uniform[:, column]
                following[:, column] = values.take(places.astype(int), mode="clip")
        for column, levels, codes in zip(self.discrete, self.levels, reached.codes.T, strict=True):
            following[:, column] = levels[codes]
        return following

    def one_hot(self, codes: Codes) -> Array:
        return _one_hot(codes, self.levels)

    def linear(self, coded: Coded) -> Array:
        return np.c_[self.one_hot(coded.codes), coded.factors]


def _codes(states: Array, discrete: Codes, levels: list[Array]) -> Codes:
    codes = np.zeros((len(states), len(discrete)), np.int64)
    for place, (column, values) in enumerate(zip(discrete, levels, strict=True)):
        codes[:, place] = np.searchsorted((values[1:] + values[:-1]) / 2, states[:, column])
    return codes


def _one_hot(codes: Codes, levels: list[Array]) -> Array:
    parts = [
        indicators(own, len(values)) - 1 / len(values) for own, values in zip(codes.T, levels, strict=True)
    ]
    return np.column_stack([codes[:, :0] * 1.0, *parts])


def _reduced(
    now: Array, following: Array, outcomes: Array, goes_on: Flags, actions: Array, given: Array, most: int
) -> Array:
    """(input, factor): the main directions that predict the action, the next state or the outcome.

    Those of the action are the likely confounders (Belloni, Chernozhukov and Hansen, 2014, Inference on
    treatment effects after selection among high-dimensional controls, Rev. Econ. Stud. 81(2)).
    """
    controls = np.c_[actions, given]
    # A row that ends has no next state, and counts as one with an average one.
    reached = (following - following[goes_on].mean(0)) * goes_on[:, None]
    found = predictive_directions(now, [reached, actions, outcomes], given)
    found = found @ np.linalg.pinv(np.linalg.qr(now @ found / np.sqrt(len(now)), mode="r"))
    if found.shape[1] <= most:
        return found
    influence = _influence(now @ found, following[:, : now.shape[1]] @ found, outcomes, goes_on, controls)
    return found @ np.linalg.eigh(influence)[1][:, ::-1][:, :most]


def _follows(parent: Array | Codes, values: Array) -> bool:
    """Only a parent whose values repeat can show that. In a small table, a measurement's never do."""
    counts = pd.Series(values).groupby(parent).nunique()
    return bool(counts.max() == 1 and 2 * len(counts) <= len(values))


def _are_noisy(now: Array, following: Array, controls: Array) -> Flags:
    """(column,) whether its next value owes little to its present one, given all the others."""
    slopes = least_squares(np.c_[now, controls], following).diagonal()
    return np.abs(slopes) < tuning.IN_USE.own_memory


def learn(steps: Steps, scaler: Scaler, is_plain: bool = False, *, for_table: bool = False) -> Representation:
    """A table has an effect for each of its states. So there a score moves by levels, and not as a number
    does, and a few factors suffice for any number of columns."""
    seen, goes_on = np.r_[steps.states, steps.next_states], steps.goes_on
    values = [np.unique(column) for column in seen.T]
    n_values = np.array([len(own) for own in values])
    is_discrete = np.array([column.levels is not None for column in scaler.columns])
    is_few, is_counter = is_discrete | (n_values <= tuning.IN_USE.most_levels), np.zeros(len(values), bool)
    is_discrete |= n_values <= (tuning.IN_USE.most_levels if for_table else 2)
    for column in np.flatnonzero(n_values <= _MOST_RULED):
        before, after = steps.states[goes_on, column], steps.next_states[goes_on, column]
        is_counter[column] = (before != after).mean() > 0.5 and _follows(before, after)
        is_discrete[column] |= is_counter[column] or _follows(steps.actions[goes_on], after)
    # Where no column varies, one stands for the single state.
    discrete = np.flatnonzero(is_discrete & (n_values > 1)) if n_values.max() > 1 else np.array([0])
    levels = [values[column] for column in discrete]
    column_of_input = np.repeat(np.arange(len(values)), [len(c.indicated) or 1 for c in scaler.columns])
    is_moved = ~is_discrete[column_of_input] & (scaler.inverse_scale > 0)

    warps = learn_warps(
        scaler(steps.states), is_moved & ~is_few[column_of_input] & (not is_plain), steps.subjects
    )
    inputs, next_inputs = (warped(scaler(states), warps) for states in (steps.states, steps.next_states))
    one_hot, next_one_hot = np.split(_one_hot(_codes(seen, discrete, levels), levels), 2)
    outcomes = np.c_[steps.rewards, goes_on] - [steps.rewards.mean(), goes_on.mean()]
    outcomes /= outcomes.std(0) + 1e-300
    actions, groups = (indicators(own, own.max() + 1) for own in (steps.actions, steps.groups))
    controls, whole = np.c_[actions, groups], np.eye(len(column_of_input))
    is_summed = is_moved & (not is_plain)
    is_summed[is_summed] = for_table or _are_noisy(
        inputs[goes_on][:, is_summed], next_inputs[goes_on][:, is_summed], controls[goes_on]
    )
    projection, to_regressors = whole[:, is_moved], whole
    lift = projection.T
    if is_summed.sum() >= _FEWEST_SUMMED:
        own = whole[:, is_moved & ~is_summed]
        following = np.c_[next_inputs[:, is_summed], next_inputs @ own, next_one_hot]
        given = np.c_[groups, one_hot, inputs @ own]
        sums = whole[:, is_summed] @ _reduced(
            inputs[:, is_summed],
            following,
            outcomes,
            goes_on,
            actions,
            given,
            _FEWEST_SUMMED - 1 if for_table else len(whole),
        )
        if sums.shape[1] < is_summed.sum():
            projection, to_regressors = np.c_[own, sums], np.c_[whole[:, ~is_summed], sums]
            lift = np.linalg.lstsq(inputs @ projection, inputs * is_moved)[0]

    # Squares, since a lab value is often bad at both ends.
    now, following = (
        np.c_[own, factors, (factors**2 - 1) / 2]
        for own, factors in ((one_hot, inputs @ projection), (next_one_hot, next_inputs @ projection))
    )
    factor_numbers = len(discrete) + np.arange(projection.shape[1])
    owner = np.r_[np.repeat(np.arange(len(discrete)), n_values[discrete]), factor_numbers, factor_numbers]
    centred = now - now.mean(0)
    shares = _influence(now, following, outcomes, goes_on, controls) * (centred.T @ centred)
    weights = np.sqrt(np.bincount(owner, (shares * (owner[:, None] == owner)).sum(1)).clip(1e-300))
    # A column with no effect of its own may still change that of an action.
    weights = np.maximum(weights / weights.max(initial=0), 1 / max(1, len(weights)))

    metric = [
        weight * whole[:, column_of_input == column]
        for weight, column in zip(weights, discrete, strict=False)
    ]
    both = np.r_[inputs, next_inputs]
    return Representation(
        scaler,
        warps,
        column_of_input,
        [own if kept else None for own, kept in zip(values, is_few | is_discrete, strict=True)],
        discrete,
        np.flatnonzero(is_counter[discrete]),
        projection,
        lift,
        np.array([both.min(0), both.max(0)]),
        [both[np.unique(seen[:, one], return_index=True)[1]] * (column_of_input == one) for one in discrete],
        np.column_stack([*metric, projection * weights[len(discrete) :]]),
        to_regressors,
        is_plain,
    )
