"""Whether the history says more than the state does."""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.sparse import csr_array

from .._dynamics import anchors as anchoring
from .._dynamics.features import Features
from .._dynamics.representation import Representation, Steps, indicators, learn
from .._fqi.rows import action_columns
from .._patients import running
from .._tables.history import FOUND, RECALLING
from .._tables.schema import Scaler
from .._usual_care.support import centres_of
from .._utils.arrays import Array, Codes, Flags
from .._utils.clustering import k_means, nearest
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._clock import timed
from ..transitions._episodes import filled_next_states, steps_of
from ..transitions._transitions import take

_COLUMNS = ["column", "history", "predicts", "correlation", "t", "p", "helps", "bias", "confounds"]
_LEVEL = 0.05
_MOST_ROWS = 50_000
"""A correlation is then known to well below a negligible one."""
_NEGLIGIBLE = 0.01
"""A partial correlation that the regressions' own errors can leave in a large table. Set on "clusters"."""
_DETERMINED = 0.005
"""The share of its variance, below which a quantity is taken to follow from the state. Set by hand."""
MEANINGFUL = 0.5
"""A bias in standard errors. Such a one lowers the coverage of a 90% interval to 86%."""
_INTERACTING_ROWS = 2000
"""Several times the most terms that the regression can then have."""
_CELL_ROWS, _FEWEST_OTHERS, _MOST_CELLS = 30, 3, 300


class _Named(NamedTuple):
    values: Array
    names: list[Any]


def _owners(data: Transitions) -> list[Any]:
    """The column behind each input."""
    return [column.name for column in data.schema.input_columns]


def _recalled(data: Transitions) -> dict[Any, str]:
    """The kind of each column that `lags` or a search added."""
    kinds = {column.name: column.derivation[0] for column in data.schema.columns if column.derivation}
    return {name: kind for name, kind in kinds.items() if kind in (*RECALLING, FOUND)}


def _histories(data: Transitions, inputs: Array) -> _Named:
    """The last value and the mean so far, of each input, each action and the reward."""
    decision, *others = (column.name for column in data.schema.action_columns)
    owners = _owners(data) + ["action" if others else decision] * len(data.action_labels)
    owners.append(data.schema.protocol.reward)
    values = np.c_[
        inputs, indicators(data.actions, len(data.action_labels)), data.rewards - data.rewards.mean()
    ]
    steps = steps_of(data)
    both = running.before(np.c_[values, running.sums(values, steps) / (steps + 1)[:, None]], steps)
    names, recalled = [(owner, kind) for kind in ("last", "mean") for owner in owners], _recalled(data)
    # Of what is history already, only a further lag is new.
    is_new = [owner not in recalled or (recalled[owner], kind) == ("lag", "last") for owner, kind in names]
    return _Named(both[:, is_new], list(compress(names, is_new)))


def _next_states(data: Transitions, representation: Representation) -> _Named:
    columns = data.schema.columns
    # A running mean's next value depends on the past by definition. Held still, it is not tested.
    recalled = _recalled(data)
    is_recalled = [column.name in recalled for column in columns]
    coded = representation(np.where(is_recalled, data.states, np.nan_to_num(data.next_states)))
    names = [
        f"next {columns[column].name}"
        for column, levels in zip(representation.discrete, representation.levels, strict=True)
        for _ in levels
    ]
    owners = _owners(data)
    names += [
        "next state" if np.count_nonzero(direction) > 1 else f"next {owners[direction.argmax()]}"
        for direction in representation.projection.T
    ]
    return _Named(representation.linear(coded), names)


def _survey(data: Transitions, rng: np.random.Generator) -> tuple[Representation, Codes]:
    """How a model of a step sees the states, and cells of like states in one group."""
    scaler, used = Scaler.learn(data.schema.columns, data.states), take(data, data.usable)
    outcomes = filled_next_states(used), used.rewards, ~used.terminals
    steps = Steps(
        used.states, used.actions, used.groups, *outcomes, used.subjects, used.subjects, np.ones(len(used))
    )
    anchors = anchoring.choose(steps, scaler, centres_of(rng.permutation(scaler(data.states)), rng))
    seen = anchors.representation if anchors else learn(steps, scaler, for_table=True)
    if anchors:
        positions, centres = (seen.inputs(own) @ anchors.metric for own in (data.states, anchors.states))
    else:
        positions = seen.positions(seen(data.states))
        centres = k_means(positions, min(_MOST_CELLS, 1 + len(data) // _CELL_ROWS), rng)
    return seen, nearest(positions, centres) * len(data.group_labels) + data.groups


def _residuals(values: Array, design: Array, cells: Codes, subjects: Codes) -> tuple[Array, Array]:
    """Less a regression, and then the mean of the other subjects in the cell; with the number of their rows.

    A subject's own later rows would bring its future into its present (Nickell, 1981).
    """
    left = values - design @ np.linalg.lstsq(design.T @ design, design.T @ values, rcond=1e-10)[0]
    table = pd.DataFrame(np.c_[left, np.ones(len(left))])
    others = (
        table.groupby(cells).transform("sum") - table.groupby([cells, subjects]).transform("sum")
    ).to_numpy()
    return left - others[:, :-1] / others[:, -1:].clip(1), others[:, -1]


def _pairs(
    past: _Named, future: _Named, rows: Flags, design: Array, cells: Codes, subjects: Codes
) -> list[tuple[Any, ...]]:
    """The partial correlation of each history with each outcome, and its standard error by subject."""
    values = np.c_[past.values, future.values][rows]
    left, others = _residuals(values, design[rows], cells[rows], subjects[rows])
    kept = others >= _FEWEST_OTHERS
    if kept.sum() < 2 * np.linalg.matrix_rank(design[rows].T @ design[rows]):
        return []
    left, spread, numbers = left[kept], values.var(0), np.unique(subjects[rows][kept], return_inverse=True)[1]
    is_free = (left.var(0) > _DETERMINED * spread) & (spread > 1e-12 * (values**2).mean(0))
    before, after = np.split(left / np.sqrt((left**2).sum(0) + 1e-300), [len(past.names)], axis=1)
    # A row's residual also enters those of the others in its cell.
    widening, found = np.sqrt(np.mean(1 + 1 / others[kept])), []
    for outcome in np.flatnonzero(is_free[len(past.names) :]):
        totals = csr_array((after[:, outcome], (numbers, np.arange(len(numbers))))) @ before
        correlations, errors = totals.sum(0), widening * np.linalg.norm(totals, axis=0)
        found += [
            (*past.names[one], future.names[outcome], correlations[one], errors[one])
            for one in np.flatnonzero(is_free[: len(past.names)] & (errors > 0))
        ]
    return found


def _tested(pairs: list[tuple[Any, ...]]) -> pd.DataFrame:
    """Each column's clearest pair, with Bonferroni's p against a correlation that is negligible."""
    table = pd.DataFrame(pairs, columns=[*_COLUMNS[:4], "error"])
    correlations, errors = table[["correlation", "error"]].to_numpy(float).T
    clear = (np.abs(correlations) - _NEGLIGIBLE) / errors
    table = table.assign(t=correlations / errors, p=(2 * len(table) * stats.norm.sf(clear)).clip(0, 1))
    return table.iloc[np.argsort(-clear)].drop_duplicates("column").reset_index(drop=True)


def check_markov(data: Transitions, *, seed: int = 0) -> pd.DataFrame:
    """Test whether an episode's past predicts the reward, the ending or the next state, beyond the state.

    Returns:
        A line for each state column, the action and the reward, the clearest first: which `history` of it
        (its "last" value or its "mean" so far) `predicts` what, their partial `correlation` with its `t`, a
        `p` that allows for all pairs tried, whether it `helps` at the 5% level, the `bias` that it could
        cause by predicting the action too, in standard deviations, and whether it `confounds`, by a bias of
        half a standard error of these rows. With too few later steps to test, there are no lines.

    References:
        Shah and Peters (2020), The hardness of conditional independence testing and the generalised
        covariance measure, Annals of Statistics 48(3).
    """
    require_transitions(data)
    data = timed(data)  # Or else any history that grows with time would stand in for the visit.
    rng, n_rows, of_outcomes, of_actions = np.random.default_rng(seed), len(data), [], []
    if len(data) > _MOST_ROWS:
        data = take(data, rng.random(data.subjects.max() + 1)[data.subjects] < _MOST_ROWS / len(data))
    is_later, is_seen = ~data.starts, data.usable & ~data.terminals
    if is_later.any() and is_seen.any():
        representation, cells = _survey(data, rng)
        inputs, coded = representation.scaler(data.states), representation(data.states)
        shape = len(data.group_labels), len(data.action_labels)
        features = Features(representation, coded, action_columns(data.schema), shape, rng)
        past = _histories(data, inputs)

        def pairs(future: _Named, rows: Flags, actions: Codes) -> list[tuple[Any, ...]]:
            terms = features.of_step(coded, actions, data.groups, interactions=len(data) >= _INTERACTING_ROWS)
            design = np.hstack([inputs, *terms])
            return _pairs(past, future, rows, design, cells, data.subjects) if rows.any() else []

        outcomes = _Named(np.c_[data.rewards, data.terminals], ["reward", "ending"])
        of_outcomes = pairs(outcomes, is_later, data.actions)
        of_outcomes += pairs(_next_states(data, representation), is_later & is_seen, data.actions)
        if (_tested(of_outcomes)["p"] < _LEVEL).any():
            actions = _Named(indicators(data.actions, shape[1]), ["action"] * shape[1])
            of_actions = pairs(actions, is_later, 0 * data.actions)
    table, habits = _tested(of_outcomes), _tested(of_actions)
    table["helps"] = table["p"] < _LEVEL
    of_habit = (
        habits[habits["p"] < _LEVEL].set_index("column")["correlation"].reindex(table["column"]).fillna(0)
    )
    table["bias"] = table["helps"] * np.abs(table["correlation"].to_numpy(float) * of_habit.to_numpy(float))
    table["confounds"] = table["bias"] * np.sqrt(n_rows) > MEANINGFUL
    return table[_COLUMNS]
