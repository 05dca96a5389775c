"""Model-based rounds: fit, try the policy in the learned model, add synthetic rows where it went."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._fqi.qfunction import QFunction
from .._fqi.rows import Rows
from .._fqi.schemes import Phase
from .._fqi.setup import Setup
from .._utils.arrays import Array
from .model import Dynamics
from .rollouts import Rollouts, Simulator
from .synthetic import RolloutSampler

# Set by hand, so that the CartPole fit of benchmarks.dynamics takes under a minute.
_ROUND = 20
"""Iterations on one set of synthetic rows, unless `max_iter` leaves room for more."""
_ROUNDS = 7
_ROUNDS_KEPT = 2
"""Older synthetic rows follow too old a policy."""
MOST_DEFAULT_DRAWS = 64

DEFAULT_MAX_ITER = _ROUNDS * _ROUND


def round_length(max_iter: int) -> int:
    return max(_ROUND, math.ceil(max_iter / _ROUNDS))


def choose(totals: Array, converged: Sequence[bool]) -> int:
    """From (round, episode) rewards, the last round that is not clearly behind the best.

    Only a converged round has sound intervals, so it may lag by more.
    """
    behind = totals[totals.mean(1).argmax()] - totals
    allowance = np.where(converged, 3, 1) * behind.std(1) / math.sqrt(totals.shape[1])
    return int(np.flatnonzero(behind.mean(1) <= allowance)[-1])


class Rounds:
    """Those of one phase.

    References:
        Sutton (1991), Dyna, an integrated architecture for learning, planning, and reacting,
        SIGART Bulletin 2(4).
    """

    def __init__(self, dynamics: Dynamics, setup: Setup, phase: Phase, rng: np.random.Generator) -> None:
        self._dynamics, self._setup, self._rng = dynamics, setup, rng
        self._simulator = Simulator(dynamics, setup.data, phase, setup.horizon, rng)
        self._synthetic: list[Rows] = []
        self._totals: list[Array] = []

    def rows(self) -> Rows:
        """Logged and synthetic."""
        return sum(self._synthetic[-_ROUNDS_KEPT:], self._setup.logged_rows())

    def roll_out(self, q: QFunction) -> Rollouts:
        rollouts = self._simulator.roll_out(q)
        self._totals.append(rollouts.totals)
        return rollouts

    def add_rows(self, q: QFunction, rollouts: Rollouts) -> None:
        sampler = RolloutSampler(self._dynamics, q, self._setup.gamma, self._setup.horizon)
        self._synthetic.append(sampler.rows(rollouts, self._rng))

    @property
    def are_enough(self) -> bool:
        return len(self._synthetic) >= _ROUNDS_KEPT

    def best(self, converged: Sequence[bool]) -> int:
        return choose(np.array(self._totals), converged)
