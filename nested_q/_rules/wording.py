"""A leaf's conditions, in the words of the user's table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._tables.availability import OFFERING
from .._tables.history import FOUND, SUMMARIES, Found
from .._tables.protocol import Protocol
from .._tables.schema import Schema
from .._tables.state import StateColumn
from ..approximators._coding import STAGE
from .cuts import Cut
from .search import Path

_SIGNS = {"==": "=", ">": ">", "<=": "≤", "!=": "≠"}
_SUMMARIES = dict(zip(SUMMARIES, ("mean", "sum", "minimum", "maximum"), strict=True))


def action_text(label: Any, schema: Schema, space: str = " ") -> str:
    if not isinstance(label, tuple):
        return str(label)
    return ", ".join(
        f"{column.name}{space}{level}" for column, level in zip(schema.action_columns, label, strict=True)
    )


def _text(value: Any) -> str:
    """A number with just the digits that it takes to type it."""
    return np.format_float_positional(value + 0.0, trim="-") if isinstance(value, float) else str(value)


def _found(column: StateColumn) -> Found | None:
    return Found(*column.derivation[2]) if column.derivation and column.derivation[0] == FOUND else None


def _of_shares(found: Found, cuts: Sequence[Cut]) -> str:
    """As in "clean in at most 50% of earlier visits"."""
    low, high = ([cut.value for cut in cuts if cut.comparison == kind] for kind in (">", "<="))
    ends = [("over", max(low))] if low else []
    ends += [("at most", min(high))] if high else []
    bounds = " and ".join(f"{words} {100 * value:.10g}%" for words, value in ends)
    return f"{found.what} in {bounds} of {'earlier' if found.kind == 'mean' else 'recent'} visits"


def _subject(column: StateColumn, schema: Schema) -> str:
    kind, source, lag = column.derivation or (None, None, None)
    if found := _found(column):
        what = f"({found.what})" if found.is_flag and " is " in found.what else found.what
        if isinstance(found.kind, int):
            return (
                f"{what} at the previous visit" if found.kind == 1 else f"{what} {found.kind} visits earlier"
            )
        return f"the patient's own {what}" if found.kind == "own" else f"the {found.kind} of {what} so far"
    if kind == "lag":
        return f"{source} at the previous visit" if lag == 1 else f"{source} {lag} visits earlier"
    if kind == "steps":
        return "the number of earlier visits"
    if kind in _SUMMARIES:
        levels = next((one.levels for one in schema.columns if one.name == source), None)
        summed = f"({source} is {levels[-1]})" if levels else source
        return f"the {_SUMMARIES[kind]} of {summed} over earlier visits"
    return str(column.name)


def _of_numbers(subject: str, cuts: Sequence[Cut]) -> str:
    for cut in cuts:
        if cut.only is not None:
            return f"{subject} = {_text(cut.only)}"
    values = {kind: sorted(cut.value for cut in cuts if cut.comparison == kind) for kind in _SIGNS}
    values |= {">": values[">"][-1:], "<=": values["<="][:1]}
    low, high = max(values[">"], default=-np.inf), min(values["<="], default=np.inf)
    signs = _SIGNS | ({"<=": "<"} if high in values["!="] else {})
    values["!="] = [value for value in values["!="] if low < value < high]
    return " and ".join(
        f"{subject} {signs[kind]} {_text(value)}"
        for kind in (["=="] if values["=="] else values)
        for value in values[kind]
    )


def _visit_times(protocol: Protocol, visits: int) -> list[Any]:
    """Of the first visits, as the time column holds them. Empty unless all patients have the same."""
    is_own_clock = protocol.time_kind in (None, "numbers") and not protocol.from_entry
    if not (times := list(protocol.visit_times)) or not is_own_clock or protocol.window or protocol.drifts:
        return []
    if protocol.spacing:
        times += [times[-1] + protocol.spacing * more for more in range(1, visits - len(times) + 1)]
    # Without the error of single precision, which the schedule allows for.
    times = [float(f"{one:.6g}") if isinstance(one, float) and one % 1 else one for one in times]
    return times if len(times) >= visits else []


def _of_visits(cuts: Sequence[Cut], schema: Schema) -> str:
    """By the time column where each visit has one time, and else by number."""
    last = int(max(cut.value for cut in cuts))
    times = _visit_times(schema.protocol, last)
    subject, labels = (
        (schema.protocol.time, times) if times else ("the visit number", list(range(1, last + 1)))
    )
    visits = np.arange(1.0, last + 2)
    own = visits[np.all([cut._replace(column=0).holds(visits[:, None]) for cut in cuts], axis=0)].astype(int)
    if len(own) == 1 and own[0] <= last:
        return f"{subject} = {_text(labels[own[0] - 1])}"
    bounds = [
        (">", own[0] - 1),
        ("≤", own[-1]),
        *(("≠", gap) for gap in range(own[0], own[-1]) if gap not in own),
    ]
    return " and ".join(f"{subject} {sign} {_text(labels[at - 1])}" for sign, at in bounds if 1 <= at <= last)


def _of_start(visits: int, holds: bool) -> str:
    which = "the first visit" if visits == 1 else f"among the first {visits} visits"
    return f"this is {which}" if holds else f"this is not {which}"


def _of_categories(column: StateColumn, cuts: Sequence[Cut], schema: Schema) -> str:
    levels, (kind, source, argument) = column.levels or (), column.derivation or (None, None, None)
    codes = np.array(column.order or range(len(levels)))
    is_in = np.all([cut._replace(column=0).holds(codes[:, None]) for cut in cuts], axis=0)
    if kind == "missing":
        return f"{source} is {'missing' if is_in[1] else 'recorded'}"
    if kind in OFFERING:
        action, name = action_text(argument, schema), schema.action_columns[0].name
        action = action if name is None or isinstance(argument, tuple) else f"{name} {action}"
        return f"{action} is {'available' if is_in[1] else 'not available'}"
    subject, names = _subject(column, schema), np.array([_text(levels[code]) for code in codes], object)
    is_negated = is_in.sum() > np.sum(~is_in) + 1 and not column.order
    # The last level of these stands for all that the others leave open, so it is never named.
    if kind == "steps" or (kind == "lag" and source not in schema.names):
        is_early = codes == (0 if kind == "steps" else codes[-1])
        if np.array_equal(is_in, is_early) or np.array_equal(is_in, ~is_early):
            return _of_start(1 if kind == "steps" else argument or 1, is_in[is_early][0])
        is_negated = is_in[-1]
    if is_negated:
        return f"{subject} is {'not' if np.sum(~is_in) == 1 else 'neither'} {' nor '.join(names[~is_in])}"
    if column.order and is_in.sum() > 2:
        return f"{subject} is {names[is_in][0]} to {names[is_in][-1]}"
    return f"{subject} is {' or '.join(names[is_in])}"


def condition(path: Path, schema: Schema) -> str:
    def clause(position: int) -> str:
        column, cuts = schema.columns[position], [cut for cut in path if cut.column == position]
        if column.name == STAGE:
            return _of_visits(cuts, schema)
        is_bounded = all(cut.comparison in (">", "<=") for cut in cuts)
        if (found := _found(column)) and found.is_flag and isinstance(found.kind, str) and is_bounded:
            return _of_shares(found, cuts)
        if column.levels is None:
            return _of_numbers(_subject(column, schema), cuts)
        return _of_categories(column, cuts, schema)

    return " and ".join(map(clause, dict.fromkeys(cut.column for cut in path))) or "always"
