"""Files that hold typed columns, each read by one library."""

from __future__ import annotations

import codecs
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._utils.extras import optional
from ..errors import DataWarning
from .columns import listed
from .r_objects import RObject


class Request(NamedTuple):
    """What a reader is asked for. A column that is not read stays blank, so it can stop nothing."""

    uses: Callable[[str], bool]
    copies_others: bool
    is_time: Callable[[str], bool]
    encoding: str | None
    table: str | None


class Stored(NamedTuple):
    frame: pd.DataFrame
    value_labels: Mapping[str, Mapping[Any, str]]
    """By column, the text for each code."""


def _chosen(names: Sequence[str], request: Request) -> list[str]:
    return [name for name in names if request.copies_others or request.uses(name)]


def _with_blanks(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """The names are kept for the message about a misspelled one."""
    blanks = pd.DataFrame(index=frame.index, columns=[one for one in names if one not in frame.columns])
    return pd.concat([frame, blanks], axis=1) if len(blanks.columns) else frame


def _read_arrow(is_parquet: bool, path: Path, request: Request) -> Stored:
    from pyarrow import feather, parquet

    table = parquet.read_table(path) if is_parquet else feather.read_table(path)
    if is_parquet and b"PANDAS_ATTRS" in (table.schema.metadata or {}):
        frame = pd.read_parquet(path)  # It may record roles, which name further columns.
    else:
        chosen = _chosen(table.column_names, request)
        frame = table.select([p for p, name in enumerate(table.column_names) if name in chosen]).to_pandas()
    frame = frame.reset_index(drop=not any(frame.index.names))
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    return Stored(_with_blanks(frame, names), {})


def _tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """Statistics packages store whole numbers as doubles, and missing text as empty."""
    frame = frame.reset_index(drop=True)
    for place, (_, column) in enumerate(frame.items()):
        if column.dtype.kind == "f" and ((column % 1 == 0) & (column.abs() < 2**53)).all():
            frame.isetitem(place, column.astype(np.int64))
        elif pd.api.types.infer_dtype(column) == "string":
            frame.isetitem(place, column.str.strip().replace("", None))
    return frame


def _read_stat(function: str, path: Path, request: Request) -> Stored:
    read = partial(getattr(optional("pyreadstat", "formats"), function), str(path))
    # A portable file always states its characters.
    if request.encoding and function != "read_por":
        read = partial(read, encoding=codecs.lookup(request.encoding).name)
    names = read(metadataonly=True)[1].column_names
    frame, meta = read(usecols=_chosen(names, request))
    return Stored(_with_blanks(_tidy(frame), names), meta.variable_value_labels)


def _r_table(path: Path, request: Request) -> list[tuple[str, RObject]]:
    objects = RObject.all_in(path, request.encoding)
    tables = {name: columns for name, one in objects.items() if (columns := one.columns())}
    if not tables:
        raise ValueError("it does not hold a data frame.")
    if request.table is not None and request.table not in tables:
        raise ValueError(f"it has no data frame {request.table!r}, only {listed(tables)}.")
    if request.table is None and len(tables) > 1:
        raise ValueError(f"it holds the data frames {listed(tables)}. Name one with --sheet.")
    return tables[request.table or next(iter(tables))]


def _read_r(path: Path, request: Request) -> Stored:
    table, columns, labels = _r_table(path, request), [], {}
    for name, stored in table:
        try:
            if request.copies_others or request.uses(name):
                column, labels[name] = stored.column(request.is_time(name)), stored.value_labels()
                columns.append(column.rename(name))
        except UnicodeError:
            raise
        except (ValueError, LookupError) as error:
            if request.uses(name):
                raise ValueError(f"column {name!r}: {error}") from error
            warnings.warn(f"Column {name!r} is left out: {error}", DataWarning, stacklevel=2)
    frame = _tidy(pd.concat(columns, axis=1)) if columns else pd.DataFrame()
    return Stored(_with_blanks(frame, [] if request.copies_others else [name for name, _ in table]), labels)


READERS: dict[str, Callable[[Path, Request], Stored]] = {
    **dict.fromkeys([".parquet", ".pq"], partial(_read_arrow, True)),
    **dict.fromkeys([".feather", ".arrow"], partial(_read_arrow, False)),
    **dict.fromkeys([".sav", ".zsav"], partial(_read_stat, "read_sav")),
    ".por": partial(_read_stat, "read_por"),
    ".dta": partial(_read_stat, "read_dta"),
    ".sas7bdat": partial(_read_stat, "read_sas7bdat"),
    ".xpt": partial(_read_stat, "read_xport"),
    **dict.fromkeys([".rds", ".rda", ".rdata"], _read_r),
}
SHEETS = (".xlsx", ".xlsm")
_FOREIGN = (
    *(".xls", ".xlsb", ".ods", ".json", ".jsonl", ".ndjson", ".xml", ".html", ".htm"),
    *(
        ".h5",
        ".hdf5",
        ".mat",
        ".npy",
        ".npz",
        ".pkl",
        ".pickle",
        ".orc",
        ".avro",
        ".db",
        ".sqlite",
        ".duckdb",
    ),
    *(".pdf", ".docx", ".tex", ".md", ".png", ".tar", ".tgz", ".7z", ".rar", ".zst"),
)


def is_text(name: str | Path) -> bool:
    """Delimited text goes by any name that promises nothing else."""
    return Path(name).suffix.lower() not in (*READERS, *SHEETS, *_FOREIGN)
