"""From transitions to the tensors that one phase of the loop works on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._loop import Problem, Successors
from ._mask import require_an_action
from ._qfunction import QFunction
from ._rows import Rows
from ._schemes import Phase
from .approximators._blocks import distinct_rows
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
    precision: torch.dtype = torch.float64,
    latest: QFunction | None = None,
    policy: NDArray[np.float64] | None = None,
) -> Problem:
    """`earlier` holds the frozen phases. `latest` adds this phase's fit to other rows, to go on from.

    The backup is told which actions are allowed, or else a (row, action) `policy` at the next states.
    """
    order = rows.order(phase)
    rows = rows[order]
    design = replace(rows.design(phase, earlier, twicing, q_range), precision=precision)
    kept, of_row = _shared_successors(rows)
    roles, groups, states = rows.roles(phase)[kept], rows.groups[kept], rows.next_states[kept]

    def tensor(values: NDArray[np.float64]) -> Tensor:
        return earlier.tensor(values).to(precision)

    if policy is None:
        allowed = earlier.mask(states, groups)
        allowed &= design.counts.any(0) if phase.shared else earlier.supported[groups]
        require_an_action(allowed if of_row is None else allowed[of_row], rows.index, "the next state of row")
        choices = None if allowed.all() else earlier.tensor(allowed)
    else:
        choices = tensor(policy[order][kept])
    frozen = None if phase.shared else taken(earlier(rows.states, rows.groups, precision), design.actions)
    next_frozen = None if phase.shared else earlier(states, groups, precision)
    covered = {
        c: slice(*np.searchsorted(roles, [c, c + 1]).tolist()) if c else slice(0, len(roles))
        for c in design.components
    }
    places = None if of_row is None else earlier.tensor(of_row)
    return Problem(
        design=design,
        rewards=tensor(rows.rewards.T),
        discounts=tensor(gamma * rows.continues.T),
        successors=Successors(tensor(earlier.scaler(states)), places, covered, next_frozen, choices),
        frozen=frozen,
        start=latest(states, groups, precision) if latest else next_frozen,
        q_range=q_range,
        horizon=horizon,
    )


def _shared_successors(rows: Rows) -> tuple[NDArray[np.int64] | slice, NDArray[np.int64] | None]:
    """Where next states often repeat: the rows with distinct ones, and each row's place among those."""
    successors = np.c_[rows.groups, rows.next_states]
    first, place = distinct_rows(torch.as_tensor(successors, device="cpu"))
    if len(first) < 0.8 * len(rows) and np.array_equal(successors[first][place], successors):
        return first, place
    return slice(None), None
