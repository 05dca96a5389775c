"""Summaries that a model may keep, since its file is made to be shared: each is of at least five subjects.

Where all the rows together have fewer subjects, each row counts as one, so that a tiny table still fits.

References:
    Domingo-Ferrer and Mateo-Sanz (2002), Practical data-oriented microaggregation for statistical
    disclosure control, IEEE Transactions on Knowledge and Data Engineering 14(1).
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.metrics import pairwise_distances_argmin

from ._blocks import distinct_rows

Array = NDArray[np.float64]
Codes = NDArray[np.int64]

FEWEST_SUBJECTS = 5
"""The usual least size of a published cell."""
_MOST_POOLED = 20_000
"""Rare values that are averaged. More would only refine a grid of 4,000 points."""


def counted(subjects: Codes) -> Codes:
    """Codes from 0 for what counts as a subject."""
    names, codes = np.unique(subjects, return_inverse=True)
    return codes if len(names) >= FEWEST_SUBJECTS else np.arange(len(subjects))


def _pairs(cells: Codes, subjects: Codes) -> tuple[Codes, Codes]:
    """Each cell with each of its subjects, once, by cell."""
    width = subjects.max(initial=0) + 1
    keys = np.sort(cells * width + subjects)  # np.unique hashes, which takes ten times as long.
    return np.divmod(keys[np.diff(keys, prepend=-1) > 0], width)


def count_subjects(cells: Codes, subjects: Codes, n_cells: int = 0) -> Codes:
    """(cell,) how many different subjects each has. Both are (row,) codes from 0."""
    return np.bincount(_pairs(cells, subjects)[0], minlength=n_cells)


def shared_values(values: Array, subjects: Codes) -> Array:
    """Sorted stand-ins for a column's values: those that enough subjects have, and means of the others."""
    return _shared_values(*np.unique(values, return_inverse=True), counted(subjects))


def _shared_values(distinct: Array, places: Codes, subjects: Codes) -> Array:
    ranks, owners = _pairs(places, subjects)
    is_common = np.bincount(ranks) >= FEWEST_SUBJECTS
    rare = np.flatnonzero(~is_common[ranks])
    rare = rare[:: 1 + len(rare) // _MOST_POOLED]
    kept = distinct[is_common].tolist()
    # A run does not reach across a common value.
    for between in np.split(rare, 1 + np.flatnonzero(np.diff(is_common.cumsum()[ranks[rare]]))):
        starts, seen = [0], set()
        for place, owner in enumerate(owners[between].tolist(), 1):
            seen.add(owner)
            if len(seen) == FEWEST_SUBJECTS:
                starts.append(place)
                seen.clear()
        if starts := starts[:-1]:  # The last run takes what is left over.
            kept += list(np.add.reduceat(distinct[ranks[between]], starts) / np.diff([*starts, len(between)]))
    return np.unique(kept or [distinct[places].mean()])


def blurred(values: Array, subjects: Codes) -> Array:
    """A column, or (row, column) values, each moved to the nearest of its column's `shared_values`.

    Its extremes, quantiles and cut points may be kept. Its rows may not: they still resemble the logged ones.
    """
    subjects, columns = counted(subjects), np.array(np.atleast_2d(values.T), float, order="C")
    for column in columns:
        distinct, places = np.unique(column, return_inverse=True)
        shared = _shared_values(distinct, places, subjects)
        column[:] = shared[np.searchsorted((shared[1:] + shared[:-1]) / 2, distinct)][places]
    return np.ascontiguousarray(columns.T).reshape(values.shape)


def means(points: Array, cells: Codes) -> Array:
    """Of each cell that has a point, in the cells' order."""
    _, cells, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return csr_array((1 / sizes[cells], (cells, np.arange(len(cells))))) @ points


def pooled(points: Array, cells: Codes, subjects: Codes) -> Codes:
    """(row,) cells whose `means` may be kept: one with too few subjects joins its nearest, smallest first."""
    cells, subjects = np.unique(cells, return_inverse=True)[1], counted(subjects)
    middles, sizes, joined = means(points, cells), np.bincount(cells), np.arange(cells.max() + 1)
    of_cell, owners = _pairs(cells, subjects)
    counts = np.bincount(of_cell).astype(float)
    members = [set(own[:FEWEST_SUBJECTS]) for own in np.split(owners, counts.cumsum()[:-1].astype(int))]
    while counts.min() < FEWEST_SUBJECTS and np.isfinite(counts).sum() > 1:
        small = counts.argmin()
        counts[small] = np.inf
        distances = ((middles - middles[small]) ** 2).sum(1)
        near = np.where(np.isfinite(counts), distances, np.inf).argmin()
        sizes[near] += sizes[small]
        middles[near] += (middles[small] - middles[near]) * sizes[small] / sizes[near]
        members[near] |= members[small]
        counts[near], joined[joined == small] = len(members[near]), near
    return np.unique(joined, return_inverse=True)[1][cells]


def impersonal(inputs: Array, subjects: Codes) -> Array:
    """Centred inputs. With too few subjects, 0 in a column that is fixed for each, as no mean hides it."""
    _, first, codes = np.unique(subjects, return_index=True, return_inverse=True)
    return inputs if len(first) >= FEWEST_SUBJECTS else inputs * (inputs != inputs[first][codes]).any(0)


def _common_states(inputs: Array, subjects: Codes) -> tuple[Codes, NDArray[np.bool_]]:
    """A row for each state that enough subjects have been in, and whether each row is in such a state."""
    first, place = distinct_rows(torch.as_tensor(inputs, device="cpu"))
    is_common = count_subjects(place, counted(subjects)) >= FEWEST_SUBJECTS
    return first[is_common], is_common[place]


def centres(inputs: Array, cells: Codes, subjects: Codes) -> Array:
    """Of `pooled` cells. A plain mean would give away the one value or row that differs from the rest."""
    inputs, subjects = impersonal(inputs, subjects), counted(subjects)
    is_common, n_cells = _common_states(inputs, subjects)[1], cells.max() + 1
    hides_them = count_subjects(cells[~is_common], subjects[~is_common], n_cells) >= FEWEST_SUBJECTS
    rows = is_common | (hides_them | (np.bincount(cells, is_common) == 0))[cells]
    return means(blurred(inputs, subjects)[rows], cells[rows])


def stand_ins(inputs: Array, subjects: Codes, fewest: int, most: int, rng: np.random.Generator) -> Array:
    """Points that cover the inputs, in random order: the common states, and centres of the other rows.

    Where those are under `fewest`, the rest are drawn around the centres, with their cells' spread.
    """
    inputs, subjects = impersonal(inputs, subjects), counted(subjects)
    common, is_common = _common_states(inputs, subjects)
    points, rows = inputs[common], rng.permutation(np.flatnonzero(~is_common))[: FEWEST_SUBJECTS * most]
    if len(np.unique(subjects[rows])) >= FEWEST_SUBJECTS or not len(common):
        rare, owners = inputs[rows], subjects[rows]
        seeds = rare[: -(-len(rare) // FEWEST_SUBJECTS)]
        cells = pooled(rare, pairwise_distances_argmin(rare, seeds), owners)
        middles = centres(rare, cells, owners)
        spreads = np.sqrt(means((blurred(rare, owners) - middles[cells]) ** 2, cells))
        around = np.arange(max(0, fewest - len(points) - len(middles))) % len(middles)
        points = np.r_[points, middles, rng.normal(middles[around], spreads[around])]
    return rng.permutation(points)[:most]
