"""Episodes in the learned dynamics: how well the current policy does, and where it goes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .._fqi.qfunction import QFunction
from .._fqi.schemes import Phase
from .._utils.arrays import Array, Codes
from ..transitions import Transitions
from .model import Dynamics

# All set by hand; benchmarks.dynamics measures the result.
_EPISODES = 48
"""For each group, once to score the policy and once to explore."""
_EXPLORATION = 0.3
"""The share of an exploring episode's actions that are random."""
_HORIZONS = 4
"""The length of an episode. Beyond it, the discount leaves under 2%."""
_MAX_STEPS = 1000
_UNCERTAINTY_CHECKS = 10
"""In an episode. Each needs all draws of the dynamics."""


@dataclass(frozen=True)
class Rollouts:
    totals: Array
    """The greedy episodes' undiscounted rewards, so that a late failure counts as much as an early one."""
    cut: float
    """The share of them that were cut short."""
    states: Array
    groups: Codes


class Simulator:
    def __init__(
        self,
        dynamics: Dynamics,
        data: Transitions,
        phase: Phase,
        horizon: float,
        rng: np.random.Generator,
    ) -> None:
        self._dynamics = dynamics
        self._steps = min(_MAX_STEPS, math.ceil(_HORIZONS * horizon))
        starts = [np.flatnonzero(data.starts & (data.groups == group)) for group in phase.fitted_as]
        chosen = np.concatenate([np.resize(rng.permutation(rows), _EPISODES) for rows in starts])
        self._starts, self._groups = np.tile(data.states[chosen], (2, 1)), np.tile(data.groups[chosen], 2)
        self._explores = np.repeat([False, True], len(chosen))
        self._worst_step = data.rewards[~data.terminals].min()
        self._worst_ending = data.rewards[data.terminals].min(initial=math.inf)
        self._seed = rng.integers(2**62)

    def _worst(self, steps_left: int) -> float:
        """What a rollout that is cut short is charged, so that no policy gains by leaving the data."""
        lasting = self._worst_step * steps_left
        return min(lasting, self._worst_ending + min(0.0, lasting))

    def roll_out(self, q: QFunction) -> Rollouts:
        dynamics, mean_q = self._dynamics, q.quick_mean()
        # Common random numbers, so that the policies' scores can be compared in pairs.
        rng = np.random.default_rng(self._seed)
        states, running = self._starts, np.arange(len(self._starts))
        totals, cut, visited = np.zeros(len(states)), np.zeros(len(states), dtype=bool), []
        for step in range(self._steps):
            groups = self._groups[running]
            visited.append((states, groups))
            preference = mean_q(q.inputs(states, groups), groups).cpu().numpy()
            explore_noise, ending_noise, state_noise, random_preference = (
                rng.random((len(totals), width))[running]
                for width in (1, 1, 1 + states.shape[1], preference.shape[1])
            )
            at_random = self._explores[running, None] & (explore_noise < _EXPLORATION)
            preference = np.where(at_random, random_preference, preference)
            allowed = q.allowed(states, groups)
            actions = np.where(allowed, preference, -np.inf).argmax(1)
            uncertain = dynamics.is_outside(states, groups) | ~allowed.any(1)
            if (step + 1) % math.ceil(self._steps / _UNCERTAINTY_CHECKS) == 0:
                uncertain |= dynamics.is_uncertain(dynamics.deviations(states, actions, groups))
            expected = dynamics.forecast(states, actions, groups)
            ends = ending_noise < dynamics.endings(expected).mean(1, keepdims=True)
            rewards = dynamics.rewards(expected, ends)[:, 0]
            totals[running] += np.where(uncertain, self._worst(self._steps - step), rewards)
            cut[running] = uncertain
            goes_on = ~(uncertain | ends[:, 0])
            states, running = (
                dynamics.next_states(states, groups, expected, state_noise)[goes_on],
                running[goes_on],
            )
            if not len(running):
                break
        states, groups = map(np.concatenate, zip(*visited, strict=True))
        return Rollouts(totals[~self._explores], cut[~self._explores].mean(), states, groups)
