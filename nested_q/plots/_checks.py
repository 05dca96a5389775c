"""A model's account of usual care, beside the log."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from .._tables.columns import listed
from ..errors import DataError
from ..model import NFQI
from ..transitions import Transitions
from ._style import literal, palette

_PANELS, _MOST_GROUPS = 4, 4


def _worst(table: pd.DataFrame) -> list[Hashable]:
    """The reward, and then the quantities that the model misses by most."""
    misses = (table["logged"] - table["simulated"]).abs() / (table["upper"] - table["lower"])
    reward, misses = table["quantity"].iloc[0], misses.where(table["upper"] > table["lower"] + 1e-9)
    ranked = misses.groupby(table["quantity"], sort=False).mean().dropna().sort_values(ascending=False)
    return [reward, *ranked.index.drop([reward], errors="ignore")][:_PANELS]


def usual_care(
    model: NFQI, data: Transitions, columns: Sequence[Hashable] | None = None, *, level: float = 0.9
) -> list[Axes]:
    """`model.check_usual_care` over the visits, for the four largest groups: logged means as dots, and
    simulated ones as bands.

    Args:
        columns: The quantities to draw. None takes the reward, and the three others that are missed by most.
    """
    import matplotlib.pyplot as plt

    table = model.check_usual_care(data, level)
    known = table["quantity"].unique().tolist()
    columns = _worst(table) if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if not columns or not set(columns) <= set(known):
        raise DataError(f"columns must be some of {listed(known, 30)}.")
    groups = sorted(table.groupby("group", sort=False), key=lambda own: -own[1]["rows"].sum())[:_MOST_GROUPS]
    across, colours = min(2, len(columns)), palette(len(groups))
    down = -(-len(columns) // across)
    figure = plt.figure(figsize=(3.5, 0.9 + 1.5 * down), layout="constrained")
    axes = [figure.add_subplot(down, across, place + 1) for place in range(len(columns))]
    for ax, column in zip(axes, columns, strict=True):
        for (_, own), colour in zip(groups, colours, strict=True):
            lines = own[np.array([name == column for name in own["quantity"]])]
            visits = lines["visit"].to_numpy()
            if len(visits) > 1:
                ax.fill_between(visits, lines["lower"], lines["upper"], color=colour, alpha=0.2, linewidth=0)
            else:
                ax.vlines(visits, lines["lower"], lines["upper"], color=colour, alpha=0.3, linewidth=6)
            ax.plot(visits, lines["simulated"], color=colour, linewidth=0.8)
            ax.plot(visits, lines["logged"], "o", color=colour, markersize=2.5)
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        ax.tick_params(labelsize="x-small")
        ax.set_title(literal(column), fontsize="small")
        ax.set_xlabel("visit", fontsize="x-small")
    figure.suptitle(f"Usual care: logged (dots) and\nsimulated ({100 * level:g}% bands)", fontsize="medium")
    handles = [Line2D([], [], color=colour) for colour in colours]
    labels = [f" {literal(group)}" for group, _ in groups]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    return axes
