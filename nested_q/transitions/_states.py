"""The states and the next states of a table whose rows are in episode and time order."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._tables.availability import availability_columns
from .._tables.columns import listed, numbers, pick
from .._tables.derived import missing_indicator, read_states
from .._tables.history import RECALLING, Lags, as_lags, history_columns, recalled
from .._tables.protocol import Course
from .._tables.state import StateColumn
from .._utils.arrays import Array, Codes, Flags
from .._utils.messages import outside
from ..errors import DataError, DataWarning
from ._codes import likely_codes, refuse_codes
from ._roles import Roles, check_width


class States(NamedTuple):
    columns: tuple[StateColumn, ...]
    now: Array
    following: Array
    imputed: Codes
    lags: Lags
    unmeasured: tuple[Hashable, ...]


def _check_inputs(columns: list[StateColumn]) -> None:
    widths = {column.name: max(1, len(column.indicated)) for column in columns}
    widest = sorted((name for name in widths if widths[name] > 1), key=widths.__getitem__, reverse=True)
    remedy = f" Merge categories of {listed(widest, 3)}." if widest else ""
    check_width(sum(widths.values()), " with its history and a column for each category", remedy)


@dataclass(frozen=True)
class Reader:
    frame: pd.DataFrame
    roles: Roles
    course: Course
    terminals: Flags
    groups: Codes
    subjects: Codes
    group_labels: tuple[Any, ...]

    @property
    def _continues(self) -> Flags:
        return np.roll(self.course.steps, -1) > 0

    def _column(self, position: int) -> StateColumn:
        frame, roles, name = self.frame, self.roles, self.roles.state[position]
        also = None if roles.next_state is None else pick(frame, roles.next_state[position])[~self.terminals]
        is_scaled = name in roles.scale_within_groups
        column = StateColumn(name, missing=roles.missing_in(name), scaled_within_groups=is_scaled)
        column = column.typed(frame[name], also, name in roles.categorical)
        if column.levels is None and name not in (*roles.real, roles.time):
            parts = [column.cells(part) for part in (frame[name], also) if part is not None]
            values = np.concatenate([numbers(part) for part in parts])
            refuse_codes(pd.concat(parts).rename(name), values, likely_codes(values))
        return (
            column.imputing(frame[name], self.groups, self.subjects, self.group_labels)
            if roles.impute
            else column
        )

    def _is_unmeasured(self, blanks: Flags) -> bool:
        """Whether the blanks are all the rows of some steps, as with a covariate of a later stage."""
        blank, every = np.bincount(self.course.steps, blanks), np.bincount(self.course.steps)
        return bool(0 < blanks.mean() < 1 and ((blank == 0) | (blank == every) & (every > 1)).all())

    def _with_stand_in(self, column: StateColumn) -> StateColumn:
        """One value for all groups, which tells a stage's regression nothing."""
        return replace(
            column.imputing(self.frame[column.name], 0 * self.groups, self.subjects, ["all"]), group_fills=()
        )

    def read(self, actions: tuple[Any, ...], available: Any, needs_next_row: bool) -> States:
        frame, roles, is_later = self.frame, self.roles, self.course.steps > 0
        own = [self._column(position) for position in range(len(roles.state))]
        _check_inputs(own)
        blanks = {column.name: column.cells(frame[column.name]).isna().to_numpy() for column in own}
        unmeasured = tuple(
            name for name, blank in blanks.items() if not roles.impute and self._is_unmeasured(blank)
        )
        filling = [self._with_stand_in(one) if one.name in unmeasured else one for one in own]

        def values(columns: list[StateColumn]) -> Array:
            return read_states(columns, frame, self.groups, roles.impute == "carry", lambda _: self.course)

        now, decisions = values(filling), roles.action_names(frame)
        changes = (
            ((now != np.roll(now, 1, 0)) & is_later[:, None]).any(0) if roles.lags else [False] * len(own)
        )
        lags = as_lags(
            roles.lags, [*(c.name for c, moves in zip(own, changes, strict=True) if moves), *decisions]
        )
        derived = [
            missing_indicator(name) for name in blanks if roles.impute == "carry" and blanks[name].any()
        ]
        derived += availability_columns(available, actions)
        derived += history_columns(lags, frame, own, decisions, roles.missing_in)
        if taken := [column.name for column in derived if column.name in frame.columns]:
            raise DataError(f"The state would get a column {taken[0]!r}, which the table has. Rename that.")
        _check_inputs([*own, *derived])
        now = values([*filling, *derived]) if derived else now

        following = np.full_like(now, np.nan)
        following[self._continues] = now[is_later]
        imputed = sum((blank for name, blank in blanks.items() if name not in unmeasured), 0 * self.groups)
        if roles.next_state is not None:
            imputed += self._read_next(filling, derived, now, following, needs_next_row)
        return States((*own, *derived), now, following, imputed, lags, unmeasured)

    def _read_next(
        self,
        own: list[StateColumn],
        derived: list[StateColumn],
        now: Array,
        following: Array,
        needs_row: bool,
    ) -> Codes:
        """Writes the explicit next states into `following`, and returns how many values each lacked."""
        frame, names = self.frame, self.roles.next_state or []
        cells = {one.name: one.cells(frame[name]) for one, name in zip(own, names, strict=True)}
        blanks = np.sum([column.isna() for column in cells.values()], axis=0)
        known = ~self.terminals & (self._continues | (blanks < len(own)))
        if needs_row and (cut := known & ~self._continues).any():
            known &= self._continues
            warnings.warn(
                f"The last rows of {cut.sum():,} truncated episodes are left out: with time_unit or "
                "available, a next state needs a next row. Add that row, with a blank reward, and leave out "
                "next_state.",
                DataWarning,
                stacklevel=outside(),
            )
        for position, column in enumerate(own):
            values = column.parse(cells[column.name][known], self.groups[known])
            is_carried = cells[column.name][known].isna() & (self.roles.impute == "carry")
            following[known, position] = np.where(is_carried, now[known, position], values)
        state = dict(zip(cells, now.T, strict=False))
        for position, column in enumerate(derived, len(own)):
            assert column.derivation is not None
            kind, source, _ = column.derivation
            if kind == "missing":
                following[known, position] = cells[source][known].isna()
            elif kind in RECALLING:
                following[known, position] = recalled(column, frame, state, self.course.steps)[1][known]
                if np.isnan(following[known, position]).any():
                    raise DataError(f"Column {source!r} is blank in a row whose next state recalls it.")
        return blanks * known * bool(self.roles.impute)
