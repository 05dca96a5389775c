"""When the loop tunes its approximator, when it stops, and the record of each iteration."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .problem import Problem

_DIVERGED = 1e6
"""Values this many times the discounted rewards will not come back. Any large number would do."""


@dataclass(frozen=True)
class Step:
    iteration: int
    error: float
    """The estimated distance to the fixed point, in standard deviations of the reward."""
    value: float
    """The mean value of the next states."""
    tuned: bool
    converged: bool


def default_max_iter(horizon: float) -> int:
    """Twenty horizons shrink an error by e⁻²⁰."""
    return min(5000, round(20 * horizon) + 50)


def tuning_times(tunings: int, horizon: float, max_iter: int) -> list[int]:
    """At the start, then ever more rarely until the targets have nearly settled."""
    last = min(2 * horizon, max_iter // 2)
    return sorted({0, *(math.ceil(last / 3**earlier) for earlier in range(tunings - 1))})


class StoppingRule:
    """A contraction by γ whose last change was d lies within d·γ / (1 − γ) of its fixed point.

    Changes stay on the device until `check` reads them, since each read makes the host wait.
    """

    def __init__(self, problem: Problem, tol: float, max_iter: int, tuning_times: list[int]) -> None:
        self._tol, self._max_iter, self._horizon = tol, max_iter, problem.horizon
        self._largest = problem.rewards.abs().max().item()
        self._unit = max(problem.rewards.std(correction=0).item(), 1e-3 * self._largest) or 1.0
        self.tunings_left = tuning_times
        self._unread: list[tuple[Tensor, bool]] = []
        self._iteration, self._error, self._clamped = 0, math.inf, 0.0
        self.is_met = False

    @property
    def iterations_left(self) -> int:
        return self._max_iter - self._iteration

    def take_tuning(self) -> bool:
        """Whether one is due: at its time, or sooner if the values have settled."""
        if not self.tunings_left or (self._iteration < self.tunings_left[0] and not self._error < self._tol):
            return False
        self.tunings_left, self._error = self.tunings_left[1:], math.inf
        return True

    def record(self, means: Tensor, tuned: bool) -> None:
        """The means of the values' squared changes, of what the clamp took off, and of the values."""
        self._unread.append((means, tuned))
        self._iteration += 1

    def check(self) -> list[Step]:
        """The iterations since the last call. Only the last of them can meet the rule."""
        means, tuned = zip(*self._unread, strict=True)
        first, steps, self._unread = self._iteration - len(means) + 1, [], []
        for iteration, (squared_change, clamped, value) in enumerate(torch.stack(means).tolist(), first):
            # The clamp can hold the values still while the fit behind them is moving.
            moved, self._clamped = max(math.sqrt(squared_change), abs(clamped - self._clamped)), clamped
            self._error = moved * max(1.0, self._horizon - 1) / self._unit
            converged = iteration == self._iteration and not self.tunings_left and self._error < self._tol
            steps.append(Step(iteration, self._error, value, tuned[iteration - first], converged))
        has_diverged = not abs(value) <= _DIVERGED * self._horizon * (self._largest or 1.0)
        self.is_met = converged or has_diverged or not self.iterations_left
        return steps
