"""Weights for a stack, by what a policy needs: the contrasts between actions, and not the level of Q.

References:
    Nie and Wager (2021), Quasi-oracle estimation of heterogeneous treatment effects, Biometrika 108(2).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from .._utils.arrays import Array, Codes

_SAMPLES = 20_000
_LEAST_WEIGHT = 0.1
"""A smaller one costs a whole fit, and on generated problems gained under a point of the gap."""
_POOLED_ROWS = 10
"""That the noise of all visits counts for, beside one visit's own."""


class Evidence(NamedTuple):
    """Of held-out rows."""

    models: list[str]
    contrasts: Array
    """(model, row) Q at the logged action, less its mean under usual care."""
    surprises: Array
    """The common target, less what was to be expected under usual care."""
    sizes: Array
    """How much each row counts."""
    subjects: Codes
    visits: Codes

    @classmethod
    def joined(cls, parts: list[Evidence]) -> Evidence:
        models, *arrays = zip(*parts, strict=True)
        return cls(models[0], *(np.concatenate(own, axis=-1) for own in arrays))

    def weights(self, without: Codes | None = None) -> pd.Series:
        """The posterior mean, from a flat prior and the R-loss, so that a close contest gives even weights.

        The rows of the subjects in `without` do not count.
        """
        # An outcome that comes last is far noisier than the steps before it.
        squares, n = pd.Series(self.surprises**2).groupby(self.visits), len(self.models)
        pooled = np.mean(self.surprises**2) or 1.0
        noise = (squares.transform("sum") + _POOLED_ROWS * pooled) / (
            squares.transform("size") + _POOLED_ROWS
        )
        precisions = (
            self.sizes
            / self.sizes.mean()
            / noise.to_numpy()
            * ~np.isin(self.subjects, [] if without is None else without)
        )
        gram, moments = np.split(
            self.contrasts * precisions @ np.c_[self.contrasts.T, self.surprises], [n], 1
        )

        weights = np.random.default_rng(0).dirichlet(np.ones(n), _SAMPLES)
        mean = softmax(weights @ moments[:, 0] - ((weights @ gram) * weights).sum(1) / 2) @ weights
        mean[mean < min(mean.max(), _LEAST_WEIGHT)] = 0
        return pd.Series(
            mean / mean.sum(), pd.Index(self.models, name="model", tupleize_cols=False), name="weight"
        )
