"""Plots of a comparison, an evaluation or an explanation."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._tables.labels import position_of
from ..explanation import Explanation
from ._style import COLOURS, add_legend, add_title, axes_or_new, literal, palette


class Comparison(Protocol):
    """What the plots read of `compare`'s result."""

    @property
    def table(self) -> pd.DataFrame: ...

    @property
    def calibration(self) -> pd.DataFrame: ...


def of_group(table: pd.DataFrame, group: Any) -> tuple[Any, pd.DataFrame]:
    """The lines of a table whose first index level is the group. None will do if there is only one."""
    groups = table.index.unique("group").tolist()
    label = groups[0 if group is None and len(groups) == 1 else position_of(group, groups, "group")]
    return label, table[table.index.get_level_values("group").isin([label])].droplevel("group")


def calibration(result: Comparison, group: Any = None, *, ax: Axes | None = None) -> Axes:
    """How often each model's predictive intervals held a new reward, against their nominal level."""
    group, table = of_group(result.calibration, group)
    table, ax = table.sort_index(key=lambda names: names.map(str)), axes_or_new(ax)
    lines = [
        ax.plot(table.columns, observed, color=colour)[0]
        for observed, colour in zip(table.to_numpy(), palette(len(table)), strict=True)
    ]
    ax.axline((0, 0), slope=1, color="black", linestyle="--", linewidth=0.8)
    add_legend(ax, lines, list(table.index))
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="nominal level", ylabel="share of held-out rewards covered")
    add_title(ax, f"{group}: predictive calibration")
    return ax


def comparison(result: Comparison, group: Any = None, *, ax: Axes | None = None) -> Axes:
    """Each model's held-out error above the best one's, with two standard errors of that difference."""
    group, table = of_group(result.table.set_index(["group", "model"]), group)
    ax, rows = axes_or_new(ax), np.arange(len(table))
    ax.errorbar(table["excess"], rows, xerr=2 * table["excess_se"], fmt="o", color=COLOURS[0])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(
        rows, [literal(name) + " (failed)" * bool(failed) for name, failed in table["error"].isna().items()]
    )
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel="above the lowest, ± 2 standard errors")
    add_title(ax, f"{group}: held-out squared error")
    return ax


def evaluation(
    table: pd.DataFrame, group: Any = None, *, paired: bool = False, ax: Axes | None = None
) -> Axes:
    """A forest plot of `ope.evaluate`'s values, or if `paired`, of their gains over the logged policy.

    Estimates that the log cannot support are grey and dotted.
    """
    group, lines = of_group(table.set_index(["group", "estimator"]), group)
    first, ax, rows = lines.iloc[0], axes_or_new(ax), np.arange(len(lines))
    columns = (
        ["difference", "difference_lower", "difference_upper"] if paired else ["value", "lower", "upper"]
    )
    value, lower, upper = lines[columns].to_numpy().T
    supported = np.broadcast_to(lines.get("supported", True), len(lines))
    colours, styles = np.where(supported, COLOURS[0], "0.6"), np.where(supported, "solid", "dotted")
    ax.hlines(rows, lower, upper, colors=colours.tolist(), linestyles=styles.tolist())
    ax.plot(value, rows, "o", color="0.6", markerfacecolor="white")
    ax.plot(value[supported], rows[supported], "o", color=COLOURS[0])
    reference = ax.axvline(0 if paired else first["logged"], color="black", linestyle="--", linewidth=0.8)
    add_legend(ax, [reference], ["logged policy"], loc="upper left", bbox_to_anchor=(1, 1))
    faults = [np.isnan(value), np.isnan(lower), ~supported]
    remarks = np.select(faults, [" (undefined)", " (no interval)", " (unsupported)"], "")
    ax.set_yticks(rows, [name + remark for name, remark in zip(lines.index, remarks, strict=True)])
    quantity = "gain over the logged policy" if paired else "value"
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{quantity}, with {first['interval'].split()[0]} intervals")
    counts = f"{first['ess']:.1f}"
    if "drl" in lines.index[1:]:
        counts += f" ({lines['ess']['drl']:.1f} for drl)"
    add_title(
        ax,
        f"{group}: {first['horizon']} steps at γ = {first['gamma']:g}",
        f"{first['episodes']} episodes count as {counts}; propensities {first['behavior']}",
    )
    return ax


def shap(
    explanation: Explanation,
    group: Any = None,
    *,
    action: Any = None,
    baseline: Any = None,
    most: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """Mean absolute SHAP values of g_s and g_k, for the `most` columns that matter most to Q."""
    group, table = of_group(explanation.importance(action, baseline), group)
    table, ax = table.head(most), axes_or_new(ax)
    rows = np.arange(len(table))
    bars = [
        ax.barh(rows + shift, table[part], 0.4, color=colour)
        for part, shift, colour in zip(("shared", "group"), (-0.2, 0.2), palette(2), strict=True)
    ]
    add_legend(ax, bars, ["shared, g_s", "the group's own, g_k"])
    ax.set_yticks(rows, [literal(name) for name in table.index])
    ax.set(ylim=(len(table) - 0.4, -0.6), xlabel="mean absolute SHAP value")
    subject = "Q" if action is None else f"Q({action})" + ("" if baseline is None else f" − Q({baseline})")
    add_title(ax, f"{group}: what {subject} depends on")
    return ax
