"""Scaling within groups: each group's states, moved to the background's mean and standard deviation.

Without a background group, those of all rows take its place.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._utils.arrays import Array, Codes
from .schema import Schema


@dataclass(frozen=True)
class Units:
    slope: Array
    """(group, column); 1 in a column that is not scaled within groups."""
    shift: Array

    @classmethod
    def common(cls, schema: Schema) -> Units:
        shape = len(schema.groups), len(schema.columns)
        return cls(np.ones(shape), np.zeros(shape))

    @classmethod
    def learn(cls, schema: Schema, states: Array, groups: Codes) -> Units:
        units = cls.common(schema)
        for position in np.flatnonzero([column.scaled_within_groups for column in schema.columns]):
            by_group = {group: states[groups == group, position] for group in np.unique(groups)}
            has_background = schema.groups[0] == schema.grouping.background
            background = by_group.pop(min(by_group)) if has_background else states[:, position]
            for group, own in by_group.items():
                # A constant has no scale, and is only moved.
                slope = background.std() / own.std() if np.ptp(own) and np.ptp(background) else 1.0
                units.slope[group, position] = slope
                units.shift[group, position] = background.mean() - slope * own.mean()
        return units

    @cached_property
    def differ(self) -> bool:
        return bool((self.slope != 1).any() or self.shift.any())

    def to_background(self, states: Array, groups: Codes) -> Array:
        return states * self.slope[groups] + self.shift[groups] if self.differ else states

    def from_background(self, states: Array, groups: Codes) -> Array:
        return (states - self.shift[groups]) / self.slope[groups] if self.differ else states
