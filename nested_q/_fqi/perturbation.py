"""The noise that makes each draw see the data a little differently."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._tables.groups import Grouping
from .._utils.arrays import Codes, Flags
from ..transitions import Transitions

MIN_SUBJECTS = 6
"""Fewer than this in a group say too little about how subjects vary. Set by hand."""


def few_subjects(data: Transitions, grouping: Grouping) -> list[Flags]:
    """For each group column, whether each level has too few."""
    groups, subjects = data.groups[data.starts], data.subjects[data.starts]
    return [
        np.bincount(np.unique(np.c_[levels[groups], subjects], axis=0)[:, 0], minlength=levels.max() + 1)
        < MIN_SUBJECTS
        for levels in grouping.levels.T
    ]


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
        grouping = data.schema.grouping
        by_column = zip(few_subjects(data, grouping), grouping.levels.T, strict=True)
        alone = np.any([few[levels] for few, levels in by_column], axis=0)[data.groups] | (unit == "row")
        _, clusters = np.unique(
            np.where(alone, -1 - np.arange(len(data)), data.subjects), return_inverse=True
        )
        return cls(clusters, rng.standard_normal((n_draws, clusters.max() + 1), np.float32))
