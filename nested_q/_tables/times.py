"""The time column, as numbers that order the rows."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes, Flags
from ..errors import DataWarning
from .columns import complete, numbers, plain, refuse

_THREE_NUMBERS = r"^(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d{2})((?:[\sT].*)?)$"
_NAMED_MONTH = r"(?i)(?=(?:\D*\d+){2}).*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec).*"
_SAS_DATE = r"^(\d{1,2}[A-Za-z]{3}\d{2,4}):"
_CLOCK = r"(?i)^(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*([ap]m)?$"
_ORDERS = {"day": (2, 1, 0), "month": (2, 0, 1), "year": (0, 1, 2)}
"""By what comes first: the places of the year, the month and the day."""
_STATE_FORMAT = "Give date_format (--date-format), such as %d/%m/%Y or %y-%m-%d."


def times(column: pd.Series, episodes: Codes, date_format: str | None = None) -> Array:
    """Text other than dates and clock times is refused, since 'week 10' sorts before 'week 2'."""
    complete(column)
    if column.dtype.kind in "Mm":
        return (column - column.min()).dt.total_seconds().to_numpy()
    if date_format is None:
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
            return column.cat.codes.to_numpy(dtype=float)
        if pd.to_numeric(column.iloc[:1].astype(object), errors="coerce").notna().all():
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


def check_steps(
    column: pd.Series,
    when: Array,
    continues: Flags,
    episode: str,
    links_rows: bool,
) -> None:
    step, within = np.diff(when, prepend=np.nan), np.roll(continues, 1)
    remedy = f"Keep one row for each {episode} and {column.name!r}."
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
                stacklevel=4,
            )
