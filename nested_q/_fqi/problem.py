"""The tensors that one phase of the loop works on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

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


class Moves(NamedTuple):
    """A sparse matrix of the chances that each row leads to each next state, by rows."""

    states: Tensor
    starts: Tensor
    chances: Tensor

    def expectation(self, values: Tensor) -> Tensor:
        """From (draw, state) to (draw, row)."""
        by_state = values.T.contiguous()
        return embedding_bag(
            self.states, by_state, self.starts, mode="sum", per_sample_weights=self.chances
        ).T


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
    moves: tuple[Moves, ...] = ()
    """Where the rows come from a model, and each may lead to many states: a product, from the right."""

    def by_row(self, values: Tensor) -> Tensor:
        """From (draw, state) to (draw, row)."""
        for factor in self.moves:
            values = factor.expectation(values)
        return values if self.of_row is None else values.gather(1, self.of_row.expand(len(values), -1))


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
    logged_horizon = 1 / max(1 - float(rows.discounts(setup.gamma).mean()), 1 / setup.horizon)
    bounds = setup.q_range if phase.shared else None
    design = replace(rows.design(phase, offset), bounds=bounds, precision=precision, horizon=logged_horizon)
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
        discounts=tensor(rows.discounts(setup.gamma).T),
        next_states=next_states,
        offset=None if phase.shared else taken(offset(rows.states, rows.groups, precision), design.actions),
        start=start(states, groups, precision, linear=True) if start else next_states.offset,
        q_range=setup.q_range,
        horizon=setup.horizon,
    )


def action_mask(problem: Problem, rows: Rows, phase: Phase, q: QFunction) -> Tensor | None:
    """(state, action): the actions at the next states that have data and are not forbidden; None for all."""
    source = problem.next_states.source
    groups = rows.groups[source]
    among = np.asarray(problem.design.counts.any(0)) if phase.shared else True
    allowed = q.allowed(rows.next_states[source], groups, among)
    require_an_action(allowed, rows.index[source], "the next state of row")
    return None if allowed.all() else q.tensor(allowed)


def _distinct_next_states(rows: Rows) -> tuple[Codes | slice, Codes | None]:
    """Where next states often repeat: the rows with distinct ones, and each row's place among those."""
    following = np.c_[rows.groups, rows.next_states]
    first, place = distinct_rows(torch.as_tensor(following, device="cpu"))
    if len(first) < _MOSTLY_DISTINCT * len(rows) and np.array_equal(following[first][place], following):
        return first, place
    return slice(None), None
