"""The study's figures: all of them as a CSV file, and the main ones as Markdown."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

from .cells import CLASSES, OTHERS, PROBLEMS, SIZES, SWEEP, TIES
from .measure import KEYS
from .targets import evaluate


def figures(table: pd.DataFrame) -> pd.DataFrame:
    """Means over data sets, with a Monte Carlo error beside each coverage."""
    cells = table.drop(columns=["seed", "seconds"]).groupby([*KEYS, "quantity", "group"])
    means = cells.mean()
    errors = cells.sem().filter(regex="cover|band").add_suffix("_error")
    means = means.assign(rmse=np.sqrt(means.pop("mse"))).join(errors).sort_index(axis=1)
    return cells.size().rename("data_sets").to_frame().join(means)


def _by_group(values: pd.Series, form: str) -> pd.Series:
    return values.map(form.format).groupby(level=values.index.names[:-1]).agg(" / ".join)


def _coverage(means: pd.DataFrame) -> pd.Series:
    text = (100 * means.cover90).map("{:.0f}".format) + (100 * means.cover90_error).map("±{:.0f}".format)
    return _by_group(text, "{}")


def _tables(means: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    default = means.xs("default", level="variant")
    q = default.xs("q", level="quantity")

    def by_class(cells: pd.Series, problems: list[str]) -> pd.DataFrame:
        return cells.unstack("approximator").loc[problems, list(CLASSES)]

    main = [*SIZES, *OTHERS, *TIES]
    yield "Coverage of Q* at nominal 90%", by_class(_coverage(q), main)
    yield "RMSE", by_class(_by_group(q.rmse, "{:.2f}"), main)
    yield "Width of the 90% interval over RMSE", by_class(_by_group(q.width90 / q.rmse, "{:.1f}"), main)

    pooled = default.groupby(["approximator", "quantity"])[
        ["cover50", "cover80", "cover90", "cover95", "band90"]
    ]
    yield (
        f"Mean coverage over all {len(PROBLEMS)} problems",
        (100 * pooled.mean()).round().astype(int).reset_index("quantity"),
    )

    foreground = means.xs(("q", 1), level=["quantity", "group"]).rmse.unstack("variant")
    schemes = (
        foreground[["default", "separate", "pooled"]].dropna().map("{:.2f}".format).agg(" / ".join, axis=1)
    )
    yield "Foreground RMSE: joint / separate / pooled", by_class(schemes, list(SWEEP))

    linear = _coverage(means.xs(("linear", "q"), level=["approximator", "quantity"])).unstack("variant")
    for title, variant in (("backup", "max"), ("perturbation", "row")):
        yield f"Coverage by {title}, linear class", linear[["default", variant]].dropna()


def markdown(table: pd.DataFrame) -> str:
    checks = evaluate(table)
    met = checks.groupby(["target", "approximator"], sort=False).met.agg(
        lambda met: f"{met.sum()} of {len(met)}"
    )
    sections = [
        *_tables(figures(table)),
        ("Targets met", met.unstack("approximator")[list(CLASSES)]),
        ("Targets missed", checks[~checks.met].drop(columns="met").set_index("target").round(3)),
    ]
    return "\n\n".join(
        f"### {title}\n\n{lines.to_markdown(disable_numparse=True)}" for title, lines in sections
    )
