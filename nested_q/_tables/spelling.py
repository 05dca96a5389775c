"""Which text is a number, a code or a missing value. Files and frames share these rules."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from .._utils.arrays import Flags

# pandas would also drop "None" and "null", which are plausible names for an action.
EMPTY = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>")
NO_NUMBER = (*EMPTY, "NULL", r"\N", ".", "._", *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"))
"""What SQL, SAS and Stata write for a missing number. Among words these are labels."""
NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|(?i:inf|infinity))"
WHOLE = r"[-+]?[0-9]{1,18}"


def holds_text(column: pd.Series) -> bool:
    return types.infer_dtype(column) in ("string", "mixed", "mixed-integer")


def spellings(column: pd.Series) -> pd.Series:
    """The distinct values as text, indexed by the values themselves."""
    values = pd.Index(np.asarray(column.dropna().unique(), dtype=object), dtype=object)
    return pd.Series(values.astype(str), values).str.strip()


def as_number(value: Any) -> Any:
    """NaN if it is not one."""
    return pd.to_numeric(value, errors="coerce") if isinstance(value, str | int | float) else np.nan


def same_number(values: Any, number: float) -> Flags:
    """Equal but for rounding. In single precision 5.1 is 5.0999999, while a whole number stays exact."""
    rounding = np.finfo(np.float64 if float(number).is_integer() else np.float32).eps
    return np.isclose(values, number, rtol=float(rounding), atol=0)


def are_padded(spelled: pd.Series) -> bool:
    """Only codes have leading zeros, as 038.9 has, or more digits than a number can hold."""
    return bool(spelled.str.match(r"0[0-9]|[0-9]{19,}$").any())


def twins(spelled: pd.Series) -> list[str]:
    """Of numbers, those that differ only in their trailing zeros, as 250.1 and 250.10 do."""
    decimals = spelled[spelled.str.contains(".", regex=False)].drop_duplicates().sort_values()
    return decimals[decimals.str.rstrip("0").duplicated(keep=False).to_numpy()].tolist()


def blanked(column: pd.Series, codes: Collection[Any]) -> pd.Series:
    """With these values missing. A number matches however it is spelled."""
    if not codes:
        return column
    if types.is_numeric_dtype(column):
        values, is_code = column.to_numpy(dtype=float, na_value=np.nan), np.zeros(len(column), bool)
    else:
        first_seen, distinct = pd.factorize(column)
        spelled = pd.Series([*(str(value).strip() for value in distinct), None], dtype=object)
        values = pd.to_numeric(spelled, errors="coerce").to_numpy(dtype=float)[first_seen]
        words = {str(code).strip().casefold() for code in codes}
        is_code = spelled.str.casefold().isin(words).to_numpy()[first_seen]
    for number in filter(pd.notna, map(as_number, codes)):
        is_code = is_code | same_number(values, number)
    if not is_code.any():
        return column
    return (column.convert_dtypes() if column.dtype.kind in "iub" else column).mask(is_code)


def without_markers(column: pd.Series) -> pd.Series:
    """Text in which all else is a number loses its markers of missing numbers."""
    if not holds_text(column):
        return column
    spelled = spellings(column)
    is_marker = spelled.isin(NO_NUMBER) | spelled.str.fullmatch(r"\.[A-Z]")
    if not is_marker.any() or not spelled[~is_marker].str.fullmatch(NUMBER).all():
        return column
    return column.mask(column.isin(spelled.index[is_marker]))


def as_numbers(column: pd.Series, is_label: bool = False) -> pd.Series:
    """Text as numbers, if all of it is and no code would be lost. A label must read the same as a number."""
    cells = column if is_label else without_markers(column)
    spelled = spellings(cells)
    if not len(spelled) or not spelled.str.fullmatch(NUMBER).all() or are_padded(spelled) or twins(spelled):
        return cells
    values = spelled.astype(object).map(int if spelled.str.fullmatch(WHOLE).all() else float)
    if is_label:
        is_as_written = (values.map(str) == spelled) | (values.map(str) == spelled + ".0")
        if not is_as_written.all() or not values.is_unique:
            return cells
    return cells.map(values)
