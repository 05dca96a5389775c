"""The time column, as numbers that order the rows."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Flags
from ..errors import DataWarning
from .columns import complete, numbers, plain, refuse

_DAY_AND_MONTH = r"^(\d{1,2})[/.-](\d{1,2})[/.-]((?:\d{4}|\d{2})(?:\s.*)?)$"
_NAMED_MONTH = r"(?i)(?=(?:\D*\d+){2}).*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec).*"


def times(column: pd.Series) -> Array:
    """Text other than dates is refused, since 'week 10' sorts before 'week 2'."""
    complete(column)
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return column.cat.codes.to_numpy(dtype=float)
    if column.dtype.kind in "Mm":
        return (column - column.min()).dt.total_seconds().to_numpy()
    if pd.to_numeric(column.iloc[:1].astype(object), errors="coerce").notna().all():
        return numbers(column)
    dates = _dates(column.astype(str).str.strip())
    refuse(column, dates.isna(), "{} is not a time", "Use numbers, or dates written as 2024-01-31.")
    return times(dates)


def _dates(text: pd.Series) -> pd.Series:
    if text.str.fullmatch(_NAMED_MONTH).all():
        return pd.to_datetime(text, format="mixed", errors="coerce", utc=True)
    if not text.str.match(_DAY_AND_MONTH).all():
        return pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    first, second = (part.astype(int) for _, part in text.str.extract(_DAY_AND_MONTH)[[0, 1]].items())
    day_first, month_first = bool((first > 12).any()), bool((second > 12).any())
    if day_first and month_first:
        refuse(text, second > 12, "{} has the month first, and other dates the day", "Write them all alike.")
    if not day_first and not month_first:
        remedy = "Give --date-format, such as %d/%m/%Y, or convert the column with pandas.to_datetime."
        refuse(text, first != second, "{} may have the day or the month first", remedy)
    return pd.to_datetime(text, format="mixed", dayfirst=day_first, errors="coerce", utc=True)


def check_steps(
    column: pd.Series,
    when: Array,
    continues: Flags,
    episode: Hashable,
    links_rows: bool,
) -> None:
    step, within = np.diff(when, prepend=np.nan), np.roll(continues, 1)
    remedy = f"Keep one row for each {episode!r} and {column.name!r}."
    refuse(column, within & (step == 0), "time {} is repeated within its episode", remedy)
    if links_rows and within.any():
        usual = np.median(step[within])
        gaps = np.flatnonzero(within & (step > 1.5 * usual))
        if len(gaps) and np.isclose(step[within], usual).mean() > 0.5:
            warnings.warn(
                f"Column {column.name!r} skips ahead at row {plain(column.index[gaps[0]])!r} "
                f"({len(gaps)} in all). Each gap counts as one step; if rows are missing there, "
                "start a new episode after it.",
                DataWarning,
                stacklevel=3,
            )
