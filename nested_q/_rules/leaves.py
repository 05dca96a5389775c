"""The leaves of all groups' trees: what they choose, and how they read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._fqi.qfunction import QFunction
from .._tables.labels import as_text
from .._tables.schema import Schema
from .._tables.state import StateColumn
from .._utils.arrays import Array, Codes, Flags
from .._utils.messages import with_interval
from ..errors import DataError
from .search import Cut, Path

_SIGNS = {"==": "=", ">": ">", "<=": "≤", "!=": "≠"}
_NOTABLE = 0.05
"""The share of a leaf's decisions that, if they are overruled, is worth a sentence. Set by hand."""


class Leaf(NamedTuple):
    """In the model's codes. docs/analysis.md describes the figures."""

    group: int
    stage: int
    """0 without a horizon."""
    path: Path
    action: int
    share: float = 0.0
    patients: float = 0.0
    followed: float = 0.0
    usual: int = 0
    usual_share: float = 0.0
    overruled: float = 0.0
    contrast: tuple[float, ...] = ()
    """Its draws."""

    @classmethod
    def from_plain(cls, fields: Sequence[Any]) -> Leaf:
        leaf = cls(*fields)
        return leaf._replace(path=tuple(Cut(*cut) for cut in leaf.path))

    def holds(self, states: Array) -> Flags:
        in_stage = states[:, -1] == self.stage if self.stage else np.ones(len(states), bool)
        return np.all([in_stage, *(cut.holds(states) for cut in self.path)], axis=0)


def fallbacks(q: QFunction, states: Array, groups: Codes, allowed: Flags) -> Codes:
    """Usual care's likeliest among the allowed actions."""
    return np.where(allowed, q.usual_care(states, groups).propensities, -1).argmax(1)


def narrow(leaves: Sequence[Leaf], q: QFunction, states: Array, groups: Codes, allowed: Flags) -> Flags:
    """(state, action): the leaf's action alone, or where that is not allowed, the fallback."""
    chosen, present = np.full(len(states), -1), set(np.unique(groups).tolist())
    for leaf in (leaf for leaf in leaves if leaf.group in present):
        chosen[(groups == leaf.group) & leaf.holds(states)] = leaf.action
    if (chosen < 0).any():
        label = q.grouping.labels[groups[chosen.argmin()]]
        raise DataError(
            f"The rule has no tree for group {label!r}, which was not logged. Use rule_depth=None."
        )
    if (is_out := ~allowed[np.arange(len(states)), chosen]).any():
        chosen[is_out] = fallbacks(q, states[is_out], groups[is_out], allowed[is_out])
    return allowed & (chosen[:, None] == np.arange(allowed.shape[1]))


def _clause(column: StateColumn, cuts: Sequence[Cut]) -> str:
    if column.levels is None:
        values = {kind: sorted(cut.value for cut in cuts if cut.comparison == kind) for kind in _SIGNS}
        values |= {">": values[">"][-1:], "<=": values["<="][:1]}
        low, high = max(values[">"], default=-np.inf), min(values["<="], default=np.inf)
        signs = _SIGNS | ({"<=": "<"} if high in values["!="] else {})
        values["!="] = [value for value in values["!="] if low < value < high]
        return " and ".join(
            f"{column.name} {signs[kind]} {value:z.10g}"
            for kind in (["=="] if values["=="] else values)
            for value in values[kind]
        )
    codes = np.arange(len(column.levels), dtype=float)
    is_in = np.all([cut._replace(column=0).holds(codes[:, None]) for cut in cuts], axis=0)
    names = np.array([str(level) for level in column.levels], object)
    if is_in.sum() <= np.sum(~is_in) + 1:
        return f"{column.name} is {' or '.join(names[is_in])}"
    return f"{column.name} is not {' or '.join(names[~is_in])}"


def condition(path: Path, schema: Schema) -> str:
    by_column = {cut.column: [one for one in path if one.column == cut.column] for cut in path}
    return " and ".join(_clause(schema.columns[at], cuts) for at, cuts in by_column.items()) or "always"


def action_text(label: Any, schema: Schema, space: str = " ") -> str:
    if not isinstance(label, tuple):
        return str(label)
    return ", ".join(
        f"{column.name}{space}{level}" for column, level in zip(schema.action_columns, label, strict=True)
    )


def table(leaves: Sequence[Leaf], schema: Schema, level: float) -> pd.DataFrame:
    lines = []
    for leaf in leaves:
        lower, upper = np.quantile(leaf.contrast, [(1 - level) / 2, (1 + level) / 2], method="weibull")
        lines.append(
            leaf._asdict()
            | {"group": schema.groups[leaf.group], "path": condition(leaf.path, schema)}
            | {"action": schema.actions[leaf.action], "usual": schema.actions[leaf.usual]}
            | {"contrast": np.mean(leaf.contrast), "lower": lower, "upper": upper}
        )
    found = pd.DataFrame(lines).rename(columns={"path": "condition"})
    return found if schema.has_stages else found.drop(columns="stage")


def heading(line: Any) -> str:
    """Of a line of `table`."""
    return as_text(line.group) + (f", stage {line.stage}" if hasattr(line, "stage") else "")


def words(leaves: Sequence[Leaf], schema: Schema) -> str:
    parts: dict[str, list[str]] = {}
    for line in table(leaves, schema, 0.9).itertuples():
        when = "Always" if line.condition == "always" else f"If {line.condition}"
        parts.setdefault(heading(line), []).append(
            f"  {when}: {action_text(line.action, schema)}\n"
            f"      {line.share:.0%} of decisions; done in {line.followed:.0%} of them; "
            f"contrast {with_interval(line.contrast, line.lower, line.upper)}"
            + f"; not allowed in {line.overruled:.0%}"
            * (line.overruled > _NOTABLE)
        )
    return "\n".join(
        [
            *("\n".join([f"Rule for {name}", *lines]) for name, lines in parts.items()),
            "Where an action is not allowed, usual care's likeliest allowed one takes its place.",
            "A contrast is the model's Q of the rule less that of what was done, with a 90% interval.",
        ]
    )
