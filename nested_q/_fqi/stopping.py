"""When the loop tunes its approximator, when it stops, and the record of each iteration."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .problem import Problem

_DIVERGED = 1e6
"""Values this many times the discounted rewards will not come back. Any large number would do."""


_SETTLED = 10
"""Tolerances, so by default one posterior deviation. Nearer than that, tuning would find the same."""


@dataclass(frozen=True)
class Step:
    iteration: int
    error: float
    """The estimated distance to the fixed point, in the unit of `NFQI`'s `tol`."""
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
    """Stops when the posterior has settled, which is sooner than every draw has.

    A contraction by γ whose last change was d lies within d·γ / (1 − γ) of its fixed point. That bound is
    applied to the drift of each state's posterior mean and spread. Near ties the debiased backup can swing
    between two iterates for ever, so the drift is averaged over two, and the swing only has to be small.
    """

    def __init__(self, problem: Problem, tol: float, max_iter: int, tuning_times: list[int]) -> None:
        self._tol, self._max_iter, self._horizon = tol, max_iter, problem.horizon
        self._largest = problem.rewards.abs().max().item()
        # Where episodes end, a change fades sooner than γ alone would have it, if later than under the
        # logged policy. On the ward it took 12 to 45 steps, between horizons of 15 and 100.
        self._fading = math.sqrt(problem.horizon * problem.design.horizon)
        self._sizes = problem.design.tensor(
            np.unique(problem.next_states.groups, return_counts=True)[1]
        ).long()
        self.tunings_left = tuning_times
        self._iteration, self._error = 0, math.inf
        self._drift: Tensor | None = None
        self.is_met = False

    def take_tuning(self) -> bool:
        """Whether one is due: at its time, or sooner if the values have settled."""
        has_settled = self._error < _SETTLED * self._tol
        if not self.tunings_left or (self._iteration < self.tunings_left[0] and not has_settled):
            return False
        self.tunings_left, self._error = self.tunings_left[1:], math.inf
        return True

    def _in_worst_groups(self, squares: Tensor) -> Tensor:
        """The root mean in the worst quarter of the groups. Over all states a small group would go unheard,
        and among hundreds of tiny ones some never rest."""
        by_group = torch.segment_reduce(squares, "mean", lengths=self._sizes, unsafe=True)
        return by_group.topk(math.ceil(len(by_group) / 4)).values.mean().sqrt()

    def check(self, drift: Tensor, size: Tensor, value: Tensor, tuned: bool) -> Step:
        """Of the parts of a `Change`. This is an iteration's one read from the device."""
        lasting, self._drift = drift if tuned or self._drift is None else (drift + self._drift) / 2, drift
        to_come = self._in_worst_groups(lasting.square().sum(0)) * max(1.0, self._fading - 1)
        self._error, mean = torch.stack(
            [to_come.maximum(self._in_worst_groups(size.square())), value]
        ).tolist()
        self._iteration += 1
        converged = not self.tunings_left and self._error < self._tol
        has_diverged = not abs(mean) <= _DIVERGED * self._horizon * (self._largest or 1.0)
        self.is_met = converged or has_diverged or self._iteration >= self._max_iter
        return Step(self._iteration, self._error, mean, tuned, converged)
