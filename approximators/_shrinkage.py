"""How far a forest's nodes shrink: the prior, and draws from the posterior.

A node departs from its parent by N(0, σ² / λ), so λ is the shrinkage in rows. A root departs from 0 either
in the same way or, if it is free, by as much as the targets vary.

References:
    A beta prior on shrinkage: Armagan, Dunson and Clyde (2011), Generalized beta mixtures of Gaussians,
    NeurIPS.
    Spike and slab: George and McCulloch (1993), Variable selection via Gibbs sampling, JASA 88.
    A loss in place of a likelihood: Bissiri, Holmes and Walker (2016), A general framework for updating
    belief distributions, JRSS B 78(5).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

Array = NDArray[np.float64]

SHRINKAGES = 2.0 ** np.arange(-2, 18, 1.5)
"""From next to none, to more than any node holds."""
_LEAST_LIKELY = 16
"""Below about this shrinkage, the prior falls away."""


class Prior(NamedTuple):
    spike: float
    """The probability of the largest shrinkage, under which nodes hardly differ."""
    slab: float
    """Otherwise λ / (λ + 16) is Beta(1, slab). At ½ the density of a node's scale is flat near zero."""
    free_root: float
    """A probability."""

    def posterior(self, evidence: Array) -> Array:
        """From log likelihoods to probabilities, both shaped (root is free, shrinkage)."""
        share = SHRINKAGES / (SHRINKAGES + _LEAST_LIKELY)
        by_shrinkage = share * (1 - share) ** self.slab  # The density of log λ, in which the grid is even.
        by_shrinkage *= (1 - self.spike) / by_shrinkage.sum()
        by_shrinkage[-1] += self.spike
        prior = np.outer([1 - self.free_root, self.free_root], by_shrinkage)
        return softmax(evidence + np.log(prior, out=np.full_like(prior, -np.inf), where=prior > 0))


# Set on benchmarks.calibration, for coverage where groups differ a little and regret where they do not.
SHARED_LEVEL = Prior(spike=0, slab=0.5, free_root=1)
SHARED_ACTIONS = Prior(spike=0, slab=0.5, free_root=0.5)
GROUP_LEVEL = Prior(spike=0.25, slab=0.15, free_root=0.3)
GROUP_ACTIONS = Prior(spike=0.7, slab=0.15, free_root=0.2)


def draw(posterior: Array, n: int, rng: np.random.Generator) -> tuple[NDArray[np.bool_], Array]:
    """Whether the root is free, and the shrinkage, at n evenly spaced quantiles in random order."""
    quantiles = (rng.permutation(n) + 0.5) / n
    is_free, place = np.divmod(np.searchsorted(posterior.cumsum(), quantiles), len(SHRINKAGES))
    return is_free > 0, SHRINKAGES[place]


def central(posterior: Array, n: int) -> tuple[NDArray[np.bool_], Array]:
    """n times the likelier kind of root, with its median shrinkage."""
    is_free = posterior.sum(1).argmax()
    cumulative = posterior[is_free].cumsum()
    return np.full(n, is_free > 0), np.full(n, SHRINKAGES[np.searchsorted(cumulative, cumulative[-1] / 2)])
