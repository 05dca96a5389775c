"""One group's estimates, each with its replicates and those of the logged policy's value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._utils.arrays import Array, Flags
from ..transitions._transitions import splitter
from . import _bootstrap, _controls, _estimators
from ._controls import Model
from ._estimators import Control, Episodes, Statistic
from ._fqe import CrossFit
from ._log import Log
from ._magic import magic

BY_WEIGHTS = {
    "is": _estimators.importance,
    "pdis": _estimators.per_decision,
    "wis": _estimators.weighted_importance,
    "pdwis": _estimators.weighted_per_decision,
}
WITH_FQE = {
    "fqe": _estimators.direct,
    "dr": _estimators.doubly_robust,
    "wdr": _estimators.weighted_doubly_robust,
}

Rows = Flags


class Estimate(NamedTuple):
    value: float
    replicates: Array
    logged_replicates: Array
    method: str


@dataclass
class Group:
    log: Log
    propensities: Array
    seed: int

    def __post_init__(self) -> None:
        self.episodes = self.log.episodes(self.propensities)
        self._logged = self.log.logged_value()

    def _rng(self) -> np.random.Generator:
        """Afresh, so that no estimator's result depends on which others are asked for."""
        return np.random.default_rng(self.seed)

    def bootstrapped(self, statistics: dict[str, Statistic]) -> dict[str, Estimate]:
        if not statistics:
            return {}
        statistics = {name: one.weighted(self.log.weights) for name, one in statistics.items()}
        logged, *own = _bootstrap.replicate(
            [self._logged, *statistics.values()], self.log.subjects, self._rng()
        )
        followers = np.isfinite(self.episodes.log_weights[:, -1]).sum()
        # Steps that no episode reaches would seem to earn 0, and a bootstrap of one would claim certainty.
        return {
            name: Estimate(
                statistic.value if followers else math.nan,
                replicates * (1 if followers > 1 else math.nan),
                logged,
                "bootstrap",
            )
            for (name, statistic), replicates in zip(statistics.items(), own, strict=True)
        }

    def with_fqe(self, names: Sequence[str], fqe: CrossFit) -> dict[str, Estimate]:
        """A replicate has its own draw of Q, so the interval keeps the model's doubt where weights fade."""
        control = self.log.control(fqe.q.mean(0), fqe.v.mean(0), fqe.tails.mean(0))
        estimators: dict[str, Callable[[Episodes, Control], Statistic]] = {
            name: WITH_FQE.get(name) or magic(self.episodes, control, self.log.subjects, self._rng())
            for name in names
        }
        replicates = np.empty((len(names), len(fqe.q)))
        for draw, counts in enumerate(fqe.counts * self.log.weights):
            drawn = self.log.control(fqe.q[draw], fqe.v[draw], fqe.tails[draw])
            replicates[:, draw] = [f(self.episodes, drawn)(counts[None])[0] for f in estimators.values()]
        logged, method = self._logged(fqe.counts), "bootstrap with draws of Q"
        return {
            name: Estimate(
                estimator(self.episodes, control).weighted(self.log.weights).value, own, logged, method
            )
            for (name, estimator), own in zip(estimators.items(), replicates, strict=True)
        }

    def _cross_fitted(self, fit: Callable[[Rows], Model], splits: Sequence[tuple[Rows, Rows]]) -> Statistic:
        """DR on the test rows of each (training, test) split."""
        log, q = self.log, np.zeros_like(self.log.policy)
        for train, test in splits:
            if train.any():
                q[test] = fit(train)(log[test])
        statistic = _estimators.doubly_robust(
            self.episodes, log.control(log.taken(q), (q * log.policy).sum(1))
        )
        is_averaged = sum((test for _, test in splits), np.zeros(len(q)))[log.ends]
        return statistic._replace(terms=statistic.terms * is_averaged[:, None])

    def _training(self, rows: Rows) -> tuple[Log, Episodes]:
        log = self.log[rows]
        return log, log.episodes(self.propensities[rows])

    def scope(self, potential: Callable[..., Model], split: float | None) -> Statistic:
        if split is None or self.log.is_alone.all():
            splits = self.log.folds(self.seed)
        else:
            test = splitter(self.log.data).held_out(1 - split, self.seed)
            splits = [(~test, test)]
        return self._cross_fitted(lambda rows: potential(*self._training(rows), self._rng()), splits)

    def mrdr(self, behavior: Array) -> Statistic:
        return self._cross_fitted(
            lambda rows: _controls.mrdr_q(*self._training(rows), behavior[rows], self._rng()),
            self.log.folds(self.seed),
        )

    def line(self, estimate: Estimate, level: float) -> dict[str, Any]:
        value, replicates, logged_replicates, method = estimate
        logged, n = self._logged.value, len(np.unique(self.log.subjects))
        lower, upper = _bootstrap.interval(value, replicates, level, n)
        least, most = _bootstrap.interval(value - logged, replicates - logged_replicates, level, n)
        return {
            "value": value,
            "lower": lower,
            "upper": upper,
            "ess": self.episodes.effective_sizes[-1],
            "logged": logged,
            "difference": value - logged,
            "difference_lower": least,
            "difference_upper": most,
            "episodes": len(self.log.subjects),
            "interval": f"{100 * level:g}% {method}",
        }
