"""Short hashes of episodes, by which a model recognizes those that it was fitted on.

Each episode is hashed in several views: exactly, and in coarser ways that outlast a table's usual edits,
such as rounding, other units, other rewards or a shorter follow-up. An episode's hash would let anyone test
a guess of its values, so a model file holds only one hash of the whole table in each view, and a sketch
of the exact view that a third of all guesses would match. A view must never change, and new ones go last.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from .._utils.arrays import Array, Codes
from ._transitions import Transitions

Fingerprints = NDArray[np.uint64]
"""(view, episode), or in a file: the number of views, the table's hash in each, and the sketch."""

_MOST_EPISODES = 10_000
"""That a model remembers, evenly spaced: a megabyte."""
_LENGTHS = (2, 4, 8, 16)
"""Short stretches outlast more edits, and long ones tell more episodes apart."""
_OVERLAPS = (1, 1, *(1 for _ in _LENGTHS), *_LENGTHS)
"""For each coarse view, how many of its hashes share a row, and so can match together by one chance."""
_FALSE_ALARM = 1e-4
"""Of each coarse view. It takes 14 shared episodes to pass it, where both tables are of one size."""
_FEWEST_DISTINCT = 20
"""Episodes in a view. With fewer, a table could be guessed whole, or match by chance. Set by hand."""


def fingerprints(states: Array, data: Transitions) -> Fingerprints:
    """`states` are those of `data`, in the model's codes."""
    every = math.ceil(data.starts.sum() / _MOST_EPISODES)
    return np.stack(list(_views(states, data, slice(None, None, every))))


def of_whole_table(hashes: Fingerprints) -> Fingerprints:
    """What a file may hold."""
    if hashes.ndim == 1:
        return hashes
    # Episodes that repeat within the table would also repeat in a new one.
    exact = np.unique(hashes[0])
    is_sketched = len(exact) == hashes.shape[1] >= _FEWEST_DISTINCT
    bits = np.zeros(64 * -(-2 * len(exact) // 64) * is_sketched, bool)
    bits[exact[: len(bits)] % np.uint64(max(1, len(bits)))] = True
    return np.r_[np.uint64(len(hashes)), _digests(hashes), np.packbits(bits).view("<u8")]


def _digests(hashes: Fingerprints) -> Fingerprints:
    """0 for a view that tells too few episodes apart."""
    digests = _hashes(np.sort(hashes), np.arange(len(hashes)), np.arange(len(hashes)) + 1)
    return digests * np.array([len(np.unique(view)) >= _FEWEST_DISTINCT for view in hashes])


def shared_episodes(trained: Fingerprints, states: Array, data: Transitions) -> int:
    """How many of these episodes were trained on, at the least; 0 if chance explains the matches."""
    if trained.ndim == 1:
        digests, sketch = np.split(trained[1:], [int(trained[0])])
        own = _digests(fingerprints(states, data))[: len(digests)]
        if ((own == digests) & (own > 0)).any():
            return int(data.starts.sum())
        return _sketched_matches(sketch, next(_views(states, data, slice(None))))
    (exact, *coarse), views = trained, _views(states, data, slice(None))
    found = _exact_matches(exact, next(views))
    return max([found, *map(_coarse_matches, coarse, views, _OVERLAPS)])


def _views(states: Array, data: Transitions, kept: slice) -> Iterator[NDArray[np.uint64]]:
    """In each view, the hashes of the kept episodes."""
    starts = np.flatnonzero(data.starts)
    first, ends, places = starts[kept], np.r_[starts[1:], len(data)][kept], np.arange(len(starts))[kept]
    # Single precision, so that a table is still recognized after a trip through text.
    yield _hashes(np.ascontiguousarray(np.c_[states, data.rewards] + 0.0, dtype="<f4"), first, ends)
    # The first decision, roughly.
    for values, digits in ((states[first], 3), (np.c_[states[first], data.rewards[first]], 2)):
        rows = np.arange(len(first))
        yield _hashes(np.c_[_significant(values, digits), data.actions[first]].astype("<f4"), rows, rows + 1)
    # The course of an episode's first steps.
    course = _course(states, data.actions)
    for length in _LENGTHS:
        yield _hashes(course, first, np.minimum(first + length, ends), skipped=course.shape[1] - 1)
    # Episodes of one step have no course, but the first decisions of neighbouring episodes do.
    course = _course(states[starts], data.actions[starts])
    for length in _LENGTHS:
        yield _hashes(course, places, places + length, skipped=course.shape[1] - 1)


def _significant(values: Array, digits: int) -> Array:
    unit = 10 ** np.floor(np.log10(np.abs(values).clip(1e-30, 1e30)))
    # The offset keeps a number that was rounded before from lying on an edge.
    return np.floor(values / unit * 10 ** (digits - 1) + 0.5499) * unit / 10 ** (digits - 1) + 0.0


def _course(states: Array, actions: Codes) -> NDArray[np.uint8]:
    """For each row: which columns have risen since the row before, as bits, and then its action."""
    has_risen = np.zeros(states.shape, bool)
    has_risen[1:] = states[1:] > states[:-1]
    return np.c_[np.packbits(has_risen, axis=1), actions.astype(np.uint8)]


def _hashes(table: NDArray[Any], starts: Codes, ends: Codes, skipped: int = 0) -> NDArray[np.uint64]:
    """Of each stretch of rows, without its first `skipped` bytes."""
    content, width = table.tobytes(), table.shape[1] * table.itemsize
    bounds = zip((starts * width + skipped).tolist(), (ends * width).tolist(), strict=True)
    return np.frombuffer(b"".join(blake2b(content[a:b], digest_size=8).digest() for a, b in bounds), "<u8")


def _exact_matches(trained: NDArray[np.uint64], evaluated: NDArray[np.uint64]) -> int:
    if np.array_equal(np.sort(trained), np.sort(evaluated)):
        return len(trained)
    distinct, counts = np.unique(trained, return_counts=True)
    matches = int(np.isin(evaluated, distinct[counts == 1]).sum())
    # With few possible states, new episodes repeat old ones: Good and Turing's estimate of how often.
    by_chance = len(evaluated) * 2 * np.sum(counts == 2) / max(1, len(trained))
    return matches if matches > 2 * by_chance + 4 * math.sqrt(by_chance) else 0


def _sketched_matches(sketch: NDArray[np.uint64], evaluated: NDArray[np.uint64]) -> int:
    if not len(sketch):
        return 0
    bits = np.unpackbits(sketch.view(np.uint8))
    hits, chance = bits[np.unique(evaluated) % np.uint64(len(bits))], bits.mean()
    if binom.sf(int(hits.sum()) - 1, len(hits), chance) > _FALSE_ALARM:
        return 0
    return int(len(hits) - np.sum(hits == 0) / (1 - chance))


def _coarse_matches(trained: NDArray[np.uint64], evaluated: NDArray[np.uint64], overlap: int) -> int:
    """A binomial test on the hashes that occur just twice.

    If the tables are separate samples, such a pair falls across them no more often than any two episodes do.
    """
    n, m = len(trained), len(evaluated)
    _, place, counts = np.unique(np.r_[trained, evaluated], return_inverse=True, return_counts=True)
    in_trained = np.bincount(place[:n], minlength=len(counts))[counts == 2]
    pairs, across, chance = len(in_trained), np.sum(in_trained == 1), n * m / math.comb(n + m, 2)
    if binom.sf(across // overlap - 1, pairs // overlap, chance) > _FALSE_ALARM:
        return 0
    return int(across - (pairs - across) * chance / (1 - chance))
