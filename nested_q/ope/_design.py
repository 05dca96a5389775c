"""How the actions were assigned: whether at random, and how well the weights undo it where they were not."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._tables.availability import is_available
from .._tables.schema import Scaler
from .._utils.arrays import Array
from ..transitions import Transitions
from ._panel import Panel

_LEAST_SHARE = 0.02
"""Of the rows, for an action's balance to be more than noise."""


def follows_no_state(data: Transitions, propensities: Array) -> bool:
    """Whether an action's known chance depends only on the stage, the group and what was on offer."""
    offers = is_available(data.schema.columns, data.action_labels, data.states)
    cells = np.unique(np.c_[data.actions, data.visits, data.groups, offers], axis=0, return_inverse=True)[
        1
    ].ravel()
    ends = pd.Series(propensities).groupby(cells).agg(["min", "max"])
    return bool(
        np.allclose(ends["min"], ends["max"]) and 2 * len(ends) < len(data) and propensities.min() < 1
    )


def balance(panel: Panel, usual: Array) -> pd.DataFrame:
    """For each column of the state, the largest standardized difference between an action's rows and the
    others that could have taken it, before and after weighting by the propensities."""
    data = panel.data
    scaler, has_choice = Scaler.learn(data.schema.columns, data.states), panel.available.sum(1) > 1
    inputs, largest = scaler(data.states), np.zeros((2, len(scaler.names)))
    for action in range(usual.shape[1]):
        is_offered = np.isin(data.visits, data.visits[data.actions == action])  # Stages have their own arms.
        rows = has_choice & panel.available[:, action] & is_offered
        is_taken, chances, own = (
            data.actions[rows] == action,
            usual[rows, action].clip(0.01, 0.99),
            inputs[rows],
        )
        if min(is_taken.sum(), (~is_taken).sum()) > max(1, _LEAST_SHARE * len(is_taken)):
            spread = np.sqrt((own[is_taken].var(0) + own[~is_taken].var(0)) / 2) + 1e-9
            for found, factors in zip(
                largest, (1, 1 / np.where(is_taken, chances, 1 - chances)), strict=True
            ):
                one, other = (
                    np.average(own, 0, panel.sizes[rows] * factors * side) for side in (is_taken, ~is_taken)
                )
                np.maximum(found, np.abs(one - other) / spread, out=found)
    table = pd.DataFrame({"column": scaler.names, "before": largest[0], "after": largest[1]})
    return table[table["before"] > 1e-6].sort_values("before", ascending=False, ignore_index=True)
