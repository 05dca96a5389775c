"""Fitted Q-iteration. Every draw runs its own recursion, and all advance as one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from . import _bellman
from .approximators.base import Approximator, Design

_RUNAWAY = 1e6
"""Values this many times the discounted rewards will not come back."""
_CALM_ITERATIONS = 4
"""Iterations after a tuning or a leap before changes are trusted to be geometric."""


@dataclass(frozen=True)
class Successors:
    """The distinct next states of one phase's rows, sorted by group."""

    inputs: Tensor
    of_row: Tensor
    """(row,) each row's next state. A terminal row names its own state, so that convergence sees it too."""
    covered: dict[int, slice]
    """The states that each fitted component applies to."""
    offset: Tensor | None
    """Added to their Q: what earlier phases give, and −inf for actions with no data."""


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


def _tuning_times(tunings: int, horizon: float, max_iter: int) -> list[int]:
    """At the start, then ever more rarely until the targets have nearly settled."""
    last = min(2 * horizon, max_iter // 2)
    return sorted({0, *(math.ceil(last / 3**earlier) for earlier in range(tunings - 1))})


def _bind(approximator: Approximator, design: Design, successors: Successors) -> Callable[[], Tensor]:
    parts = [(rows, approximator.bind(successors.inputs[rows], c)) for c, rows in successors.covered.items()]
    total = design.inputs.new_empty(design.n_draws, design.n_actions, len(successors.inputs)).transpose(1, 2)

    def next_q() -> Tensor:
        if successors.offset is None:
            total.zero_()
        else:
            total.copy_(successors.offset)
        for rows, predict in parts:
            total[:, rows] += predict()
        return total

    return next_q


def _first_values(problem: Problem, backup: Callable[[Tensor], Tensor]) -> Tensor:
    if problem.start is not None:
        return backup(problem.start)
    # The fixed point of a constant Q removes most of the slowest transient.
    fading = (1 - problem.discounts.mean()).clamp_min(0.1 / problem.horizon)
    return (problem.rewards.mean() / fading).expand(problem.design.n_draws, len(problem.successors.inputs))


def iterate(
    approximator: Approximator,
    problem: Problem,
    backup: Callable[[Tensor], Tensor],
    rng: np.random.Generator,
    *,
    tol: float,
    max_iter: int,
    resume: bool = False,
) -> Iterator[Step]:
    """Refit the approximator in place, yielding after each iteration.

    With `resume`, it has been fitted to other rows of this problem, and is tuned only once more.
    """
    rewards, successors = problem.rewards, problem.successors
    largest = rewards.abs().max().item()
    unit = max(rewards.std(correction=0).item(), 1e-3 * largest) or 1.0
    (approximator.resume if resume else approximator.prepare)(problem.design, rng)
    pending = [0] if resume else _tuning_times(approximator.tunings, problem.horizon, max_iter)
    values = _first_values(problem, backup)
    change, excess, error, calm = values, 0.0, math.inf, 0
    for iteration in range(max_iter):
        next_values = values.gather(1, successors.of_row.expand(len(values), -1))
        targets = _bellman.targets(rewards, problem.discounts, next_values, problem.q_range)
        lowest, highest = targets.amin(1, keepdim=True), targets.amax(1, keepdim=True)
        if problem.frozen is not None:
            targets -= problem.frozen
        tuned = bool(pending) and (iteration >= pending[0] or error < tol)
        if tuned:
            del pending[0]
            approximator.tune(targets.mean(0), final=not pending)
            next_q, calm = _bind(approximator, problem.design, successors), 0
        approximator.refit(targets)

        # A value beyond every target is extrapolation, which can feed on itself until it diverges.
        unclamped = backup(next_q())
        updated = unclamped.clamp(lowest, highest)
        values, change, earlier_change = updated, updated - values, change
        # The clamp can hold the values still while the fit behind them is moving.
        excess, earlier_excess = (unclamped.mean() - updated.mean()).item(), excess
        moved = max(change.norm().item() / math.sqrt(change.numel()), abs(excess - earlier_excess))
        error = moved * max(1.0, problem.horizon - 1) / unit
        value, converged = values.mean().item(), not pending and error < tol
        yield Step(iteration + 1, error, value, tuned, converged)
        if converged or not abs(value) <= _RUNAWAY * problem.horizon * (largest or 1.0):
            return
        calm += 1
        if calm > _CALM_ITERATIONS:
            values, calm = values + _bellman.remaining_change(change, earlier_change, problem.horizon), 0
