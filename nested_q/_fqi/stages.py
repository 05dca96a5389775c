"""Backward induction: each stage is a problem of single decisions, whose rewards hold the next one's values.

A row keeps its perturbation in every stage, so a draw's errors in the stages go together as the data's do.

References:
    Murphy (2005), A generalization error for Q-learning, JMLR 6.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from .._tables.schema import Scaler
from .._utils.arrays import Codes
from ..approximators._blocks import taken
from ..errors import DataError
from ..transitions import Transitions
from ..transitions._stages import constants_by_stage
from ..transitions._transitions import take
from .qfunction import QFunction, chunks
from .rows import Rows
from .setup import Setup, supported_actions


def rows_of(data: Transitions, stage: int) -> Codes:
    return np.flatnonzero(data.usable & (data.states[:, -1] == stage))


def with_empty_stages(setup: Setup) -> Setup:
    """Each stage has its own actions, and its own scaling, which switches off what it does not measure."""
    data, zero, stages = setup.data, setup.zero, []
    for stage in range(1, int(data.states[:, -1].max()) + 1):
        if not len(own := take(data, rows_of(data, stage))):
            raise DataError(f"No row of stage {stage} is terminal or has a next state. Lower the horizon.")
        scaler = Scaler.learn(data.schema.columns, zero.units.to_background(own.states, own.groups))
        supported = supported_actions(own, setup.phases)
        stages.append(replace(zero, scaler=scaler, supported=supported, support=None, least_propensity=None))
    return replace(setup, zero=replace(zero, stages=stages, constants=constants_by_stage(data)))


def of_stage(setup: Setup, stage: int) -> Setup:
    """With that stage's rows alone."""
    rows = rows_of(setup.data, stage)
    perturbation = replace(setup.perturbation, clusters=setup.perturbation.clusters[rows])
    return replace(setup, data=take(setup.data, rows), perturbation=perturbation)


def as_decisions(
    setup: Setup, rows: Rows, q: QFunction, stage: int, backup: Callable[[Tensor, Codes], Tensor]
) -> Setup:
    """For what a stage's rows add to `q`, which has the later stages and whatever all stages share.

    Args:
        backup: From draws of Q at the next states of the rows at some positions, to (draw, row) values.
    """
    targets, discounts = rows.rewards + np.zeros(q.n_draws), rows.discounts(setup.gamma)
    going_on = np.flatnonzero(rows.continues[:, 0])
    for own in (going_on[chunk] for chunk in chunks(len(going_on))):
        draws = q(rows.next_states[own], rows.groups[own], linear=True)
        values = backup(draws.clamp_(*setup.q_range) if setup.q_range else draws, own)
        targets[own] += discounts[own] * values.T.cpu().numpy()
    if setup.q_range:
        targets = targets.clip(*setup.q_range)
    for part in chunks(len(rows)) if q.phases else ():
        shared = taken(q(rows.states[part], rows.groups[part]), q.tensor(rows.actions[part]))
        targets[part] -= shared.T.cpu().numpy()
    return replace(
        setup,
        zero=q.stages[stage - 1],
        horizon=1.0,
        q_range=None if q.phases else setup.q_range,
        link=None if q.phases else setup.link,
        rows=replace(rows, rewards=targets, continues=0 * rows.continues, next_states=rows.states),
    )
