"""The pictures of a study's report."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from .._tables.labels import as_text
from .._tables.outcome import Outcome, Survival
from .._utils.arrays import Array
from ..plots._style import COLOURS, add_legend, add_title, literal, palette

_GREY = "0.7"
_BELOW: dict[str, Any] = {"loc": "outside lower center", "frameon": False, "fontsize": "small"}


def _label_rows(ax: Axes, labels: Sequence[Any]) -> None:
    ax.set_yticks(
        range(len(labels)),
        [literal(textwrap.shorten(as_text(one), 34, placeholder="…")) for one in labels],
        size="small",
    )
    ax.set_ylim(len(labels) - 0.5, -0.5)


def _legend_below(ax: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    ax.figure.legend(handles, labels, ncols=len(labels), **_BELOW)


def _in_own_units(axis: Axis, outcome: Outcome) -> None:
    better = "higher" if outcome.sign > 0 else "lower"
    axis.set_label_text(f"difference{', in points' if outcome.is_share else ''} ({better} is better)")
    if outcome.is_share:
        axis.set_major_formatter(PercentFormatter(1, symbol=None))


def gains(
    verdicts: Mapping[str, pd.DataFrame], outcome: Outcome, baseline: str, level: float, *, ax: Axes
) -> None:
    for shift, colour, table in zip((-0.15, 0.15), COLOURS, verdicts.values(), strict=False):
        rows, colours = np.arange(len(table)) + shift, np.where(table["supported"], colour, _GREY).tolist()
        gain, lower, upper = outcome.own(table["gain"], table["lower"], table["upper"])
        ax.hlines(rows, lower, upper, colors=colours)
        ax.scatter(gain, rows, c=colours, zorder=3)
    ax.axvline(0, color="black", linewidth=0.8)
    _label_rows(ax, list(table["group"]))
    labels = [*verdicts, *["unsupported"] * any(not one["supported"].all() for one in verdicts.values())]
    _legend_below(
        ax, [Line2D([], [], color=one, marker="o") for one in (*COLOURS[:2], _GREY)][: len(labels)], labels
    )
    _in_own_units(ax.xaxis, outcome)
    add_title(ax, f"Against {baseline}, with {100 * level:g}% intervals")


def curves(lines: pd.DataFrame, title: str, survival: Survival, level: float, *, ax: Axes) -> None:
    """Of one group and event. Beside a competing event, one less the risk would be no chance of survival."""
    by_policy = dict(islice(lines.groupby("policy", sort=False), len(COLOURS) - 1))
    drawn, rises = [], survival.competing is not None
    for own, colour in zip(by_policy.values(), palette(len(by_policy)), strict=True):
        times, *risks = (np.r_[0, own[name]] for name in ("time", "risk", "lower", "upper"))
        middle, *ends = risks if rises else 1 - np.array(risks)
        ax.fill_between(times, *ends, color=colour, alpha=0.12, linewidth=0)
        drawn += ax.plot(times, middle, color=colour, linewidth=1.3)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(
        xlim=(0, survival.until),
        xlabel=literal(survival.time),
        ylabel="cumulative incidence" if rises else "event-free",
    )
    add_legend(ax, drawn, [textwrap.shorten(name, 34, placeholder="…") for name in by_policy], frameon=False)
    add_title(ax, f"{title}, with {100 * level:g}% pointwise bands")


def balance(table: pd.DataFrame, *, ax: Axes) -> None:
    dots = [
        ax.plot(table[name], range(len(table)), marker, color=colour)[0]
        for name, marker, colour in (("before", "x", COLOURS[1]), ("after", "o", COLOURS[0]))
    ]
    ax.axvline(0.1, color="black", linewidth=0.8, linestyle="--")
    ax.set_xlim(left=0)
    _label_rows(ax, list(table["column"]))
    _legend_below(ax, dots, ["before weighting", "after"])
    add_title(ax, "Standardized differences between the actions")


def departures(leaves: pd.DataFrame, labels: Sequence[str], name: str, *, ax: Axes) -> None:
    agreeing, rows = leaves["share"] * leaves["followed"], np.arange(len(leaves))
    bars = (
        ax.barh(rows, agreeing, color=COLOURS[0]),
        ax.barh(rows, leaves["share"] - agreeing, left=agreeing, color=COLOURS[1]),
    )
    _label_rows(ax, labels)
    ax.xaxis.set_major_formatter(PercentFormatter(1, 0))
    _legend_below(ax, bars, ["done as the rule says", "done otherwise"])
    add_title(ax, textwrap.fill(f"{name}: share of decisions", 36))


def losses(table: pd.DataFrame, level: float, *, ax: Axes) -> None:
    ax.hlines(range(len(table)), table["lower"], table["upper"], color=COLOURS[0])
    ax.plot(table["loss"], range(len(table)), "o", color=COLOURS[0])
    ax.axvline(0, color="black", linewidth=0.8)
    _label_rows(ax, list(table.index))
    ax.set_xlabel(f"with {100 * level:g}% intervals")
    add_title(ax, "Loss under the background's policy")


def overlap(propensities: Mapping[Any, Array], *, ax: Axes) -> None:
    lines = [
        ax.ecdf(own, color=colour)
        for own, colour in zip(propensities.values(), palette(len(propensities)), strict=True)
    ]
    add_legend(ax, lines, list(map(as_text, propensities)))
    ax.set(xlim=(0, 1), xlabel="its probability in the log", ylabel="share of decisions at or below")
    add_title(ax, "How usual the recommended action is")


def sensitivity(bounds: pd.DataFrame, outcome: Outcome, *, ax: Axes) -> None:
    by_group = dict(iter(bounds.groupby("group", sort=False)))
    bands = [
        ax.fill_between(
            own["odds_ratio"],
            *(outcome.sign * own[end] for end in ("lower", "upper")),
            color=colour,
            alpha=0.3,
            linewidth=0,
        )
        for own, colour in zip(by_group.values(), palette(len(by_group)), strict=True)
    ]
    ax.axhline(0, color="black", linewidth=0.8)
    add_legend(ax, bands, list(map(as_text, by_group)), loc="upper left")
    ax.set(xlabel="odds ratio of a hidden confounder")
    _in_own_units(ax.yaxis, outcome)
    add_title(ax, "What the difference could be under confounding")


def cross_fitting(classes: Sequence[str], *, ax: Axes) -> None:
    """The last class is that of the fit to all the data."""
    folds = len(classes) - 1
    for row, name in enumerate(classes):
        is_held_out = np.arange(folds) == row
        ax.barh(row, 0.96, left=np.arange(folds), color=np.where(is_held_out, COLOURS[1], COLOURS[0]))
        ax.text(folds + 0.05, row, literal(name), va="center", size="small")
    _label_rows(ax, [*(f"fold {number + 1}" for number in range(folds)), "final"])
    ax.set(xlim=(0, 1.6 * folds), xticks=[], frame_on=False)
    handles = [Line2D([], [], color=colour, linewidth=6) for colour in COLOURS[:2]]
    _legend_below(ax, handles, ["patients who choose the policy", "patients who judge it"])
    add_title(ax, "Cross-fitting, and the class that each fit chose")
