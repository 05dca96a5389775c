"""What one model, fitted on one fold, says about the rows that it did not see."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from .._fqi.qfunction import chunks
from .._tables.labels import codes
from .._utils.arrays import Array, Codes, Flags
from ..errors import FitWarning
from ..model import NFQI
from ..model._estimator import fitted
from ..posterior import Posterior
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, filled_next_states, sampled_rows
from ..transitions._transitions import take
from ._policy_value import ByFQE, ByRatios

Valuation = ByFQE | ByRatios


@dataclass(frozen=True)
class Predictions:
    """For each usable held-out row."""

    q: Array
    """The posterior mean at the logged action."""
    contrast: Array
    """That, less the mean under usual care."""
    residual: Array
    """Of the model's own Bellman equation, averaged over its draws."""
    next_q: Array
    """(row, action) posterior means at the next state."""
    next_allowed: Flags
    width: Array
    rank: Array
    """The predictive probability of a reward below the observed one; uniform if calibrated."""
    recommended: Codes


@dataclass(frozen=True)
class Outcome:
    predictions: Predictions | None
    seconds: float
    notes: list[tuple[str, str]]
    """The class and the message of each warning."""
    failure: str | None = None
    values: Any = None
    """What the valuation says of the fitted policy."""

    @classmethod
    def failed(cls, error: Exception) -> Outcome:
        return cls(None, np.nan, [], f"{type(error).__name__}: {error}")


def _bellman_residuals(model: NFQI, data: Transitions) -> Iterator[tuple[Transitions, Posterior, Array]]:
    """Chunks of rows, each with its Q and its (draw, row) residuals."""
    for rows in chunks(len(data)):
        part = take(data, rows)
        q = fitted(model).posterior(part.states, part.groups, part.index)
        discounts = discounts_of(part, model.gamma_) * ~part.terminals
        future = discounts * fitted(model).values(filled_next_states(part), part.groups)
        yield part, q, part.rewards + future - q.draws[:, np.arange(len(part)), part.actions]


def _training_noise(model: NFQI, train: Transitions) -> list[Array]:
    """Each group's sorted residuals about the mean fit. One with no usable row borrows everyone's."""
    usable = take(train, train.usable)
    sample = take(usable, sampled_rows(usable))
    residuals = np.concatenate([residuals.mean(0) for *_, residuals in _bellman_residuals(model, sample)])
    by_group = [residuals[sample.groups == group] for group in range(len(train.group_labels))]
    return [np.sort(own if len(own) else residuals) for own in by_group]


def _predict(model: NFQI, train: Transitions, test: Transitions, level: float) -> Predictions:
    noise, parts = _training_noise(model, train), []
    for part, q, residuals in _bellman_residuals(model, test):
        rank = np.empty(len(part))
        for group in np.unique(part.groups):
            own = part.groups == group
            rank[own] = np.searchsorted(noise[group], residuals[:, own]).mean(0) / len(noise[group])
        taken, (lower, upper) = (np.arange(len(part)), part.actions), q.interval(level)
        following = fitted(model).posterior(filled_next_states(part), part.groups, part.index)
        recommended = codes(pd.Series(q.recommend()), model.actions_).astype(np.int64)
        usual = fitted(model).q.usual_care(part.states, part.groups).propensities
        parts.append(
            (
                q.mean[taken],
                q.mean[taken] - (q.mean * usual).sum(1),
                residuals.mean(0),
                following.mean,
                following.allowed,
                (upper - lower)[taken],
                rank,
                recommended,
            )
        )
    predictions = Predictions(*map(np.concatenate, zip(*parts, strict=True)))
    if not np.isfinite(predictions.q).all() or not np.isfinite(predictions.next_q).all():
        raise ValueError("Its Q is not finite at some held-out states.")
    return predictions


def _values(model: NFQI, train: Transitions, test: Transitions, valuation: Valuation, fold: int) -> Any:
    try:
        values, cautions = valuation(model, train, test, seed=fold)
    except Exception as error:
        warnings.warn(f"Its policy could not be valued ({type(error).__name__}: {error})", FitWarning, 2)
        return None
    for caution in cautions:
        warnings.warn(caution, FitWarning, 2)
    return values


def fit_and_predict(
    model: NFQI, train: Transitions, test: Transitions, fold: int, level: float, valuation: Valuation | None
) -> Outcome:
    """Errors and warnings are returned, so that neither is lost in a worker or stops the other fits."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        try:
            start = time.perf_counter()
            trained = clone(model).fit(train, progress=False)
            seconds = time.perf_counter() - start
            train, test = fitted(trained).view(train), fitted(trained).view(test)
            predictions = _predict(trained, train, take(test, test.usable), level)
        except Exception as error:
            return Outcome.failed(error)
        values = None if valuation is None else _values(trained, train, test, valuation, fold)
    notes = [
        (w.category.__name__, str(w.message))
        for w in caught
        if not issubclass(w.category, DeprecationWarning)
    ]
    return Outcome(predictions, seconds, notes, values=values)
