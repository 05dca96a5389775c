"""The warning of groups whose states lie apart."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._tables.schema import Schema
from .._utils.arrays import Array, Codes, Flags
from .._utils.messages import outside
from ..errors import DataWarning

_TAIL = 0.1
"""The share of a group's values at each end that its usual range leaves out. Set by hand."""
_FEWEST_EPISODES = 10
_SAMPLED_ROWS = 2000


def _sample(rows: NDArray[Any]) -> NDArray[Any]:
    return rows[:: -(-len(rows) // _SAMPLED_ROWS)]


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
            stacklevel=outside(),
        )
