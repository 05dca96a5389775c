"""Where a policy leads, from a Markov chain on the logged transitions."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn.neighbors import NearestNeighbors

from .._utils.arrays import Array, Codes, Flags

_NEGLIGIBLE = 1e-3
"""The discounted share of the episodes that may still be running when the count ends."""
_MATCHES = 1 / 3
"""A state is matched to this power of the rows that took its action. On benchmarks.problems 1/2 does as
well, but fewer matches blur the course of an episode less."""


class Logged(NamedTuple):
    """Rows to match."""

    places: Array
    """(row, coordinate) of their states, in a space where near states have like futures."""
    actions: Codes
    continues: Flags
    weights: Array
    """(row, draw), positive."""


class Visits(NamedTuple):
    counts: Array
    """(state, draw) expected discounted visits in an episode."""
    has_ended: bool


def places_of(means: Array) -> Array:
    """From (state, function, action) means of Q, which sums up what matters of a state.

    Its level and its contrasts count alike, whatever their sizes.

    References:
        Matching on predicted outcomes: Hansen (2008), The prognostic analogue of the propensity score,
        Biometrika 95(2).
    """
    levels = means.mean(2, keepdims=True)
    blocks = (block.reshape(len(means), -1) for block in (levels, means - levels))
    return np.hstack([block / (math.sqrt(block.var(0).sum()) or 1.0) for block in blocks])


def _matches(places: Array, actions: Codes, logged: Logged) -> tuple[csr_array, csr_array]:
    """Two factors of the (state, row) matches. Equal rows are matched together, however many they are."""
    near, members, n_points = [], [], 0
    for action in np.unique(actions):
        states, took_it = np.flatnonzero(actions == action), logged.actions == action
        rows = np.flatnonzero(took_it | ~took_it.any())
        points, of_row, sizes = np.unique(
            logged.places[rows], axis=0, return_inverse=True, return_counts=True
        )
        wanted = math.ceil(len(rows) ** _MATCHES)
        search = NearestNeighbors(n_neighbors=min(wanted, len(points))).fit(points)
        nearest = search.kneighbors(places[states], return_distance=False)
        state, rank = np.nonzero(sizes[nearest].cumsum(1) - sizes[nearest] < wanted)
        near.append(np.stack([states[state], n_points + nearest[state, rank]]))
        members.append(np.stack([n_points + of_row.ravel(), rows]))
        n_points += len(points)

    def ones(parts: list[Codes], *shape: int) -> csr_array:
        pairs = np.concatenate(parts, axis=1)
        return csr_array((np.ones(pairs.shape[1]), tuple(pairs)), shape)

    return ones(near, len(places), n_points), ones(members, n_points, len(logged.actions))


def visits(
    start: Array, places: Array, actions: Codes, logged: Logged, discounts: Array | float, most_steps: int
) -> Visits:
    """Each state goes on as the nearest rows did that took its action; as any did, if none took it.

    Args:
        start: (state, draw) probabilities of the first states.
        places, actions: Of the first states, and then of the next states of the rows that continue.
        discounts: Of those rows.

    References:
        Ormoneit and Sen (2002), Kernel-based reinforcement learning, Machine Learning 49.
    """
    counts = np.zeros((len(places), start.shape[1]))
    counts[: len(start)] = start
    if not (np.any(discounts) and logged.continues.any()):
        return Visits(counts, True)
    near, members = _matches(places, actions, logged)
    totals, running = near @ (members @ logged.weights), counts.copy()
    for _ in range(most_steps - 1):
        by_row = logged.weights * (members.T @ (near.T @ (running / totals)))
        running[: len(start)] = 0
        running[len(start) :] = np.reshape(discounts, (-1, 1)) * by_row[logged.continues]
        counts += running
        if running.sum(0).mean() < _NEGLIGIBLE:
            return Visits(counts, True)
    return Visits(counts, False)
