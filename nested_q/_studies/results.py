"""Summing a study up, and writing it down."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from .._tables.writing import write_table
from .._utils.files import replacing


def mean_and_margin(lines: pd.DataFrame, by: list[str], value: str) -> pd.DataFrame:
    """The mean over seeds, and half the width of its 95% t interval."""
    table = lines.groupby(by, sort=False)[value].agg(mean="mean", error="sem", seeds="count")
    return table.assign(margin=table.pop("error") * stats.t.ppf(0.975, table["seeds"] - 1)).reset_index()


def write(folder: Path, tables: Mapping[str, pd.DataFrame], figures: Mapping[str, Figure]) -> str:
    """Returns what to tell the user."""
    for name, table in tables.items():
        write_table(folder / f"{name}.csv", [table])
    for name, figure in figures.items():
        with replacing(folder / f"{name}.png") as stream:
            figure.savefig(stream, dpi=110)
    return f"Wrote the tables and figures to {folder}"
