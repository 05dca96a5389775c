"""How well a model of a step predicts rows that it has not seen."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd

from .._fqi.rows import Rows
from .._utils.arrays import Array
from ..errors import DataError
from ..transitions import Transitions
from ..transitions._transitions import splitter
from .simulator import Simulator

_HELD_OUT, _SCENARIOS, _MOST_ROWS = 0.2, 32, 2000
"""One fold of the usual five; and enough to know an error within a few percent."""


def _errors(simulator: Simulator, rows: Rows, rng: np.random.Generator) -> pd.DataFrame:
    """Of one group's rows. The baseline is the error of their own mean."""
    shape = (len(rows), _SCENARIOS, 1 + rows.states.shape[1])
    columns = simulator.model.representation.scaler.columns
    uniform = (np.arange(_SCENARIOS)[:, None] + rng.random(shape)) / _SCENARIOS
    forecast, following, rewards, _ = simulator(
        rows.states, rows.actions, rows.groups, rng.permuted(uniform, axis=1)
    )

    def coded(states: Array) -> pd.DataFrame:
        """Of (row, scenario, column) states: the mean of each number, and each category's shares."""
        parts: dict[str, Array] = {}
        for values, column in zip(states.T, columns, strict=True):
            levels = {f"={level}": values == code for code, level in enumerate(column.levels or ())}
            parts |= {
                f"change in {column.name}{name}": own.mean(0)
                for name, own in (levels or {"": values}).items()
            }
        return pd.DataFrame(parts)

    now, goes_on = coded(rows.states[:, None]), rows.continues[:, 0] > 0
    observed = (coded(rows.next_states[:, None]) - now)[goes_on].reindex(now.index)
    observed = observed.assign(reward=rows.rewards[:, 0], terminal=1.0 - goes_on)
    expected = (coded(following) - now).assign(reward=rewards, terminal=1 - forecast.shares[0])
    return pd.DataFrame(
        {"rmse": ((observed - expected) ** 2).mean() ** 0.5, "baseline": observed.std(ddof=0)}
    )


def held_out_errors(
    learn: Callable[[Rows], Simulator], rows: Rows, data: Transitions, rng: np.random.Generator
) -> pd.DataFrame:
    """By group and quantity."""
    held_out = np.isin(
        rows.owners, data.subjects[splitter(data).held_out(_HELD_OUT, int(rng.integers(2**32)))]
    )
    for group in np.unique(rows.groups):
        if not rows.continues[~held_out & (rows.groups == group)].any():
            raise DataError(
                f"Group {data.group_labels[group]!r} has too few rows with a next state to learn its "
                "dynamics from. Use dynamics=None."
            )
    simulator, tested = learn(rows[~held_out]), rows[rng.permutation(np.flatnonzero(held_out))]
    errors = {
        group: _errors(simulator, tested[np.flatnonzero(tested.groups == group)[:_MOST_ROWS]], rng)
        for group in np.unique(tested.groups)
    }
    table = pd.concat(errors, names=["group", "quantity"]).reset_index()
    return table.assign(group=[data.group_labels[group] for group in table["group"]])
