"""A fitted policy's value by FQE on episodes that it has not seen, for `compare`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._utils.arrays import Array
from ..model import NFQI
from ..model._estimator import fitted
from ..ope import _fqe
from ..ope._log import Log, within
from ..ope._policies import query_log
from ..transitions import Transitions
from ..transitions._transitions import take

_MOST_STARTS = 2000
"""For each group. Their mean is then known to 2% of their spread."""


@dataclass(frozen=True)
class Valuation:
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
            return query_log(model, within(data, self.horizon), self.horizon, float(model.gamma))

        # The model's own device, since "auto" must be resolved by the machine that does the work.
        fit = _fqe.fit(log(test), self.settings, fitted(model).q.device, np.random.default_rng(seed))
        values = []
        for group in range(len(train.group_labels)):
            first = np.flatnonzero(train.starts & (train.groups == group))
            _, v = fit.predict(log(take(train, first[:: -(-len(first) // _MOST_STARTS)])))
            values.append(v.mean(1))
        return np.column_stack(values), fit.cautions


def logged_return(data: Transitions, horizon: int, gamma: float) -> float:
    kept = within(data, horizon)
    no_policy = np.empty((len(kept), 0))
    return Log(kept, horizon, gamma, no_policy, no_policy).logged_value().value
