"""Where a study's plan, and not the patient's course, ends an episode."""

from __future__ import annotations

import numpy as np
from scipy.stats import binom, chi2

from .._utils.arrays import commonest
from ._time_effects import covariates, linear_residuals, own_clock
from ._transitions import Transitions, take

_BY_CHANCE = 1e-3
_STRAY_ENDINGS = 4
"""Before the first planned end. So few cannot show what an ending depends on."""
_UNRELATED = 0.01
"""The level of the tests of whether the state or the action predicts who goes on."""


def has_last_visit(data: Transitions) -> bool:
    """Whether some visit ends most of the episodes that would have gone on from any other."""
    rows, ends = np.bincount(data.visits), np.bincount(data.visits, data.terminals)
    elsewhere = (ends.sum() - ends) / (rows.sum() - rows).clip(1)
    is_sudden = binom.sf(ends - 1, rows, elsewhere) * len(rows) < _BY_CHANCE
    return bool((is_sudden & (rows - ends < (1 - elsewhere) * rows / 2))[1:].any())


def lengths_are_planned(data: Transitions) -> bool:
    """Whether endings set in all at once, and neither the state nor the action says who has one."""
    rows, ends = np.bincount(data.visits), np.bincount(data.visits, data.terminals)
    first = int(np.argmax(ends.cumsum() > _STRAY_ENDINGS))
    rate = (ends[:first].sum() + 1) / (rows[:first].sum() + 1)
    if binom.sf(ends[first] - 1, rows[first], rate) * len(rows) >= _BY_CHANCE:
        return False
    is_open = (np.minimum(ends, rows - ends) > _STRAY_ENDINGS)[data.visits]
    if not is_open.any():
        return True
    clock, data = own_clock(data), take(data, is_open)
    visits = (data.visits[:, None] == np.unique(data.visits)).astype(float)
    ending = linear_residuals(visits, data.terminals[:, None].astype(float))
    for inputs in (commonest(data.actions)[:, 1:], covariates(data, clock)):
        inputs = linear_residuals(visits, inputs)
        explained = len(data) * (1 - linear_residuals(inputs, ending).var() / ending.var())
        if inputs.size and chi2.sf(explained, inputs.shape[1]) < _UNRELATED:
            return False
    return True
