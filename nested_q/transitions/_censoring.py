"""What censoring calls for: weights on the stretches that a later decision may follow, and for the last ones
outcomes that are unbiased if the model of either the censoring or the events is right."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._tables.outcome import Survival
from .._tables.schema import Scaler, Schema
from .._utils.arrays import Array, Codes, commonest
from ._follow_up import CENSORED, COMPETING, EVENT, SURVIVED, Stretches, returns
from ._hazards import Hazard

CURVE_POINTS = 20
_GRID = 200
"""The most times at which the last stretches' hazards are followed. Others are rounded up to those."""
_LEAST_STAY = 0.05
"""The chance of staying uncensored. It keeps one row from standing for all who were lost."""
_MOST_CURVED, _FEW_ACTIONS = 30, 4


def curve_times(survival: Survival) -> Array:
    return np.linspace(0, survival.until, 1 + CURVE_POINTS)[1:]


def _causes(survival: Survival) -> list[int]:
    return [EVENT] if survival.competing is None else [EVENT, COMPETING]


def _terms(schema: Schema, states: Array, actions: Codes, groups: Codes) -> tuple[Array, Array]:
    """With each term's prior spread beside the others'."""
    inputs = Scaler.learn(schema.columns, states)(states).clip(-4, 4)
    arms, few = commonest(actions), inputs[:, :_MOST_CURVED]
    arms -= arms.mean(0)
    products = [arm[:, None] * few for arm in arms.T[:_FEW_ACTIONS]]
    blocks = [
        (arms, 4.0),
        (commonest(groups), 2.0),
        (inputs, 1.0),
        (np.abs(few), 0.5),
        (np.hstack(products), 0.5),
    ]
    terms = np.hstack([block for block, _ in blocks])
    return terms - terms.mean(0), np.concatenate([np.full(block.shape[1], size) for block, size in blocks])


def _outcomes(survival: Survival, start: Array, stop: Any, ending: Any) -> Array:
    """(row, 1 + cause × time): the return, and whether each kind of event has come by each time."""
    stop, ending = np.broadcast_arrays(stop, ending, start)[:2]
    has_come = stop[:, None] <= curve_times(survival)
    by_cause = (has_come & (ending == cause)[:, None] for cause in _causes(survival))
    return np.column_stack([returns(survival, start, stop, ending), *by_cause])


class _Models(NamedTuple):
    censoring: Hazard
    causes: dict[int, Hazard]


def _unbiased(survival: Survival, rows: Stretches, terms: Array, models: _Models) -> Array:
    """`_outcomes`, as each row's expected ones plus its weighted surprises while it was followed. Without
    censoring they are the observed ones.

    References:
        Rubin and van der Laan (2007), A doubly robust censoring unbiased transformation, International
        Journal of Biostatistics 3(1).
    """
    grid = np.unique(np.r_[rows.stop, survival.until])
    if len(grid) > _GRID:
        grid = np.unique(
            np.r_[np.quantile(grid, np.linspace(0, 1, _GRID), method="higher"), curve_times(survival)]
        )
    scores = {cause: model.scores(terms) for cause, model in models.causes.items()}
    censoring, observed = models.censoring.scores(terms), _outcomes(survival, *rows)
    expected = _outcomes(survival, rows.start, survival.until, SURVIVED)
    surprises = np.zeros_like(expected)
    for before, time in reversed(list(zip(np.r_[-np.inf, grid], grid, strict=False))):
        is_open, is_followed = rows.start <= time, rows.stop > before
        since = np.maximum(before, rows.start)
        weights = (
            is_open * is_followed / models.censoring.stay(censoring, rows.start, since).clip(_LEAST_STAY)
        )
        rates = {c: -np.log(m.stay(scores[c], since, time).clip(1e-12)) for c, m in models.causes.items()}
        total = sum(rates.values()) + 1e-300
        drift = sum(
            (is_open * -np.expm1(-total) * rate / total)[:, None]
            * (_outcomes(survival, rows.start, time, cause) - expected)
            for cause, rate in rates.items()
        )
        has_event = (rows.stop <= time) & np.isin(rows.ending, list(rates))
        surprises += weights[:, None] * (has_event[:, None] * (observed - expected) - drift)
        expected += drift
    return expected + surprises


def adjusted(survival: Survival, rows: Stretches, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Transitions` that change. `rows` are in their order."""
    # A stretch of no length still has its place among those at risk.
    rows = rows._replace(stop=np.maximum(rows.stop, np.nextafter(rows.start, np.inf)))
    terms, spreads = _terms(*(fields[name] for name in ("schema", "states", "actions", "groups")))
    weights = np.ones(len(terms)) if fields["weights"] is None else fields["weights"]

    def hazard(ending: int, stop: Array) -> Hazard:
        return Hazard.learn(
            terms, spreads, rows.start, stop, rows.ending == ending, weights, fields["subjects"]
        )

    # An event, or the end of the study, comes before any censoring at the same time.
    exposed = np.where(rows.ending > CENSORED, np.nextafter(rows.stop, -np.inf), rows.stop)
    censoring, outcomes = hazard(CENSORED, exposed), _outcomes(survival, *rows)
    stay = censoring.stay(censoring.scores(terms), rows.start, exposed).clip(_LEAST_STAY)
    completions = (rows.ending != CENSORED) / stay
    is_final = fields["visits"] == fields["visits"].max()
    if (rows.ending[is_final] == CENSORED).any():
        models = _Models(censoring, {cause: hazard(cause, rows.stop) for cause in _causes(survival)})
        outcomes[is_final] = _unbiased(survival, rows.at(is_final), terms[is_final], models)
    completions[is_final] = 1
    return {
        "rewards": outcomes[:, 0],
        "terminals": fields["terminals"] | is_final,
        "completions": None if (completions == 1).all() else completions,
        "events": outcomes[:, 1:].astype(np.float32),
        "fates": rows.ending,
    }
