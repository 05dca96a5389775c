"""Writing tables, in the format that the file's name asks for."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd

from .._utils.files import replacing
from ..errors import DataError


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _as_text(value: Any) -> Any:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )


def _write_sheet(stream: BinaryIO, table: pd.DataFrame) -> None:
    from openpyxl.utils.exceptions import IllegalCharacterError

    with pd.ExcelWriter(stream, engine="openpyxl") as book:
        try:
            table.to_excel(book, index=False)
        except IllegalCharacterError as error:
            raise DataError(f"A label holds a control character, which xlsx cannot: {error!r}") from error
        for row in book.book.active.iter_rows():
            for cell in row:
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # openpyxl takes "=1+1" for a formula.


def write_table(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    suffix = path.suffix.lower()
    with replacing(path) as stream:
        if is_parquet(path):
            pd.concat(parts).to_parquet(stream, index=False)
        elif suffix == ".xlsx":
            _write_sheet(stream, pd.concat(parts))
        else:
            options = {
                "sep": "\t" if ".tsv" in path.suffixes else ",",
                "compression": "gzip" if suffix == ".gz" else None,
            }
            for position, part in enumerate(parts):
                text = {
                    name: part[name].map(_as_text) for name in part.select_dtypes(exclude=["number", "bool"])
                }
                part.assign(**text).rename(columns=_as_text).to_csv(
                    stream, header=position == 0, index=False, **options
                )
