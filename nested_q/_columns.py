"""Checks and conversions of single columns. Every refusal names the column, the row and the remedy."""

from __future__ import annotations

import difflib
import unicodedata
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from .errors import DataError, DataWarning

_FLAGS = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}
_NUMBER_WITH_UNIT = r"^\s*[$€£]?[-+]?\d[\d.,]*\s*(\D*)$"
_MOST_NUMERIC_LEVELS = 8
"""A few values such as '10 mg' make fine categories; more of them are a measurement."""


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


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
    if name not in frame.columns:
        close = difflib.get_close_matches(str(name), map(str, frame.columns), n=1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise DataError(f"There is no column {name!r}. {hint}The columns are {listed(frame.columns, 30)}.")
    column = frame[name]
    if column.ndim > 1:
        raise DataError(f"{column.shape[1]} columns are named {name!r}. Rename all but one.")
    return column


def complete(column: pd.Series, remedy: str = "Fill it in, or remove the episode.") -> pd.Series:
    refuse(column, column.isna(), "the value is missing", remedy)
    return column


def numbers(column: pd.Series) -> NDArray[np.float64]:
    """Finite numbers, with NaN where a value is missing."""
    if column.dtype.kind in "Mmc":
        refuse(column, column.notna(), "{} is not a real number", "Convert the column, for example to days.")
    source = column if types.is_numeric_dtype(column) else column.astype(object)
    values = pd.to_numeric(source, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    refuse(column, np.isnan(values) & column.notna().to_numpy(), "{} is not a number", "Correct it.")
    refuse(column, np.isinf(values), "the value is infinite", "Replace it with a finite number.")
    return values


def flags(column: pd.Series) -> NDArray[np.bool_]:
    values = complete(column).astype(str).str.strip().str.lower().map(_FLAGS)
    refuse(column, values.isna(), "{} is neither true nor false", "Use True/False, yes/no or 1/0.")
    return values.to_numpy(dtype=bool)


def times(column: pd.Series) -> NDArray[np.float64]:
    """Numbers that order the rows. Other text is refused, since 'week 10' sorts before 'week 2'."""
    complete(column)
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return column.cat.codes.to_numpy(dtype=float)
    if column.dtype.kind in "Mm":
        return (column - column.min()).dt.total_seconds().to_numpy()
    if pd.to_numeric(column.iloc[:1].astype(object), errors="coerce").notna().all():
        return numbers(column)
    dates = pd.to_datetime(column.astype(str), format="ISO8601", errors="coerce", utc=True)
    refuse(column, dates.isna(), "{} is not a time", "Use numbers, or dates written as 2024-01-31.")
    return times(dates)


def holds_categories(column: pd.Series) -> bool:
    """Text, booleans and pandas categoricals do; numbers with a stray word are refused."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if types.infer_dtype(column) not in ("string", "boolean", "mixed", "mixed-integer", "interval"):
        return False
    is_word = pd.to_numeric(column.astype(object), errors="coerce").isna() & column.notna()
    if is_word.sum() < column.notna().sum() / 2:
        remedy = "Correct it, leave it empty if it is missing, or list the column under `categorical`."
        refuse(column, is_word, "{} is not a number, though most of the column is", remedy)
    units = pd.Series(column.dropna().unique()).astype(str).str.extract(_NUMBER_WITH_UNIT, expand=False)
    if len(units) > _MOST_NUMERIC_LEVELS and units.notna().all() and units.nunique() == 1:
        remedy = "Write plain numbers with decimal points, or list the column under `categorical`."
        refuse(column, is_word, "{} is a number written as text", remedy)
    return True


def _sort_key(label: Any) -> tuple[str, Any]:
    return ("" if isinstance(label, int | float) else type(label).__name__, label)


def identities(column: pd.Series) -> NDArray[np.int64]:
    """Codes that depend on the values alone, not on the order of the rows."""
    first_seen, values = pd.factorize(complete(column))
    order = sorted(range(len(values)), key=[_sort_key(plain(value)) for value in values].__getitem__)
    return np.argsort(order)[first_seen]


def labels(column: pd.Series, most: int, remedy: str) -> tuple[Any, ...]:
    """The distinct values, sorted."""
    distinct = [plain(value) for value in column.dropna().unique()]
    if len(distinct) > most:
        raise DataError(
            f"Column {column.name!r} has {len(distinct)} distinct values; the limit is {most}. {remedy}"
        )
    for label in distinct:
        if not isinstance(label, str | int | float | pd.Interval):
            refuse(column, column == label, "{} cannot be a label", "Convert the column to text or numbers.")
        if isinstance(label, float) and np.isinf(label):
            refuse(column, column == label, "the value is infinite", "Replace it with a finite label.")
    _warn_of_lookalikes(column, distinct)
    return tuple(sorted(distinct, key=_sort_key))


def _warn_of_lookalikes(column: pd.Series, distinct: Sequence[Any]) -> None:
    spellings: dict[str, list[Any]] = {}
    for label in distinct:
        bare = "".join(unicodedata.normalize("NFKC", str(label)).casefold().split()).rstrip(".")
        spellings.setdefault(bare, []).append(label)
    if alike := [listed(found) for found in spellings.values() if len(found) > 1]:
        warnings.warn(
            f"Column {column.name!r} has labels that look alike but count as different: {'; '.join(alike)}. "
            "If they mean the same, spell them the same.",
            DataWarning,
            stacklevel=2,
        )


def codes(column: pd.Series, known: Sequence[Any]) -> NDArray[np.float64]:
    """Positions in `known`, with NaN where a value is missing."""
    position = {label: code for code, label in enumerate(known)}
    first_seen, values = pd.factorize(column)
    found = np.array([*(position.get(plain(value), np.nan) for value in values), np.nan])[first_seen]
    refuse(column, np.isnan(found) & (first_seen >= 0), "{} is unknown", f"Use one of {listed(known)}.")
    return found


def label_array(known: Sequence[Any]) -> NDArray[Any]:
    """An array of labels that keeps each one's type."""
    return np.array(known, dtype=None if len({type(label) for label in known}) == 1 else object)


def one_each(given: Any, index: pd.Index, name: Hashable) -> pd.Series:
    """One label, or one per row in order, as a column."""
    if np.ndim(given) and len(given) != len(index):
        raise DataError(
            f"There are {len(index)} states but {len(given)} {name} labels. Give one, or one each."
        )
    return pd.Series(list(given) if np.ndim(given) else [given] * len(index), index, dtype=object, name=name)


def position_of(label: Any, known: Iterable[Any], what: str) -> int:
    known = [plain(item) for item in known]
    if np.ndim(label) or label not in known:
        raise DataError(f"There is no {what} {label!r}. Use one of {listed(known)}.")
    return known.index(label)
