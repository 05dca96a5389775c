"""The time column, as numbers that order the rows."""

from __future__ import annotations

import warnings
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes, Flags
from .._utils.messages import outside
from ..errors import DataError, DataWarning
from .columns import complete, numbers, plain, refuse

_THREE_NUMBERS = r"^(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d{2})((?:[\sT].*)?)$"
_NAMED_MONTH = r"(?i)(?=(?:\D*\d+){2}).*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec).*"
_SAS_DATE = r"^(\d{1,2}[A-Za-z]{3}\d{2,4}):"
_CLOCK = r"(?i)^(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*([ap]m)?$"
_ORDERS = {"day": (2, 1, 0), "month": (2, 0, 1), "year": (0, 1, 2)}
"""By what comes first: the places of the year, the month and the day."""
_UNEVEN = 1.5
"""The ratio of two gaps, beyond which they are not alike. Set by hand."""
_BY_TIME = (
    "To discount by the time that passes, give time_unit (--time-unit); 'step' keeps a step for each row."
)
_STATE_FORMAT = "Give date_format (--date-format), such as %d/%m/%Y or %y-%m-%d."


def times(column: pd.Series, episodes: Codes, date_format: str | None = None) -> Array:
    """Text other than dates and clock times is refused, since 'week 10' sorts before 'week 2'."""
    complete(column)
    if column.dtype.kind in "Mm":
        zero = pd.Timedelta(0) if column.dtype.kind == "m" else pd.Timestamp("1970-01-01", tz=column.dt.tz)
        return (column - zero).dt.total_seconds().to_numpy(dtype=float)
    if date_format is None:
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
            return column.cat.codes.to_numpy(dtype=float)
        if _holds_numbers(column):
            return numbers(column)
    text = column.astype(str).str.strip()
    if date_format is not None:
        if column.dtype.kind in "iu":
            text = text.str.zfill(len(pd.Timestamp(2000, 1, 1).strftime(date_format)))
        dates = pd.to_datetime(text, format=date_format, errors="coerce", utc=True)
        refuse(
            column, dates.isna(), f"{{}} does not fit {date_format}", "Correct date_format (--date-format)."
        )
    elif text.str.match(_CLOCK).all():
        return _clock_times(text, episodes)
    else:
        dates = _dates(text)
        remedy = f"Use numbers, or dates written as 2024-01-31. Otherwise: {_STATE_FORMAT}"
        refuse(column, dates.isna(), "{} is not a time", remedy)
    return times(dates, episodes)


def _clock_times(text: pd.Series, episodes: Codes) -> Array:
    parts = text.str.extract(_CLOCK)
    hours, minutes, seconds = parts[[0, 1, 2]].astype(float).fillna(0).to_numpy().T
    hours = np.where(parts[3].isna(), hours, hours % 12 + 12 * parts[3].str.lower().isin(["pm"]))
    when = 3600 * hours + 60 * minutes + seconds
    refuse(
        text,
        pd.Series(when).groupby(episodes).diff() < 0,
        "{} is a clock time earlier than the row before it, so its episode may pass midnight",
        "Add the date, or sort the rows if each episode lies within a day.",
    )
    return when


def _dates(text: pd.Series) -> pd.Series:
    if text.str.fullmatch(_NAMED_MONTH).all():
        spaced = text.str.replace(_SAS_DATE, r"\1 ", regex=True)
        return pd.to_datetime(spaced, format="mixed", errors="coerce", utc=True)
    if not text.str.match(_THREE_NUMBERS).all():
        return pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    parts = text.str.extract(_THREE_NUMBERS)
    readings = {first: _days(*(parts[place] for place in places)) for first, places in _ORDERS.items()}
    first, *rivals = sorted(readings, key=lambda first: readings[first].isna().sum())
    days = readings[first]
    refuse(
        text,
        days.isna(),
        f"{{}} is not a date with the {first} first, as others are",
        "Write them all alike.",
    )
    for rival in rivals:
        if readings[rival].notna().all():
            refuse(
                text,
                readings[rival] != days,
                f"{{}} may have the {first} or the {rival} first",
                _STATE_FORMAT,
            )
    return pd.to_datetime(days.dt.strftime("%Y-%m-%d") + parts[3], format="mixed", errors="coerce", utc=True)


def _days(year: pd.Series, month: pd.Series, day: pd.Series) -> pd.Series:
    text = year + "-" + month + "-" + day
    short, long = (
        pd.to_datetime(text.where(year.str.len() == digits), format=f"{code}-%m-%d", errors="coerce")
        for digits, code in ((2, "%y"), (4, "%Y"))
    )
    return long.fillna(short)


def check_distinct(column: pd.Series, when: Array, is_later: Flags, episode: str) -> None:
    remedy = f"Keep one row for each {episode} and {column.name!r}."
    is_repeated = is_later & (np.diff(when, prepend=np.nan) == 0)
    refuse(column, is_repeated, "time {} is repeated within its episode", remedy)


def warn_of_uneven_gaps(column: pd.Series, when: Array, is_later: Flags) -> None:
    short, long = np.quantile(np.diff(when)[is_later[1:]], [0.1, 0.9])
    if long > _UNEVEN * short:
        warnings.warn(
            f"Column {column.name!r} is uneven: a long gap is {long / short:.2g} times a short one. It shows "
            "no schedule, so each row counts as its episode's next visit, and as one step of discounting. If "
            f"visits were planned and some missed, give their numbers as the time. If not: {_BY_TIME}",
            DataWarning,
            stacklevel=outside(),
        )


def warn_of_missed_visits(column: pd.Series, skips: Flags) -> None:
    if skips.any():
        warnings.warn(
            f"Column {column.name!r} skips ahead at row {plain(column.index[skips.argmax()])!r} "
            f"({skips.sum():,} in all), as after a missed visit. Later rows keep their own visits, but a gap "
            f"is one step of discounting, and has no reward. {_BY_TIME}",
            DataWarning,
            stacklevel=outside(),
        )


def kind_of(column: pd.Series, date_format: str | None) -> str:
    if date_format is not None:
        return "dates"
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return "categories"
    return "durations" if column.dtype.kind == "m" else "numbers" if _holds_numbers(column) else "dates"


def _holds_numbers(column: pd.Series) -> bool:
    first = column.iloc[:1].astype(object)
    return column.dtype.kind not in "Mm" and bool(pd.to_numeric(first, errors="coerce").notna().all())


def in_units(column: pd.Series, when: Array, unit: Any, date_format: str | None) -> Array:
    """`when` is what `times` made of the column."""
    if (kind := kind_of(column, date_format)) == "categories":
        raise DataError(f"time_unit needs numbers or dates, and column {column.name!r} holds categories.")
    size = pd.to_numeric(unit, errors="coerce") if isinstance(unit, str | Real) else np.nan
    if kind == "numbers":
        wanted = f"a positive number, in the units of column {column.name!r}"
    else:
        wanted = f"a duration such as '7 days' or '6h', since column {column.name!r} holds dates or times"
        size = np.nan if pd.notna(size) else pd.to_timedelta(unit, errors="coerce").total_seconds()
    if not 0 < size < np.inf:
        raise DataError(f"time_unit must be 'step', or {wanted}; not {unit!r}.")
    return when / size
