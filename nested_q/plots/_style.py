"""What all plots share: colours, titles, and labels that stay text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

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


def add_title(ax: Axes, headline: str, detail: str = "") -> None:
    ax.set_title("\n".join([literal(headline), *textwrap.wrap(literal(detail), 64)]), fontsize="medium")
