"""Which actions are forbidden in which states. The rules are data, so a model file can hold them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._tables.availability import is_available
from .._tables.columns import listed, plain
from .._tables.labels import find
from .._tables.schema import Schema
from .._tables.spelling import as_number, same_number
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError

Rules = Sequence[tuple[Any, ...]]
"""Each is (action, condition, ...), and a condition is (column, comparison, value)."""

COMPARISONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_EXAMPLE = "[('raise', ('dose_mg', '>=', 120))]"


class _Condition(NamedTuple):
    position: int
    """Among the state's columns; the group's come after them."""
    compare: Callable[[Any, Any], Any]
    value: float

    def holds(self, values: Array | Codes) -> Flags:
        """A value that rounding has moved off the threshold is on it."""
        return self.compare(np.where(same_number(values, self.value), self.value, values), self.value)


def _code(label: Any, known: Sequence[Any], what: str, whose: str) -> int:
    if (code := find(plain(label), known)) is None:
        raise ValueError(f"{whose} names {label!r}, which is not {what}. Use one of {listed(known)}.")
    return code


def _condition(condition: Any, schema: Schema, whose: str) -> _Condition:
    if not isinstance(condition, list | tuple) or len(condition) != 3:
        raise ValueError(f"A condition of {whose} is (column, comparison, value), not {condition!r}.")
    name, comparison, value = condition
    position = _code(name, [own for own, _ in schema.levels], "a state column or a group column", whose)
    if (known := schema.levels[position][1]) is not None:
        _code(comparison, ("==", "!="), f"a comparison for the categories of {name!r}", whose)
        value = _code(value, known, f"a label of {name!r}", whose)
    elif isinstance(value, str) and comparison in ("==", "!=") and pd.notna(as_number(value)):
        value = as_number(value)  # As a table that holds its numbers as text spells it.
    elif not isinstance(value, Real) or np.isnan(float(value)):
        raise ValueError(f"{whose} compares the numbers of {name!r} with {value!r}. Give a number.")
    _code(comparison, list(COMPARISONS), "a comparison", whose)
    return _Condition(position, COMPARISONS[comparison], float(value))


class Conditions:
    """Rules in a schema's codes. `whose` names their owner in an error."""

    def __init__(self, rules: Rules, schema: Schema, whose: str) -> None:
        if not isinstance(rules, list | tuple) or not all(isinstance(r, list | tuple) and r for r in rules):
            raise ValueError(f"{whose} must list rules such as {_EXAMPLE}, not {rules!r}.")
        self._levels = schema.grouping.levels
        self._rules = [
            (
                _code(action, schema.actions, "an action", whose),
                [_condition(c, schema, whose) for c in conditions],
            )
            for action, *conditions in rules
        ]

    def __call__(self, states: Array, groups: Codes) -> list[tuple[int, Any]]:
        """Each rule's action, and where all its conditions hold."""
        columns = [*states.T, *self._levels[groups].T]
        return [
            (
                action,
                np.all([condition.holds(columns[condition.position]) for condition in conditions], axis=0),
            )
            for action, conditions in self._rules
        ]


class Mask:
    def __init__(self, rules: Rules | None, schema: Schema) -> None:
        self._schema, self._forbidden = schema, Conditions(() if rules is None else rules, schema, "forbid")

    def available(self, states: Array) -> Flags:
        return is_available(self._schema.columns, self._schema.actions, states)

    def __call__(self, states: Array, groups: Codes) -> Flags:
        """(state, action): True where the action is available, and no rule has all its conditions met."""
        allowed = self.available(states)
        for action, is_met in self._forbidden(states, groups):
            allowed[:, action] &= ~is_met
        return allowed


def require_an_action(allowed: Flags, index: pd.Index, where: str = "row") -> None:
    stuck = np.flatnonzero(~allowed.any(1))
    if len(stuck):
        raise DataError(
            f"No action is left at {where} {plain(index[stuck[0]])!r} ({len(stuck)} in all): each is "
            "forbidden, is not available or has no data behind it. Allow at least one."
        )
