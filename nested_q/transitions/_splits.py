"""Held-out rows, as masks. Subjects stay whole, and every training part has some of every group.

A seed must give the same parts in every release, or a saved model would be tested on its training rows.
scikit-learn's StratifiedGroupKFold promises neither that nor a subject of each group in each fold.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .._utils.arrays import Codes, Flags
from ..approximators._checks import require_number, require_share
from ..errors import DataError

_CROSS_FITTING_FOLDS = 5
"""As Chernozhukov et al. (2018), Double/debiased machine learning, advise."""


class Splitter(NamedTuple):
    """From each row's group and subject."""

    groups: Codes
    subjects: Codes
    group_labels: Sequence[Any]
    allows_small_groups: bool = False
    """Then a test part may lack a group, and a group's only subject is never held out."""

    def _shuffled_subjects(self, at_least: int, seed: int) -> list[Codes]:
        """By group. A subject with episodes in several groups counts towards the smallest."""
        rng, (groups, sizes) = np.random.default_rng(seed), np.unique(self.groups, return_counts=True)
        shuffled: list[Codes] = []
        placed = np.empty(0, np.int64)
        for group in groups[np.argsort(sizes, kind="stable")]:
            subjects = np.unique(self.subjects[self.groups == group])
            if len(subjects) < at_least and not self.allows_small_groups:
                raise DataError(
                    f"Group {self.group_labels[group]!r} has {len(subjects)} independent episodes or "
                    f"subjects, too few to split {at_least} ways. Use fewer parts, or merge it with another."
                )
            if len(subjects) > 1:
                shuffled.append(rng.permutation(np.setdiff1d(subjects, placed)))
            placed = np.union1d(placed, subjects)
        if self.allows_small_groups and sum(map(len, shuffled)) < at_least:
            raise DataError(
                f"Too few episodes or subjects share their group with another to split {at_least} ways. "
                "Use fewer parts, or larger groups."
            )
        return shuffled

    def held_out(self, test_size: float, seed: int) -> Flags:
        require_share("test_size", test_size)
        shuffled = self._shuffled_subjects(2, seed)
        held = [ids[: np.clip(round(test_size * len(ids)), 1, len(ids) - 1)] for ids in shuffled]
        return np.isin(self.subjects, np.concatenate(held))

    def folds(self, n_folds: int, seed: int) -> list[Flags]:
        require_number("The number of folds", n_folds, "a whole number of at least 2", 2, kind=Integral)
        dealt = np.concatenate(self._shuffled_subjects(n_folds, seed))
        return [np.isin(self.subjects, dealt[fold::n_folds]) for fold in range(n_folds)]

    def cross_fitting_folds(self, seed: int) -> list[Flags]:
        """Five, or as many as the smallest group allows."""
        fewest = min(len(np.unique(self.subjects[self.groups == group])) for group in np.unique(self.groups))
        return self.folds(max(2, min(_CROSS_FITTING_FOLDS, fewest)), seed)
