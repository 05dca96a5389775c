"""The noise that makes each draw see the data a little differently."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._utils.arrays import Codes, Flags
from ..transitions import Transitions

MIN_SUBJECTS = 6
"""Fewer than this in a group say too little about how subjects vary. Set by hand."""


def has_few_subjects(data: Transitions) -> Flags:
    """For each group."""
    return np.bincount(np.unique(np.c_[data.groups, data.subjects][data.starts], axis=0)[:, 0]) < MIN_SUBJECTS


@dataclass(frozen=True)
class Perturbation:
    """One table serves all phases of a fit, so a row is perturbed alike in each.

    References:
        Cameron, Gelbach and Miller (2008), Bootstrap-based improvements for inference with clustered
        errors, Review of Economics and Statistics 90(3).
    """

    clusters: Codes
    """(row,) the unit that each row is perturbed with."""
    noise: NDArray[np.float32]
    """(draw, cluster)"""

    @classmethod
    def draw(cls, data: Transitions, unit: str, n_draws: int, rng: np.random.Generator) -> Perturbation:
        alone = has_few_subjects(data)[data.groups] | (unit == "row")
        _, clusters = np.unique(
            np.where(alone, -1 - np.arange(len(data)), data.subjects), return_inverse=True
        )
        return cls(clusters, rng.standard_normal((n_draws, clusters.max() + 1), np.float32))
