"""Checks and conversions of single columns. Every refusal names the column, the row and the remedy."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from .._utils.arrays import Array, Flags
from ..errors import DataError

_FLAGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False),
}
LARGEST = 1e150
"""A sum of squares of larger numbers would overflow."""


def plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def as_list(given: Any) -> list[Any]:
    return list(given) if types.is_list_like(given) else [given]


def listed(labels: Iterable[Any], most: int = 12) -> str:
    shown = [repr(plain(label)) for label in labels]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def refuse(column: pd.Series, bad: Any, problem: str, remedy: str) -> None:
    """Raise for the first row where `bad` holds. `{}` in `problem` stands for that row's value."""
    rows = np.flatnonzero(bad)
    if len(rows):
        others = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
        problem = problem.replace("{}", repr(plain(column.iloc[rows[0]])), 1)
        raise DataError(
            f"Column {column.name!r}, row {plain(column.index[rows[0]])!r}{others}: {problem}. {remedy}"
        )


def pick(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    if not types.is_hashable(name):
        raise DataError(
            f"Expected one column's name, not {name!r}. Only episode, state, action and group take several: "
            "combine the columns into one, and name that."
        )
    if name not in frame.columns:
        close = difflib.get_close_matches(str(name), map(str, frame.columns), n=1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise DataError(f"There is no column {name!r}. {hint}The columns are {listed(frame.columns, 30)}.")
    column = frame[name]
    if column.ndim > 1:
        raise DataError(f"{column.shape[1]} columns are named {name!r}. Rename all but one.")
    return column


def pick_each(frame: pd.DataFrame, names: Any, role: str) -> list[pd.Series]:
    """One column, or a list of them. A tuple is a list unless it names a column."""
    is_one = not types.is_list_like(names) or (isinstance(names, tuple) and names in frame.columns)
    names = [names] if is_one else list(names)
    columns = [pick(frame, name) for name in names]
    if not names or len(set(names)) < len(names):
        raise DataError(f"{role} must name at least one column, and each once; got {names!r}.")
    return columns


def complete(column: pd.Series, remedy: str = "Fill it in, or remove the episode.") -> pd.Series:
    refuse(column, column.isna(), "the value is missing", remedy)
    return column


def numbers(column: pd.Series) -> Array:
    """Finite numbers, with NaN where a value is missing."""
    if column.dtype.kind in "Mmc":
        refuse(column, column.notna(), "{} is not a real number", "Convert the column, for example to days.")
    source = column if types.is_numeric_dtype(column) else column.astype(object)
    if source.dtype == object and are_flags(source):
        source = source.map(as_flag)
    values = pd.to_numeric(source, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    refuse(column, np.isnan(values) & column.notna().to_numpy(), "{} is not a number", "Correct it.")
    refuse(column, np.isinf(values), "the value is infinite", "Replace it with a finite number.")
    remedy = "Rescale the column, or declare the value under `missing`."
    refuse(column, np.abs(values) > LARGEST, "{} is too large to square", remedy)
    return values


def as_flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def flags(column: pd.Series) -> Flags:
    first_seen, values = pd.factorize(complete(column))
    found = np.array([as_flag(value) for value in values], dtype=float)[first_seen]
    refuse(column, np.isnan(found), "{} is neither true nor false", "Use True/False, yes/no or 1/0.")
    return found > 0


def are_flags(column: pd.Series) -> bool:
    return all(as_flag(value) is not None for value in column.dropna().unique())
