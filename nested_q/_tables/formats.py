"""Files that hold typed columns, each read by one library."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._utils.extras import optional


class Stored(NamedTuple):
    frame: pd.DataFrame
    value_labels: Mapping[Hashable, Mapping[Any, str]]
    """By column, the text for each code."""


def _read_arrow(read: Callable[[Path], pd.DataFrame], path: Path) -> Stored:
    frame = read(path)
    return Stored(frame.reset_index(drop=not any(frame.index.names)), {})


def _tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """Statistics packages store whole numbers as doubles, and missing text as empty."""
    frame = frame.reset_index(drop=True)
    for place, (_, column) in enumerate(frame.items()):
        if column.dtype.kind == "f" and ((column % 1 == 0) & (column.abs() < 2**53)).all():
            frame.isetitem(place, column.astype(np.int64))
        elif pd.api.types.infer_dtype(column) == "string":
            frame.isetitem(place, column.str.strip().replace("", None))
    return frame


def _read_stat(function: str, path: Path) -> Stored:
    pyreadstat = optional("pyreadstat", "formats")
    try:
        frame, meta = getattr(pyreadstat, function)(str(path))
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from error
    return Stored(_tidy(frame), meta.variable_value_labels)


def _read_rds(path: Path) -> Stored:
    rdata = optional("rdata", "formats")
    classes = dict(rdata.conversion.DEFAULT_CLASS_MAP)
    plain_frame = classes["data.frame"]

    def labelled(values: Any, attrs: Mapping[str, Any]) -> Any:
        named = attrs.get("labels")
        return values if named is None else (values, {code: text for text, code in named.to_series().items()})

    def data_frame(columns: Mapping[str, Any], attrs: Mapping[str, Any]) -> Stored:
        pairs = {str(name): one if isinstance(one, tuple) else (one, {}) for name, one in columns.items()}
        frame = plain_frame({name: values for name, (values, _) in pairs.items()}, attrs)
        return Stored(_tidy(frame), {name: labels for name, (_, labels) in pairs.items()})

    classes |= {"haven_labelled": labelled, "data.frame": data_frame}
    with warnings.catch_warnings():
        # A tibble is read as a data frame, and a date as its number.
        warnings.filterwarnings("ignore", "Missing constructor")
        try:
            found = rdata.read_rds(path, constructor_dict=classes)
        except NotImplementedError as error:
            raise ValueError(error) from error
    if not isinstance(found, Stored):
        raise ValueError("it does not hold a data frame.")
    return found


READERS: dict[str, Callable[[Path], Stored]] = {
    **dict.fromkeys([".parquet", ".pq"], partial(_read_arrow, pd.read_parquet)),
    **dict.fromkeys([".feather", ".arrow"], partial(_read_arrow, pd.read_feather)),
    **dict.fromkeys([".sav", ".zsav"], partial(_read_stat, "read_sav")),
    ".por": partial(_read_stat, "read_por"),
    ".dta": partial(_read_stat, "read_dta"),
    ".sas7bdat": partial(_read_stat, "read_sas7bdat"),
    ".xpt": partial(_read_stat, "read_xport"),
    ".rds": _read_rds,
}
SHEETS = (".xlsx", ".xlsm")
_FOREIGN = (
    *(".xls", ".xlsb", ".ods", ".rdata", ".rda", ".json", ".jsonl", ".ndjson", ".xml", ".html", ".htm"),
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
