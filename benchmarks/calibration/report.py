"""The study's figures: all of them as a CSV file, and the main ones as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import astuple

import numpy as np
import pandas as pd

from .cells import CLASSES, FAILURES, SWEEP, TIES, WELL_POSED
from .measure import KEYS, LEVELS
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


def _by_class(cells: pd.Series, problems: Iterable[str]) -> pd.DataFrame:
    return cells.unstack("approximator").loc[list(problems), list(CLASSES)]


def _tables(means: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    default = means.xs("default", level="variant").loc[list(WELL_POSED)]
    q, contrast, difference = (default.xs(name, level="quantity") for name in ("q", "contrast", "difference"))
    yield "Coverage of Q* at nominal 90%", _by_class(_coverage(q), WELL_POSED)
    yield "RMSE", _by_class(_by_group(q.rmse, "{:.2f}"), WELL_POSED)
    yield (
        "Width of the 90% interval over RMSE",
        _by_class(_by_group(q.width90 / q.rmse, "{:.1f}"), WELL_POSED),
    )

    levels = {f"cover{level}": f"{level}%" for level in LEVELS} | {"band90": "90% band"}
    averaged = default.groupby(["quantity", "approximator"])[list(levels)].mean().rename(columns=levels)
    yield "Coverage by level, averaged over problems and groups", averaged.map("{:.0%}".format).reset_index(1)

    foreground = means.xs(("q", 1), level=["quantity", "group"]).rmse.unstack("variant")
    schemes = foreground[["default", "separate", "pooled"]].dropna().map("{:.2f}".format)
    yield "Foreground RMSE: joint / separate / pooled", _by_class(schemes.agg(" / ".join, axis=1), SWEEP)

    alike, dosing = difference.loc["difference 0", :, 1], q.loc["dosing"]
    others = {
        "random labels: difference excludes 0": (1 - alike.cover90).map("{:.1%}".format),
        "random labels: policies agree": alike.agreement.map("{:.1%}".format),
        "dosing: width far from the data over width": _by_group(
            dosing.far_width90 / dosing.width90, "{:.1f}"
        ),
        "dosing: policy regret": _by_group(dosing.regret, "{:.3f}"),
        "lead 0: coverage of contrasts": _coverage(contrast).loc["lead 0"],
        "lead 0.25: coverage of contrasts": _coverage(contrast).loc["lead 0.25"],
        "lead 0: fits that warn of near-ties": q.loc["lead 0", :, 0].warned.map("{:.0%}".format),
        "lead 1: fits that warn of near-ties": q.loc["lead 1", :, 0].warned.map("{:.0%}".format),
    }
    yield "Other figures", pd.DataFrame(others).T[list(CLASSES)]

    covered = _coverage(means.xs("q", level="quantity"))
    linear = covered.xs("linear", level="approximator").unstack("variant")
    yield "Coverage by backup, linear class", linear.loc[list(TIES), ["default", "max"]]
    yield "Coverage by perturbation, linear class", linear[["default", "row"]].dropna()
    broken = covered.loc[[astuple(cell) for cell in FAILURES]].rename("coverage")
    yield "Coverage when an assumption fails", broken.reset_index(["approximator", "variant"])


def _rare_events(table: pd.DataFrame) -> pd.DataFrame:
    own = table[(table.problem == "rare event") & (table.group == 1)]
    q, difference = (own[own.quantity == name] for name in ("q", "difference"))
    shares = {
        "coverage of Q": q,
        "in data sets with no event": q[q.no_event > 0],
        "difference excludes 0": difference.assign(cover90=1 - difference.cover90),
    }

    def written(values: pd.Series) -> str:
        return f"{100 * values.mean():.0f}±{100 * values.sem():.0f} of {len(values)}"

    by_class = {name: lines.groupby("approximator").cover90.agg(written) for name, lines in shares.items()}
    return pd.DataFrame(by_class).T[list(CLASSES)]


def markdown(table: pd.DataFrame) -> str:
    checks = evaluate(table)
    met = checks.groupby(["target", "approximator"], sort=False).met.agg(
        lambda met: f"{met.sum()} of {len(met)}"
    )
    sections = [
        *_tables(figures(table)),
        ("The small group of `rare event`", _rare_events(table)),
        ("Targets met", met.unstack("approximator")[list(CLASSES)]),
        ("Targets missed", checks[~checks.met].drop(columns="met").set_index("target").round(3)),
    ]
    return "\n\n".join(
        f"### {title}\n\n{lines.to_markdown(disable_numparse=True)}" for title, lines in sections
    )
