"""Whether a fit shows a clear gain over usual care, without which its policy stays close to that."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._fqi.qfunction import QFunction, chunks
from .._usual_care.support import Support
from .._utils.arrays import Array
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, products_before, sampled_rows, weights_of

CAUTIOUS_RATIOS = (0.6, 0.2, 0.001)
"""Of an action's propensity to the likeliest one's. The first is the best of five on "two doses" at 100
episodes. The others are for where common actions add up to an uncommon course, such as never to treat."""
_DEVIATIONS, _DEVIATIONS_AT_100 = 1.645, 4.5
"""With very many subjects, and with 100. Few leave the priors' scales ill known, and the policy is chosen in
the same model: on "two doses", gains of up to 3.6 deviations were claimed for harmful ones."""
_NEGLIGIBLE_SHARE = 0.01
"""Of a group's next states. Set by hand."""


def by_group(q: QFunction, data: Transitions, gamma: float) -> Array:
    """(group, draw) each group's part in the gain: the policy's advantages, added up along logged episodes.

    References:
        Kakade and Langford (2002), Approximately optimal approximate reinforcement learning, ICML.
    """
    sample, gains = sampled_rows(data), np.zeros((len(data.group_labels), q.n_draws))
    reach = weights_of(data) * products_before(data, discounts_of(data, gamma))
    shares = (
        np.bincount(data.groups)[data.groups[sample]] / np.bincount(data.groups[sample])[data.groups[sample]]
    )
    for chunk in chunks(len(sample)):
        states, groups = data.states[sample[chunk]], data.groups[sample[chunk]]
        draws = q(states, groups).cpu().numpy()
        usual = q.usual_care(states, groups).propensities * q.supported[groups]
        best = np.where(q.allowed(states, groups), draws.mean(0), -np.inf).argmax(1)
        change = np.eye(draws.shape[2])[best] - usual / usual.sum(1, keepdims=True)
        np.add.at(
            gains, groups, np.einsum("dsa,sa->sd", draws, change * (reach[sample] * shares)[chunk, None])
        )
    return gains


def changes_backup(q: QFunction, support: Support, data: Transitions, gamma: float) -> bool:
    """Whether the backup would take other actions under this support, so that Q would change with it."""
    rows = sampled_rows(data)
    rows = rows[(data.usable & ~data.terminals)[rows] & (gamma > 0)]
    differs, both = np.zeros(len(rows)), (q, replace(q, support=support))
    for chunk in chunks(len(rows)):
        at = data.next_states[rows[chunk]], data.groups[rows[chunk]]
        mean = q(*at).mean(0).cpu().numpy()
        before, after = (np.where(one.allowed(*at), mean, -np.inf).argmax(1) for one in both)
        differs[chunk] = before != after
    groups = data.groups[rows]
    return bool((np.bincount(groups, differs) > _NEGLIGIBLE_SHARE * np.bincount(groups)).any())


def is_clear(gains: Array, n_subjects: int) -> bool:
    """Of draws of the gain.

    References:
        Thomas, Theocharous and Ghavamzadeh (2015), High confidence policy improvement, ICML.
    """
    needed = _DEVIATIONS + (_DEVIATIONS_AT_100 - _DEVIATIONS) * np.sqrt(100 / n_subjects)
    return bool(gains.mean() > needed * gains.std())
