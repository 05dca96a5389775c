"""State columns that say which actions could be taken in a row."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from .._utils.arrays import Array, Flags
from .columns import complete, flags, listed, pick, plain, refuse
from .labels import are_combinations, as_text, find, position_of
from .state import StateColumn

OFFERING = ("listed", "flagged")


def availability_columns(available: Any, actions: Sequence[Any]) -> list[StateColumn]:
    """`available` is as a `Protocol` has it."""
    kind, sources = "listed", [] if available is None else [(action, available) for action in actions]
    if isinstance(available, tuple):
        kind, sources = "flagged", [(actions[position_of(a, actions, "action")], own) for a, own in available]
    return [
        StateColumn(f"available_{as_text(action)}", (False, True), derivation=(kind, source, action))
        for action, source in sources
    ]


def _named(cell: Any, actions: Sequence[Any]) -> list[int | None]:
    """A label may hold a separator itself, so a cell is split only where it is no label."""
    if not isinstance(cell, str | tuple):
        return [find(plain(cell), actions)]
    if isinstance(cell, tuple):
        return [find(plain(one), actions) for one in cell]
    spelled = [as_text(action) for action in actions]
    for parts in ([cell], re.split("[|;]", cell), cell.split(",")):
        found = [find(part.strip(), spelled if are_combinations(actions) else actions) for part in parts]
        if None not in found:
            break
    return found


def offered(column: StateColumn, frame: pd.DataFrame, columns: Sequence[StateColumn]) -> Array:
    assert column.derivation is not None
    kind, source, action = column.derivation
    cells = complete(pick(frame, source), "Say which actions were available.")
    if kind == "flagged":
        return flags(cells).astype(float)
    actions = [one.derivation[2] for one in columns if one.derivation and one.derivation[0] == kind]
    of_row, distinct = pd.factorize(cells.map(lambda cell: tuple(cell) if is_list_like(cell) else cell))
    named = [_named(cell, actions) for cell in distinct]
    remedy = f"List some of {listed(actions)}, as in 'a|b', and declare any other under `actions`."
    refuse(
        cells, np.array([None in own for own in named], bool)[of_row], "{} names an unknown action", remedy
    )
    return np.array([actions.index(action) in own for own in named], float)[of_row]


def is_available(columns: Sequence[StateColumn], actions: Sequence[Any], states: Array) -> Flags:
    """(state, action)"""
    available = np.ones((len(states), len(actions)), bool)
    for column, values in zip(columns, states.T, strict=True):
        if column.derivation and column.derivation[0] in OFFERING:
            available[:, position_of(column.derivation[2], actions, "action")] = values > 0.5
    return available
