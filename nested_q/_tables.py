"""Reading and writing the command line's tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ._columns import plain
from ._files import replacing
from .errors import DataError

# pandas would also drop "None" and "null", which are plausible names for an action.
_MISSING = ["", "NA", "N/A", "#N/A", "NaN", "nan", "<NA>"]


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_table(path: Path, text: Sequence[Any] = ()) -> pd.DataFrame:
    """With rows labelled from 0. Columns named in `text` are never read as numbers."""
    if is_parquet(path):
        return pd.read_parquet(path)
    options: dict[str, Any] = {"keep_default_na": False, "encoding": "utf-8-sig", "low_memory": False}
    try:
        # Read without a header, the first line is neither renamed when repeated nor shorter than the second.
        header = pd.read_csv(path, header=None, nrows=2, dtype=str, **options).iloc[0]
        frame = pd.read_csv(path, na_values=_MISSING, dtype=dict.fromkeys(text, str), **options)
    except (pd.errors.ParserError, pd.errors.EmptyDataError, UnicodeDecodeError) as error:
        raise DataError(
            f"Cannot read {path} as a comma-separated UTF-8 table: {str(error).strip()}"
        ) from error
    frame.columns = header.tolist()
    return frame.dropna(how="all")


def label_in(known: Iterable[Any] | None, typed: str | None) -> Any:
    """The label that was typed on the command line, such as 0 for "0". With no labels, the number.

    What matches nothing stays as typed, for the caller to refuse.
    """
    if typed is None:
        return None
    number = plain(pd.to_numeric(typed, errors="coerce"))
    if known is None:
        return typed if pd.isna(number) else number
    for label in map(plain, known):
        if not isinstance(label, str) and (label == number or str(label).casefold() == typed.casefold()):
            return label
    return typed


def _as_text(value: Any) -> Any:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )


def write_table(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    with replacing(path) as stream:
        if is_parquet(path):
            pd.concat(parts).to_parquet(stream, index=False)
            return
        for position, part in enumerate(parts):
            text = {name: part[name].map(_as_text) for name in part.select_dtypes(exclude=["number", "bool"])}
            part.assign(**text).to_csv(stream, header=position == 0, index=False)
