"""The noise of each group and action, for classes whose draws resample the rows.

A bootstrap sees only the noise that its rows happened to show, which is none where no event occurred.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .base import Design

Array = NDArray[np.float64]

_PRIOR_DEGREES = 20.0
"""Of freedom, that the pooled variance counts for. Set on the rare-event problems of
benchmarks.calibration."""
_TINY = 1e-30


class CellNoise(NamedTuple):
    """Variances, shaped (group, action)."""

    seen: Array
    pooled: Array
    """Each cell's shrunk towards its group's, and that towards the variance of all rows."""

    @classmethod
    def of(cls, design: Design, residuals: Tensor) -> CellNoise:
        """A variance from n rows of kurtosis κ has 2n / (κ − 1) degrees of freedom, so that under rare
        events it takes many rows to be believed.

        References:
            Smyth (2004), Linear models and empirical Bayes methods for assessing differential expression in
            microarray experiments, Statistical Applications in Genetics and Molecular Biology 3(1).
        """
        cells = np.repeat(np.arange(design.counts.size), design.counts.ravel())
        weights, values = design.weights.cpu().numpy(), residuals.double().cpu().numpy()

        def total(by_row: Array | float) -> Array:
            sums = np.bincount(cells, weights * by_row, design.counts.size)
            return sums.astype(float).reshape(design.counts.shape)

        sizes = total(1.0) + _TINY
        squares = (values - (total(values) / sizes).ravel()[cells]) ** 2
        seen = total(squares) / sizes
        kurtosis = total(squares**2).sum() / ((sizes * seen**2).sum() + _TINY)
        free_rows = (sizes - 1).clip(0)
        degrees = 2 * free_rows / max(kurtosis - 1, 2)
        sums = degrees * seen * sizes / (free_rows + _TINY)

        def towards(prior: Array | float, sums: Array, degrees: Array) -> Array:
            return (_PRIOR_DEGREES * prior + sums) / (_PRIOR_DEGREES + degrees)

        overall = sums.sum() / degrees.sum() if degrees.any() else values.var()
        by_group = towards(overall, sums.sum(1, keepdims=True), degrees.sum(1, keepdims=True))
        if degrees[0].any() and design.background_dominates:
            by_group[0] = sums[0].sum() / degrees[0].sum()
        return cls(seen, towards(by_group, sums, degrees))

    @property
    def unseen(self) -> Array:
        """What a bootstrap of the cell's own rows lacks."""
        return (self.pooled - self.seen).clip(0)


def by_row(design: Design, by_cell: Array) -> Tensor:
    return design.tensor(np.broadcast_to(by_cell, design.counts.shape).repeat(design.counts.ravel()))
