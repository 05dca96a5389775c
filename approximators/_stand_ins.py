"""What splines and other transformers learn from, since they would keep values of the logged rows."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.metrics import pairwise_distances_argmin

from ._sharing import FEWEST_SUBJECTS, blurred, counted, means, pooled

Array = NDArray[np.float64]
Codes = NDArray[np.int64]

_CELLS = 128
"""Of like rows, whose means tell how the columns go together. Set by hand."""
_REACH = 1.8
"""None of five numbers lies more than 4 / √5 = 1.79 of their standard deviations above their mean."""


def _upper_bound(values: Array, subjects: Codes) -> float:
    """From the five subjects with the greatest values."""
    greatest = pd.Series(values).groupby(counted(subjects)).max().nlargest(FEWEST_SUBJECTS).to_numpy()
    if not np.ptp(greatest):
        return float(greatest[0])
    return float(greatest.mean() + _REACH * greatest.std(ddof=1))


def margin(values: Array, subjects: Codes) -> Array:
    """Sorted summaries that are distributed as the values are, between two bounds that enclose them."""
    return np.r_[
        -_upper_bound(-values, subjects), np.sort(blurred(values, subjects)), _upper_bound(values, subjects)
    ]


def summarize(rows: Array, subjects: Codes, rng: np.random.Generator) -> dict[str, Array | Codes]:
    """The arguments of `stand_in_rows`."""
    cells = pooled(rows, pairwise_distances_argmin(rows, rng.permutation(rows)[:_CELLS]), subjects)
    margins = np.column_stack([margin(column, subjects) for column in rows.T])
    return {"margins": margins, "centres": means(rows, cells), "sizes": np.bincount(cells)}


def stand_in_rows(margins: Array, centres: Array, sizes: Codes) -> Array:
    """Each column has the values of its margin, in the order that the cells' centres have in it."""
    ranks = centres.repeat(sizes, axis=0).argsort(0, kind="stable").argsort(0)
    return np.r_[np.take_along_axis(margins[1:-1], ranks, axis=0), margins[[0, -1]]]
