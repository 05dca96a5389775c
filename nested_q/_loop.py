"""Fitted Q-iteration. Every draw runs its own recursion, and all advance as one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _bellman
from .approximators._blocks import spans
from .approximators.base import Approximator, Design

_RUNAWAY = 1e6
"""Values this many times the discounted rewards will not come back."""
_CALM_ITERATIONS = 4
"""Iterations after a tuning or a leap before changes are trusted to be geometric."""
_GPU_STRIDE = 5


@dataclass(frozen=True)
class Successors:
    """The next states of one phase's rows, sorted by group. A terminal row stands in for its own."""

    inputs: Tensor
    of_row: Tensor | None
    """(row,) each row's next state, where many rows share one; else each has its own."""
    covered: dict[int, slice]
    """The states that each fitted component applies to."""
    earlier: Tensor | None
    """(draw, state, action) what earlier phases give."""
    choices: Tensor | None
    """(state, action) what the backup is told besides Q, such as the actions that are allowed."""


@dataclass(frozen=True)
class Problem:
    """One phase's rows, on the device."""

    design: Design
    rewards: Tensor
    """(1, row), or (draw, row) where some rows are imagined."""
    discounts: Tensor
    successors: Successors
    frozen: Tensor | None
    """(draw, row) what earlier phases give for the logged action."""
    start: Tensor | None
    """Draws of Q at the successors, for the first targets."""
    q_range: tuple[float, float] | None
    horizon: float
    """How many steps a change takes to fade: 1 / (1 − γ), or an episode's length for γ = 1."""


@dataclass(frozen=True)
class Step:
    iteration: int
    error: float
    """The estimated distance to the fixed point, in standard deviations of the reward."""
    value: float
    """The mean value of the next states."""
    tuned: bool
    converged: bool


def stride(device: torch.device) -> int:
    """Iterations between two looks at the error, each of which makes the host wait for the device."""
    return 1 if device.type == "cpu" else _GPU_STRIDE


def _tuning_times(tunings: int, horizon: float, max_iter: int) -> list[int]:
    """At the start, then ever more rarely until the targets have nearly settled."""
    last = min(2 * horizon, max_iter // 2)
    return sorted({0, *(math.ceil(last / 3**earlier) for earlier in range(tunings - 1))})


def _bind(approximator: Approximator, problem: Problem, states: slice) -> Callable[[], Tensor]:
    """Draws of Q at a span of the successors."""
    design, successors, parts = problem.design, problem.successors, []
    inputs = successors.inputs[states]
    for component, covered in successors.covered.items():
        own = slice(max(0, covered.start - states.start), min(len(inputs), covered.stop - states.start))
        if own.start < own.stop:
            parts.append((own, approximator.bind(inputs[own], component)))
    if design.shared and len(parts) == 1:
        return parts[0][1]

    def next_q() -> Tensor:
        total = inputs.new_zeros(design.n_draws, design.n_actions, len(inputs)).transpose(1, 2)
        if successors.earlier is not None:
            total += successors.earlier[:, states]
        for own, predict in parts:
            total[:, own] += predict()
        return total

    return next_q


class Loop:
    """Refits the approximator in place. Between calls of `advance`, it can be pickled.

    With `resume`, it has been fitted to other rows of this problem, and is tuned only once more.
    """

    def __init__(
        self,
        approximator: Approximator,
        problem: Problem,
        backup: _bellman.Value,
        rng: np.random.Generator,
        *,
        tol: float,
        max_iter: int,
        resume: bool = False,
    ) -> None:
        self._approximator, self._problem, self._backup = approximator, problem, backup
        self._tol, self._max_iter = tol, max_iter
        design, rewards, n_states = problem.design, problem.rewards, len(problem.successors.inputs)
        self._largest = rewards.abs().max().item()
        self._unit = max(rewards.std(correction=0).item(), 1e-3 * self._largest) or 1.0
        (approximator.resume if resume else approximator.prepare)(design, rng)
        self._pending = [0] if resume else _tuning_times(approximator.tunings, problem.horizon, max_iter)
        self._spans = spans(slice(0, n_states), design.n_draws * design.n_actions, rewards.device)
        self._bound: list[Callable[[], Tensor]] = []
        self._values = [self._first_values(states) for states in self._spans]
        self._changes: list[Tensor] = []
        self._buffer: Tensor | None = None
        self._iteration, self._calm, self._error, self._excess = 0, 0, math.inf, 0.0
        self.is_done = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bound": [], "_buffer": None}

    def _value(self, q: Tensor, states: slice) -> Tensor:
        choices = self._problem.successors.choices
        return self._backup(q, None if choices is None else choices[states])

    def _first_values(self, states: slice) -> Tensor:
        problem = self._problem
        if problem.start is not None:
            return self._value(problem.start[:, states], states)
        # The fixed point of a constant Q removes most of the slowest transient.
        fading = (1 - problem.discounts.mean()).clamp_min(0.1 / problem.horizon)
        return (problem.rewards.mean() / fading).expand(problem.design.n_draws, states.stop - states.start)

    def _targets(self) -> tuple[Tensor, Tensor, Tensor]:
        """(draw, row) targets for the approximator, and each draw's lowest and highest Bellman target."""
        problem, of_row = self._problem, self._problem.successors.of_row
        # Fresh memory of this size costs more than the arithmetic on it.
        values = self._buffer = torch.cat(self._values, dim=1, out=self._buffer)
        if of_row is not None:
            values = values.gather(1, of_row.expand(len(values), -1))
        targets = _bellman.targets(problem.rewards, problem.discounts, values, problem.q_range, out=values)
        lowest, highest = targets.amin(1, keepdim=True), targets.amax(1, keepdim=True)
        return targets if problem.frozen is None else targets.sub_(problem.frozen), lowest, highest

    def _iterate(self, tunes: bool) -> Tensor:
        """The sums of the values' squared changes, of what the clamp took off, and of the values."""
        targets, lowest, highest = self._targets()
        if tunes:
            del self._pending[0]
            self._bound, self._changes, self._calm, self._error = [], [], 0, math.inf
            self._approximator.tune(targets.mean(0).double(), final=not self._pending)
        self._approximator.refit(targets)
        self._bound = self._bound or [_bind(self._approximator, self._problem, at) for at in self._spans]
        self._calm += 1
        sums, changes = [], []
        for span, (states, next_q) in enumerate(zip(self._spans, self._bound, strict=True)):
            values = self._value(next_q(), states)
            unclamped = values.sum()
            # A value beyond every target is extrapolation, which can feed on itself until it diverges.
            change = values.clamp_min_(lowest).clamp_max_(highest) - self._values[span]
            self._values[span], total, flat = values, values.sum(), change.flatten()
            sums.append(torch.stack([flat @ flat, unclamped - total, total]))
            if self._calm >= _CALM_ITERATIONS:
                changes.append(change)
        if self._calm > _CALM_ITERATIONS:
            leap = _bellman.leap(changes, self._changes, self._problem.horizon)
            for values, change in zip(self._values, changes, strict=True):
                values.addcmul_(change, leap)
            self._calm, changes = 0, []
        self._changes = changes
        return torch.stack(sums).double().sum(0)

    def advance(self, iterations: int = 1) -> list[Step]:
        """Only the last of these iterations can end the loop."""
        problem, tuned = self._problem, []
        sums: list[Tensor] = []
        first = self._iteration + 1
        while len(sums) < iterations and self._iteration < self._max_iter:
            pending = self._pending
            tuned.append(bool(pending) and (self._iteration >= pending[0] or self._error < self._tol))
            sums.append(self._iterate(tuned[-1]))
            self._iteration += 1
        means = torch.stack(sums) / (problem.design.n_draws * len(problem.successors.inputs))
        steps = []
        for iteration, (squared_change, excess, value) in enumerate(means.tolist(), first):
            # The clamp can hold the values still while the fit behind them is moving.
            moved, self._excess = max(math.sqrt(squared_change), abs(excess - self._excess)), excess
            self._error = moved * max(1.0, problem.horizon - 1) / self._unit
            converged = iteration == self._iteration and not self._pending and self._error < self._tol
            steps.append(Step(iteration, self._error, value, tuned[iteration - first], converged))
        has_run_away = not abs(value) <= _RUNAWAY * problem.horizon * (self._largest or 1.0)
        self.is_done = converged or has_run_away or self._iteration == self._max_iter
        return steps
