"""From held-out predictions to the figures of a comparison."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._utils.arrays import Array, Codes
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, weights_of
from ._common_targets import at_own_level, common_targets
from ._held_out import Outcome, Predictions
from ._weights import Evidence

Fold = tuple[Transitions, Transitions]

_NOMINAL = np.arange(1, 20) / 20


class Scores(NamedTuple):
    table: pd.DataFrame
    agreement: pd.DataFrame
    calibration: pd.DataFrame
    evidence: Evidence


def standard_error(values: Array, subjects: Codes) -> Array:
    """Of the mean of each line of (model, row) values, with a subject's rows counted as dependent."""
    totals = pd.DataFrame((values - values.mean(1, keepdims=True)).T).groupby(subjects).sum().to_numpy()
    n = len(totals)
    return np.sqrt((totals**2).sum(0) * (n / (n - 1) if n > 1 else np.nan)) / len(subjects)


def _coverage(ranks: Array, level: float) -> Array:
    return (np.abs(ranks - 0.5) <= level / 2).mean(1)


def score(
    outcomes: Mapping[str, Sequence[Outcome]], folds: Sequence[Fold], group: int, gamma: float, level: float
) -> Scores:
    """For one group, and models that finished every fold."""
    own = np.concatenate([test.groups == group for _, test in folds])

    def logged(name: str) -> NDArray:
        return np.concatenate([getattr(test, name) for _, test in folds])[own]

    def predicted(name: str) -> NDArray:
        return np.stack(
            [
                np.concatenate([getattr(o.predictions, name) for o in by_fold])[own]
                for by_fold in outcomes.values()
            ]
        )

    held = Predictions(*(predicted(field.name) for field in fields(Predictions)))
    discounts = np.concatenate([discounts_of(test, gamma) * ~test.terminals for _, test in folds])[own]
    weights = np.concatenate([weights_of(test) for _, test in folds])[own]
    targets, mixture = common_targets(
        logged("rewards"), discounts, held.q, held.next_q, held.next_allowed.max(0)
    )
    fold = np.repeat(np.arange(len(folds)), [len(test) for _, test in folds])[own]
    errors = at_own_level(targets - held.q, held.residual, discounts, fold) ** 2 * weights / weights.mean()
    excess = errors - errors[errors.mean(1).argmin()]
    agreement = (held.recommended[:, None] == held.recommended).mean(2)
    commonest = [
        np.full(len(test), train.action_counts().to_numpy()[group].argmax()) for train, test in folds
    ]
    surprises = targets - mixture @ (held.q - held.contrast)
    names = pd.Index(list(outcomes), name="model", tupleize_cols=False)
    columns = {
        "error": errors.mean(1),
        "excess": excess.mean(1),
        "excess_se": standard_error(excess, logged("subjects")),
        "mean_q": held.q.mean(1),
        "coverage": _coverage(held.rank, level),
        "width": held.width.mean(1),
        "agreement": (agreement.sum(1) - 1) / (len(names) - 1) if len(names) > 1 else np.nan,
        "matching": (held.recommended == logged("actions")).mean(1),
        "majority": np.mean(np.concatenate(commonest)[own] == logged("actions")),
        "seconds": [np.mean([outcome.seconds for outcome in by_fold]) for by_fold in outcomes.values()],
    }
    return Scores(
        pd.DataFrame(columns, names).sort_values("error", kind="stable"),
        pd.DataFrame(agreement, names, names.rename(None)),
        pd.DataFrame({nominal: _coverage(held.rank, nominal) for nominal in _NOMINAL}, names),
        Evidence(
            list(names),
            held.contrast,
            surprises - surprises.mean(),
            weights,
            logged("subjects"),
            logged("visits"),
        ),
    )
