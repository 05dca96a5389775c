"""The tensors that one phase of the loop works on."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import Array, Codes
from ..approximators._blocks import distinct_rows, taken
from ..approximators.base import Design
from .constraints import require_an_action
from .qfunction import QFunction
from .rows import Rows
from .schemes import Phase
from .setup import Setup

_MOSTLY_DISTINCT = 0.8
"""Above this share of distinct next states, looking them up costs more than it saves. Set by hand."""


@dataclass(frozen=True)
class NextStates:
    """Of one phase's rows, sorted by group. A terminal row stands in for its own."""

    inputs: Tensor
    source: Codes
    """(state,) the position of a row that leads there, among those that the problem was built from."""
    of_row: Tensor | None
    """(row,) each row's next state, where many rows share one; else each has its own."""
    groups: Codes
    """(state,) in the regression."""
    offset: Tensor | None
    """(draw, state, action) what earlier phases give."""


@dataclass(frozen=True)
class Problem:
    """One phase's rows, on the device."""

    design: Design
    rewards: Tensor
    """(1, row), or (draw, row) where some rows are synthetic."""
    discounts: Tensor
    next_states: NextStates
    offset: Tensor | None
    """(draw, row) what earlier phases give for the logged action."""
    start: Tensor | None
    """Draws of Q at the next states, for the first targets."""
    q_range: tuple[float, float] | None
    horizon: float


def build_problem(
    setup: Setup, rows: Rows, phase: Phase, offset: QFunction, start: QFunction | None = None
) -> Problem:
    """`offset` holds the earlier phases. `start` adds this phase's fit to other rows, to go on from."""
    order, precision = rows.order(phase), setup.precision
    rows = rows[order]
    # How many steps a change takes to fade under the logged policy, whose episodes may end early.
    logged_horizon = 1 / max(1 - setup.gamma * float(rows.continues.mean()), 1 / setup.horizon)
    design = replace(rows.design(phase, offset, setup.q_range), precision=precision, horizon=logged_horizon)
    kept, of_row = _distinct_next_states(rows)
    fitted_as, groups, states = rows.fitted_as(phase)[kept], rows.groups[kept], rows.next_states[kept]

    def tensor(values: Array) -> Tensor:
        return offset.tensor(values).to(precision)

    next_states = NextStates(
        inputs=tensor(offset.scaler(offset.units.to_background(states, groups))),
        source=order[kept],
        of_row=None if of_row is None else offset.tensor(of_row),
        groups=fitted_as,
        offset=None if phase.shared else offset(states, groups, precision),
    )
    return Problem(
        design=design,
        rewards=tensor(rows.rewards.T),
        discounts=tensor(setup.gamma * rows.continues.T),
        next_states=next_states,
        offset=None if phase.shared else taken(offset(rows.states, rows.groups, precision), design.actions),
        start=start(states, groups, precision) if start else next_states.offset,
        q_range=setup.q_range,
        horizon=setup.horizon,
    )


def action_mask(problem: Problem, rows: Rows, phase: Phase, q: QFunction) -> Tensor | None:
    """(state, action): the actions at the next states that have data and are not forbidden; None for all."""
    source = problem.next_states.source
    groups = rows.groups[source]
    allowed = q.mask(rows.next_states[source], groups)
    allowed &= problem.design.counts.any(0) if phase.shared else q.supported[groups]
    require_an_action(allowed, rows.index[source], "the next state of row")
    return None if allowed.all() else q.tensor(allowed)


def _distinct_next_states(rows: Rows) -> tuple[Codes | slice, Codes | None]:
    """Where next states often repeat: the rows with distinct ones, and each row's place among those."""
    following = np.c_[rows.groups, rows.next_states]
    first, place = distinct_rows(torch.as_tensor(following, device="cpu"))
    if len(first) < _MOSTLY_DISTINCT * len(rows) and np.array_equal(following[first][place], following):
        return first, place
    return slice(None), None
