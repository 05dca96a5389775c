"""MIMIC-IV's files in DuckDB, which streams them and spills to a temporary folder."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pandas as pd

from .._tables.columns import listed
from ..errors import DataError

STEP_HOURS = 6
_MEMORY = "2GB"
_COLUMNS = {
    "hosp/patients": "subject_id gender anchor_age anchor_year",
    "hosp/admissions": "subject_id hadm_id dischtime deathtime hospital_expire_flag",
    "hosp/diagnoses_icd": "hadm_id icd_code icd_version",
    "hosp/labevents": "subject_id itemid charttime storetime valuenum comments",
    "hosp/prescriptions": "subject_id hadm_id pharmacy_id starttime stoptime drug route",
    "hosp/emar": "subject_id emar_id pharmacy_id charttime medication event_txt",
    "hosp/emar_detail": "emar_id parent_field_ordinal dose_given dose_given_unit product_description",
    "icu/icustays": "subject_id hadm_id stay_id intime outtime",
    "icu/inputevents": (
        "subject_id itemid starttime endtime amount amountuom patientweight ordercomponenttypedescription"
    ),
    "icu/procedureevents": "subject_id itemid starttime endtime",
    "icu/chartevents": "subject_id itemid charttime storetime valuenum",
}
_CHART = "icu/chartevents"
_OPTIONAL = {_CHART: "storetime", "icu/inputevents": "ordercomponenttypedescription"}
"""Columns that an extract may lack. The cohort flow counts the records that are used without them."""
_TYPES = {
    **dict.fromkeys(["subject_id", "hadm_id", "stay_id", "pharmacy_id", "itemid"], "BIGINT"),
    **dict.fromkeys(["anchor_age", "anchor_year", "icd_version", "hospital_expire_flag"], "INTEGER"),
    **dict.fromkeys(["valuenum", "amount", "patientweight"], "DOUBLE"),
}
_MACROS = f"""
    CREATE MACRO hours(since, until) AS epoch(until::TIMESTAMP - since::TIMESTAMP) / 3600;
    CREATE MACRO step_of(hour) AS floor(hour / {STEP_HOURS})::INTEGER;
    CREATE MACRO matches(text, pattern) AS coalesce(regexp_matches(text, pattern, 'i'), false);
"""


def find_tables(folder: Path, chart: Path | None) -> dict[str, Path]:
    """All but the chart table must be there."""
    found = {} if chart is None else {_CHART: chart}
    if chart is not None and not chart.is_file():
        raise DataError(f"There is no chart table at {chart}.")
    for name in _COLUMNS:
        for suffix in (".parquet", ".csv.gz", ".csv"):
            if (path := folder / f"{name}{suffix}").is_file():
                found.setdefault(name, path)
    if missing := [name for name in _COLUMNS if name not in found and name != _CHART]:
        raise DataError(
            f"{folder} lacks {listed(missing)}, as .csv.gz, .csv or .parquet. "
            "Give the folder that holds hosp/ and icu/."
        )
    return found


def _typed(column: str) -> str:
    if kind := "TIMESTAMP" if column.endswith("time") else _TYPES.get(column):
        return f"{column}::{kind} AS {column}"
    return f"nullif(trim({column}::VARCHAR), '') AS {column}"


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection, paths: dict[str, Path]) -> None:
        self._connection, self._paths = connection, {Path(name).name: path for name, path in paths.items()}
        self.has_chart = _CHART in paths
        self.run(_MACROS)
        for name, path in paths.items():
            with self._reading(path):
                self._view(name, path)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            raise DataError(f"Cannot read {path}: {str(error).splitlines()[0]}") from error

    def _view(self, name: str, path: Path) -> None:
        pattern, wanted = glob.escape(str(path.resolve())), _COLUMNS[name].split()
        if path.suffix.lower() == ".parquet":
            source = self._connection.read_parquet(pattern)
        else:
            source = self._connection.read_csv(
                pattern, header=True, all_varchar=True, sep=",", quotechar='"', escapechar='"'
            )
        present = {column.lower() for column in source.columns}
        if (optional := _OPTIONAL.get(name)) and optional not in present:
            source, present = source.project(f"*, NULL AS {optional}"), {*present, optional}
        if missing := [column for column in wanted if column not in present]:
            raise DataError(f"{path} has no column {listed(missing)}.")
        source.project(", ".join(map(_typed, wanted))).create_view(f"{Path(name).name}_file")

    def load(self, table: str, where: str = "true", **parameters: Any) -> None:
        """Read the rows that matter, in the file's only pass."""
        with self._reading(self._paths[table]):
            self.run(f"CREATE TABLE {table} AS FROM {table}_file WHERE {where}", **parameters)

    def define(self, table: str, columns: str, rows: Iterable[Sequence[Any]]) -> None:
        self.run(f"CREATE TABLE {table} ({columns})")
        if rows := list(rows):
            self._connection.executemany(
                f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows
            )

    def run(self, sql: str, **parameters: Any) -> None:
        self._connection.execute(sql, parameters)

    def frame(self, sql: str, **parameters: Any) -> pd.DataFrame:
        return self._connection.execute(sql, parameters).df()


@contextmanager
def opened(paths: dict[str, Path]) -> Iterator[Database]:
    with TemporaryDirectory(prefix="nested-q-") as spill:
        settings: dict[str, Any] = {
            "memory_limit": _MEMORY,
            "temp_directory": spill,
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield Database(connection, paths)
