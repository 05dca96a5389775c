"""Whether a stage's fit misses an effect of the action before it.

Backward induction sees an action's later effects only through the next stage's Q. Whatever that leaves in its
residuals is lost to the earlier contrast (Wallace and Moodie, 2015, Biometrics 71(3)).
"""

from __future__ import annotations

import numpy as np
from scipy.stats import norm

from ..transitions import Transitions
from ..transitions._episodes import weights_of
from ..transitions._transitions import take
from ._fitted import Fitted

_MOST_ROWS = 5000
_SIZE, _LEAST_CORRELATION = 0.001, 0.05
"""Of each stage's test; and the misfit that a large table may show without a warning. Set by hand."""


def missed_effect(fit: Fitted, data: Transitions) -> str | None:
    """A score test of the next stage's residuals against each action, alone and times each column."""
    has_next = np.roll(data.usable & ~data.starts, -1) & (np.roll(data.visits, -1) == data.visits + 1)
    for stage in range(1, len(fit.q.stages) if fit.settings["gamma"] else 0):
        rows = np.flatnonzero(has_next & (data.states[:, -1] == stage))
        if not len(rows := rows[:: 1 + len(rows) // _MOST_ROWS]):
            continue
        residuals = fit.residuals(take(data, rows + 1)) * weights_of(data)[rows + 1]
        residuals, states = residuals - residuals.mean(), data.states[rows]
        varying = np.flatnonzero(np.ptp(states, axis=0))
        inputs = np.c_[np.ones(len(rows)), (states - states.mean(0))[:, varying]]
        taken = data.actions[rows, None] == np.unique(data.actions[rows])
        scores = (taken - taken.mean(0)) * residuals[:, None]
        t = np.abs(inputs.T @ scores) / np.sqrt(inputs.T**2 @ scores**2).clip(1e-300)
        if t.max() > max(norm.isf(_SIZE / 2 / t.size), _LEAST_CORRELATION * np.sqrt(len(rows))):
            place = t.max(1).argmax()
            how = f" that depends on {data.schema.columns[varying[place - 1]].name!r}" if place else ""
            return (
                f"The fit of stage {stage + 1} misses an effect of the action before it{how} "
                f"(t = {t.max():.1f}), so the contrasts of stage {stage} are biased. Put that action and its "
                "state among the later stage's columns, with `lags` or find_history=True; the linear class "
                "also needs their product in its `formula`, such as 'age * action_lag1'."
            )
    return None
