"""Survey, censoring and frequency weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._tables.columns import complete, listed, numbers, pick, refuse
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError

KINDS = ("survey", "frequency", "censoring")
_MOST_ROWS = 10**7
"""That frequency weights may stand for. They are held in memory."""

Kinds = tuple[tuple[str, Hashable], ...]


def as_kinds(given: Any, frame: pd.DataFrame) -> Kinds:
    """A column alone holds survey weights, unless it could as well hold counts."""
    if given is None:
        return ()
    if isinstance(given, Mapping):
        if strangers := [kind for kind in given if kind not in KINDS]:
            raise ValueError(f"A kind of weight is one of {listed(KINDS)}, not {strangers[0]!r}.")
        return tuple(given.items())
    if ((values := numbers(pick(frame, given))) % 1 == 0).all() and (values > 1).any():
        raise DataError(
            f"Column {given!r} holds whole numbers, which may be counts or survey weights. Give "
            f"weight={{'frequency': {given!r}}} (--weight frequency={given}) if they count patients, or "
            "else 'survey'."
        )
    return (("survey", given),)


def _values(frame: pd.DataFrame, kind: str, name: Hashable, is_later: Flags) -> Array:
    values = numbers(column := complete(pick(frame, name)))
    refuse(column, values <= 0, "the weight is {}", "Give a positive one, or remove the episode.")
    if kind != "censoring":
        remedy = f"A {kind} weight is an episode's. Only censoring weights may change from row to row."
        refuse(column, is_later & (values != np.roll(values, 1)), "the weight changes to {}", remedy)
    if kind == "frequency":
        refuse(column, values % 1 != 0, "{} is no whole number", "If it counts no patients, use 'survey'.")
    return values


def repeats(frame: pd.DataFrame, kinds: Kinds, episodes: Codes) -> tuple[Codes, Codes] | None:
    """For sorted rows: those that the frequency weights stand for, and the number of each one's copy."""
    if (name := dict(kinds).get("frequency")) is None:
        return None
    counts = _values(frame, "frequency", name, np.r_[False, episodes[1:] == episodes[:-1]])
    if counts.sum() > _MOST_ROWS:
        raise DataError(
            f"The frequency weights in {name!r} stand for {counts.sum():,.0f} rows; the limit is "
            f"{_MOST_ROWS:,}. If they count a population and not the sample, they are survey weights."
        )
    rows = np.arange(len(frame)).repeat(counts.astype(int))
    copies = np.arange(len(rows)) - rows.searchsorted(rows)
    order = np.lexsort((copies, episodes[rows]))
    return rows[order], copies[order]


def row_weights(frame: pd.DataFrame, kinds: Kinds, is_later: Flags, groups: Codes) -> Array | None:
    """They average 1 in each group, so that one which was oversampled keeps the say of its rows."""
    parts = [_values(frame, kind, name, is_later) for kind, name in kinds if kind != "frequency"]
    if not parts:
        return None
    weights = np.prod(parts, axis=0)
    return weights * np.bincount(groups)[groups] / np.bincount(groups, weights)[groups]
