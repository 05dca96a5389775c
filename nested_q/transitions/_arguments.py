"""From a schema back to the arguments of `Transitions.from_frame` that gave it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from .._tables.schema import Schema


def arguments(schema: Schema) -> dict[str, Any]:
    """None or empty where one was not given."""
    protocol, own, groups = schema.protocol, schema.own_columns, schema.grouping.columns
    lags: dict[Hashable, list[int | str]] = {}
    for name, history in protocol.lags:
        lags.setdefault(name, []).append(history)
    plain = ("time", "terminal", "last_rows", "subject", "date_format", "time_unit", "minimize")
    missing = {column.name: column.missing for column in own} | {protocol.reward: protocol.missing_rewards}
    return {
        "episode": list(protocol.episode),
        "state": [column.name for column in own],
        "action": [column.name for column in schema.action_columns],
        "group": schema.grouping.names,
        "background": {c.name: c.levels[0] for c in groups if c.has_background and c.name is not None},
        **{name: getattr(protocol, name) for name in plain},
        "reward": protocol.follow_up or protocol.reward,
        "next_state": list(protocol.next_state),
        "categorical": [column.name for column in own if column.levels is not None],
        "impute": "carry" if protocol.carries else "median" if own[0].fill is not None else None,
        "missing": {name: list(codes) for name, codes in missing.items() if codes},
        "real": list(protocol.real),
        "scale_within_groups": [column.name for column in own if column.scaled_within_groups],
        "lags": lags,
        "weight": dict(protocol.weight),
        "actions": list(schema.actions),
        "available": dict(protocol.available)
        if isinstance(protocol.available, tuple)
        else protocol.available,
    }
