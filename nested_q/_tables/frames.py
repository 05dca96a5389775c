"""Frames of any library as pandas, and rows matched by their index."""

from __future__ import annotations

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import DataError
from .columns import listed

_POSITION = "(position)"


def positions(length: int) -> pd.Index:
    """The index of rows that came without one. Its name tells it from a pandas frame's default index."""
    return pd.RangeIndex(length, name=_POSITION)


def has_index(given: Any) -> bool:
    return isinstance(given, pd.Series | pd.DataFrame) and given.index.name != _POSITION


def as_pandas(given: Any) -> Any:
    """A frame or series of polars, Arrow and their like, or a record array. Anything else stays as it is."""
    if isinstance(given, pd.Series | pd.DataFrame):
        return given
    if isinstance(given, np.ndarray) and given.dtype.names:
        found = pd.DataFrame(given)
    elif isinstance(given, pa.Array | pa.RecordBatch):
        found = given.to_pandas()
    else:
        wrapped = nw.from_native(given, pass_through=True, allow_series=True)
        if not isinstance(wrapped, nw.DataFrame | nw.LazyFrame | nw.Series):
            return given
        found = (wrapped.collect() if isinstance(wrapped, nw.LazyFrame) else wrapped).to_pandas()
    # An Arrow table that was made from pandas may remember its index.
    return found.set_axis(positions(len(found))) if found.index.equals(pd.RangeIndex(len(found))) else found


def as_frame(given: Any) -> pd.DataFrame:
    frame = as_pandas(given)
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"Expected a DataFrame, of pandas, polars or Arrow, not {type(given).__name__}.")
    return frame


def aligned(given: Any, index: pd.Index, name: str) -> Any:
    """Its rows in the order of `index`. Position counts only where either side has no index."""
    given = as_pandas(given)
    if not has_index(given) or index.name == _POSITION or given.index.equals(index):
        return given
    if not given.index.is_unique:
        problem = "repeats labels, and is not that of the states"
    elif (rows := given.index.get_indexer(index)).min(initial=0) < 0:
        problem = f"lacks the states' rows {listed(index[rows < 0], 3)}"
    else:
        return given.iloc[rows]
    raise DataError(
        f"The index of {name} {problem}. Give it the same index, or give an array in their order."
    )
