"""What `nested-q fit` and `nested-q evaluate` report."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from .._tables.groups import Grouping
from .._tables.labels import as_text
from ..model import NFQI
from ..model._estimator import fitted
from ..model._prior import describe
from ..transitions import Transitions
from ._outputs import write_figure

if TYPE_CHECKING:
    from ..ope import Assessment


def _backgrounds(grouping: Grouping) -> str:
    if len(grouping.columns) == 1 and grouping.columns[0].has_background:
        return f"Background group: {grouping.background}"
    return "\n".join(
        f"Background of {c.name}: {c.levels[0]}"
        if c.has_background
        else f"No background of {c.name}: its {len(c.levels)} levels are exchangeable"
        for c in grouping.columns
    )


def _unnamed(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename_axis([None] * table.index.nlevels)


def with_group_columns(table: pd.DataFrame, data: Transitions) -> pd.DataFrame:
    """For a file, which cannot hold a tuple: a combination as it is typed, and each of its levels."""
    if len(names := data.schema.grouping.names) < 2:
        return table
    levels = {f"group_{name}": table["group"].str[position] for position, name in enumerate(names)}
    return table.assign(group=table["group"].map(as_text), **levels)


def _without_support(model: NFQI, data: Transitions) -> pd.Series:
    lacks = ~fitted(model).q.usual_care(data.states, data.groups).supported.any(1)
    return pd.Series(lacks).groupby(data.groups).mean().rename(lambda code: as_text(data.group_labels[code]))


def describe_fit(model: NFQI, data: Transitions, level: float) -> str:
    data = fitted(model).view(data)
    counts, values = data.summary(), model.summary(data, level)
    used, left_out = counts["rows_used"].sum(), counts["rows_left_out"].sum()
    last = model.history_[model.history_["chosen"]].iloc[-1]
    outcome = "Converged" if model.converged_ else "NOT converged"
    logged = data.action_counts().pipe(lambda table: table.div(table.sum(axis=1), axis=0))
    recommended = _unnamed(values.iloc[:, 3:].set_axis(logged.columns, axis=1))
    share = "{:.1%}".format
    design = f", {model.horizon} stages" if model.horizon else ""
    design += "".join(f"; {name}: {text}" for name, text in data.schema.protocol.describe().items())
    sections = [
        f"Rows: {used:,} used, {left_out:,} left out (the last of a truncated episode, with no next state)\n"
        f"{_backgrounds(data.schema.grouping)}\n{_unnamed(counts).to_string()}",
        f"{type(model.approximator).__name__}, {model.scheme} scheme{discount(model)}{design}\n"
        f"{outcome} after {len(model.history_)} iterations "
        f"(error {last['error']:.2g}, tolerance {model.tol:g})",
        *describe(fitted(model).settings, None),
        f"{values.attrs['value']}, from the episodes' first states\n"
        "This is the model's own claim. For the gain over usual care, use evaluate --folds 3: its values "
        "count a fixed number of steps, and cannot be compared with these.\n"
        f"{_unnamed(values.iloc[:, :3]).to_string(float_format='{:.4g}'.format)}\n"
        f"{values.attrs['interval']}",
        f"Share of rows where each action is recommended\n{recommended.to_string(float_format=share)}",
        f"Share of rows where it was taken\n{logged.to_string(float_format=share)}",
    ]
    if fitted(model).q.least_propensity is not None:
        lacking = _without_support(model, data).to_string(float_format=share)
        sections.append(
            f"Share of rows where the log supports no action, so that usual care decides\n{lacking}"
        )
    if model.rule_depth:
        sections.append(str(model))
    if model.dynamics_error_ is not None:
        errors = model.dynamics_error_.to_string(index=False, float_format="{:.3g}".format)
        sections.append(f"Error of the dynamics on held-out episodes, and of a constant (baseline)\n{errors}")
    return "\n\n".join(sections)


def describe_evaluation(table: pd.DataFrame) -> str:
    first = table.iloc[0]
    sections = [
        f"{table.attrs['value']}\n"
        "The logged value counts the same steps, and the difference is the gain over it. "
        "The value that fit prints has an endless horizon, and cannot be compared with these.\n"
        f"Propensities: {first['behavior']}"
    ]
    for group, lines in table.groupby("group", sort=False):
        shown = lines.set_index("estimator").rename_axis(None)
        figures = ["value", "lower", "upper", "difference", "difference_lower", "difference_upper", "ess"]
        shown = shown[figures].assign(supported=shown["supported"].map({True: "yes", False: "NO"}))
        episodes, logged = lines.iloc[0][["episodes", "logged"]]
        sections.append(
            f"Group {group}: {episodes:,} episodes, logged value {logged:.4g}\n"
            + shown.to_string(float_format="{:.4g}".format, na_rep="undefined")
        )
    methods = table.drop_duplicates("estimator").groupby("interval", sort=False)["estimator"].agg(", ".join)
    return "\n\n".join([*sections, "\n".join(f"{method}: {names}" for method, names in methods.items())])


def describe_assessment(result: Assessment) -> str:
    sections = [str(result)]
    if not result.question.is_randomized and len(bounds := result.bounds()):
        table = bounds.to_string(index=False, float_format="{:.3g}".format)
        sections.append(f"The gain under hidden confounding that is drawn afresh at each step\n{table}")
    if len(helping := result.markov[result.markov["helps"]]):
        table = helping.drop(columns="helps").to_string(index=False, float_format="{:.3g}".format)
        return "\n\n".join(
            [*sections, f"Markov check: failed, since these histories predict what follows\n{table}"]
        )
    outcome = "no history predicts what follows" if len(result.markov) else "too few later steps to test"
    return "\n\n".join([*sections, f"Markov check: {outcome}"])


def write_forest_plot(path: Path, table: pd.DataFrame) -> None:
    from matplotlib.figure import Figure

    from .. import plots

    groups = table["group"].unique()
    figure = Figure(figsize=(6.4, 3.6 * len(groups)), layout="constrained")
    for group, ax in zip(groups, figure.subplots(len(groups), squeeze=False).flat, strict=True):
        plots.evaluation(table, group, paired=True, ax=ax)
    write_figure(path, figure, dpi=130)


def discount(model: NFQI) -> str:
    return f", gamma {text}" if (text := fitted(model).discount) else ""
