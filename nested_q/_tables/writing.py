"""Writing tables, in the format that the file's name asks for."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from .._utils.files import replacing
from ..errors import DataError, DataWarning
from .columns import listed
from .formats import is_text
from .spelling import NUMBER

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_FORMULA = re.compile(r"'*[-=+@\t\r]")
GUARD = r"^'('*[-=+@\t\r])"
"""The apostrophe that `_guarded` adds, before the group that the reader keeps."""


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _guarded(value: Any) -> Any:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not re.fullmatch(NUMBER, value)
    return f"'{value}" if is_formula else value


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


def _write_stata(stream: BinaryIO, table: pd.DataFrame) -> None:
    if infinite := [name for name, column in table.select_dtypes("float").items() if np.isinf(column).any()]:
        warnings.warn(
            f"Stata has no infinity, so it is written as missing in {listed(infinite)}. CSV would keep it.",
            DataWarning,
            stacklevel=2,
        )
        table = table.replace([np.inf, -np.inf], np.nan)
    text = table.select_dtypes(exclude=["number", "bool", "datetime"])
    table.assign(**text.astype(object).fillna("").astype(str)).to_stata(
        stream, write_index=False, version=118
    )


_WRITERS: dict[str, Callable[[BinaryIO, pd.DataFrame], None]] = {
    **dict.fromkeys([".parquet", ".pq"], lambda stream, table: table.to_parquet(stream, index=False)),
    **dict.fromkeys([".feather", ".arrow"], lambda stream, table: table.to_feather(stream)),
    ".xlsx": _write_sheet,
    ".dta": _write_stata,
}


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS and not is_text(_uncompressed(path)):
        raise DataError(
            f"Cannot write {path}: this kind of file is not written. End its name in .csv, .tsv (either with "
            ".gz or .zip after it), .xlsx, .parquet, .feather or .dta."
        )


def _one_type_each(table: pd.DataFrame) -> pd.DataFrame:
    """A typed column cannot hold both words and numbers."""
    for place, (_, column) in enumerate(table.items()):
        if pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer"):
            table.isetitem(place, column.map(str, na_action="ignore"))
    return table


def _without_zones(table: pd.DataFrame) -> pd.DataFrame:
    """Excel and Stata hold the time on the clock alone."""
    zoned = table.select_dtypes("datetimetz")
    return table.assign(**{name: column.dt.tz_localize(None) for name, column in zoned.items()})


def _write_text(stream: BinaryIO, parts: Iterable[pd.DataFrame], path: Path) -> None:
    inner, compression = _uncompressed(path), {"method": _COMPRESSIONS.get(path.suffix.lower())}
    if compression["method"] == "zip":
        # The others may be written in pieces.
        parts = [pd.concat(parts)]
        compression["archive_name"] = inner.name if inner.suffix else f"{inner.name}.csv"
    separator = "\t" if inner.suffix.lower() in (".tsv", ".tab") else ","
    for position, part in enumerate(parts):
        text = {name: part[name].map(_guarded) for name in part.select_dtypes(exclude=["number", "bool"])}
        part.assign(**text).rename(columns=_guarded).to_csv(
            stream, sep=separator, header=position == 0, index=False, compression=compression
        )


def write_table(path: Path, parts: Iterable[pd.DataFrame]) -> None:
    check_format(path)
    with replacing(path) as stream:
        if write := _WRITERS.get(path.suffix.lower()):
            table = pd.concat(parts, ignore_index=True)
            if write in (_write_sheet, _write_stata):
                table = _without_zones(table)
            write(stream, table if write is _write_sheet else _one_type_each(table))
        else:
            _write_text(stream, parts, path)
