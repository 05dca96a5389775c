"""Whether transitions can be fitted at all."""

from __future__ import annotations

from ..errors import DataError
from ._transitions import Transitions


def require_transitions(data: object) -> None:
    if not isinstance(data, Transitions):
        raise DataError(f"Expected Transitions, not {type(data).__name__}. See Transitions.from_frame.")


def check_data(data: Transitions, gamma: float) -> None:
    require_transitions(data)
    for label, counts in zip(data.group_labels, data.summary().itertuples(), strict=True):
        if not counts.rows_used:
            raise DataError(
                f"Group {label!r} has no row that is terminal or has a next state. "
                "If its episodes end after one step, mark those rows as terminal."
            )
        if gamma == 1 and not counts.terminal:
            raise DataError(
                f"gamma = 1 needs episodes that end, and no row of group {label!r} is terminal. "
                "Name the terminal column, or use gamma < 1."
            )
