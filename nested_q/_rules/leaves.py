"""The leaves of all groups' trees: what they choose, and how they read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._fqi.qfunction import QFunction
from .._tables.history import FOUND, SUMMARIES
from .._tables.labels import as_text
from .._tables.outcome import Outcome
from .._tables.schema import Schema
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError
from .cuts import Cut
from .search import Path
from .wording import action_text, condition

_NOTABLE = 0.05
"""The share of a leaf's decisions that, if they are overruled, is worth a sentence. Set by hand."""


class Leaf(NamedTuple):
    """In the model's codes. docs/analysis.md describes the figures."""

    group: int
    stage: int
    """0 without a horizon."""
    path: Path
    action: int
    share: float = 1.0
    patients: float = 1.0
    followed: float = np.nan
    usual: int | None = None
    usual_share: float = np.nan
    overruled: float = np.nan
    contrast: tuple[float, ...] = (np.nan,)
    """Its draws. The defaults are for a stage of fewer than five subjects."""
    pooled: bool = False
    """Whether the figures are from all groups' rows, because its own group has fewer than five subjects."""
    is_held_out: bool = False
    """Whether the contrast is from rows that did not choose the leaf, and against the `alternative`."""
    alternative: int | None = None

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


def table(leaves: Sequence[Leaf], schema: Schema, level: float) -> pd.DataFrame:
    lines = []
    for leaf in leaves:
        lower, upper = np.quantile(leaf.contrast, [(1 - level) / 2, (1 + level) / 2], method="weibull")
        lines.append(
            leaf._asdict()
            | {"group": schema.groups[leaf.group], "path": condition(leaf.path, schema)}
            | {"action": schema.actions[leaf.action]}
            | {"usual": None if leaf.usual is None else schema.actions[leaf.usual]}
            | {"alternative": None if leaf.alternative is None else schema.actions[leaf.alternative]}
            | {"contrast": np.mean(leaf.contrast), "lower": lower, "upper": upper}
        )
    found = pd.DataFrame(lines).rename(columns={"path": "condition"})
    found["pooled"], found["alternative"] = (
        found.pop("pooled"),
        pd.Series([one["alternative"] for one in lines], dtype=object),
    )
    if not found.pop("is_held_out").any():
        del found["alternative"]
    return found if found["stage"].any() else found.drop(columns="stage")


def heading(line: Any) -> str:
    """Of a line of `table`."""
    return as_text(line.group) + (f", stage {line.stage}" if hasattr(line, "stage") else "")


def effect_text(line: Any, schema: Schema, outcome: Outcome) -> str:
    """Of a line of `table`."""
    if np.isnan(line.contrast):
        return "too few held-out rows for an effect"
    difference = outcome.difference(line.contrast, line.lower, line.upper)
    return (
        f"{difference} against {schema.action_name(line.alternative)}"
        if hasattr(line, "alternative")
        else f"contrast {difference}"
    )


def _figures(line: Any, schema: Schema, outcome: Outcome) -> str:
    if np.isnan(line.followed):
        return "fewer than five patients, so no figures are kept"
    figures = [
        f"{line.share:.0%} of decisions" + (" in all groups" if line.pooled else ""),
        f"done in {line.followed:.0%} of them",
        effect_text(line, schema, outcome),
    ]
    if line.overruled > _NOTABLE:
        figures.append(f"not allowed in {line.overruled:.0%}")
    return "; ".join(figures)


def words(leaves: Sequence[Leaf], schema: Schema, gamma: float) -> str:
    parts, outcome = dict[str, list[str]](), schema.protocol.outcome(gamma)
    for line in table(leaves, schema, 0.9).itertuples():
        when = "Always" if line.condition == "always" else f"If {line.condition}"
        parts.setdefault(heading(line), []).append(
            f"  {when}: {action_text(line.action, schema)}\n      {_figures(line, schema, outcome)}"
        )
    source = (
        "from rows that did not choose the line"
        if leaves[0].is_held_out
        else "by the model, against what was done"
    )
    notes = [
        "Where an action is not allowed, the allowed one that the log makes likeliest takes its place.",
        f"An effect is one decision's on the {outcome.name}, {source}, with a 90% interval.",
    ]
    used = [schema.columns[cut.column].derivation for leaf in leaves for cut in leaf.path]
    if any(made and made[0] in ("lag", *SUMMARIES) for made in used):
        notes.append(
            "Before the first visit, a state column has its first value. A sum, or any other number, is 0."
        )
    if any(made and made[0] == FOUND for made in used):
        notes.append(
            "A mean or a share counts one further visit that is typical of the group. Among recent visits, "
            "each counts 0.7 times as much as the next. A patient's own effects start at 0. The model's "
            "`recall` computes them all."
        )
    return "\n".join([*("\n".join([f"Rule for {name}", *lines]) for name, lines in parts.items()), *notes])
