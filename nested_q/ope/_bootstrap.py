"""Intervals by the Bayesian bootstrap of subjects, which never empties a denominator."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats
from scipy.sparse import csr_array

from .._utils.arrays import Array, Codes
from ._estimators import Statistic

REPLICATES = 2000
"""A 5% quantile is then known to a twentieth of a standard error."""
_MOST_UNITS = 1000
"""More subjects are bundled at random. That saves time, and blurs an interval's width by about 2%."""


def replicate(
    statistics: Sequence[Statistic],
    subjects: Codes,
    rng: np.random.Generator,
    n: int = REPLICATES,
) -> Array:
    """(statistic, replicate), all on the same reweightings. `subjects` has one entry for each episode.

    References:
        Rubin (1981), The Bayesian bootstrap, Annals of Statistics 9(1).
    """
    distinct, subject = np.unique(subjects, return_inverse=True)
    unit = rng.permutation(len(distinct))[subject] % _MOST_UNITS
    members = csr_array((np.ones(len(unit)), (unit, np.arange(len(unit)))))
    counts = rng.standard_exponential((n, members.shape[0]))
    return np.array([combine(counts @ (members @ terms)) for terms, combine in statistics])


def interval(value: float, replicates: Array, level: float, n_subjects: int) -> tuple[float, float]:
    """Percentiles, widened to Student's t, since the bootstrap of a few subjects is too narrow."""
    if n_subjects < 2 or not np.isfinite(replicates).all():
        return math.nan, math.nan
    tail = (1 + level) / 2
    widening = stats.t.ppf(tail, n_subjects - 1) / stats.norm.ppf(tail)
    widening *= math.sqrt((n_subjects + 1) / (n_subjects - 1))
    lower, upper = widening * (np.quantile(replicates, [1 - tail, tail], method="weibull") - value)
    return value + min(lower, 0), value + max(upper, 0)
