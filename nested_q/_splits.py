"""Held-out rows, as masks. Subjects stay whole, and every part has some of every group."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .errors import DataError

if TYPE_CHECKING:
    from .transitions import Transitions

_CROSS_FITTING_FOLDS = 5


def _shuffled_subjects(data: Transitions, at_least: int, seed: int) -> list[NDArray[np.int64]]:
    """By group. A subject with episodes in several groups counts towards the smallest."""
    rng, (groups, sizes) = np.random.default_rng(seed), np.unique(data.groups, return_counts=True)
    shuffled: list[NDArray[np.int64]] = []
    placed = np.empty(0, np.int64)
    for group in groups[np.argsort(sizes, kind="stable")]:
        subjects = np.unique(data.subjects[data.groups == group])
        if len(subjects) < at_least:
            raise DataError(
                f"Group {data.group_labels[group]!r} has {len(subjects)} independent episodes or "
                f"subjects, too few to split {at_least} ways. Use fewer parts, or merge it with another."
            )
        shuffled.append(rng.permutation(np.setdiff1d(subjects, placed)))
        placed = np.union1d(placed, subjects)
    return shuffled


def held_out(data: Transitions, test_size: float, seed: int) -> NDArray[np.bool_]:
    if not 0 < test_size < 1:
        raise ValueError(f"test_size must lie between 0 and 1, not {test_size!r}.")
    shuffled = _shuffled_subjects(data, 2, seed)
    held = [ids[: np.clip(round(test_size * len(ids)), 1, len(ids) - 1)] for ids in shuffled]
    return np.isin(data.subjects, np.concatenate(held))


def folds(data: Transitions, n_folds: int, seed: int) -> list[NDArray[np.bool_]]:
    if not isinstance(n_folds, int | np.integer) or n_folds < 2:
        raise ValueError(f"The number of folds must be a whole number of at least 2, not {n_folds!r}.")
    dealt = np.concatenate(_shuffled_subjects(data, n_folds, seed))
    return [np.isin(data.subjects, dealt[fold::n_folds]) for fold in range(n_folds)]


def cross_fitting_folds(data: Transitions, seed: int) -> list[NDArray[np.bool_]]:
    """Five, or as many as the smallest group allows."""
    fewest = min(len(np.unique(data.subjects[data.groups == group])) for group in np.unique(data.groups))
    return folds(data, max(2, min(_CROSS_FITTING_FOLDS, fewest)), seed)
