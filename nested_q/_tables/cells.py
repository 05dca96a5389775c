"""From a file's cells, which are all text, to numbers, flags and missing values."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import pandas as pd

from .columns import refuse
from .spelling import EMPTY, NO_NUMBER, as_numbers
from .writing import GUARD

_BOOLEANS = {"true": True, "false": False}
_SPACES = " \u00a0\u202f'"


def _number(decimal: str) -> str:
    thousands = {".": ",", ",": "."}[decimal]
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACES}][0-9]{{3}})+)"
    return rf"[-+−]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def _distinct(column: pd.Series) -> pd.Series:
    values = column.dropna().drop_duplicates()
    return values[~values.isin(NO_NUMBER)]


def _decimal_mark(columns: list[pd.Series]) -> str:
    """1,5 and 1.5 tell which mark the file uses; 1,500 does not."""
    evidence, doubtful = set(), []
    for column in columns:
        values = _distinct(column)
        by_point, by_comma = (values.str.fullmatch(_number(mark)) for mark in ".,")
        if (by_point | by_comma).mean() > 0.5:
            evidence |= {
                mark
                for mark, only in ((".", by_point & ~by_comma), (",", by_comma & ~by_point))
                if only.any()
            }
            doubtful.append((values, by_point & by_comma & values.str.contains(",")))
    if len(evidence) != 1:
        for values, is_doubtful in doubtful:
            refuse(
                values,
                is_doubtful,
                "in {} the comma may mark decimals or thousands",
                "Give --decimal , or --decimal .",
            )
    return evidence.pop() if len(evidence) == 1 else "."


def _with_points(column: pd.Series, decimal: str, points_are_decimal: bool) -> pd.Series:
    """Numbers in their plain spelling. A column of words stays as it is, and a stray word too."""
    values = _distinct(column)
    is_plain = values.str.fullmatch(r"[-+]?[0-9]*\.[0-9]+(?:[eE][-+]?[0-9]+)?") & points_are_decimal
    is_number = values.str.fullmatch(_number(decimal)) | is_plain
    if not is_number.mean() > 0.5:
        return column
    if decimal == ",":
        stray = values[~is_number & values.str.fullmatch(_number("."))]
        refuse(
            column, column.isin(stray), "{} has a decimal point, and others a comma", "Write them all alike."
        )
    digits = values.str.replace(rf"[^-+−0-9eE{decimal}]", "", regex=True).str.replace(decimal, ".")
    written = digits.str.replace("−", "-").where(is_number & ~is_plain, values)
    return column if written.equals(values) else column.map(written.set_axis(values)).fillna(column)


def _converted(column: pd.Series, is_label: bool, decimal: str, points_are_decimal: bool) -> pd.Series:
    """What stays text is for `from_frame` to judge."""
    values = pd.Series(column.dropna().unique(), dtype=str)
    if len(values) and values.str.lower().isin(_BOOLEANS).all():
        return column.str.lower().map(_BOOLEANS)
    return as_numbers(_with_points(column, decimal, points_are_decimal), is_label)


def typed(
    cells: pd.DataFrame,
    wanted: Collection[Hashable],
    labels: Collection[Hashable],
    decimal: str | None,
    points_are_decimal: bool,
) -> pd.DataFrame:
    """Without empty rows. Only the wanted columns are converted, and `labels` keep their spelling."""
    columns = [column.str.strip().str.replace(GUARD, r"\1", regex=True) for _, column in cells.items()]
    frame = pd.concat([column.mask(column.isin(EMPTY)) for column in columns], axis=1)
    frame = frame.dropna(how="all").reset_index(drop=True)
    places = [place for place, name in enumerate(frame.columns) if name in wanted]
    if decimal is None:
        commas = [c for c in (frame.iloc[:, place] for place in places) if c.str.contains(",").any()]
        decimal = (
            _decimal_mark(commas if points_are_decimal else [frame.iloc[:, p] for p in places])
            if commas
            else "."
        )
    for place in places:
        column = frame.iloc[:, place]
        frame.isetitem(place, _converted(column, column.name in labels, decimal, points_are_decimal))
    return frame
