"""From a phase's logged rows to the problem that the loop solves: a row for each group, anchor and action."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array

from .._fqi.constraints import require_an_action
from .._fqi.problem import Moves, Problem, build_problem
from .._fqi.qfunction import QFunction
from .._fqi.rows import Rows
from .._fqi.schemes import Phase
from .._fqi.setup import Setup
from .._fqi.stopping import default_max_iter
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError
from . import gain, learning
from .anchors import Anchors
from .planning import Process
from .representation import Steps


class Plan(NamedTuple):
    rows: Rows
    problem: Problem
    anchors: Anchors
    cautions: list[str]


def plan(setup: Setup, phase: Phase, q: QFunction, rng: np.random.Generator, *, cautious: bool) -> Plan:
    """With `cautious`, it narrows the support in `q` for the phase's groups, unless its gain is clear."""
    logged = setup.logged_rows()
    order = logged.order(phase)
    logged, is_first = logged[order], setup.data.starts[setup.data.usable][order]
    steps = Steps.of(logged, phase, q.units)
    if not steps.goes_on.any():
        raise DataError("FactoredModel needs rows with a next state. For single steps, use another class.")
    # Of groups that are fitted as one, the first stands for all. A typical level has no rows.
    standing_for = {fitted_as: group for group, fitted_as in reversed(phase.fitted_as.items())}
    view = learning.view(steps, q.scaler, q.learned_support.centres, rng)
    sizes = learning.Sizes(
        max(standing_for) + 1, q.supported.shape[1], q.n_draws, default_max_iter(setup.horizon)
    )
    anchors, planner = view.anchors, learning.planner(view, logged.action_columns, sizes, setup.gamma, rng)
    n_groups, n_anchors, n_actions = shape = planner.shape

    groups = np.repeat([standing_for.get(own, 0) for own in range(n_groups)], n_anchors)
    states = q.units.from_background(np.tile(anchors.states, (n_groups, 1)), groups)
    allowed = q.allowed(states, groups)
    require_an_action(allowed, pd.RangeIndex(len(states)), "the model's state")
    process = planner.process(allowed.reshape(shape), q.n_draws, rng)
    if cautious:
        data, propensities = setup.data, q.usual_care(states, groups).propensities
        visits, starts = np.zeros((2, *shape[:2]))
        np.add.at(visits, (steps.groups, anchors.of_state), 1)
        np.add.at(starts, (steps.groups, anchors.of_state), is_first)
        gains = gain.by_group(planner, process, allowed.reshape(shape), propensities, visits)
        subjects = np.unique(data.subjects[np.isin(data.groups, list(phase.fitted_as))])
        is_worse = np.full(n_groups, not gain.is_clear(gains.sum(0), len(subjects)))
        # Each group keeps as close to usual care as it can without being rated below it.
        for ratio in gain.CAUTIOUS_RATIOS:
            if not (loosened := [group for group, own in phase.fitted_as.items() if is_worse[own]]):
                break
            q.learned_support.least_ratios[loosened] = ratio
            allowed = q.allowed(states, groups).reshape(shape)
            process = planner.process(allowed, q.n_draws, rng)
            is_worse = gain.by_group(planner, process, allowed, propensities, starts).mean(1) < 0

    kept = np.flatnonzero(np.isin(range(n_groups), list(standing_for)).repeat(n_anchors * n_actions))
    rows = _rows(process, states, groups)[kept]
    problem = build_problem(setup, rows, phase, q)
    reached = kept[problem.next_states.source] // n_actions
    moves = process.terms[:, reached], process.moves[kept[rows.order(phase)]]
    next_states = replace(problem.next_states, of_row=None, moves=tuple(_on(q.device, one) for one in moves))
    start = q.tensor(process.q.reshape(-1, n_actions)[reached]).expand(q.n_draws, -1, -1)
    cautions = _of_levelling(planner.is_levelled[steps.groups, anchors.of_next][steps.goes_on])
    return Plan(rows, replace(problem, next_states=next_states, start=start), anchors, cautions)


def _of_levelling(is_levelled: Flags) -> list[str]:
    """Given a flag for each logged next state."""
    caution = (
        f"Around {is_levelled.sum():,} of {len(is_levelled):,} next states, FactoredModel took the value "
        "to be flat, since its slope would have led beyond what the rewards allow. Small effects of an "
        "action may be missed there. Look for outlying values, or for states that drift out of the log."
    )
    return [caution] if is_levelled.any() else []


def _rows(process: Process, states: Array, groups: Codes) -> Rows:
    """Each has its own state for a next one, which makes the anchors the problem's next states."""
    (n_rows, n_draws), n_actions = process.rewards.shape, process.q.shape[2]
    states = states.repeat(n_actions, 0)
    return Rows(
        states=states,
        actions=np.arange(n_rows) % n_actions,
        groups=groups.repeat(n_actions),
        next_states=states,
        rewards=process.rewards,
        continues=process.continues[:, None],
        clusters=np.zeros(n_rows, np.int64),
        index=pd.RangeIndex(n_rows),
        noise=np.zeros((n_draws, 1), np.float32),
    )


def _on(device: torch.device, matrix: csr_array) -> Moves:
    parts = (matrix.indices.astype(np.int64), matrix.indptr[:-1].astype(np.int64), matrix.data)
    return Moves(*(torch.as_tensor(part, device=device) for part in parts))
