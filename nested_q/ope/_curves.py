"""Survival curves under two policies, and the risks at their end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression
from scipy.special import ndtri

from .._tables.outcome import Survival, event_name
from .._utils.arrays import Array
from ..transitions._censoring import CURVE_POINTS, curve_times
from ._gains import Gain

_LEAST_RISK = 1e-9


def _by_event(survival: Survival, gains: Mapping[Any, Gain]) -> Iterator[tuple[dict[str, Any], Array, Array]]:
    """The (policy, time) risks, made to rise within 0 and 1, and their covariances."""
    events = [one for one in (survival.event, survival.competing) if one is not None]
    for group, gain in gains.items():
        risks, covariances = gain.risks(CURVE_POINTS - 1 if survival.risk else None)
        for place, event in enumerate(events):
            own = slice(place * CURVE_POINTS, (place + 1) * CURVE_POINTS)
            # The last risk is the one that is reported, so the earlier ones give way to it.
            rising = [
                np.r_[isotonic_regression(one[:-1]).x.clip(max=one[-1]), one[-1]] for one in risks[:, own]
            ]
            yield {"group": group, "event": event_name(event)}, np.clip(rising, 0, 1), covariances[..., own]


def curves(
    survival: Survival, gains: Mapping[Any, Gain], names: tuple[str, str], level: float
) -> pd.DataFrame:
    """The pointwise intervals are symmetric in the log of the cumulative hazard."""
    parts = []
    for keys, risks, covariances in _by_event(survival, gains):
        for place, (name, risk) in enumerate(zip(names, risks, strict=True)):
            hazard = -np.log1p(-risk.clip(_LEAST_RISK, 1 - _LEAST_RISK))
            reach = ndtri((1 + level) / 2) * np.sqrt(covariances[place, place])
            factor = np.exp((reach * np.exp(hazard) / hazard).clip(max=30))
            # Near no risk at all, that scale would reach certainty.
            upper = np.minimum(-np.expm1(-hazard * factor), risk + 2 * reach)
            columns = {"risk": risk, "lower": np.minimum(-np.expm1(-hazard / factor), risk), "upper": upper}
            parts.append(
                pd.DataFrame({"policy": name, "time": curve_times(survival)} | columns).assign(
                    **{key: [one] * len(risk) for key, one in keys.items()}
                )
            )
    columns_in_order = ["group", "event", "policy", "time", "risk", "lower", "upper"]
    return pd.concat(parts or [pd.DataFrame(columns=columns_in_order)], ignore_index=True)[columns_in_order]


def risks_at_end(survival: Survival, gains: Mapping[Any, Gain], level: float) -> pd.DataFrame:
    lines, sides = [], ndtri((1 + level) / 2) * np.array([0, -1, 1])
    for keys, risks, covariances in _by_event(survival, gains):
        (own, other), covariance = risks[:, -1], covariances[..., -1]
        differences = own - other + sides * np.sqrt(max(0, np.array([1, -1]) @ covariance @ [1, -1]))
        ratios = np.full(3, np.nan)
        if min(own, other) > _LEAST_RISK:
            slopes = np.array([1 / own, -1 / other])
            ratios = (
                own / other * np.exp((sides * np.sqrt(max(0, slopes @ covariance @ slopes))).clip(max=30))
            )
        lines.append((*keys.values(), own, other, *differences, *ratios))
    ends = [f"{name}{end}" for name in ("difference", "ratio") for end in ("", "_lower", "_upper")]
    return pd.DataFrame(lines, columns=["group", "event", "risk", "baseline", *ends])
