"""The state of the recursion: every draw's value of every next state."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.arrays import Codes
from ..approximators._blocks import spans
from ..approximators.base import Approximator
from . import bellman
from .backups import Backup
from .guard import RangeGuard
from .problem import Problem

_SPREADS_PER_UNIT = 10
"""The default tolerance is then a tenth of a posterior deviation: the Monte Carlo error of 100 draws."""


_SPREAD_WEIGHT = 2
"""An interval loses more coverage by being too narrow than by being off. Set on benchmarks.calibration."""


class Change(NamedTuple):
    by_span: list[Tensor]
    drift: Tensor
    """(3, state) of the values' posterior mean, of their spread, and of what the guard took off."""
    size: Tensor
    """(state,) the root mean square over draws. Like `drift`, it is in each state's own unit."""
    value: Tensor
    """The mean of the new values."""


def _selection(positions: Codes, device: torch.device) -> slice | Tensor:
    """A slice, which copies nothing, wherever there are no gaps: always, with one factor."""
    start, stop = int(positions[0]), int(positions[-1]) + 1
    return slice(start, stop) if stop - start == len(positions) else torch.as_tensor(positions, device=device)


def _bind(approximator: Approximator, problem: Problem, states: slice) -> Callable[[], Tensor]:
    """Draws of Q at a span of the next states."""
    design, next_states, parts = problem.design, problem.next_states, []
    inputs, groups = next_states.inputs[states], next_states.groups[states]
    for component in np.intersect1d(
        design.membership[np.unique(groups)].nonzero()[1], design.components
    ).tolist():
        own = _selection(np.flatnonzero(design.membership[groups, component]), inputs.device)
        parts.append((own, approximator.bind(inputs[own], component)))
    if design.shared and all(isinstance(own, slice) and own == slice(0, len(inputs)) for own, _ in parts):
        return lambda: approximator.linear_response(reduce(torch.add, (predict() for _, predict in parts)))

    def next_q() -> Tensor:
        total = inputs.new_zeros(design.n_draws, design.n_actions, len(inputs)).transpose(1, 2)
        if next_states.offset is not None:
            total += next_states.offset[:, states]
        for own, predict in parts:
            total[:, own] += predict()
        return approximator.linear_response(total)

    return next_q


class NextValues:
    """Held in spans of states, so that Q is never held for all states, draws and actions at once."""

    def __init__(self, problem: Problem, backup: Backup) -> None:
        self._problem, self._backup = problem, backup
        design, n_states = problem.design, len(problem.next_states.inputs)
        self._spans = spans(slice(0, n_states), design.n_draws * design.n_actions, problem.rewards.device)
        self.by_span = [self._first_values(states) for states in self._spans]
        self._guard = RangeGuard(problem, self._spans)
        self._reward_unit = (
            max(problem.rewards.std(correction=0).item(), 1e-3 * problem.rewards.abs().max().item()) or 1.0
        )
        self._taken_off: Tensor | float = 0.0
        self._next_q: list[Callable[[], Tensor]] = []
        self._buffer: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_next_q": [], "_buffer": None}

    def _first_values(self, states: slice) -> Tensor:
        problem = self._problem
        if problem.start is not None:
            return self._backup(problem.start[:, states], states)
        # The fixed point of a constant Q removes most of the slowest transient.
        fading = (1 - problem.discounts.mean()).clamp_min(0.1 / problem.horizon)
        return (problem.rewards.mean() / fading).expand(problem.design.n_draws, states.stop - states.start)

    def targets(self) -> Tensor:
        """(draw, row) Bellman targets, less the offset."""
        problem = self._problem
        # Fresh memory of this size costs more than the arithmetic on it.
        self._buffer = torch.cat(self.by_span, dim=1, out=self._buffer)
        values = problem.next_states.by_row(self._buffer)
        targets = bellman.targets(problem.rewards, problem.discounts, values, problem.q_range, out=values)
        self._guard.observe(targets)
        return targets if problem.offset is None else targets.sub_(problem.offset)

    def forget_features(self) -> None:
        self._next_q = []

    def update(self, approximator: Approximator) -> Change:
        """Back up the approximator's present Q."""
        problem = self._problem
        self._next_q = self._next_q or [_bind(approximator, problem, at) for at in self._spans]
        changes, by_state = [], []
        for span, (states, next_q) in enumerate(zip(self._spans, self._next_q, strict=True)):
            values, old = self._backup(next_q(), states), self.by_span[span]
            free = values.mean(0)
            in_range = free if problem.q_range is None else values.clamp_(*problem.q_range).mean(0)
            mean, spread = self._guard.clamp(values, span).mean(0), bellman.spread(values)
            change, self.by_span[span] = values - old, values
            moves = [change.mean(0), spread - bellman.spread(old), change.square().mean(0).sqrt()]
            by_state.append(torch.stack([mean, spread, free - mean, in_range - mean, *moves]))
            changes.append(change)
        mean, spread, taken_off, guarded, *moves = torch.cat(by_state, dim=1).double()
        unit = (_SPREADS_PER_UNIT * spread).clamp_min(self._reward_unit)
        # The guard can hold the values still while the fit behind them is moving.
        drift = torch.stack([moves[0], _SPREAD_WEIGHT * moves[1], taken_off - self._taken_off]) / unit
        self._taken_off, self._guarded = taken_off, guarded / unit
        return Change(changes, drift, moves[2] / unit, mean.mean())

    def guard_effect(self) -> float:
        """About how far the guard has moved the most affected group's values, in posterior deviations."""
        problem = self._problem
        guarded = problem.next_states.by_row(self._guarded[None])[0]
        per_step = _SPREADS_PER_UNIT * problem.discounts.mean(0) * guarded
        groups = map(problem.design.group_rows, range(problem.design.n_groups))
        shifts = [per_step[rows].mean().abs() for rows in groups if rows.start < rows.stop]
        return torch.stack(shifts).max().item() * problem.design.horizon
