"""State columns that recall an episode's earlier rows. No row's own values enter its summaries."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes
from ..errors import DataError
from .columns import as_list, listed, numbers, pick, refuse
from .labels import codes, labels
from .state import MAX_LEVELS, StateColumn, holds_categories

SUMMARIES = ("mean", "sum", "min", "max")
RECALLING = ("lag", "steps", *SUMMARIES)
MAX_LAG, MAX_RECALLED = 200, 500
"""The earlier values of one column, which is more than a week of hours; and the columns that history adds."""
_NONE = "(none)"

FOUND = "found"
"""The kind of a column that a fit has found in the history. Only that model can compute it."""


class Found(NamedTuple):
    """What such a column holds."""

    kind: str | int
    """A patient's "own" effect, a "mean" or a "recent mean", or the value so many visits back."""
    what: str
    is_flag: bool
    key: str
    """Of the numbers behind it, so that two fits' columns are not taken for the same."""


Lags = tuple[tuple[Hashable, int | str], ...]
"""Pairs of a column and a summary, or the number of its earlier values."""


def as_lags(given: Any, changing: Sequence[Hashable]) -> Lags:
    """A number alone is that of each column in `changing`."""

    def is_count(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0

    by_column = given if isinstance(given, Mapping) else dict.fromkeys(changing, given or 0)
    pairs = [(name, one) for name, own in by_column.items() for one in as_list(own)]
    if not all(is_count(one) or (isinstance(one, str) and one in SUMMARIES) for _, one in pairs):
        raise ValueError(
            f"lags must be a number of steps, or map columns to such numbers and to {listed(SUMMARIES)}, "
            f"as in {{'dose': 2, 'clean': [1, 'mean']}}; not {given!r}."
        )
    lags = tuple(
        dict.fromkeys((name, one if isinstance(one, str) else int(one)) for name, one in pairs if one)
    )
    counts = [one for _, one in lags if isinstance(one, int)]
    remedy = "Name fewer, or sum up the past, as in {'dose': [2, 'mean']}."
    if max(counts, default=0) > MAX_LAG:
        raise ValueError(f"lags goes back {max(counts):,} steps; the limit is {MAX_LAG}. {remedy}")
    if (total := sum(counts) + len(lags) - len(counts)) > MAX_RECALLED:
        raise ValueError(f"lags would add {total:,} columns; the limit is {MAX_RECALLED}. {remedy}")
    return lags


def history_columns(
    lags: Lags,
    frame: pd.DataFrame,
    state: Sequence[StateColumn],
    actions: Sequence[Hashable],
    missing_in: Callable[[Hashable], tuple[Any, ...]],
) -> list[StateColumn]:
    """With a last one that counts the earlier rows, and so tells a real past from a stand-in."""
    known, depth = {column.name: column for column in state}, 1

    def made(source: Hashable, kind: int | str) -> Iterator[StateColumn]:
        like = known.get(source) or StateColumn(source, missing=missing_in(source))
        cells = like.cells(pick(frame, source))
        if isinstance(kind, str):
            if len(like.levels or ()) > 2:
                raise DataError(f"Column {source!r} holds categories, which have no {kind}. Use a lag.")
            yield replace(like, name=f"{source}_{kind}", levels=None, derivation=(kind, source, None))
            return
        if source not in known and (source in actions or holds_categories(cells)):
            like = replace(like, levels=(*labels(cells, MAX_LEVELS, "Merge some."), _NONE))
        for lag in range(1, kind + 1):
            yield replace(like, name=f"{source}_lag{lag}", derivation=("lag", source, lag))

    columns: dict[Hashable, StateColumn] = {}
    for source, kind in lags:
        columns |= {one.name: replace(one, fill=None, group_fills=()) for one in made(source, kind)}
        depth = max(depth, kind if isinstance(kind, int) else 1)
    steps = StateColumn("steps_before", tuple(range(depth + 1)), derivation=("steps", None, depth))
    return [*columns.values(), steps] if lags else []


def recalled(
    column: StateColumn, frame: pd.DataFrame, state: Mapping[Hashable, Array], steps: Codes
) -> tuple[Array, Array]:
    """The column's values before each row's decision, and after it, for rows in episode and time order.

    Where there is no earlier row, a state column stands in for its own past, and any other is 0 or none.
    """
    assert column.derivation is not None
    (kind, source, lag), rows = column.derivation, np.arange(len(steps))
    if kind == "steps":
        return np.minimum(steps, lag) * 1.0, np.minimum(steps + 1, lag) * 1.0
    if source in state:
        values, unknown = state[source], state[source][rows - steps] * (kind != "sum")
    else:
        cells = column.cells(pick(frame, source))
        remedy = "Later rows recall it, so only a patient's last row may go without."
        refuse(cells, cells.isna() & (np.roll(steps, -1) > 0), "the value is missing", remedy)
        values = numbers(cells) if column.levels is None else codes(cells, column.levels)
        unknown = np.full(len(rows), 0.0 if column.levels is None else column.levels.index(_NONE))
    if kind == "lag":
        after = np.where(steps + 1 >= lag, np.roll(values, lag - 1), unknown)
    else:
        running = (
            pd.Series(values).groupby(rows - steps).transform("cumsum" if kind == "mean" else f"cum{kind}")
        )
        after = running.to_numpy() / (steps + 1 if kind == "mean" else 1)
    return np.where(steps > 0, np.roll(after, 1), unknown), after


def carried(cells: pd.Series, steps: Codes) -> pd.Series:
    """With the episode's last value in each blank that has one before it."""
    rows = np.arange(len(cells))
    latest = np.maximum.accumulate(rows * (cells.notna().to_numpy() | (steps == 0)))
    return cells.iloc[latest].set_axis(cells.index)
