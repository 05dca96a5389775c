"""A state as the factored model sees it: the levels of its discrete columns, and a few continuous factors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._fqi.rows import Rows
from .._fqi.schemes import Phase
from .._tables.schema import Scaler
from .._tables.units import Units
from .._utils.arrays import Array, Codes, Flags
from .warping import learn_warps, warped

_MOST_LEVELS = 8
"""A number with no more values than this is discrete, as a score or a stage is. Set by hand."""
_FEWEST_FACTORS, _MOST_FACTORS = 2, 6
"""In more dimensions, a few hundred anchors no longer fill the space. Set by hand."""
_CHANCE_MARGIN, _CLEAR = 1.15, 4.0
"""Over the largest canonical correlation that noise alone gives, and standard errors. Set by hand."""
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
    subjects: Codes | None = None
    """Where they are not the clusters."""

    @property
    def owners(self) -> Codes:
        return self.clusters if self.subjects is None else self.subjects

    @classmethod
    def of(cls, rows: Rows, phase: Phase, units: Units) -> Steps:
        now, following = (units.to_background(s, rows.groups) for s in (rows.states, rows.next_states))
        rewards, goes_on = rows.rewards[:, 0], rows.continues[:, 0] > 0
        return cls(
            now,
            rows.actions,
            rows.fitted_as(phase),
            following,
            rewards,
            goes_on,
            rows.clusters,
            rows.subjects,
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
        by_noise = sizes + _CLEAR * np.sqrt(2 * sizes)
        shrunken.append(scores * (1 - by_noise / (energies + 1e-300)).clip(1e-3)[bands])
        by_chance = _CHANCE_MARGIN * np.sqrt(scores.shape).sum()
        count = max(count, (np.linalg.svd(scores, compute_uv=False) > by_chance).sum())
    axes, strengths, _ = np.linalg.svd(np.hstack(shrunken), full_matrices=False)
    return whitening @ axes[:, : max(count, (strengths > _CLEAR).sum())]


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
    skewed: Codes
    """The positions of the columns that have one."""
    discrete: Codes
    """The positions of the discrete columns."""
    levels: list[Array]
    """The values of each."""
    projection: Array
    """(input, factor)"""
    level_positions: list[Array]
    """For each discrete column, the (level, input) coordinates, times the column's weight."""
    factor_weights: Array
    metric: Array
    """From inputs to `positions`, in which near states have like futures."""
    is_reduced: bool
    """Whether the factors leave out some of the continuous columns' variation."""

    def __call__(self, states: Array) -> Coded:
        return Coded(_codes(states, self.discrete, self.levels), self.inputs(states) @ self.projection)

    def inputs(self, states: Array) -> Array:
        return warped(self.scaler(states), self.warps)

    def positions(self, coded: Coded) -> Array:
        by_level = [table[codes] for table, codes in zip(self.level_positions, coded.codes.T, strict=True)]
        return np.column_stack([*by_level, coded.factors * self.factor_weights])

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
    now: Array, following: Array, outcomes: Array, goes_on: Flags, actions: Array, given: Array
) -> Array:
    """(input, factor): the main directions that predict the action, the next state or the outcome.

    Those of the action are the likely confounders (Belloni, Chernozhukov and Hansen, 2014, Inference on
    treatment effects after selection among high-dimensional controls, Rev. Econ. Stud. 81(2)).
    """
    controls = np.c_[actions, given]
    # A row that ends has no next state, and counts as one with an average one.
    reached = (following - following[goes_on].mean(0)) * goes_on[:, None]
    found = predictive_directions(now, [reached, actions, outcomes], given)
    found = found @ _whitening(now @ found)
    influence = _influence(now @ found, following[:, : now.shape[1]] @ found, outcomes, goes_on, controls)
    return found @ np.linalg.eigh(influence)[1][:, ::-1][:, :_MOST_FACTORS]


def learn(steps: Steps, scaler: Scaler) -> Representation:
    seen = np.r_[steps.states, steps.next_states]
    values = [np.unique(column) for column in seen.T]
    n_values = np.array([len(own) for own in values])
    is_category = np.array([column.levels is not None for column in scaler.columns])
    is_discrete = is_category | (n_values <= _MOST_LEVELS)
    # Where no column varies, one stands for the single state.
    discrete = np.flatnonzero(is_discrete & (n_values > 1)) if n_values.max() > 1 else np.array([0])
    levels = [values[column] for column in discrete]
    column_of_input = np.repeat(np.arange(len(values)), [len(c.indicated) or 1 for c in scaler.columns])

    warps = learn_warps(scaler(steps.states), ~is_discrete[column_of_input], steps.owners)
    inputs, next_inputs = (warped(scaler(states), warps) for states in (steps.states, steps.next_states))
    one_hot, next_one_hot = np.split(_one_hot(_codes(seen, discrete, levels), levels), 2)
    outcomes = np.c_[steps.rewards, steps.goes_on] - [steps.rewards.mean(), steps.goes_on.mean()]
    outcomes /= outcomes.std(0) + 1e-300
    actions, groups = (indicators(own, own.max() + 1) for own in (steps.actions, steps.groups))
    controls = np.c_[actions, groups]
    projection = np.eye(len(column_of_input))[:, ~is_discrete[column_of_input]]
    if is_reduced := projection.shape[1] > _MOST_FACTORS:
        following = np.c_[next_inputs @ projection, next_one_hot]
        given = np.c_[groups, one_hot]
        projection = projection @ _reduced(
            inputs @ projection, following, outcomes, steps.goes_on, actions, given
        )

    # Squares, since a lab value is often bad at both ends.
    now, following = (
        np.c_[own, factors, (factors**2 - 1) / 2]
        for own, factors in ((one_hot, inputs @ projection), (next_one_hot, next_inputs @ projection))
    )
    factor_numbers = len(discrete) + np.arange(projection.shape[1])
    owner = np.r_[np.repeat(np.arange(len(discrete)), n_values[discrete]), factor_numbers, factor_numbers]
    centred = now - now.mean(0)
    shares = _influence(now, following, outcomes, steps.goes_on, controls) * (centred.T @ centred)
    weights = np.sqrt(np.bincount(owner, (shares * (owner[:, None] == owner)).sum(1)).clip(1e-300))
    # A column with no effect of its own may still change that of an action.
    weights = np.maximum(weights / weights.max(initial=0), 1 / max(1, len(weights)))

    level_positions, metric = [], []
    for place, column in enumerate(discrete):
        metric.append(weights[place] * np.eye(len(column_of_input))[:, column_of_input == column])
        level_positions.append(scaler(seen[np.unique(seen[:, column], return_index=True)[1]]) @ metric[-1])
    factor_weights = weights[len(discrete) :]
    whole_metric = np.column_stack([*metric, projection * factor_weights])
    skewed = column_of_input[warps[1] > 0]
    return Representation(
        scaler,
        warps,
        skewed,
        discrete,
        levels,
        projection,
        level_positions,
        factor_weights,
        whole_metric,
        is_reduced,
    )
