"""The state of the recursion: every draw's value of every next state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..approximators._blocks import spans
from ..approximators.base import Approximator
from . import bellman
from .backups import Backup
from .problem import Problem


class Change(NamedTuple):
    by_span: list[Tensor]
    means: Tensor
    """Of the squared changes, of what the clamp took off, and of the new values."""


def _bind(approximator: Approximator, problem: Problem, states: slice) -> Callable[[], Tensor]:
    """Draws of Q at a span of the next states."""
    design, next_states, parts = problem.design, problem.next_states, []
    inputs = next_states.inputs[states]
    for component, covered in next_states.covered.items():
        own = slice(max(0, covered.start - states.start), min(len(inputs), covered.stop - states.start))
        if own.start < own.stop:
            parts.append((own, approximator.bind(inputs[own], component)))
    if design.shared and len(parts) == 1:
        return parts[0][1]

    def next_q() -> Tensor:
        total = inputs.new_zeros(design.n_draws, design.n_actions, len(inputs)).transpose(1, 2)
        if next_states.offset is not None:
            total += next_states.offset[:, states]
        for own, predict in parts:
            total[:, own] += predict()
        return total

    return next_q


class NextValues:
    """Held in spans of states, so that Q is never held for all states, draws and actions at once."""

    def __init__(self, problem: Problem, backup: Backup) -> None:
        self._problem, self._backup = problem, backup
        design, n_states = problem.design, len(problem.next_states.inputs)
        self._spans = spans(slice(0, n_states), design.n_draws * design.n_actions, problem.rewards.device)
        self.by_span = [self._first_values(states) for states in self._spans]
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
        problem, of_row = self._problem, self._problem.next_states.of_row
        # Fresh memory of this size costs more than the arithmetic on it.
        values = self._buffer = torch.cat(self.by_span, dim=1, out=self._buffer)
        if of_row is not None:
            values = values.gather(1, of_row.expand(len(values), -1))
        targets = bellman.targets(problem.rewards, problem.discounts, values, problem.q_range, out=values)
        self._lowest, self._highest = targets.amin(1, keepdim=True), targets.amax(1, keepdim=True)
        return targets if problem.offset is None else targets.sub_(problem.offset)

    def forget_features(self) -> None:
        self._next_q = []

    def update(self, approximator: Approximator) -> Change:
        """Back up the approximator's present Q."""
        self._next_q = self._next_q or [_bind(approximator, self._problem, at) for at in self._spans]
        sums, changes = [], []
        for span, (states, next_q) in enumerate(zip(self._spans, self._next_q, strict=True)):
            values = self._backup(next_q(), states)
            unclamped = values.sum()
            # A value beyond every target is extrapolation, which can feed on itself until it diverges.
            change = values.clamp_min_(self._lowest).clamp_max_(self._highest) - self.by_span[span]
            self.by_span[span], total, flat = values, values.sum(), change.flatten()
            sums.append(torch.stack([flat @ flat, unclamped - total, total]))
            changes.append(change)
        return Change(changes, torch.stack(sums).double().sum(0) / sum(c.numel() for c in changes))
