"""What the intervals must achieve. A target is met if its figure is within two Monte Carlo errors of it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import LEADS, SIZES, SWEEP, TIES, WELL_POSED


class Estimate(NamedTuple):
    value: float
    error: float


def mean(values: pd.Series) -> Estimate:
    return Estimate(values.mean(), values.sem())


def mean_of_cells(cells: list[pd.DataFrame], figure: str) -> Estimate:
    values, errors = np.transpose([mean(lines[figure]) for lines in cells])
    return Estimate(values.mean(), np.linalg.norm(errors) / len(cells))


def ratio(top: pd.Series, bottom: pd.Series, top_power: float = 1, bottom_power: float = 1) -> Estimate:
    """mean(top)^top_power / mean(bottom)^bottom_power, paired by data set, by the delta method."""
    top, bottom = top.align(bottom, join="inner")
    value = top.mean() ** top_power / bottom.mean() ** bottom_power
    return Estimate(
        value, value * (top_power * top / top.mean() - bottom_power * bottom / bottom.mean()).sem()
    )


class Check(NamedTuple):
    target: str
    problem: str
    group: int
    estimate: Estimate
    low: float = -math.inf
    high: float = math.inf


def _checks(name: str, fits: dict[tuple, pd.DataFrame]) -> Iterator[Check]:
    """`fits` maps (problem, variant, quantity, group) to that class's lines, indexed by seed."""
    nominal = (0.85, 0.96) if name in ("gp", "linear") else (0.8, math.inf)
    for (problem, variant, quantity, group), lines in fits.items():
        if (variant, quantity) != ("default", "q") or problem not in WELL_POSED:
            continue
        if problem in TIES:
            yield Check("coverage at every lead", problem, group, mean(lines.cover90), low=0.8)
        if problem not in TIES or problem == f"lead {max(LEADS)}":
            yield Check("coverage", problem, group, mean(lines.cover90), *nominal)
        yield Check("width / RMSE", problem, group, ratio(lines.width90, lines.mse, 1, 0.5), high=5)
        if problem == "dosing":
            yield Check("far width / width", problem, group, ratio(lines.far_width90, lines.width90), low=1)
    for smaller, larger in zip(SIZES, list(SIZES)[1:], strict=False):
        widths = (fits[problem, "default", "q", 1].width90 for problem in (larger, smaller))
        yield Check("width / width with less data", larger, 1, ratio(*widths), high=1)
    yield from _nesting(fits)
    rare = fits["rare event", "default", "q", 1]
    yield Check("rare event: coverage", "rare event", 1, mean(rare.cover90), low=0.85)
    yield Check("rare event: with no event", "rare event", 1, mean(rare.cover90[rare.no_event > 0]), low=0.7)
    false = 1 - fits["rare event", "default", "difference", 1].cover90
    yield Check("rare event: false difference", "rare event", 1, mean(false), high=0.1)
    contrasts = [
        lines
        for (problem, variant, quantity, _), lines in fits.items()
        if (variant, quantity) == ("default", "contrast") and problem in WELL_POSED
    ]
    yield Check("coverage of contrasts", "all", 0, mean_of_cells(contrasts, "cover90"), low=0.85)
    yield Check("coverage of their bands", "all", 0, mean_of_cells(contrasts, "band90"), low=0.8)
    alike = fits["difference 0", "default", "difference", 1]
    yield Check("random labels: excludes 0", "difference 0", 1, mean(1 - alike.cover90), high=0.1)
    yield Check("random labels: policies agree", "difference 0", 1, mean(alike.agreement), low=0.95)


def _nesting(fits: dict[tuple, pd.DataFrame]) -> Iterator[Check]:
    def against(problem: str, group: int, *schemes: str) -> Estimate:
        best = min((fits[problem, scheme, "q", group].mse for scheme in schemes), key=np.mean)
        return ratio(fits[problem, "default", "q", group].mse, best, 0.5, 0.5)

    for problem in SWEEP:
        yield Check("RMSE / best baseline", problem, 1, against(problem, 1, "separate", "pooled"), high=1.15)
        yield Check("RMSE / separate", problem, 0, against(problem, 0, "separate"), high=1.1)
    yield Check(
        "RMSE / separate, close groups", "difference 0", 1, against("difference 0", 1, "separate"), high=0.75
    )


def evaluate(table: pd.DataFrame) -> pd.DataFrame:
    lines = []
    for name, own in table.groupby("approximator", sort=False):
        fits = dict(
            iter(own.set_index("seed").groupby(["problem", "variant", "quantity", "group"], sort=False))
        )
        for target, problem, group, (value, error), low, high in _checks(name, fits):
            lines.append(
                {
                    "target": target,
                    "approximator": name,
                    "problem": problem,
                    "group": group,
                    "value": value,
                    "error": error,
                    "met": low - 2 * error <= value <= high + 2 * error,
                }
            )
    return pd.DataFrame(lines)
