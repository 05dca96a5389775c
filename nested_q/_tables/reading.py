"""The one reader behind every command: CSV and its kin, xlsx and Parquet."""

from __future__ import annotations

import csv
import gzip
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import DataError, DataWarning
from .cells import typed
from .columns import listed, pick, refuse
from .labels import folded
from .writing import is_parquet

_SEPARATORS = ",;\t|"
_HEAD = 50
"""Lines in which the header is looked for."""


@dataclass(frozen=True)
class Format:
    """What a file cannot always tell about itself."""

    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None


def _key(name: Any) -> str:
    """R writes dots for spaces, and people write underscores."""
    return re.sub(r"[\s._]+", " ", folded(str(name))).strip()


def _header(rows: Iterable[Sequence[Any]], wanted: Collection[Hashable]) -> tuple[tuple[int, int], int]:
    """How well the best row fits as the header, by the wanted names that it holds, and its position."""
    keys = set(map(_key, wanted))
    filled = [[cell for cell in row if isinstance(cell, str) and cell.strip()] for row in rows]
    fits = [(len(keys & set(map(_key, cells))), len(cells)) for cells in filled] or [(0, 0)]
    return max(fits), fits.index(max(fits))


def _notice_title(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    if above := [cell for row in rows for cell in row if isinstance(cell, str) and cell.strip()]:
        warnings.warn(
            f"{path} has text above its header, which was skipped: {listed(above, 3)}", DataWarning, 2
        )


def _read_text(path: Path, wanted: Collection[Hashable], encoding: str) -> pd.DataFrame:
    encoding = "utf-8-sig" if _key(encoding) in ("utf-8", "utf8") else encoding
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as stream:
        head = list(islice(stream, _HEAD))
        by_separator = {
            one: list(csv.reader(head, delimiter=one, skipinitialspace=True)) for one in _SEPARATORS
        }
        separator = max(_SEPARATORS, key=lambda one: _header(by_separator[one], wanted)[0])
        rows, position = by_separator[separator], _header(by_separator[separator], wanted)[1]
        if not rows:
            raise ValueError("it is empty.")
        _notice_title(path, rows[:position])
        header, body = rows[position], [row for row in rows[position + 1 : -1] if any(row)]
        if body and all(len(row) == len(header) + 1 for row in body):
            # Each line ends in a separator, or starts with one of R's row names.
            header = ["", *header] if any(row[-1] for row in body) else [*header, ""]
        stream.seek(0)
        # The header is read as a row, so that pandas neither renames repeats nor takes a column as the index.
        cells = pd.read_csv(
            stream,
            sep=separator,
            skiprows=position,
            names=range(len(header)),
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
        )
    return cells.iloc[1:].set_axis(header, axis=1)


def _read_sheet(path: Path, wanted: Collection[Hashable], sheet: str | None) -> pd.DataFrame:
    with pd.ExcelFile(path, engine="openpyxl") as book:
        options: dict[str, Any] = {"header": None, "dtype": str, "na_filter": False}
        heads = pd.read_excel(book, [sheet] if sheet else None, nrows=_HEAD, **options)
        found = {name: _header(head.to_numpy(), wanted) for name, head in heads.items()}
        most = max(fit[0] for fit, _ in found.values())
        name, *rivals = [name for name, (fit, _) in found.items() if fit[0] == most]
        if rivals and most:
            raise ValueError(
                f"its sheets {listed([name, *rivals])} all hold the columns. Name one with --sheet."
            )
        cells, position = pd.read_excel(book, name, **options), found[name][1]
    if not len(cells):
        raise ValueError("it is empty.")
    _notice_title(path, cells.to_numpy()[:position])
    return cells.iloc[position + 1 :].set_axis(cells.iloc[position].tolist(), axis=1)


def _renamed(frame: pd.DataFrame, wanted: Collection[Hashable]) -> pd.DataFrame:
    """A name that matches exactly wins; two that match loosely get the same name, which `pick` refuses."""
    names = [name.strip() if isinstance(name, str) else name for name in frame.columns]
    absent = {_key(name): name for name in wanted if name not in names}
    return frame.set_axis(
        [name if name in wanted else absent.get(_key(name), name) for name in names], axis=1
    )


def read_table(
    path: Path,
    columns: Iterable[Hashable],
    form: Format,
    *,
    text: Collection[Hashable] = (),
    time: Hashable = None,
) -> pd.DataFrame:
    """Rows are labelled from 0, without the empty ones.

    Args:
        columns: Those that will be used. They locate the header, and get these spellings and their types.
        text: Those never to be read as numbers.
    """
    wanted, suffix = [name for name in columns if name is not None], path.suffix.lower()
    is_sheet = suffix in (".xlsx", ".xlsm")
    try:
        if is_parquet(path):
            frame = pd.read_parquet(path)
            frame = frame.reset_index(drop=not any(frame.index.names))
        elif suffix in (".xls", ".ods", ".sav", ".dta", ".sas7bdat", ".rds"):
            raise ValueError("this kind of file is not read. Save it as CSV, xlsx or Parquet.")
        else:
            frame = (
                _read_sheet(path, wanted, form.sheet) if is_sheet else _read_text(path, wanted, form.encoding)
            )
    except UnicodeError as error:
        remedy = "Save it as UTF-8, or give --encoding, such as cp1252 or utf-16."
        raise DataError(f"Cannot read {path} as {form.encoding.upper()} text: {error}. {remedy}") from error
    except (
        ValueError,
        LookupError,
        EOFError,
        SyntaxError,
        csv.Error,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise DataError(f"Cannot read {path}: {str(error).strip()}") from error
    frame = _renamed(frame, wanted)
    if not is_parquet(path):
        as_text = [*text, time] if form.date_format else text
        frame = typed(frame, wanted, as_text, form.decimal, points_are_decimal=is_sheet)
    if form.date_format and time is not None and pick(frame, time).dtype.kind != "M":
        dates = pd.to_datetime(frame[time], format=form.date_format, errors="coerce", utc=True)
        refuse(frame[time], dates.isna(), f"{{}} does not fit {form.date_format}", "Correct --date-format.")
        frame[time] = dates
    return frame
