"""Actions: the labels of one column, or the combinations seen in several."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes
from ..errors import DataError
from .columns import complete, listed, plain, refuse
from .labels import codes, find, label_array, labels, sort_key

MAX_ACTIONS = 50


@dataclass(frozen=True)
class ActionColumn:
    name: Hashable
    order: tuple[Any, ...] | None = None
    """Of a categorical: its categories if they are ordered, and none if not."""

    @classmethod
    def learn(cls, column: pd.Series) -> ActionColumn:
        if not isinstance(column.dtype, pd.CategoricalDtype):
            return cls(column.name)
        return cls(column.name, tuple(map(plain, column.cat.categories)) if column.cat.ordered else ())

    def factor(self, of_actions: Sequence[Any]) -> tuple[Codes, Array | None]:
        """From each action's label in this column: its level's code, and the levels' positions if any."""
        levels, positions = sorted(set(of_actions), key=sort_key), None
        if self.order is None and all(type(level) in (int, float) for level in levels):
            positions = np.array(levels, dtype=float)
        elif self.order and set(levels) <= set(self.order):
            positions = np.array([self.order.index(level) for level in levels], dtype=float)
        return np.array([levels.index(label) for label in of_actions], dtype=np.int64), positions


def with_declared(logged: Sequence[Any], coded: pd.Series, declared: Any) -> tuple[tuple[Any, ...], Codes]:
    """The declared labels, sorted, and each row's code among them. `coded` has those among `logged`."""
    known = sorted({plain(tuple(one) if isinstance(one, list) else one) for one in declared}, key=sort_key)
    if isinstance(declared, str) or not 0 < len(known) == len(declared) <= MAX_ACTIONS:
        raise DataError(f"actions must list up to {MAX_ACTIONS} labels, each once; not {declared!r}.")
    found = np.array([find(label, known) for label in logged], dtype=float)[coded]
    taken = pd.Series(label_array(logged)[coded], coded.index, name=coded.name)
    refuse(taken, np.isnan(found), "{} is not among the declared actions", f"Use one of {listed(known)}.")
    return tuple(known), found.astype(np.int64)


def learn_actions(columns: Sequence[pd.Series]) -> tuple[tuple[Any, ...], Codes]:
    """The sorted labels, which are tuples if there are several columns, and each row's code."""
    levels = [labels(complete(column), MAX_ACTIONS, "Bin it into a few actions.") for column in columns]
    coded = [codes(column, known).astype(np.int64) for column, known in zip(columns, levels, strict=True)]
    if len(columns) == 1:
        return levels[0], coded[0]
    seen, of_row = np.unique(np.column_stack(coded), axis=0, return_inverse=True)
    if len(seen) > MAX_ACTIONS:
        raise DataError(
            f"Columns {listed(column.name for column in columns)} occur in {len(seen)} combinations; "
            f"the limit is {MAX_ACTIONS}. Bin them into fewer levels."
        )
    combinations = (tuple(known[code] for known, code in zip(levels, row, strict=True)) for row in seen)
    return tuple(combinations), of_row.ravel()
