"""Warnings of numbers that are valid, and yet would spoil a fit."""

from __future__ import annotations

import re
import warnings
from collections.abc import Hashable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._tables.columns import listed
from .._tables.schema import Schema
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataWarning

# All set by hand, so that skewed labs and terminal bonuses stay quiet.
_MOST_CODES = 3
"""Distinct values at each end of a column."""
_FAR = 10
"""The gap to the other values, in units of their range, that is suspect. For a usual code, 1 is."""
_FEWEST_VALUES = 8
"""Fewer distinct values have no range to speak of."""
_USUAL_CODE = re.compile(r"-9|-?(?:9+[6-9]|99+\.9+|7{3,}|8{3,})|-32768|-?214748364[78]")
_TAIL = 0.1
"""The share of a group's values at each end that its usual range leaves out."""
_FEWEST_EPISODES = 10
_SAMPLED_ROWS = 2000


def _sample(rows: NDArray[Any]) -> NDArray[Any]:
    return rows[:: -(-len(rows) // _SAMPLED_ROWS)]


def _far_values(values: Array, codes_only: bool) -> Array:
    """The few distinct values, at either end, that a wide gap parts from the rest."""
    some = np.unique(_sample(values))
    if len(some) > 2 * _MOST_CODES:
        # Most columns are cleared here, without sorting them.
        low, high = some[_MOST_CODES], some[-1 - _MOST_CODES]
        if max(low - values.min(), values.max() - high) <= high - low:
            return some[:0]
    distinct = np.unique(values)
    for below, above in sorted(product(range(_MOST_CODES + 1), repeat=2), key=sum, reverse=True):
        rest = distinct[below : max(0, len(distinct) - above)]
        if len(rest) < 2:
            continue
        far = np.r_[distinct[:below], distinct[len(distinct) - above :]]
        gaps, span = np.maximum(rest[0] - far, far - rest[-1]), rest[-1] - rest[0]
        is_code = np.array([bool(_USUAL_CODE.fullmatch(f"{value:.10g}")) for value in far], dtype=bool)
        # A saturation of 99 is no code among values of 95 and 96.
        is_code &= (gaps > span) & (gaps > np.abs(far) / 3)
        is_outlier = (gaps > _FAR * span) & (len(rest) >= _FEWEST_VALUES and not codes_only)
        if (is_code | is_outlier).all():
            return far
    return distinct[:0]


def warn_of_far_values(name: Hashable, values: Array, index: pd.Index, codes_only: bool = False) -> None:
    if len(far := _far_values(values, codes_only)):
        is_far, shown = np.isin(values, far), [f"{value:.10g}" for value in far]
        warnings.warn(
            f"Column {name!r} holds {' and '.join(shown)} in row {listed(index[is_far].unique(), 5)}, "
            f"far from its other values, {values[~is_far].min():.4g} to {values[~is_far].max():.4g}. "
            f"That can flatten the fit. If it means missing, declare it: "
            f"missing={{{name!r}: [{', '.join(shown)}]}} (--missing '{name}={shown[0]}'). "
            "If not, correct or transform it.",
            DataWarning,
            stacklevel=4,
        )


def warn_of_groups_apart(schema: Schema, states: Array, groups: Codes, episodes: Codes) -> None:
    """A group borrows from the background at the same value, which then may mean something else."""

    def usual_range(is_member: Flags) -> Array | None:
        rows = np.flatnonzero(is_member[groups])
        if np.count_nonzero(np.diff(episodes[rows], prepend=-1)) < _FEWEST_EPISODES:
            return None
        return np.quantile(states[_sample(rows)], [_TAIL, 1 - _TAIL], axis=0)

    def pairs() -> Iterator[tuple[Any, Array, Any, Array]]:
        """Each level and its background, with their usual ranges."""
        grouping = schema.grouping
        for place, (column, levels) in enumerate(zip(grouping.columns, grouping.levels.T, strict=True)):
            if (
                column.has_background
                and levels.any()
                and (background := usual_range(levels == 0)) is not None
            ):
                for level in range(1, len(column.levels)):
                    if (own := usual_range(levels == level)) is not None:
                        yield grouping.describe(place, level), own, grouping.describe(place, 0), background

    apart: dict[Hashable, str] = {}
    for label, own, background_label, background in pairs():
        for column, (low, high), (bottom, top) in zip(schema.columns, own.T, background.T, strict=True):
            is_unscaled = not (column.levels or column.scaled_within_groups or column.derivation)
            if is_unscaled and (bottom < top <= low < high or low < high <= bottom < top):
                apart.setdefault(
                    column.name,
                    f"{column.name!r} is mostly {low:.3g} to {high:.3g} in group {label!r}, "
                    f"and {bottom:.3g} to {top:.3g} in {background_label!r}",
                )
    if apart:
        warnings.warn(
            f"The groups barely overlap: {'; '.join(apart.values())}. What a group borrows there is an "
            "extrapolation. If the scales differ, as two drugs' doses do, give "
            f"scale_within_groups={list(apart)!r} (--scale-within-groups {','.join(map(str, apart))}).",
            DataWarning,
            stacklevel=4,
        )
