"""The values of the folds' policies on episodes that they have not seen, for `compare`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._utils.arrays import Array
from ..model import NFQI
from ..model._estimator import fitted
from ..ope import _fqe
from ..ope._crossfit import CrossFit, Terms, Valued
from ..ope._log import Log, within, without_policy
from ..ope._policies import query_log
from ..posterior import Draws
from ..transitions import Transitions
from ..transitions._transitions import take

_MOST_STARTS = 2000
"""For each group. Their mean is then known to 2% of their spread."""


class ByRatios(NamedTuple):
    """One fold of the doubly robust estimate. Its propensities serve every candidate."""

    crossfit: CrossFit
    number: int

    def __call__(
        self, model: NFQI, train: Transitions, test: Transitions, seed: int
    ) -> tuple[Terms, list[str]]:
        return self.crossfit.terms(self.number, model), []


def lines_by_ratios(crossfit: CrossFit, terms: Sequence[Terms], level: float) -> dict[int, dict]:
    """By group."""
    lines = {}
    for group, gain in crossfit.gains(Valued(terms)).items():
        value, difference = gain.value(level), gain.difference(level)
        lines[group] = value._asdict() | {
            "logged": value.value - difference.value,
            **dict(zip(("difference", "difference_lower", "difference_upper"), difference, strict=True)),
            "supported": not gain.lack,
        }
    return lines


@dataclass(frozen=True)
class ByFQE:
    settings: _fqe.Settings
    horizon: int

    def __call__(
        self, model: NFQI, train: Transitions, test: Transitions, seed: int
    ) -> tuple[Array, list[str]]:
        """(draw, group) values, and what FQE has to warn of.

        FQE sees `test` alone: on the rows that chose the policy it would find the same lucky noise.
        Its values are averaged over the first states of `train`, which it has not seen.
        """

        def log(data: Transitions) -> Log:
            return query_log(model, within(data, self.horizon), self.horizon, float(model.gamma_))

        # The model's own device, since "auto" must be resolved by the machine that does the work.
        fit = _fqe.fit(log(test), self.settings, fitted(model).q.device, np.random.default_rng(seed))
        values = []
        for group in range(len(train.group_labels)):
            first = np.flatnonzero(train.starts & (train.groups == group))
            starts = log(take(train, first[:: -(-len(first) // _MOST_STARTS)]))
            values.append(np.average(fit.predict(starts)[1], 1, starts.weights))
        return np.column_stack(values), fit.cautions


def lines_by_fqe(
    values: Sequence[Array], data: Transitions, horizon: int, gamma: float, level: float
) -> dict[int, dict]:
    """By group. The folds' fits share no row, so the mean of their draws has the spread of a fit to all."""
    lines = {}
    for group in range(len(data.group_labels)):
        if present := [own[:, group] for own in values if not np.isnan(own[:, group]).all()]:
            draws = Draws(np.mean(present, axis=0), pd.RangeIndex(1), "")
            logged = _logged_return(take(data, data.groups == group), horizon, gamma)
            lower, upper = draws.interval(level)
            lines[group] = {"value": draws.mean, "lower": lower, "upper": upper, "logged": logged}
    return lines


def _logged_return(data: Transitions, horizon: int, gamma: float) -> float:
    return without_policy(within(data, horizon), horizon, gamma).logged_value().value
