"""What all plots share: colours, titles, and labels that stay text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")


def literal(label: Any) -> str:
    """Matplotlib would typeset whatever lies between dollar signs."""
    return (f"{label:.6g}" if isinstance(label, float) else str(label)).replace("$", r"\$")


def palette(n: int) -> list[Any]:
    return list(COLOURS[:n] if n <= len(COLOURS) else mpl.colormaps["turbo"](np.linspace(0, 1, n)))


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def add_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any], **options: Any) -> None:
    # The space keeps a label that starts with an underscore, which matplotlib would hide.
    ax.legend(handles, [f" {literal(label)}" for label in labels], fontsize="small", **options)


def _wrapped(ax: Axes, text: str, size: str) -> list[str]:
    """To the panel's width. A letter is about half as wide as it is high."""
    points = 72 * ax.get_window_extent().width / ax.figure.dpi
    letters = points / (0.55 * FontProperties(size=size).get_size_in_points())
    return textwrap.wrap(literal(text), max(16, int(letters)))


def add_title(ax: Axes, headline: str, detail: str = "") -> None:
    lines = (line for text in (headline, detail) for line in _wrapped(ax, text, "medium"))
    ax.set_title("\n".join(lines), fontsize="medium")


def add_caption(ax: Axes, text: str) -> None:
    """Below the axis's label."""
    place: dict[str, Any] = {"xycoords": ax.xaxis.label, "xytext": (0, -4), "textcoords": "offset points"}
    lines = "\n".join(_wrapped(ax, text, "x-small"))
    ax.annotate(lines, (0.5, 0), **place, ha="center", va="top", size="x-small", color="0.4")
