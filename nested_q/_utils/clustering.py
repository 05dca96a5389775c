"""Centres for a cloud of points."""

from __future__ import annotations

import numpy as np
from scipy.sparse.csgraph import connected_components
from sklearn.cluster import KMeans
from sklearn.metrics import euclidean_distances

from ..approximators._sharing import means
from .arrays import Array, Codes

MOST_CLUSTERS = 1200
"""Models of intensive care usually have 750 states."""
_SAME_CLUSTER = 0.5
"""The squared distance between two cells' centres, over that of a point from its own. Set on "clusters"."""
_SAMPLE = 20_000
"""Points. Enough for a thousand centres."""


def _sampled(points: Array, rng: np.random.Generator) -> Array:
    return points[rng.permutation(len(points))[:_SAMPLE]]


def nearest(points: Array, centres: Array) -> Codes:
    axes, half_norms = centres.T.astype(np.float32), (centres**2).sum(1, dtype=np.float32) / 2
    spans = np.array_split(points.astype(np.float32), 1 + len(points) // 512)
    return np.concatenate([(span @ axes - half_norms).argmax(1) for span in spans])


def k_means(points: Array, most: int, rng: np.random.Generator) -> Array:
    """Roughly, from a sample."""
    distinct, counts = np.unique(_sampled(points, rng)[: 30 * most], axis=0, return_counts=True)
    if len(distinct) <= most:
        return distinct
    fit = KMeans(most, init="random", n_init=1, max_iter=4, random_state=rng.integers(2**31))
    return fit.fit(distinct, sample_weight=counts).cluster_centers_


def _farthest_first(points: Array, most: int) -> Array:
    """Centres that miss no cluster, however small (Gonzalez, 1985)."""
    points, chosen = points.astype(np.float32), [0]
    norms, distances = (points**2).sum(1), np.full(len(points), np.inf, np.float32)
    for _ in range(most - 1):
        np.minimum(distances, norms + norms[chosen[-1]] - points @ (2 * points[chosen[-1]]), out=distances)
        chosen.append(int(distances.argmax()))
    return points[chosen].astype(float)


def clusters(points: Array, rng: np.random.Generator) -> Array:
    """Centres, as many as there are clusters: a cell joins a larger one that is hardly apart from it."""
    points = _sampled(points, rng)
    centres = means(
        points, nearest(points, _farthest_first(points, min(MOST_CLUSTERS, len(points) // 3 + 1)))
    )
    _, cells, sizes = np.unique(nearest(points, centres), return_inverse=True, return_counts=True)
    centres, ranks = means(points, cells), sizes.argsort(kind="stable").argsort()
    within = ((points - centres[cells]) ** 2).sum() / max(1, len(points) - len(centres))
    # Less what the centres' own errors add.
    apart = euclidean_distances(centres, squared=True) / (within or 1.0) - 1 / sizes - 1 / sizes[:, None]
    apart[ranks <= ranks[:, None]] = np.inf
    joins = (apart == apart.min(1, keepdims=True)) & (apart < _SAME_CLUSTER)
    return means(
        points, nearest(points, means(points, connected_components(joins, directed=False)[1][cells]))
    )
