"""What a subject's rows share beyond their states. The model takes rows for independent, and is too sure."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from .._utils.arrays import Array, Codes
from . import tuning
from .representation import Steps


def _pair_sums(values: Array, units: Codes) -> float:
    """Of the products of two different rows of one unit."""
    return (np.bincount(units, values) ** 2).sum() - values @ values


def deviations(
    steps: Steps, residuals: Array, shape: tuple[int, int], n_draws: int, rng: np.random.Generator
) -> Array:
    """(group, action, draw): the errors in mean rewards that random effects of the subjects would leave.

    There is one effect for each subject, and one for each of its actions. Their variances are the
    covariances of the rows' Bellman residuals, which are 0 where the state is Markov.

    References:
        The design effect of Kish (1965), Survey Sampling.
    """
    (n_groups, n_actions), ones = shape, np.ones(len(residuals))
    subjects = steps.clusters
    by_action = np.unique(subjects * n_actions + steps.actions, return_inverse=True)[1]
    (products, pairs), (alike_products, alike_pairs) = (
        (_pair_sums(residuals, units), _pair_sums(ones, units)) for units in (subjects, by_action)
    )
    shared = max(0.0, products - alike_products) / max(1.0, pairs - alike_pairs)
    particular = max(0.0, alike_products / max(1.0, alike_pairs) - shared)

    def errors(variance: float, cells: Codes, size: int, units: Codes, borrowed: int) -> Array:
        counts = csr_array((ones, (cells, units)), (size, units.max() + 1))
        spreads = np.sqrt(variance * counts.power(2).sum(1)) / (counts.sum(1) + borrowed)
        return (spreads[:, None] * rng.standard_normal((size, n_draws))).reshape(n_groups, -1, n_draws)

    cells = steps.groups * n_actions + steps.actions
    of_groups = errors(shared, steps.groups, n_groups, subjects, 1)
    return of_groups + errors(particular, cells, n_groups * n_actions, by_action, tuning.IN_USE.borrowed_rows)
