"""A fit beside its own data: predictive draws of what was observed, and usual care run in the model."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, xlog1py, xlogy
from scipy.stats import norm

from .._dynamics.factored import FactoredModel
from .._dynamics.simulator import Simulator
from .._dynamics.sources import step_regression
from .._fqi.loop import fitting_context
from .._fqi.qfunction import chunks
from .._fqi.resources import require_memory
from .._fqi.schemes import phases
from .._fqi.stages import of_stage
from .._tables.labels import codes
from .._utils.arrays import Array, Codes, Flags
from ..approximators._backfitting import as_approximator
from ..approximators._blocks import taken
from ..approximators._checks import check_level
from ..approximators.base import Approximator, Parameter
from ..errors import DataError
from ..transitions import Transitions
from ..transitions._episodes import weights_of
from ._fitted import Fitted
from ._fitting import set_up
from ._stack import Stack

_SIMULATED = 2000
"""Episodes for each group: enough that their own error is small beside that of most logs."""
_LEAST_RISK = 1e-4
"""A draw that has reached a bound would otherwise give an event no likelihood at all."""
CONTINUING = "share going on"


def _as_logged(fit: Fitted, data: Transitions) -> Transitions:
    """In the model's codes."""
    serving, located = fit.locate_logged(data)
    if (seen := fit.view(data)).schema == fit.schema:
        return seen
    following, known = seen.next_states.copy(), ~np.isnan(seen.next_states[:, 0])
    groups = seen.schema.grouping.decode(seen.groups[known], seen.index[known])
    following[known] = fit.locate(seen.schema.decode(following[known], groups.index), groups)[1].values
    actions = codes(pd.Series(seen.action_labels), fit.schema.actions).astype(np.int64)[seen.actions]
    return replace(
        seen,
        schema=serving.schema,
        states=located.values,
        groups=located.groups,
        next_states=following,
        actions=actions,
    )


def _step_class(settings: Mapping[str, Any]) -> tuple[Approximator, bool]:
    """That of the fit's model of a step, or else the class of Q itself. A stack is led by its heaviest."""
    if isinstance(kind := settings["approximator"], Stack):
        name = max(
            kind.members, key=lambda one: (isinstance(kind.members[one], FactoredModel), kind.weights[one])
        )
        return _step_class({**settings, "approximator": kind.members[name]})
    return step_regression(settings) or (as_approximator(kind), True)


class _Steps:
    """A model of a step for each stage, or one for all visits. A saved model keeps none, so they are learned
    again. A visit that no episode goes on from needs none: Q is the outcome's mean there."""

    def __init__(self, fit: Fitted, data: Transitions) -> None:
        settings = {**fit.settings, "draws": fit.q.n_draws, "device": str(fit.q.device)}
        self._setup, rngs = set_up(data, None, settings, fit.q.support)
        self._kind, self._rng = _step_class(settings), rngs[-1]
        self._learned: dict[int, Simulator | None] = {}

    def at(self, visit: int) -> Simulator | None:
        setup, q = self._setup, self._setup.zero
        if (stage := 1 + visit if q.stages else 0) not in self._learned:
            rows, (phase,) = (
                (of_stage(setup, stage) if stage else setup).logged_rows(),
                phases("joint", q.grouping),
            )
            rows = rows[rows.order(phase)]
            self._learned[stage] = (
                Simulator(rows, phase, q, setup.gamma, *self._kind, self._rng)
                if rows.continues.any()
                else None
            )
        return self._learned[stage]


def _q_of_logged(fit: Fitted, states: Array, groups: Codes, actions: Codes) -> Array:
    """(draw, row)"""
    parts = (
        taken(fit.draws(states[at], groups[at]), fit.q.tensor(actions[at])) for at in chunks(len(states))
    )
    return np.concatenate([part.cpu().numpy() for part in parts], axis=1)


class _Observed(NamedTuple):
    name: str
    axis: str
    rows: Codes
    values: Array
    means: Array
    """(draw, row)"""


def _last_decisions(fit: Fitted, data: Transitions) -> Flags:
    """The rows whose Q is the mean of their own reward: at a visit that no episode goes on from."""
    if not fit.settings["gamma"]:
        return data.usable
    is_last = data.terminals & ~np.isin(data.visits, data.visits[~data.terminals])
    if fit.q.stages or data.terminals[data.usable].all():
        return is_last
    # Else they must be most episodes' ends, which Q can tell by the clock. A model of a step has more to say.
    return is_last & (
        bool(fit.clock) and 2 * is_last.sum() > data.starts.sum() and not step_regression(fit.settings)
    )


def _observed(fit: Fitted, data: Transitions, rng: np.random.Generator) -> Iterator[_Observed]:
    name, is_last = str(fit.schema.protocol.reward or "reward"), _last_decisions(fit, data)
    if len(rows := np.flatnonzero(is_last)):
        means = _q_of_logged(fit, data.states[rows], data.groups[rows], data.actions[rows])
        yield _Observed(name, "row", rows, data.rewards[rows], means)
        return
    rows, steps = np.flatnonzero(data.usable), _Steps(fit, data)
    if (simulator := steps.at(0)) is None or fit.q.stages:
        raise DataError(
            "These data do not reach the model's last stage. Give the table that it was fitted to."
        )
    columns = [column for column in _measured(fit) if column not in simulator.model.representation.discrete]
    parts = [
        simulator.expectations(data.states[at], data.actions[at], data.groups[at], rng)
        for at in (rows[chunk] for chunk in chunks(len(rows)))
    ]
    rewards, ends, states = (np.concatenate(own, axis=1) for own in zip(*parts, strict=True))
    goes_on = ~data.terminals[rows]
    if data.rewards[rows[goes_on]].any():
        yield _Observed(name, "row", rows, data.rewards[rows], rewards)
    elif not goes_on.all():  # The outcome comes last, and is expected given that the episode ends.
        chances = ends.mean(0).clip(_LEAST_RISK)
        means = (rewards - rewards.mean(0) / chances * (ends - ends.mean(0))) / chances
        yield _Observed(name, "ending", rows[~goes_on], data.rewards[rows[~goes_on]], means[:, ~goes_on])
    if not goes_on.all():
        yield _Observed("terminal", "row", rows, (~goes_on).astype(float), ends)
    for column in columns:
        following = data.next_states[rows[goes_on], column]
        if not np.allclose(following, data.states[rows[goes_on], column]):
            name = f"next_{fit.schema.columns[column].name}"
            yield _Observed(name, "step", rows[goes_on], following, states[:, goes_on, column])


def _measured(fit: Fitted) -> list[int]:
    """The places of the numbers that the user's table has."""
    own = {column.name for column in fit.plain_schema.own_columns if column.levels is None}
    return [place for place, column in enumerate(fit.schema.columns) if column.name in own]


def _sigma(one: _Observed, groups: Codes, n_groups: int, rng: np.random.Generator) -> Array:
    """(draw, group) given each draw's means. The variance of all rows counts for two in each group."""
    members = groups[:, None] == np.arange(n_groups)
    squares = (one.values - one.means) ** 2
    sums = squares @ members + 2 * squares.mean(1, keepdims=True)
    return np.sqrt(sums / rng.chisquare(members.sum(0) + 2, sums.shape)).clip(1e-12)


@fitting_context()
def predictive(fit: Fitted, data: Transitions) -> dict[str, dict[str, Parameter]]:
    """By ArviZ group. An outcome with two values is Bernoulli, and any other is normal."""
    data, rng = _as_logged(fit, data), np.random.default_rng(fit.settings["seed"])
    require_memory(
        8 * fit.q.n_draws * len(data) * (4 + data.states.shape[1]),
        fit.q.device,
        f"Predictive draws for {len(data):,} rows",
        "Give some of the episodes, as data.split() does.",
    )
    groups: dict[str, dict[str, Parameter]] = {
        name: {} for name in ("posterior", "posterior_predictive", "log_likelihood", "observed_data")
    }
    for one in _observed(fit, data, rng):
        index = data.index[one.rows].to_flat_index()
        axes = {one.axis: list(index if index.is_unique else one.rows)}
        if len(levels := np.unique(one.values)) == 2:
            risks = ((one.means - levels[0]) / np.ptp(levels)).clip(_LEAST_RISK, 1 - _LEAST_RISK)
            drawn, event = levels[1 * (rng.random(risks.shape) < risks)], one.values == levels[1]
            logs = xlogy(event, risks) + xlog1py(~event, -risks)
        else:
            sigma = _sigma(one, data.groups[one.rows], len(fit.schema.groups), rng)
            groups["posterior"][f"{one.name}_sigma"] = Parameter(
                sigma[None], {"logged_group": fit.schema.groups}
            )
            by_row = sigma[:, data.groups[one.rows]]
            drawn, logs = rng.normal(one.means, by_row), norm.logpdf(one.values, one.means, by_row)
        groups["posterior"][f"{one.name}_mean"] = Parameter(one.means[None], axes)
        groups["posterior_predictive"][one.name] = Parameter(drawn[None], axes)
        groups["log_likelihood"][one.name] = Parameter(logs[None], axes)
        groups["observed_data"][one.name] = Parameter(one.values, axes)
    return groups


def _simulated(fit: Fitted, data: Transitions, rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    """For each visit: that, and its rows' groups, and their expected rewards, chances to go on and states.

    Each copy of an episode starts as that did, and is cut short where that was."""
    first, weights = np.flatnonzero(data.starts), weights_of(data)
    last = np.r_[first[1:], len(data)] - 1
    limits = np.where(data.terminals[last], data.visits.max(), data.visits[last] - ~data.usable[last])
    episodes = np.concatenate(
        [
            rng.choice(own, _SIMULATED, p=weights[first[own]] / weights[first[own]].sum())
            if data.weights is not None
            else np.resize(rng.permutation(own), len(own) * -(-_SIMULATED // len(own)))
            for own in (np.flatnonzero(data.groups[first] == group) for group in np.unique(data.groups))
        ]
    )
    states, groups, visits = (part[first[episodes]] for part in (data.states, data.groups, data.visits))
    steps, limits = _Steps(fit, data), limits[episodes]
    for visit in range(data.visits.max() + 1):
        if not len(now := np.flatnonzero((visits == visit) & (limits >= visit))):
            continue
        chances = fit.q.usual_care(states[now], groups[now]).propensities
        actions = (chances.cumsum(1)[:, :-1] < rng.random((len(now), 1))).sum(1)
        if simulator := steps.at(visit):
            uniform = rng.random((len(now), 1, 1 + states.shape[1]))
            forecast, following, rewards, _ = simulator(states[now], actions, groups[now], uniform)
            goes_on = forecast.shares[0]
        else:
            rewards, goes_on = (
                fit.mean(states[now], groups[now])[range(len(now)), actions],
                np.zeros(len(now)),
            )
            following = states[now, None]
        yield np.full(len(now), visit), groups[now], np.c_[rewards, goes_on, states[now]]
        states[now], visits[now] = following[:, 0], visit + (rng.random(len(now)) < goes_on)
        if fit.q.stages:
            states[now, -1] = visit + 2


@fitting_context()
def usual_care_table(fit: Fitted, data: Transitions, level: float) -> pd.DataFrame:
    check_level(level)
    data, columns = _as_logged(fit, data), _measured(fit)
    names: list[Hashable] = [fit.schema.protocol.reward or "reward", CONTINUING]
    names += [fit.schema.columns[column].name for column in columns]
    kept, keys = [0, 1, *(2 + column for column in columns)], ["group", "visit"]

    def table(visits: Codes, groups: Codes, values: Array) -> pd.DataFrame:
        return pd.DataFrame(values[:, kept], pd.MultiIndex.from_arrays([groups, visits + 1], names=keys))

    rng, rows = np.random.default_rng(fit.settings["seed"]), data.usable
    simulated = pd.concat(table(*part) for part in _simulated(fit, data, rng)).groupby(keys)
    logged = table(data.visits, data.groups, np.c_[data.rewards, ~data.terminals, data.states])[rows]
    weights = pd.Series(weights_of(data)[rows], logged.index)
    shares = weights / weights.groupby(keys).transform("sum")
    means = logged.mul(shares, axis=0).groupby(keys).sum()
    # A visit that happens to have no event is no surer for that, so the other group's variance counts too.
    variances = np.fmax(
        logged.groupby(keys).var(), logged.groupby("visit").var().reindex(means.index, level=1)
    )
    reach = ndtri((1 + level) / 2) * np.sqrt(variances.mul((shares**2).groupby(keys).sum(), axis=0))
    expected = simulated.mean().reindex(means.index)
    parts = {"logged": means, "simulated": expected, "lower": expected - reach, "upper": expected + reach}
    index = means.index[np.tile(range(len(means)), len(names))]
    long = pd.DataFrame({name: part.to_numpy().T.ravel() for name, part in parts.items()}, index)
    long.insert(0, "quantity", np.array(names, object).repeat(len(means)))
    long["rows"] = np.tile(logged.groupby(keys).size(), len(names))
    long = long.reset_index()
    long["group"] = [fit.schema.groups[code] for code in long["group"]]
    long.attrs["interval"] = f"{100 * level:g}% ranges for the mean of a log of this size"
    return long
