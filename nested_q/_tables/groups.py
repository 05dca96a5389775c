"""Groups: the levels of one column, or combinations of the levels of several."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from .._utils.arrays import Codes
from ..errors import DataError
from .columns import complete, listed, pick, plain, refuse
from .frames import as_pandas, has_index, positions
from .labels import codes, find, is_one_label, label_array, labels, one_each, sort_key

MAX_GROUPS = 200
MAX_COMBINATIONS = 2000
_IF_NEW = "If it is a new level, predict with new_groups=True (--new-groups)."


@dataclass(frozen=True)
class GroupColumn:
    name: Hashable
    """None where the data have no groups."""
    levels: tuple[Any, ...]
    """Sorted, but with the background first."""
    has_background: bool = True
    """If not, the levels are exchangeable."""

    @classmethod
    def of(cls, name: Hashable, levels: Sequence[Any], background: Any) -> GroupColumn:
        """An only level is the background, since nothing could tell its function from the shared one."""
        if background is None:
            return cls(name, tuple(levels), len(levels) == 1)
        if (first := find(plain(background), levels)) is None:
            raise DataError(
                f"No row of column {name!r} has the background label {background!r}. "
                f"Set background to one of {listed(levels)}."
            )
        return cls(name, (levels[first], *levels[:first], *levels[first + 1 :]))

    def level(self, given: Any, may_be_new: bool) -> Any:
        """The level that is meant. None stands for a typical one."""
        if given is None and not self.has_background:
            return None
        if (position := find(plain(given), self.levels)) is not None:
            return self.levels[position]
        if pd.isna(given):
            raise DataError(f"The level of {self.name!r} is missing. Use one of {listed(self.levels)}.")
        if may_be_new:
            return plain(given)
        raise DataError(f"There is no group {given!r}. Use one of {listed(self.levels)}. {_IF_NEW}")

    def read(self, cells: pd.Series, may_be_new: bool) -> tuple[list[Any], Codes]:
        """The levels that the cells hold, and each cell's position among them."""
        of_row, values = pd.factorize(complete(cells, "Fill it in."))
        if not may_be_new:
            is_unknown = np.array([find(plain(value), self.levels) is None for value in values], dtype=bool)
            refuse(cells, is_unknown[of_row], "{} is unknown", f"Use one of {listed(self.levels)}. {_IF_NEW}")
        return [self.level(value, may_be_new) for value in values], of_row


@dataclass(frozen=True)
class Grouping:
    columns: tuple[GroupColumn, ...] = (GroupColumn(None, ("all",)),)
    labels: tuple[Any, ...] = ("all",)
    """Of the groups, in the order of their levels; tuples if there are several columns."""

    @property
    def names(self) -> list[Hashable]:
        return [column.name for column in self.columns if column.name is not None]

    def parts(self, label: Any) -> tuple[Any, ...]:
        return label if len(self.columns) > 1 else (label,)

    def label(self, parts: Sequence[Any]) -> Any:
        return tuple(parts) if len(self.columns) > 1 else parts[0]

    @cached_property
    def levels(self) -> Codes:
        """(group, column) codes; −1 for a level that is new, or a typical one."""
        known = [{level: code for code, level in enumerate(column.levels)} for column in self.columns]
        parts = (zip(known, self.parts(label), strict=True) for label in self.labels)
        return np.array([[own.get(part, -1) for own, part in row] for row in parts], dtype=np.int64)

    @property
    def background(self) -> Any:
        """The label of each column's background, or of its typical level. It need not be among `labels`."""
        return self.label([column.levels[0] if column.has_background else None for column in self.columns])

    def describe(self, column: int, level: int) -> Any:
        """A level's label, which names its column if there are several."""
        own = self.columns[column]
        return f"{own.name}={own.levels[level]}" if len(self.columns) > 1 else own.levels[level]

    def index(self, groups: Codes | slice = slice(None)) -> pd.Index:
        """For a table with one line per group."""
        own = label_array(self.labels)[groups].tolist()
        if len(self.columns) > 1:
            return pd.MultiIndex.from_tuples(own, names=self.names)
        return pd.Index(own, name="group")

    def decode(self, groups: Codes, index: pd.Index) -> pd.DataFrame:
        """The table's own group columns."""
        own = zip(self.columns, self.levels.T, strict=True)
        return pd.DataFrame({c.name: label_array(c.levels)[levels[groups]] for c, levels in own}, index)

    def without_backgrounds(self) -> Grouping:
        """The same groups under the same codes, with levels that no longer tell which was the background."""
        columns = (GroupColumn.of(c.name, sorted(c.levels, key=sort_key), None) for c in self.columns)
        return replace(self, columns=tuple(columns))

    def subset(self, groups: Codes) -> Grouping:
        """These groups alone. Where a background is left out, the next level takes its place."""
        columns = []
        for column, present in zip(self.columns, self.levels[groups].T, strict=True):
            levels = [column.levels[level] for level in np.unique(present)]
            columns.append(GroupColumn.of(column.name, levels, levels[0] if column.has_background else None))
        return Grouping(tuple(columns), tuple(self.labels[group] for group in groups))

    def including(self, wanted: Sequence[Any]) -> tuple[Grouping, Codes]:
        """With those of the labels that it lacks at the end, and the codes of all."""
        code_of = {label: code for code, label in enumerate(dict.fromkeys([*self.labels, *wanted]))}
        extended = self if len(code_of) == len(self.labels) else replace(self, labels=tuple(code_of))
        return extended, np.array([code_of[label] for label in wanted], dtype=np.int64)

    def read(self, group: Any, frame: pd.DataFrame, may_be_new: bool = False) -> tuple[Grouping, Codes]:
        """`including` one label, one label per row, or (for None) those in the frame's own group columns."""
        if isinstance(group, Mapping):
            if set(group) != set(self.names):
                raise DataError(
                    f"group names {listed(group)}, but the group columns are {listed(self.names)}."
                )
            is_one = not any(map(is_list_like, group.values()))
            group = self.label([group[name] for name in self.names]) if is_one else _frame(group)
        if group is None and self.names and all(name in frame.columns for name in self.names):
            cells = [pick(frame, name) for name in self.names]
        elif group is None and len(self.labels) > 1:
            raise DataError(f"Say which group the states belong to: group= one of {listed(self.labels)}.")
        elif group is None or is_one_label(group, self.labels):
            extended, code = self.including(
                [self.labels[0] if group is None else self.one(group, may_be_new)]
            )
            return extended, code.repeat(len(frame))
        else:
            cells = self._by_column(as_pandas(group), frame.index)
        levels, coded = zip(
            *(c.read(own, may_be_new) for c, own in zip(self.columns, cells, strict=True)), strict=True
        )
        found, of_row = _combinations(levels, coded)
        extended, groups = self.including([self.label(parts) for parts in found])
        return extended, groups[of_row]

    def one(self, given: Any, may_be_new: bool = False) -> Any:
        """The label that is meant."""
        self._require_all_parts(given)
        parts = zip(self.columns, self.parts(given), strict=True)
        return self.label([column.level(part, may_be_new) for column, part in parts])

    def _require_all_parts(self, given: Any) -> None:
        if len(self.columns) > 1 and not (isinstance(given, tuple) and len(given) == len(self.columns)):
            raise DataError(
                f"A group is a tuple with a level of each of {listed(self.names)}, such as "
                f"{self.labels[0]!r}; got {plain(given)!r}."
            )
        if len(self.columns) == 1 and is_list_like(given):
            raise DataError(f"A group is one level, such as {self.labels[0]!r}; got {plain(given)!r}.")

    def _by_column(self, given: Any, index: pd.Index) -> list[pd.Series]:
        """Of one label per row. A frame's columns are matched by name if it has them all."""
        if isinstance(given, pd.DataFrame) and self.names and set(self.names) <= set(given.columns):
            given = given[self.names]
        each = one_each(given, index, "group")
        for label in each.drop_duplicates():
            self._require_all_parts(label)
        if len(self.columns) == 1:
            return [each]
        return [
            pd.Series([label[position] for label in each], index, dtype=object, name=name)
            for position, name in enumerate(self.names)
        ]


def _frame(columns: Mapping[Any, Any]) -> pd.DataFrame:
    """Matched by position, unless a column brings an index."""
    frame = pd.DataFrame(columns)
    return frame if any(map(has_index, columns.values())) else frame.set_axis(positions(len(frame)))


def _combinations(levels: Sequence[Sequence[Any]], coded: Sequence[Codes]) -> tuple[list[Any], Codes]:
    """Those that occur, in the order of the levels, and each row's position among them."""
    of_row = np.zeros(len(coded[0]), dtype=np.int64)
    for known, column in zip(levels, coded, strict=True):
        of_row = pd.factorize(of_row * len(known) + column, sort=True)[0]
    rows = np.empty(of_row.max(initial=-1) + 1, dtype=np.int64)
    rows[of_row] = np.arange(len(of_row))
    return [[known[column[row]] for known, column in zip(levels, coded, strict=True)] for row in rows], of_row


def _backgrounds(given: Any, levels: Mapping[Hashable, Sequence[Any]]) -> list[Any]:
    """For each column; None where it has none."""
    if isinstance(given, Mapping):
        if strangers := [name for name in given if name not in levels]:
            raise DataError(f"background names {strangers[0]!r}, but the group columns are {listed(levels)}.")
        return [given.get(name) for name in levels]
    if is_list_like(given):
        if len(given) != len(levels):
            raise DataError(
                f"background lists {len(given)} labels for the group columns {listed(levels)}. "
                "Give one for each, with None where there is none."
            )
        return list(given)
    if given is None or len(levels) == 1:
        return [given] * len(levels)
    owners = [name for name, known in levels.items() if find(plain(given), known) is not None]
    if not owners:
        raise DataError(
            f"No row of the columns {listed(levels)} has the background label {given!r}. Set background to "
            f"one of their levels, such as { ({name: known[0] for name, known in levels.items()})!r}."
        )
    return [given if name == owners[0] else None for name in levels]


def learn_groups(cells: Sequence[pd.Series], background: Any) -> tuple[Grouping, Codes]:
    """From one or more columns, with each row's code."""
    levels = {own.name: labels(complete(own), MAX_GROUPS, "Merge the small groups.") for own in cells}
    columns = tuple(map(GroupColumn.of, levels, levels.values(), _backgrounds(background, levels)))
    coded = [codes(own, column.levels).astype(np.int64) for own, column in zip(cells, columns, strict=True)]
    found, of_row = _combinations([column.levels for column in columns], coded)
    if len(found) > MAX_COMBINATIONS:
        raise DataError(
            f"Columns {listed(levels)} occur in {len(found):,} combinations; the limit is "
            f"{MAX_COMBINATIONS:,}. Merge the small groups."
        )
    return Grouping(columns, tuple(map(Grouping(columns).label, found))), of_row
