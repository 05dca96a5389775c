"""Whether transitions can be fitted at all."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._tables.columns import listed
from .._utils.arrays import Flags
from ..approximators._checks import require_counts
from ..errors import DataError
from ._transitions import Transitions

MAX_HORIZON = 2000
"""Twice the longest episodes of the usual simulators. Evaluating so many steps takes seconds."""


def require_transitions(data: object) -> None:
    if not isinstance(data, Transitions):
        raise DataError(f"Expected Transitions, not {type(data).__name__}. See Transitions.from_frame.")


def _wholes(data: Transitions, each_group: bool) -> Iterator[tuple[str, Flags]]:
    """The sets of groups that must each have rows. An exchangeable level or a combination can borrow all."""
    grouping = data.schema.grouping
    if each_group or len(grouping.labels) == 1:
        yield from (
            (f"group {label!r}", np.arange(len(grouping.labels)) == code)
            for code, label in enumerate(grouping.labels)
        )
    for place, column in enumerate(grouping.columns):
        for level in np.unique(grouping.levels[:, place]) if column.has_background else ():
            yield f"group {grouping.describe(place, level)!r}", grouping.levels[:, place] == level
    yield "the table", np.ones(len(grouping.labels), dtype=bool)


def check_data(data: Transitions, gamma: float, each_group: bool = False) -> None:
    require_transitions(data)
    summary = data.summary()
    for name, groups in _wholes(data, each_group):
        if not summary["rows_used"][groups].any():
            raise DataError(
                f"{name[0].upper()}{name[1:]} has no row that is terminal or has a next state. "
                "If its episodes end after one step, mark those rows as terminal."
            )
        if gamma == 1 and not summary["terminal"][groups].any():
            raise DataError(
                f"gamma = 1 needs episodes that end, and no row of {name} is terminal. "
                "Name the terminal column, or use gamma < 1."
            )


def check_horizon(horizon: int, longest: int = 0) -> None:
    """A log's `longest` episode may be followed to its end, whatever the limit."""
    require_counts(horizon=horizon)
    if horizon > max(MAX_HORIZON, longest):
        raise ValueError(f"horizon={horizon:,} is beyond the limit of {MAX_HORIZON:,} steps. Lower it.")


def check_visits(data: Transitions, horizon: int) -> None:
    """Stages need each row's visit for sure."""
    protocol, is_extra = data.schema.protocol, ~data.starts & (data.visits == np.roll(data.visits, 1))
    extra = data.index[is_extra & (data.visits < horizon)]
    if protocol.doubt and (len(extra) or not is_extra.any()):
        where = f" (row {listed(extra, 3)})" if len(extra) else ""
        raise DataError(
            f"Column {protocol.time!r} does not say which stage each row is of: {protocol.doubt}{where}. "
            "Number the planned visits in a column, from 1, and give that as the time. Only if no visit was "
            "missed, and every row is a stage, say so with time_unit='step' (--time-unit step)."
        )


def check_stages(data: Transitions, horizon: int | None) -> None:
    if horizon is None:
        if unmeasured := data.schema.protocol.unmeasured:
            raise DataError(
                f"Column {listed(unmeasured)} is missing in every row of some steps. If those are a study's "
                "stages, give NFQI(horizon=...) (--horizon). If not, fill it in or use impute (--impute)."
            )
        return
    check_horizon(horizon)
    if horizon > (longest := data.visits.max() + 1):
        raise DataError(f"horizon={horizon}, but the longest episode has {longest} stages. Lower it.")
