"""`nested-q reproduce ope`: runs the study, and writes its tables and figures."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from . import ope as study
from .results import mean_and_margin, write
from .resumable import run

_LABELS = {"episodes": "episodes", "sparsity": "share of rewards set to 0"}


def _figure(errors: pd.DataFrame, swept: str) -> Figure:
    """Relative to the squared true value, which shrinks as rewards are zeroed."""
    by_task = list(errors.groupby("task", sort=False))
    figure = Figure(figsize=(3.4 * len(by_task) + 2, 4.4), layout="constrained")
    colours = mpl.colormaps["tab10"]
    for (task, own), ax in zip(by_task, figure.subplots(1, len(by_task), squeeze=False).flat, strict=True):
        for number, (name, line) in enumerate(
            own.sort_values(swept, kind="stable").groupby("estimator", sort=False)
        ):
            is_scope, unit = name.startswith("scope"), line["truth"] ** 2
            ax.errorbar(
                line[swept],
                line["mse"] / unit,
                (line["margin"] / unit).clip(upper=0.9 * line["mse"] / unit),
                label=name,
                color="black" if is_scope else colours(number),
                linestyle=("-", "--", ":")[number % 3] if is_scope else "-",
                marker="o",
                markersize=3,
                elinewidth=0.5,
            )
        ax.set(
            title=task, xlabel=_LABELS[swept], yscale="log", xscale="log" if swept == "episodes" else "linear"
        )
    figure.axes[0].set_ylabel("MSE / true value², with 95% intervals")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def reproduce(folder: Path, seeds: int, quick: bool, jobs: int) -> Iterator[str]:
    """Yields what to tell the user."""
    yield f"{seeds} logs from each of {len(study.TASKS)} simulators. Run this again to resume."
    simulators = [{"task": task, "quick": quick} for task in study.TASKS]
    truths = pd.DataFrame(run(study.true_value, simulators, folder / "truths.jsonl", jobs)).drop(
        columns="quick"
    )
    tasks = [own | {"seed": 1000 + number} for number in range(seeds) for own in simulators]
    results = run(study.trial, tasks, folder / "runs.jsonl", jobs)
    lines = pd.json_normalize(results, "lines", ["task", "seed"]).merge(truths)
    lines[["truth", "truth_se"]] = lines[["truth", "truth_se"]].mul(1 - lines["sparsity"], axis=0)
    lines["squared_error"] = (lines["value"] - lines["truth"]) ** 2
    keys = ["task", "episodes", "sparsity", "truth", "truth_se", "estimator"]
    errors = mean_and_margin(lines, keys, "squared_error").rename(columns={"mean": "mse"})
    usual = errors["sparsity"] == [study.TASKS[task].sparsity for task in errors["task"]]
    most = (errors["episodes"] == errors["episodes"].max()) & (errors["task"] != "sparse gridworld")
    figures = {
        "by-episodes": _figure(errors[usual], "episodes"),
        "by-sparsity": _figure(errors[most], "sparsity"),
    }
    yield write(folder, {"estimates": lines, "errors": errors}, figures)
