"""From transitions to the tensors that one phase of the loop works on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ._loop import Problem, Successors
from ._mask import require_an_action
from ._qfunction import QFunction
from ._rows import Rows
from ._schemes import Phase
from .approximators._regression import taken
from .transitions import Transitions


def supported_actions(data: Transitions, phases: Sequence[Phase]) -> NDArray[np.bool_]:
    seen = data.action_counts().to_numpy() > 0
    supported = np.zeros_like(seen)
    for phase in phases:
        supported[list(phase.serves)] |= seen[list(phase.fits)].any(0)
    return supported


def horizon(data: Transitions, gamma: float) -> float:
    if gamma < 1:
        return 1 / (1 - gamma)
    return float(max(np.bincount(data.episodes).max(), data.usable.sum() / data.terminals.sum()))


def build(
    rows: Rows,
    phase: Phase,
    earlier: QFunction,
    *,
    twicing: float,
    gamma: float,
    horizon: float,
    q_range: tuple[float, float] | None,
    latest: QFunction | None = None,
) -> Problem:
    """`earlier` holds the frozen phases. `latest` adds this phase's fit to other rows, to go on from."""
    rows = rows[rows.order(phase)]
    design = rows.design(phase, earlier, twicing, q_range)
    distinct, of_row = np.unique(
        np.c_[rows.roles(phase), rows.groups, rows.next_states], axis=0, return_inverse=True
    )
    next_roles, next_groups, next_states = distinct[:, 0], distinct[:, 1].astype(np.int64), distinct[:, 2:]
    allowed = earlier.mask(next_states, next_groups)
    allowed &= design.counts.any(0) if phase.shared else earlier.supported[next_groups]
    require_an_action(allowed[of_row], rows.index, "the next state of row")
    frozen = None if phase.shared else taken(earlier(rows.states, rows.groups), design.actions)

    def next_q(q: QFunction) -> Tensor:
        return q(next_states, next_groups).add_(q.penalty(allowed))

    offset = next_q(earlier) if not phase.shared else None if allowed.all() else earlier.penalty(allowed)
    covered = {
        c: slice(*np.searchsorted(next_roles, [c, c + 1]).tolist()) if c else slice(None)
        for c in design.components
    }
    return Problem(
        design=design,
        rewards=earlier.tensor(rows.rewards.T),
        discounts=earlier.tensor(gamma * rows.continues.T),
        successors=Successors(earlier.inputs(next_states), earlier.tensor(of_row), covered, offset),
        frozen=frozen,
        start=next_q(latest) if latest else None if phase.shared else offset,
        q_range=q_range,
        horizon=horizon,
    )
