"""Fitted Q-iteration. Every draw runs its own recursion, and all advance as one tensor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from ..approximators.base import Approximator
from . import guard
from .backups import Backup
from .extrapolation import Anderson
from .problem import Problem
from .stopping import Step, StoppingRule, tuning_times
from .values import NextValues


@contextmanager
def fitting_context() -> Iterator[None]:
    # NumPy's idle BLAS threads would spin against torch's.
    with torch.no_grad(), threadpool_limits(1, user_api="blas"):
        yield


class Loop:
    """Refits the approximator in place. Between calls of `advance`, it can be pickled.

    With `resume`, it has been fitted to other rows of this problem, and is tuned only once more.

    References:
        Ernst, Geurts and Wehenkel (2005), Tree-based batch mode reinforcement learning, JMLR 6.
        A recursion for each draw: Osband, Van Roy, Russo and Wen (2019), Deep exploration via
        randomized value functions, JMLR 20.
    """

    def __init__(
        self,
        approximator: Approximator,
        problem: Problem,
        backup: Backup,
        rng: np.random.Generator,
        *,
        tol: float,
        max_iter: int,
        resume: bool = False,
    ) -> None:
        (approximator.resume if resume else approximator.prepare)(problem.design, rng)
        times = [0] if resume else tuning_times(approximator.tunings, problem.design.horizon, max_iter)
        self._approximator = approximator
        self._values = NextValues(problem, backup)
        self._extrapolation = Anderson(problem.horizon)
        self._stopping = StoppingRule(problem, tol, max_iter, times)

    @property
    def is_done(self) -> bool:
        return self._stopping.is_met

    def cautions(self) -> list[str]:
        """Of a loop that has converged. While values still move, the guard's lasting effect is unknown."""
        return self._approximator.cautions() + guard.cautions(self._values.guard_effect())

    def advance(self) -> Step:
        """One iteration."""
        targets = self._values.targets()
        if tuned := self._stopping.take_tuning():
            self._values.forget_features()
            self._extrapolation.restart()
            self._approximator.tune(targets.mean(0).double(), final=not self._stopping.tunings_left)
        self._approximator.refit(targets)
        change = self._values.update(self._approximator)
        self._extrapolation.extrapolate(self._values.by_span, change.by_span)
        return self._stopping.check(change.drift, change.size, change.value, tuned)
