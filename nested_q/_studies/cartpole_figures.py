"""`nested-q reproduce cartpole`: runs the study, and writes its tables and figures."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._utils.extras import optional
from ..plots._style import COLOURS
from . import cartpole as study
from .cartpole import GROUPS, STATE, Cell
from .results import mean_and_margin, write
from .resumable import run

_TITLES = {
    1: "Nested against a separate fit for each group",
    2: "As the groups grow apart",
    3: "What the nested network's Q depends on",
    4: "A fixed number of episodes, shared out unevenly",
    5: "Two groups from one simulator",
    8: "Function classes on plain CartPole, with the groups pooled",
    9: "Function classes on nested CartPole",
}
_SWEPT = {2: ("force", "foreground force, N"), 4: ("foreground", "foreground episodes")}
_STEPS = "steps survived"


def _of_cells(table: pd.DataFrame, cells: list[Cell]) -> pd.DataFrame:
    return pd.DataFrame(cells).merge(table)


def _bars(ax: Axes, lines: pd.DataFrame, label: str, unit: str) -> None:
    ax.barh(lines[label], lines["mean"], xerr=lines["margin"], color=COLOURS[4], capsize=3)
    ax.set(xlabel=unit, xlim=(0, 1000 if unit == _STEPS else None), ylim=(len(lines) - 0.5, -0.5))


def _curves(ax: Axes, lines: pd.DataFrame, swept: str, label: str) -> None:
    for (scheme, own), colour in zip(lines.groupby("scheme", sort=False), COLOURS, strict=False):
        ax.errorbar(own[swept], own["mean"], own["margin"], marker="o", capsize=3, color=colour, label=scheme)
    ax.set(xlabel=label, ylabel=_STEPS, ylim=(0, 1000))
    ax.legend()


def _figure(number: int, steps: pd.DataFrame, shap: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 6 if number == 5 else 4), layout="constrained")
    figure.suptitle(f"{_TITLES[number]} (means over seeds, with 95% intervals)")
    panels = figure.subplots(2 if number == 5 else 1, len(GROUPS), squeeze=False, sharex="row", sharey="row")
    for group, column in zip(GROUPS, panels.T, strict=True):
        column[0].set_title(group)
        own = steps[steps["group"] == group]
        if number in _SWEPT:
            _curves(column[0], own, *_SWEPT[number])
        elif number != 3:
            _bars(column[0], own, "model" if number >= 8 else "scheme", _STEPS)
        if number in (3, 5):
            by_column = shap[shap["group"] == group].set_index("column").loc[STATE].reset_index()
            _bars(column[-1], by_column, "column", "mean absolute SHAP value")
            column[-1].set_xlim(0, 1.05 * shap[["mean", "margin"]].sum(axis=1).max())
    return figure


def reproduce(folder: Path, seeds: int, quick: bool, jobs: int) -> Iterator[str]:
    """Yields what to tell the user."""
    optional("shap", "shap")  # If it is missing, say so before the first fit.
    tasks = list(study.tasks(seeds, quick))
    yield f"{len(tasks)} fits, shared between the figures. Run this again to resume."
    steps, shap = study.tidy(run(study.trial, tasks, folder / "fits.jsonl", jobs))
    mean_steps = mean_and_margin(steps, [*Cell._fields, "group"], "steps")
    mean_shap = mean_and_margin(shap, [*Cell._fields, "group", "column"], "shap")
    tables = {"steps": steps, "shap": shap, "mean-steps": mean_steps, "mean-shap": mean_shap}
    figures = {
        f"figure-{number}": _figure(number, _of_cells(mean_steps, cells), _of_cells(mean_shap, cells))
        for number, cells in study.figure_cells(quick).items()
    }
    yield write(folder, tables, figures)
