"""Whether the model shows a clear gain over usual care, without which its policy stays close to that."""

from __future__ import annotations

import numpy as np

from .._utils.arrays import Array, Flags
from .planning import Planner, Process

CAUTIOUS_RATIOS = (0.6, 0.2, 0.01, 0.001)
"""Of an action's propensity to the likeliest one's. The first is the best of five on "two doses" at 100
episodes. The others are for where common actions add up to an uncommon course, such as never to treat."""
_DEVIATIONS, _DEVIATIONS_AT_100 = 1.645, 4.5
"""With very many subjects, and with 100. Few leave the priors' scales ill known, and the policy is chosen in
the same model: on "two doses", gains of up to 3.6 deviations were claimed for harmful ones."""


def by_group(planner: Planner, process: Process, allowed: Flags, propensities: Array, visits: Array) -> Array:
    """(group, draw) each group's part in the best allowed policy's gain, from (group, anchor) counts."""
    best = np.where(allowed, process.q, -np.inf).argmax(2)
    own, usual = (
        planner.occupancy(policy, visits / visits.sum())
        for policy in (np.eye(allowed.shape[2])[best], propensities.reshape(allowed.shape))
    )
    return np.einsum("gsa,gsad->gd", own - usual, process.rewards.reshape(*allowed.shape, -1))


def is_clear(gains: Array, n_subjects: int) -> bool:
    """Of draws of the gain.

    References:
        Thomas, Theocharous and Ghavamzadeh (2015), High confidence policy improvement, ICML.
    """
    needed = _DEVIATIONS + (_DEVIATIONS_AT_100 - _DEVIATIONS) * np.sqrt(100 / n_subjects)
    return bool(gains.mean() > needed * gains.std())
