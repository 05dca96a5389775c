"""Clusters of patients, like the models that are learned from intensive-care records. All is invented."""

from __future__ import annotations

from functools import cache, cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax

from ._batched import Actions, Array, require_share, vectorized
from ._solvable import Backup, SolvableEnv, draw

_CLUSTERS, _COLUMNS, _FACTORS, _SUCCESSORS, _USUAL_ACTIONS = 500, 47, 5, 30, 4
_DOSES = np.indices((5, 5)).reshape(2, -1).T / 4
_NODES_PER_CLUSTER = 20
_MAX_NOISE = 0.25
"""Up to here, an observation is nearest to its own centre but for a chance below 1e-12."""
# These three give stays of about 9 steps, and a survival of about 80%, or 88% at best.
_ENDING, _SURVIVAL, _EFFECT = 0.11, 1.55, 0.37


class NestedClusters(SolvableEnv):
    """Give fluid and a vasopressor, each at one of five doses. Surviving the stay pays 1, and all else 0.

    A patient moves among 500 clusters of unequal size. An action tilts the next cluster towards the milder or
    the more severe, and with it the odds of survival. Its effect is small, and mostly particular to the
    cluster; the rest is smooth in the doses and in severity. In each cluster the clinician uses four actions
    98% of the time. As in a learned model, the other actions differ less from the average.

    An observation is the cluster's centre in 47 columns, plus new noise at each step. The nearest centre is
    the cluster, so Q* is exact. `nodes` holds 20 fixed observations of each cluster, over which `value`
    averages a policy: that is exact for one that acts alike throughout a cluster.

    Args:
        difference: 0 is the background. 1 is the foreground, which survives less often, tolerates the
            vasopressor less, and shares only half the variance of the particular effects.
        noise: Its standard deviation, up to 0.25, beside about 1 between centres. With 0, states repeat.
    """

    STEPS = 200
    GAMMA = 1.0
    STATE = tuple(f"x{column}" for column in range(_COLUMNS))
    TREATMENTS: ClassVar = {"fluid": 5, "vasopressor": 5}

    def __init__(self, difference: float = 0.0, *, noise: float = 0.25, render_mode: None = None) -> None:
        super().__init__(render_mode)
        require_share(difference=difference)
        if not 0 <= noise <= _MAX_NOISE:
            raise ValueError(f"noise must lie between 0 and {_MAX_NOISE}, not {noise!r}.")
        self.difference, self.noise = difference, noise
        self.observation_space = Box(-np.inf, np.inf, (_COLUMNS,), np.float64)
        self.action_space = Discrete(len(_DOSES))

        world, angle = _world(), difference * np.pi / 4
        particular = np.cos(angle) * world.particular[0] + np.sin(angle) * world.particular[1]
        effects = _EFFECT * (particular + world.smooth - difference * (_DOSES[:, 1] - 0.3))
        tilts = effects[:, :, None] * world.severity[world.successors][:, None]
        self._moves = softmax(world.closeness[:, None] - tilts, axis=2)
        """(cluster, action, successor), if the stay goes on."""
        self._survival = expit(_SURVIVAL - 0.3 * difference - world.severity[:, None] + effects)
        """(cluster, action), if it ends."""
        self._node_counts = np.full(_CLUSTERS, _NODES_PER_CLUSTER)
        self._start_probabilities = world.shares

    @cached_property
    def nodes(self) -> Array:  # type: ignore[override]
        return self._measure(np.arange(_CLUSTERS).repeat(self._node_counts), np.random.RandomState(1))

    def _measure(self, clusters: Actions, rng: np.random.Generator | np.random.RandomState) -> Array:
        return _world().centres[clusters] + self.noise * rng.standard_normal((len(clusters), _COLUMNS))

    def _start(self, n: int, rng: np.random.Generator) -> Array:
        return self._measure(rng.choice(_CLUSTERS, n, p=self._start_probabilities), rng)

    def _advance(
        self, states: Array, actions: Actions, rng: np.random.Generator
    ) -> tuple[Array, Array, NDArray[np.bool_]]:
        clusters = _nearest(states)
        following = _world().successors[clusters, draw(self._moves[clusters, actions], rng)]
        ended = rng.random(len(states)) < _ENDING
        survived = ended & (rng.random(len(states)) < self._survival[clusters, actions])
        return self._measure(following, rng), survived.astype(float), ended

    def _backup(self, states: Array) -> Backup:
        clusters = _nearest(states)
        moves, successors = self._moves[clusters], _world().successors[clusters]
        rewards = _ENDING * self._survival[clusters]
        return lambda values: rewards + (1 - _ENDING) * np.einsum("can,cn->ca", moves, values[successors])

    def _habit(self, name: str, states: Array) -> Array:
        return _world().habit[_nearest(states)]


class _World(NamedTuple):
    """What the groups have in common, by cluster."""

    centres: Array
    shares: Array
    severity: Array
    successors: Actions
    closeness: Array
    """The log odds of each successor, before an action tilts them."""
    habit: Array
    smooth: Array
    particular: Array
    """Two independent sets of (cluster, action) effects."""


@cache
def _world() -> _World:
    rng = np.random.RandomState(0)  # NumPy keeps this generator's stream the same across releases.
    factors = rng.standard_normal((_CLUSTERS, _FACTORS))
    centres = factors @ rng.normal(0, 0.33, (_FACTORS, _COLUMNS)) + rng.normal(0, 0.7, (_CLUSTERS, _COLUMNS))
    log_sizes, severity = rng.normal(0, 0.7, _CLUSTERS), factors[:, 0]
    distances = cdist(factors, factors)
    successors = distances.argsort(1)[:, :_SUCCESSORS]
    closeness = log_sizes[successors] - np.take_along_axis(distances, successors, 1)

    # The usual actions lie around doses that rise with severity, and are drawn with Gumbel noise.
    misses = ((_DOSES - expit(severity - 0.7)[:, None, None]) ** 2).sum(2)
    liking = rng.gumbel(size=misses.shape) - 5 * misses
    is_usual = liking >= np.sort(liking, 1)[:, [-_USUAL_ACTIONS]]
    weights = is_usual * rng.gamma(2.0, size=misses.shape)
    rare = 0.02 / (len(_DOSES) - _USUAL_ACTIONS)
    habit = np.where(is_usual, 0.98 * weights / weights.sum(1, keepdims=True), rare)

    smooth = -1.5 * ((_DOSES - expit(severity[:, None, None] + [0.3, -1.2])) ** 2).sum(2)
    smooth -= (habit * smooth).sum(1, keepdims=True)
    particular = rng.standard_normal((2, *misses.shape)) * np.where(is_usual, 1, 0.3)
    return _World(centres, softmax(log_sizes), severity, successors, closeness, habit, smooth, particular)


def _nearest(states: Array) -> Actions:
    centres = _world().centres
    half_norms, parts = 0.5 * (centres**2).sum(1), np.array_split(states, 1 + len(states) // 512)
    return np.concatenate([(part @ centres.T - half_norms).argmax(1) for part in parts])


vector = vectorized(NestedClusters)
