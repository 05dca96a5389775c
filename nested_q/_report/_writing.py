"""What every page's template may call, and the writing of a page."""

from __future__ import annotations

import base64
import io
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from .. import plots
from .._tables.columns import listed
from .._tables.labels import as_text
from .._tables.outcome import Outcome
from .._utils.files import replacing
from .._utils.html import TEMPLATES, captioned
from .._utils.messages import with_interval
from ..plots._results import of_group
from . import _pictures

MOST_GROUPS_DRAWN = 6


class _Gallery:
    """A page's pictures, which a folder may get too."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._drawn = folder, Counter[str]()

    def png(
        self, draw: Callable[..., object], arguments: Iterable[Any], lines: int | None = None
    ) -> tuple[str, str]:
        """The title that `draw` sets on `ax=`, and the picture in base 64. It grows with its `lines`."""
        figure = Figure(figsize=(5, 3.4 if lines is None else 1.7 + 0.26 * lines), layout="constrained")
        draw(*arguments, ax=(ax := figure.subplots()))
        figure.savefig(stream := io.BytesIO(), format="png", dpi=160)
        if self._folder:
            self._drawn[name := draw.__name__] += 1
            with replacing(self._folder / f"{name}-{self._drawn[name]}.svg") as file:
                figure.savefig(file, format="svg")
        return ax.get_title(), base64.b64encode(stream.getvalue()).decode()


def percents(shares: Iterable[float]) -> list[str]:
    return ["" if pd.isna(share) else f"{share:.0%}" for share in shares]


def figures(values: Iterable[float]) -> list[str]:
    return ["" if pd.isna(value) else f"{value:.3g}" for value in values]


def numbered(lines: Iterable[str]) -> list[str]:
    return [f"{place}. {line}" for place, line in enumerate(lines, 1)]


def close_to(best: str, scores: pd.DataFrame) -> list[str]:
    """The other models whose error is within two standard errors of the best one's."""
    return list(scores.index[scores["excess"] <= 2 * scores["excess_se"]].drop(best, errors="ignore"))


def intervals(lines: pd.DataFrame, *names: str, write: Callable[..., str] = with_interval) -> list[str]:
    """Of the columns with an estimate and its two ends. No line breaks within one."""
    triples = lines[list(names)].to_numpy(float)
    return ["" if pd.isna(one[0]) else write(*one).replace(" ", "\xa0") for one in triples]


def levels(lines: pd.DataFrame, name: str, outcome: Outcome) -> list[str]:
    """Of a verdict's column, to the digits of each line's interval."""
    widths = lines["upper"] - lines["lower"]
    return [
        "" if pd.isna(one) else outcome.level(one, width)
        for one, width in zip(lines[name], widths, strict=True)
    ]


def joined(*columns: dict[str, Any]) -> dict[str, Any]:
    return {name: column for some in columns for name, column in some.items()}


_OWN = (levels, joined, percents, figures, numbered, close_to, intervals)
_GLOBALS = {one.__name__: one for one in (*_OWN, as_text, captioned, listed, of_group, format, zip)}


def write_page(
    path: str | os.PathLike[str], template: str, folder: Path | None = None, **values: Any
) -> None:
    """`folder` gets the pictures as SVG."""
    drawing = {
        "RISK": Outcome("risk", is_share=True),
        "png": _Gallery(folder).png,
        "plots": plots,
        "pictures": _pictures,
        "MOST_GROUPS_DRAWN": MOST_GROUPS_DRAWN,
    }
    text = TEMPLATES.get_template(template).render(_GLOBALS | drawing | values)
    with replacing(path) as stream:
        stream.write(text.encode())
