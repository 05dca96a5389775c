"""From transitions to the tensors that one phase of the loop works on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ._bellman import leaning
from ._loop import Problem, Successors
from ._mask import require_an_action
from ._perturbation import Perturbation
from ._qfunction import QFunction
from ._schemes import Phase
from .approximators._regression import taken
from .approximators.base import Design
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
    data: Transitions,
    phase: Phase,
    earlier: QFunction,
    perturbation: Perturbation,
    twicing: float,
    gamma: float,
    q_range: tuple[float, float] | None,
) -> Problem:
    def tensor(values: NDArray[np.generic]) -> torch.Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), device=earlier.device)

    role = np.array([phase.fits.get(group, -1) for group in range(len(data.group_labels))])[data.groups]
    rows = np.flatnonzero(data.usable & (role >= 0))
    rows = rows[np.lexsort((data.actions[rows], role[rows]))]
    counts = np.zeros((max(phase.fits.values()) + 1, len(data.action_labels)), dtype=np.int64)
    np.add.at(counts, (role[rows], data.actions[rows]), 1)
    states, groups, terminals = data.states[rows], data.groups[rows], data.terminals[rows]
    next_states = data._successors[rows]

    inputs = earlier.inputs(states)
    design = Design(
        inputs=inputs,
        actions=tensor(data.actions[rows]),
        counts=counts,
        weights=tensor(np.ones(len(rows))),
        clusters=perturbation.clusters[rows],
        perturbation=tensor(perturbation.noise[:, perturbation.clusters[rows]]),
        twicing=2 * twicing * leaning(earlier.n_draws, inputs),
        shared=phase.shared,
        bounds=q_range if phase.shared else None,
    )
    distinct, of_row = np.unique(np.c_[role[rows], groups, next_states], axis=0, return_inverse=True)
    next_roles, next_groups, next_states = distinct[:, 0], distinct[:, 1].astype(np.int64), distinct[:, 2:]
    allowed = earlier.mask(next_states, next_groups)
    allowed &= counts.any(0) if phase.shared else earlier.supported[next_groups]
    require_an_action(allowed[of_row], data.index[rows], "the next state of row")
    frozen, offset = None, None if allowed.all() else earlier.penalty(allowed)
    if not phase.shared:
        frozen = taken(earlier(states, groups), design.actions)
        offset = earlier(next_states, next_groups).add_(earlier.penalty(allowed))
    covered = {
        c: slice(*np.searchsorted(next_roles, [c, c + 1]).tolist()) if c else slice(None)
        for c in design.components
    }
    return Problem(
        design=design,
        rewards=tensor(data.rewards[rows]),
        discounts=tensor(np.where(terminals, 0.0, gamma)),
        successors=Successors(earlier.inputs(next_states), tensor(of_row), covered, offset),
        frozen=frozen,
        q_range=q_range,
        horizon=horizon(data, gamma),
    )
