"""Plots of a fitted model."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from sklearn.base import clone

from .._tables.labels import codes
from .._tables.protocol import Course
from .._utils.arrays import Array
from ..errors import DataError
from ..model import NFQI
from ..model._estimator import fitted
from ..posterior import Interval
from ..transitions import Transitions
from ._grid import Grid, Sweep, sweep
from ._style import COLOURS, add_caption, add_legend, add_title, axes_or_new, literal, palette

_MOST_FIXED_SHOWN = 6
_MOST_LOGGED_SHOWN = 400


def _fixed(grid: Grid) -> str:
    if len(grid.fixed) > _MOST_FIXED_SHOWN:
        return f"{len(grid.fixed)} other columns held fixed"
    shown = (f"{value:.4g}" if isinstance(value, float) else value for value in grid.fixed.values())
    return ", ".join(f"{name} = {value}" for name, value in zip(grid.fixed, shown, strict=True))


def _label(axis: Axis, swept: Sweep) -> None:
    axis.set_label_text(literal(swept.name))
    if swept.levels is not None:
        axis.set_ticks(swept.positions, [literal(level) for level in swept.levels])


def _band(
    ax: Axes, swept: Sweep, mean: Array, lower: Array, upper: Array, colour: Any, shift: float = 0
) -> Any:
    if swept.levels is None and len(mean) > 1:
        ax.fill_between(swept.positions, lower, upper, color=colour, alpha=0.2, linewidth=0)
        return ax.plot(swept.positions, mean, color=colour)[0]
    ax.vlines(swept.positions + shift, lower, upper, color=colour)
    return ax.plot(swept.positions + shift, mean, "o", color=colour)[0]


def _rug(ax: Axes, grid: Grid) -> None:
    """Where some of the group's logged rows lie, within the sweep."""
    swept, logged = grid.sweeps[0], grid.logged[:: -(-len(grid.logged) // _MOST_LOGGED_SHOWN), 0]
    if swept.levels is None:
        logged = logged[(swept.positions[0] <= logged) & (logged <= swept.positions[-1])]
        ax.vlines(
            logged, 0, 0.03, color="black", alpha=0.3, linewidth=0.6, transform=ax.get_xaxis_transform()
        )


def _finish_bands(ax: Axes, grid: Grid, quantity: str, interval: Interval) -> Axes:
    _label(ax.xaxis, grid.sweeps[0])
    _rug(ax, grid)
    ax.set_ylabel(literal(quantity))
    ax.margins(y=0.08)  # Room for the rug.
    add_title(ax, f"{grid.group}: {interval.description.partition(':')[0]}", _fixed(grid))
    add_caption(ax, interval.method)
    return ax


def q_bands(
    model: NFQI,
    data: Transitions,
    x: Hashable,
    group: Any = None,
    *,
    at: Mapping[Hashable, Any] | None = None,
    stage: int | None = None,
    level: float = 0.9,
    simultaneous: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Each action's Q against the column `x`, with intervals."""
    grid = sweep(model, data, [x], group, at, stage)
    lower, upper = interval = grid.q.interval(level, simultaneous=simultaneous)
    ax, n, colours = axes_or_new(ax), len(grid.offered), palette(len(model.actions_))
    lines = [
        _band(
            ax,
            grid.sweeps[0],
            grid.q.mean[:, a],
            lower[:, a],
            upper[:, a],
            colours[a],
            (place - (n - 1) / 2) / n / 2,
        )
        for place, a in enumerate(grid.offered)
    ]
    add_legend(ax, lines, [model.actions_[a] for a in grid.offered], loc="upper right")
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
    stage: int | None = None,
    level: float = 0.9,
    simultaneous: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Q(action) − Q(baseline) against the column `x`, with intervals."""
    grid = sweep(model, data, [x], group, at, stage)
    difference = grid.q.contrast(action, baseline)
    lower, upper = interval = difference.interval(level, simultaneous=simultaneous)
    ax = axes_or_new(ax)
    _band(ax, grid.sweeps[0], difference.mean, lower, upper, COLOURS[0])
    ax.axhline(0, color="black", linewidth=0.8)
    return _finish_bands(ax, grid, f"Q({action}) − Q({baseline})", interval)


def contrasts(
    models: Mapping[str, NFQI],
    data: Transitions,
    x: Hashable,
    action: Any,
    baseline: Any,
    group: Any = None,
    *,
    at: Mapping[Hashable, Any] | None = None,
    stage: int | None = None,
    level: float = 0.9,
) -> list[Axes]:
    """Each model's `contrast`, side by side on one scale. A copy of an unfitted one is fitted to `data`."""
    import matplotlib.pyplot as plt

    if not (isinstance(models, Mapping) and models):
        raise ValueError("models must map names to estimators, as for compare.")
    ready = [one if one.__sklearn_is_fitted__() else clone(one).fit(data) for one in models.values()]
    grids = [sweep(model, data, [x], group, at, stage) for model in ready]
    differences = [grid.q.contrast(action, baseline) for grid in grids]
    size = max(3.5, 0.6 + 1.6 * len(models)), 2.6
    figure, (axes,) = plt.subplots(
        1, len(models), sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    for ax, name, grid, difference in zip(axes, models, grids, differences, strict=True):
        _band(ax, grid.sweeps[0], difference.mean, *difference.interval(level), COLOURS[0])
        ax.axhline(0, color="black", linewidth=0.8)
        _label(ax.xaxis, grid.sweeps[0])
        _rug(ax, grid)
        add_title(ax, str(name))
    axes[0].set_ylabel(literal(f"Q({action}) − Q({baseline})"))
    heading = "; ".join(
        filter(None, [f"{grids[0].group}: {100 * level:g}% pointwise intervals", _fixed(grids[0])])
    )
    figure.suptitle(literal(heading), fontsize="medium", wrap=True)
    return list(axes)


def patient(
    model: NFQI,
    rows: Any,
    action: Any,
    baseline: Any,
    group: Any = None,
    *,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """One patient's Q(action) − Q(baseline) at each visit, given the `rows` before it, with intervals."""
    schema = fitted(model).schema
    frame = schema.as_frame(rows)
    course = Course.read(frame, schema.protocol, "This plot follows a patient.")
    if (n_patients := np.sum(course.steps == 0)) != 1:
        raise DataError(f"This plot follows one patient, but the rows are of {n_patients}.")
    difference = model.posterior(frame, group).contrast(action, baseline)
    lower, upper = interval = difference.interval(level)
    ax, visits, order = axes_or_new(ax), course.steps + 1, course.order
    ax.vlines(visits, lower[order], upper[order], color=COLOURS[0])
    ax.plot(visits, difference.mean[order], "o-", color=COLOURS[0], linewidth=0.8, markersize=4)
    ax.axhline(0, color="black", linewidth=0.8)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="visit", ylabel=literal(f"Q({action}) − Q({baseline})"))
    name = ", ".join(f"{key} {frame[key].iloc[0]}" for key in schema.protocol.episode)
    add_title(ax, f"{name}: {interval.description.partition(':')[0]}")
    return ax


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
    stage: int | None = None,
    rule: str = "mean",
    usual: Any = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """The recommended action over two columns, hatched where several actions are plausible at `level`.

    Dots mark some of the group's logged states.
    """
    grid, n = sweep(model, data, [x, y], group, at, stage), len(model.actions_)
    across, up = (_edges(swept.positions) for swept in grid.sweeps)
    recommended = grid.q.recommend(rule, level=level, usual=usual, seed=model.seed)
    cells = codes(pd.Series(recommended), model.actions_).reshape(len(up) - 1, -1)
    settled = (grid.q.plausible(level).sum(1) == 1).reshape(cells.shape)
    ax, colours = axes_or_new(ax), palette(n)
    if defers := rule == "lcb":
        cells = np.where(grid.q.defers(level).reshape(cells.shape), n, cells)
    ax.pcolormesh(across, up, cells, cmap=ListedColormap([*colours, "0.85"]), vmin=-0.5, vmax=n + 0.5)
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
    handles = [
        *(Patch(color=colours[a]) for a in grid.offered),
        *[Patch(color="0.85")] * defers,
        Patch(**hatching),
    ]
    add_legend(
        ax,
        handles,
        [
            *(model.actions_[a] for a in grid.offered),
            *["usual care"] * defers,
            f"uncertain at {100 * level:g}%",
        ],
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    for axis, swept in zip((ax.xaxis, ax.yaxis), grid.sweeps, strict=True):
        _label(axis, swept)
    add_title(ax, f"{grid.group}: action by the rule {rule!r}", _fixed(grid))
    return ax


def convergence(model: NFQI, *, ax: Axes | None = None) -> Axes:
    """Each phase's estimated distance to its fixed point. Dots mark where the approximator was retuned."""
    outcome = "Converged" if model.converged_ else "Not converged"
    ax, phases, lines = axes_or_new(ax), dict(iter(model.history_.groupby("phase", sort=False))), []
    for steps, colour in zip(phases.values(), palette(len(phases)), strict=True):
        error = steps["error"].clip(lower=1e-12)
        lines += ax.semilogy(
            steps["iteration"], error, marker="o", markevery=steps["tuned"].tolist(), color=colour
        )
    lines.append(ax.axhline(fitted(model).settings["tol"], color="black", linestyle="--", linewidth=0.8))
    add_legend(ax, lines, [*phases, "tolerance"])
    ax.set(xlabel="iteration", ylabel="estimated distance to the fixed point")
    add_title(ax, f"{outcome} after {len(model.history_)} iterations")
    return ax
