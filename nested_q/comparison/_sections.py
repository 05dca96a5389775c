"""A comparison as captioned tables, for the terminal, a notebook and the report."""

from __future__ import annotations

from typing import Any, Protocol

import pandas as pd

from .._utils.messages import without_numbers


class Findings(Protocol):
    """`Comparison`'s fields, which are described there."""

    @property
    def table(self) -> pd.DataFrame: ...

    @property
    def calibration(self) -> pd.DataFrame: ...

    @property
    def agreement(self) -> pd.DataFrame: ...

    @property
    def values(self) -> pd.DataFrame: ...

    @property
    def notes(self) -> pd.DataFrame: ...

    @property
    def folds(self) -> int: ...

    @property
    def level(self) -> float: ...

    @property
    def best(self) -> dict[Any, str]: ...


def score_sections(result: Findings) -> list[tuple[str, pd.DataFrame]]:
    meanings = "mean_q has an endless horizon"
    if "value" in result.table:
        meanings += f", and value one of {result.values['horizon'].iloc[0]} steps"
    return [
        (
            f"Group {group}: {result.folds} folds, {100 * result.level:g}% pointwise intervals; {meanings}",
            lines.drop(columns="group").set_index("model"),
        )
        for group, lines in result.table.groupby("group", sort=False)
    ]


def value_sections(result: Findings) -> list[tuple[str, pd.DataFrame]]:
    return [
        (
            f"Group {group}: {result.values.attrs['value']}. "
            f"By {result.values.attrs['method']} on held-out episodes, "
            f"with {100 * result.level:g}% intervals",
            lines.drop(columns="horizon").droplevel("group"),
        )
        for group, lines in result.values.groupby("group", sort=False)
    ]


def first_notes(result: Findings) -> pd.DataFrame:
    """Without those that an earlier fold gave too, apart from their numbers."""
    wording = result.notes["message"].map(without_numbers)
    alike = result.notes.assign(wording=wording).groupby(["model", "wording"], sort=False)
    return result.notes[result.notes["fold"] == alike["fold"].transform("min")]


def failures(result: Findings) -> list[str]:
    failed = result.notes[result.notes["kind"] == "failure"].drop_duplicates("model")
    return [f"Model {line.model!r} failed: {line.message}" for line in failed.itertuples()]
