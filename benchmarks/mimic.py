"""python -m benchmarks.mimic DIR [--chart FILE]: reading MIMIC-IV's demo, replicated; and fitting it."""

import tempfile
import time
import warnings
from pathlib import Path

import click
import duckdb
import pandas as pd

import nested_q as nq
from nested_q._utils.classes import APPROXIMATORS, approximator
from nested_q.clinical._database import find_tables

from .processes import in_new_process

_IDS = ("subject_id", "hadm_id", "stay_id", "pharmacy_id")


def replicate(tables: dict[str, Path], copies: int, folder: Path) -> None:
    """Every column is kept, and each copy gets ids of its own."""
    for name, path in tables.items():
        (target := folder / f"{name}.csv.gz").parent.mkdir(exist_ok=True)
        source = duckdb.read_csv(str(path), all_varchar=True)
        changes = [f"{id}::BIGINT + copy * 100_000_000 AS {id}" for id in _IDS if id in source.columns]
        changes += ["emar_id || '-' || copy AS emar_id"] * ("emar_id" in source.columns)
        query = f"SELECT original.* REPLACE ({', '.join(changes)}) FROM original, range({copies}) AS _(copy)"
        source.query("original", query).write_csv(str(target))


def read(folder: Path) -> dict:
    read_mimic, start = nq.clinical.read_mimic, time.perf_counter()
    table = read_mimic(folder).table
    table.to_parquet(folder / "table.parquet")
    return {"seconds": time.perf_counter() - start, "steps": len(table)}


@click.command()
@click.argument("folder", type=Path)
@click.option("--chart", type=Path)
def main(folder: Path, chart: Path | None) -> None:
    lines = {}
    for copies in (1, 10, 100):
        with tempfile.TemporaryDirectory() as scratch:
            replicate(find_tables(folder, chart), copies, Path(scratch))
            lines[copies] = in_new_process(read, Path(scratch))
    click.echo(pd.DataFrame(lines).T.rename_axis("copies").round(2).to_markdown())

    cohort = nq.clinical.read_mimic(folder, chart=chart, hindsight=True)
    state = [name for name in cohort.table.attrs["roles"]["state"] if name != "days_in_icu"]
    data = cohort.transitions(state=[*state, "chronic_kidney_disease"])
    warnings.simplefilter("ignore", nq.NearTieWarning)
    for name in APPROXIMATORS:
        model, start = nq.NFQI(approximator(name)), time.perf_counter()
        model.fit(data)
        click.echo(f"{name}, {data.states.shape[1]} features: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
