"""Plots. Each draws on `ax`, or on a new figure, and returns the axes.

The first three sweep columns over the range that `group` has in `data`. The other columns take the value
given in `at`, or else the group's median or commonest category.
"""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from ._grid import Grid, Sweep, sweep
from ._labels import codes, position_of
from .model import NFQI
from .posterior import Array, Interval
from .transitions import Transitions

if TYPE_CHECKING:
    from .comparison import Comparison
    from .explanation import Explanation

__all__ = ["calibration", "comparison", "contrast", "convergence", "evaluation", "policy", "q_bands", "shap"]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
_MOST_FIXED_SHOWN = 6
_MOST_LOGGED_SHOWN = 400


def _text(label: Any) -> str:
    """Matplotlib would typeset whatever lies between dollar signs."""
    return (f"{label:.6g}" if isinstance(label, float) else str(label)).replace("$", r"\$")


def _colours(n: int) -> list[Any]:
    return list(_COLOURS[:n] if n <= len(_COLOURS) else mpl.colormaps["turbo"](np.linspace(0, 1, n)))


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def _legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any], **options: Any) -> None:
    # The space keeps a label that starts with an underscore, which matplotlib would hide.
    ax.legend(handles, [f" {_text(label)}" for label in labels], fontsize="small", **options)


def _title(ax: Axes, headline: str, detail: str = "") -> None:
    ax.set_title("\n".join([_text(headline), *textwrap.wrap(_text(detail), 64)]), fontsize="medium")


def _fixed(grid: Grid) -> str:
    if len(grid.fixed) > _MOST_FIXED_SHOWN:
        return f"{len(grid.fixed)} other columns held fixed"
    shown = (f"{value:.4g}" if isinstance(value, float) else value for value in grid.fixed.values())
    return ", ".join(f"{name} = {value}" for name, value in zip(grid.fixed, shown, strict=True))


def _label(axis: Axis, swept: Sweep) -> None:
    axis.set_label_text(_text(swept.name))
    if swept.levels is not None:
        axis.set_ticks(swept.positions, [_text(level) for level in swept.levels])


def _band(
    ax: Axes, swept: Sweep, mean: Array, lower: Array, upper: Array, colour: Any, shift: float = 0
) -> Any:
    if swept.levels is None and len(mean) > 1:
        ax.fill_between(swept.positions, lower, upper, color=colour, alpha=0.2, linewidth=0)
        return ax.plot(swept.positions, mean, color=colour)[0]
    ax.vlines(swept.positions + shift, lower, upper, color=colour)
    return ax.plot(swept.positions + shift, mean, "o", color=colour)[0]


def _finish_bands(ax: Axes, grid: Grid, quantity: str, interval: Interval) -> Axes:
    _label(ax.xaxis, grid.sweeps[0])
    ax.set_ylabel(_text(quantity))
    ax.margins(y=0.14)  # Room for the method below the bands.
    _title(ax, f"{grid.group}: {interval.description.partition(':')[0]}", _fixed(grid))
    ax.text(
        0.01, 0.01, textwrap.fill(interval.method, 60), transform=ax.transAxes, size="x-small", color="0.4"
    )
    return ax


def q_bands(
    model: NFQI,
    data: Transitions,
    x: Hashable,
    group: Any = None,
    *,
    at: Mapping[Hashable, Any] | None = None,
    level: float = 0.9,
    simultaneous: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Each action's Q against the column `x`, with intervals."""
    grid = sweep(model, data, [x], group, at)
    lower, upper = interval = grid.q.interval(level, simultaneous=simultaneous)
    ax, n = _axes(ax), len(model.actions_)
    lines = [
        _band(
            ax, grid.sweeps[0], grid.q.mean[:, a], lower[:, a], upper[:, a], colour, (a - (n - 1) / 2) / n / 2
        )
        for a, colour in enumerate(_colours(n))
    ]
    _legend(ax, lines, model.actions_, loc="upper right")
    return _finish_bands(ax, grid, "Q", interval)


def contrast(
    model: NFQI,
    data: Transitions,
    x: Hashable,
    action: Any,
    baseline: Any,
    group: Any = None,
    *,
    at: Mapping[Hashable, Any] | None = None,
    level: float = 0.9,
    simultaneous: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Q(action) − Q(baseline) against the column `x`, with intervals."""
    grid = sweep(model, data, [x], group, at)
    difference = grid.q.contrast(action, baseline)
    lower, upper = interval = difference.interval(level, simultaneous=simultaneous)
    ax = _axes(ax)
    _band(ax, grid.sweeps[0], difference.mean, lower, upper, _COLOURS[0])
    ax.axhline(0, color="black", linewidth=0.8)
    return _finish_bands(ax, grid, f"Q({action}) − Q({baseline})", interval)


def _edges(centres: Array) -> Array:
    half = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.5])
    return np.r_[centres[0] - half[0], (centres[:-1] + centres[1:]) / 2, centres[-1] + half[-1]]


def policy(
    model: NFQI,
    data: Transitions,
    x: Hashable,
    y: Hashable,
    group: Any = None,
    *,
    at: Mapping[Hashable, Any] | None = None,
    rule: str = "mean",
    usual: Any = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """The recommended action over two columns, hatched where several actions are plausible at `level`.

    Dots mark some of the group's logged states.
    """
    grid, n = sweep(model, data, [x, y], group, at), len(model.actions_)
    across, up = (_edges(swept.positions) for swept in grid.sweeps)
    recommended = grid.q.recommend(rule, level=level, usual=usual, seed=model.seed)
    cells = codes(pd.Series(recommended), model.actions_).reshape(len(up) - 1, -1)
    settled = (grid.q.plausible(level).sum(1) == 1).reshape(cells.shape)
    ax, colours = _axes(ax), _colours(n)
    ax.pcolormesh(across, up, cells, cmap=ListedColormap(colours), vmin=-0.5, vmax=n - 0.5)
    hatching: dict[str, Any] = {
        "facecolor": (1, 1, 1, 0.45),
        "edgecolor": "0.3",
        "hatch": "///",
        "linewidth": 0,
    }
    marks = np.ma.masked_array(cells, settled)
    ax.pcolor(
        across,
        up,
        marks,
        cmap=ListedColormap([hatching["facecolor"]]),
        hatch="///",
        edgecolor="0.3",
        linewidth=0,
    )
    dots = grid.logged[:: -(-len(grid.logged) // _MOST_LOGGED_SHOWN)]
    ax.scatter(dots[:, 0], dots[:, 1], s=3, color="black", linewidth=0)
    ax.set(xlim=across[[0, -1]], ylim=up[[0, -1]])
    handles = [*(Patch(color=colour) for colour in colours), Patch(**hatching)]
    _legend(
        ax,
        handles,
        [*model.actions_, f"uncertain at {100 * level:g}%"],
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    for axis, swept in zip((ax.xaxis, ax.yaxis), grid.sweeps, strict=True):
        _label(axis, swept)
    _title(ax, f"{grid.group}: action by the rule {rule!r}", _fixed(grid))
    return ax


def convergence(model: NFQI, *, ax: Axes | None = None) -> Axes:
    """Each phase's estimated distance to its fixed point. Dots mark where the approximator was retuned."""
    outcome = "Converged" if model.converged_ else "Not converged"
    ax, phases, lines = _axes(ax), dict(iter(model.history_.groupby("phase", sort=False))), []
    for steps, colour in zip(phases.values(), _colours(len(phases)), strict=True):
        error = steps["error"].clip(lower=1e-12)
        lines += ax.semilogy(
            steps["iteration"], error, marker="o", markevery=steps["tuned"].tolist(), color=colour
        )
    lines.append(ax.axhline(model._fitted_with["tol"], color="black", linestyle="--", linewidth=0.8))
    _legend(ax, lines, [*phases, "tolerance"])
    ax.set(xlabel="iteration", ylabel="error, in standard deviations of the reward")
    _title(ax, f"{outcome} after {len(model.history_)} iterations")
    return ax


def _of_group(table: pd.DataFrame, group: Any) -> tuple[Any, pd.DataFrame]:
    """The lines of a table whose first index level is the group. None will do if there is only one."""
    groups = table.index.unique("group").tolist()
    label = groups[0 if group is None and len(groups) == 1 else position_of(group, groups, "group")]
    return label, table[table.index.get_level_values("group") == label].droplevel("group")


def calibration(result: Comparison, group: Any = None, *, ax: Axes | None = None) -> Axes:
    """How often each model's predictive intervals held a new reward, against their nominal level."""
    group, table = _of_group(result.calibration, group)
    table, ax = table.sort_index(key=lambda names: names.map(str)), _axes(ax)
    lines = [
        ax.plot(table.columns, observed, color=colour)[0]
        for observed, colour in zip(table.to_numpy(), _colours(len(table)), strict=True)
    ]
    ax.axline((0, 0), slope=1, color="black", linestyle="--", linewidth=0.8)
    _legend(ax, lines, list(table.index))
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="nominal level", ylabel="share of held-out rewards covered")
    _title(ax, f"{group}: predictive calibration")
    return ax


def comparison(result: Comparison, group: Any = None, *, ax: Axes | None = None) -> Axes:
    """Each model's held-out error above the best one's, with two standard errors of that difference."""
    group, table = _of_group(result.table.set_index(["group", "model"]), group)
    ax, rows = _axes(ax), np.arange(len(table))
    ax.errorbar(table["excess"], rows, xerr=2 * table["excess_se"], fmt="o", color=_COLOURS[0])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(
        rows, [_text(name) + " (failed)" * bool(failed) for name, failed in table["error"].isna().items()]
    )
    ax.set(ylim=(len(table) - 0.5, -0.5), xlabel="above the lowest, ± 2 standard errors")
    _title(ax, f"{group}: held-out squared error")
    return ax


def evaluation(
    table: pd.DataFrame, group: Any = None, *, paired: bool = False, ax: Axes | None = None
) -> Axes:
    """A forest plot of `ope.evaluate`'s values, or if `paired`, of their gains over the logged policy."""
    group, lines = _of_group(table.set_index(["group", "estimator"]), group)
    first, ax, rows = lines.iloc[0], _axes(ax), np.arange(len(lines))
    columns = (
        ["difference", "difference_lower", "difference_upper"] if paired else ["value", "lower", "upper"]
    )
    value, lower, upper = lines[columns].to_numpy().T
    ax.hlines(rows, lower, upper, color=_COLOURS[0])
    ax.plot(value, rows, "o", color=_COLOURS[0])
    reference = ax.axvline(0 if paired else first["logged"], color="black", linestyle="--", linewidth=0.8)
    _legend(ax, [reference], ["logged policy"])
    remarks = np.select([np.isnan(value), np.isnan(lower)], [" (undefined)", " (no interval)"], "")
    ax.set_yticks(rows, [name + remark for name, remark in zip(lines.index, remarks, strict=True)])
    quantity = "gain over the logged policy" if paired else "value"
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{quantity}, with {first['interval'].split()[0]} intervals")
    _title(
        ax,
        f"{group}: {first['horizon']} steps at γ = {first['gamma']:g}",
        f"{first['episodes']} episodes count as {first['ess']:.1f}; propensities {first['behavior']}",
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
    group, table = _of_group(explanation.importance(action, baseline), group)
    table, ax = table.head(most), _axes(ax)
    rows = np.arange(len(table))
    bars = [
        ax.barh(rows + shift, table[part], 0.4, color=colour)
        for part, shift, colour in zip(("shared", "group"), (-0.2, 0.2), _colours(2), strict=True)
    ]
    _legend(ax, bars, ["shared, g_s", "the group's own, g_k"])
    ax.set_yticks(rows, [_text(name) for name in table.index])
    ax.set(ylim=(len(table) - 0.4, -0.6), xlabel="mean absolute SHAP value")
    subject = "Q" if action is None else f"Q({action})" + ("" if baseline is None else f" − Q({baseline})")
    _title(ax, f"{group}: what {subject} depends on")
    return ax
