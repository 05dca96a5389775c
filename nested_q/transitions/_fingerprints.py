"""Short hashes of episodes, by which a model recognizes those that it was fitted on."""

from __future__ import annotations

import math
from hashlib import blake2b
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .._utils.arrays import Array
from ._transitions import Transitions

Fingerprints = NDArray[np.uint64]


def fingerprints(states: Array, data: Transitions) -> Fingerprints:
    """Sorted. `states` are those of `data`, in the model's codes."""
    # Single precision, so that a table is still recognized after a trip through text.
    values = np.ascontiguousarray(np.c_[states, data.rewards] + 0.0, dtype="<f4")
    bounds = np.r_[np.flatnonzero(data.starts), len(data)].tolist()
    digests = (blake2b(values[a:b].data, digest_size=8).digest() for a, b in pairwise(bounds))
    return np.sort(np.frombuffer(b"".join(digests), dtype="<u8"))


def shared_episodes(trained: Fingerprints, evaluated: Fingerprints) -> int:
    """How many of the evaluated episodes were trained on; 0 if chance explains the matches."""
    if np.array_equal(trained, evaluated):
        return len(trained)
    distinct, counts = np.unique(trained, return_counts=True)
    matches = int(np.isin(evaluated, distinct[counts == 1]).sum())
    # With few possible states, new episodes repeat old ones: Good and Turing's estimate of how often.
    by_chance = len(evaluated) * 2 * np.sum(counts == 2) / max(1, len(trained))
    return matches if matches > 2 * by_chance + 4 * math.sqrt(by_chance) else 0
