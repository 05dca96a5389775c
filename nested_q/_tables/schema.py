"""What a model must remember of its table: column names, labels and scales."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes
from ..approximators._coding import STAGE
from ..errors import DataError
from .actions import ActionColumn
from .columns import LARGEST, listed
from .derived import read_states
from .frames import as_pandas, positions
from .groups import Grouping
from .labels import are_combinations, as_text, label_array
from .protocol import Protocol
from .state import StateColumn
from .visits import History


@dataclass(frozen=True)
class Schema:
    columns: tuple[StateColumn, ...]
    actions: tuple[Any, ...]
    grouping: Grouping
    action_columns: tuple[ActionColumn, ...] = (ActionColumn(None),)
    protocol: Protocol = field(default=Protocol(), compare=False)

    @property
    def groups(self) -> tuple[Any, ...]:
        return self.grouping.labels

    def action_factors(self) -> list[tuple[Codes, Array | None]]:
        """For each action column: each action's level, and each level's position if they have an order.

        A number's position is its value, and an ordered category's its rank.
        """
        parts = zip(*self.actions, strict=True) if are_combinations(self.actions) else [self.actions]
        return [column.factor(own) for column, own in zip(self.action_columns, parts, strict=True)]

    @property
    def names(self) -> list[Hashable]:
        return [column.name for column in self.columns]

    @property
    def input_columns(self) -> list[StateColumn]:
        """The column behind each input: a category's is there once for each indicator."""
        return [column for column in self.columns for _ in column.indicated or range(1)]

    @property
    def has_stages(self) -> bool:
        """Whether the last column is the stage, which a fit or an evaluation with a horizon adds."""
        return self.columns[-1].name == STAGE

    @property
    def own_columns(self) -> list[StateColumn]:
        """Those that the user named as the state."""
        return [column for column in self.columns if column.derivation is None and column.name != STAGE]

    @property
    def sources(self) -> list[Hashable]:
        """The table's columns that the state is read or derived from."""
        derived = (column.derivation[1] for column in self.columns if column.derivation)
        return [
            name
            for name in dict.fromkeys([*(c.name for c in self.own_columns), *derived])
            if name is not None
        ]

    @property
    def levels(self) -> list[tuple[Hashable, tuple[Any, ...] | None]]:
        """The name and the levels, if any, of each state column and then of each group column."""
        of_groups = [(c.name, c.levels) for c in self.grouping.columns if c.name is not None]
        return [*((c.name, c.levels) for c in self.columns), *of_groups]

    @property
    def text_columns(self) -> list[Hashable]:
        """Columns whose labels are text, even where a new file holds only ones that look like numbers."""
        recalled = [
            (c.derivation[1], c.levels) for c in self.columns if c.derivation and c.derivation[0] == "lag"
        ]
        every = [*self.levels, *recalled]
        return [name for name, known in every if known and all(isinstance(one, str) for one in known)]

    def is_parsed(self, states: Any) -> bool:
        """Whether `parse` would change and refuse nothing, so that a simulator's states can skip pandas."""
        return (
            type(states) is np.ndarray
            and states.dtype == np.float64
            and states.shape[1:] == (len(self.columns),)
            and all(column.levels is None and not column.missing for column in self.columns)
            and bool((np.abs(states) <= LARGEST).all())
        )

    def action_name(self, label: Any) -> str:
        """A label that is no word says little without its column."""
        if isinstance(label, str) or self.action_columns[0].name is None:
            return as_text(label)
        parts = label if len(self.action_columns) > 1 else (label,)
        return " and ".join(
            f"{column.name} = {as_text(one)}" for column, one in zip(self.action_columns, parts, strict=True)
        )

    def as_frame(self, states: Any) -> pd.DataFrame:
        """Whatever names its values keeps those names; an array gets the state's."""
        states = as_pandas(states)
        if isinstance(states, Mapping) and not any(map(np.ndim, states.values())):
            states = [states]
        if isinstance(states, Mapping) or (
            isinstance(states, list) and states and isinstance(states[0], Mapping)
        ):
            frame = pd.DataFrame(states)
            return frame.set_axis(positions(len(frame))) if isinstance(frame.index, pd.RangeIndex) else frame
        if isinstance(states, pd.DataFrame):
            return states
        if isinstance(states, pd.Series):
            named = [name in states.index for name in self.names]
            if any(named):
                return states.to_frame().T.infer_objects()
            if len(self.columns) == 1:
                return states.to_frame(self.names[0])
        array = states if isinstance(states, np.ndarray) else np.array(states, dtype=object)
        if array.ndim < 2:
            array = array.reshape((-1, 1) if len(self.columns) == 1 else (1, -1))
        if array.ndim != 2 or array.shape[1] != len(self.columns):
            raise DataError(
                f"States must have shape (rows, {len(self.columns)}), for {listed(self.names)}; "
                f"got {np.shape(states)}."
            )
        return pd.DataFrame(array, positions(len(array)), self.names).infer_objects()

    def parse(self, frame: pd.DataFrame, groups: Codes | None = None) -> Array:
        """(row, column) numbers and category codes. Without `groups`, imputation pools them."""
        return read_states(self.columns, frame, groups, self.protocol.carries, History(frame, self.protocol))

    def decode(self, states: Array, index: pd.Index | None = None) -> pd.DataFrame:
        """The inverse of `parse`."""
        columns = {
            column.name: values if column.levels is None else label_array(column.levels)[values.astype(int)]
            for column, values in zip(self.columns, states.T, strict=True)
        }
        return pd.DataFrame(columns, index=index)


@dataclass(frozen=True)
class Scaler:
    """States as an approximator's inputs: standardized numbers, and centred flags and indicators."""

    columns: tuple[StateColumn, ...]
    mean: Array
    inverse_scale: Array

    @classmethod
    def learn(cls, columns: tuple[StateColumn, ...], states: Array) -> Scaler:
        expanded = _expand(columns, states)
        low, high = expanded.min(0), expanded.max(0)
        # A rare flag's standard deviation is tiny, and would make outliers of its rows.
        is_flag = ((expanded == low) | (expanded == high)).all(0)
        spread = np.where(is_flag, (high - low) / 2, expanded.std(0))
        # A constant input says nothing about other values, so it is switched off.
        varies = high - low > 1e-14 * np.maximum(-low, high)
        return cls(columns, expanded.mean(0), varies / np.where(varies, spread, 1))

    def __call__(self, states: Array) -> Array:
        centred = _expand(self.columns, states) - self.mean
        return np.multiply(centred, self.inverse_scale, out=centred)

    @property
    def names(self) -> list[str]:
        return [
            name
            for c in self.columns
            for name in (
                [str(c.name)] if c.levels is None else [f"{c.name}={c.levels[i]}" for i in c.indicated]
            )
        ]


def _expand(columns: Sequence[StateColumn], states: Array) -> Array:
    if all(column.levels is None for column in columns):
        return states
    parts = [
        values[:, None] if column.levels is None else values[:, None] == np.array(column.indicated)
        for column, values in zip(columns, states.T, strict=True)
    ]
    return np.concatenate(parts, axis=1, dtype=float)
