"""The rows that a model of usual care learns from."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._utils.arrays import Array, Codes, Flags


class Sample(NamedTuple):
    features: Array
    """(row, feature) standardized inputs, and flags of the largest groups."""
    actions: Codes
    available: Flags
    """(row, action)"""
    subjects: Codes
    """From 0, with none left out."""
    weights: Array

    @classmethod
    def of(cls, features: Array, actions: Codes, available: Flags, subjects: Codes, weights: Array) -> Sample:
        """One subject's rows count as several subjects, since something must be held out."""
        subjects = (
            np.unique(subjects, return_inverse=True)[1] if np.ptp(subjects) else np.arange(len(actions))
        )
        return cls(features, actions, available, subjects, weights / weights.mean())

    @property
    def n_actions(self) -> int:
        return self.available.shape[1]

    def take(self, rows: Any) -> Sample:
        return Sample(*(part[rows] for part in self))

    def parts(self, n_parts: int, rng: np.random.Generator) -> Codes:
        """(row,) at random, with subjects whole."""
        return rng.permutation(self.subjects.max() + 1)[self.subjects] % n_parts

    def at_most(self, n_rows: int, rng: np.random.Generator) -> Sample:
        return self.take(np.sort(rng.permutation(len(self.actions))[:n_rows]))
