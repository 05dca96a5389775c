"""Episodes in the learned dynamics: how well the current policy does, and where it goes."""

from __future__ import annotations

import math

import numpy as np

from .._fqi.qfunction import QFunction
from .._fqi.schemes import Phase
from .._utils.arrays import Array
from ..transitions import Transitions
from .simulated import Visited
from .simulator import Simulator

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


class Rollouts:
    def __init__(
        self,
        simulator: Simulator,
        data: Transitions,
        phase: Phase,
        horizon: float,
        rng: np.random.Generator,
    ) -> None:
        self._simulator = simulator
        self._steps = min(_MAX_STEPS, math.ceil(_HORIZONS * horizon))
        starts = [np.flatnonzero(data.starts & (data.groups == group)) for group in phase.fitted_as]
        chosen = np.concatenate([np.resize(rng.permutation(rows), _EPISODES) for rows in starts])
        self._starts = Visited(data.states, data.groups, data.subjects).at(np.tile(chosen, 2))
        self._explores = np.repeat([False, True], len(chosen))
        self._worst_step = data.rewards[~data.terminals].min()
        self._worst_ending = data.rewards[data.terminals].min(initial=math.inf)
        self._seed = rng.integers(2**62)

    def _worst(self, steps_left: int) -> float:
        """What a rollout that is cut short is charged, so that no policy gains by leaving the data."""
        lasting = self._worst_step * steps_left
        return min(lasting, self._worst_ending + min(0.0, lasting))

    def __call__(self, q: QFunction) -> tuple[Array, float, Visited]:
        """The greedy episodes' rewards, the share of them that were cut short, and all the states visited.

        The rewards are undiscounted, so that a late failure counts as much as an early one.
        """
        simulator, mean_q = self._simulator, q.quick_mean()
        # Common random numbers, so that the policies' scores can be compared in pairs.
        rng = np.random.default_rng(self._seed)
        states, running = self._starts.states, np.arange(len(self._explores))
        totals, cut, visited = np.zeros(len(states)), np.zeros(len(states), dtype=bool), []
        for step in range(self._steps):
            groups = self._starts.groups[running]
            visited.append((states, groups, self._starts.subjects[running]))
            preference = mean_q(states, groups)
            explore_noise, ending_noise, state_noise, random_preference = (
                rng.random((len(totals), width))[running]
                for width in (1, 1, 1 + states.shape[1], preference.shape[1])
            )
            at_random = self._explores[running, None] & (explore_noise < _EXPLORATION)
            allowed = q.allowed(states, groups)
            actions = np.where(allowed, np.where(at_random, random_preference, preference), -np.inf).argmax(1)
            uncertain = simulator.is_outside(states, groups) | ~allowed.any(1)
            if (step + 1) % math.ceil(self._steps / _UNCERTAINTY_CHECKS) == 0:
                uncertain |= simulator.is_uncertain(states, actions, groups)
            forecast, following, *_ = simulator(states, actions, groups, state_noise[:, None])
            ending = (forecast.chances[:-1, :, 0].cumsum(0) < ending_noise.T).sum(0)
            rewards = forecast.rewards[ending, np.arange(len(ending))]
            totals[running] += np.where(uncertain, self._worst(self._steps - step), rewards)
            cut[running], goes_on = uncertain, ~uncertain & (ending == 0)
            states, running = following[goes_on, 0], running[goes_on]
            if not len(running):
                break
        everywhere = Visited(*map(np.concatenate, zip(*visited, strict=True)))
        return totals[~self._explores], cut[~self._explores].mean(), everywhere
