"""Synthetic rows. They are not evidence, so each draw's targets follow its own draw of the dynamics."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd

from .._fqi.qfunction import QFunction
from .._fqi.rows import Rows
from .._utils.arrays import Array, Codes
from .model import Dynamics
from .rollouts import Rollouts

# All set by hand; benchmarks.dynamics measures the result.
_ROWS = 3000
_LOOKAHEAD = 1 / 6
"""The share of the horizon that one row spans. The fit's errors then compound over only six rows."""
_MAX_LOOKAHEAD = 32


class RolloutSampler:
    """A row takes one action, then follows the current policy for a few steps.

    References:
        Janner, Fu, Zhang and Levine (2019), When to trust your model: model-based policy optimization,
        NeurIPS.
    """

    def __init__(self, dynamics: Dynamics, q: QFunction, gamma: float, horizon: float) -> None:
        self._dynamics, self._q, self._mean_q, self._gamma = dynamics, q, q.quick_mean(), gamma
        self._steps = int(np.clip(_LOOKAHEAD * horizon, 1, _MAX_LOOKAHEAD))

    def rows(self, rollouts: Rollouts, rng: np.random.Generator) -> Rows:
        """Every allowed action at some of the visited states, so that contrasts are measured in pairs."""
        members = [np.flatnonzero(rollouts.groups == group) for group in np.unique(rollouts.groups)]
        each = math.ceil(_ROWS / len(members) / self._q.supported.shape[1])
        chosen = np.concatenate([rng.permutation(rows)[:each] for rows in members])
        pairs, actions = np.nonzero(self._q.allowed(rollouts.states[chosen], rollouts.groups[chosen]))
        states, groups = rollouts.states[chosen[pairs]], rollouts.groups[chosen[pairs]]
        following, rewards, continues = self._follow(states, actions, groups, pairs, rng)
        rows = Rows(
            states=states,
            actions=actions,
            groups=groups,
            next_states=following,
            rewards=rewards,
            continues=continues,
            clusters=pairs,
            noise=rng.standard_normal((self._q.n_draws, len(chosen)), np.float32),
            index=pd.RangeIndex(len(states)),
        )
        uncertain = self._dynamics.is_uncertain(self._dynamics.deviations(states, actions, groups))
        return rows[
            ~uncertain
            & ~self._dynamics.is_outside(states, groups)
            & self._q.allowed(following, groups).any(1)
        ]

    def _preferences(self, states: Array, groups: Codes) -> Array:
        mean = self._mean_q(self._q.inputs(states, groups), groups).cpu().numpy()
        return np.where(self._q.allowed(states, groups), mean, -np.inf)

    def _follow(
        self, states: Array, actions: Codes, groups: Codes, pairs: Codes, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """The last states, and (row, draw) discounted rewards and weights of those states' values.

        The rows of one of the `pairs` share their random numbers.
        """
        dynamics, states, actions = self._dynamics, states.copy(), actions.copy()
        rewards, continues = np.zeros((len(states), self._q.n_draws)), np.ones((len(states), self._q.n_draws))
        # Epistemic uncertainty is costly, so each row has it at one random step, which stands for all.
        probed, live = rng.integers(self._steps, size=len(states))[pairs], np.arange(len(states))
        for step in range(self._steps):
            if step:
                preferences = self._preferences(states[live], groups[live])
                actions[live] = preferences.argmax(1)
                live = live[
                    np.isfinite(preferences.max(1)) & ~dynamics.is_outside(states[live], groups[live])
                ]
                if not len(live):
                    break
                continues[live] *= self._gamma
            here = states[live], actions[live], groups[live]
            expected = dynamics.forecast(*here)
            state_noise = rng.random((len(states), 1 + states.shape[1]))[pairs[live]]
            by_tree, states[live] = (
                dynamics.endings(expected),
                dynamics.next_states(here[0], here[2], expected, state_noise),
            )
            ends = by_tree[:, np.arange(self._q.n_draws) % by_tree.shape[1]]
            gained = dynamics.rewards(expected, ends)
            if (probe := probed[live] == step).any():
                deviations = dynamics.deviations(*(values[probe] for values in here))
                moved = self._value_shift(states[live][probe], groups[live][probe], deviations[:, :, :-1])
                gained[probe] += self._steps * (
                    deviations[:, :, -1].T + self._gamma * (1 - ends[probe]) * moved
                )
            rewards[live] += continues[live] * gained
            continues[live] *= 1 - ends
            live = live[continues[live].any(1)]
            if not len(live):
                break
        return states, rewards, continues

    def _value_shift(self, states: Array, groups: Codes, deviations: Array) -> Array:
        """(row, draw) what a draw's deviations from these next states add to their value, to first order.

        This spares each draw a set of next states of its own.
        """

        def value(states: Array) -> Array:
            return self._preferences(states, groups).max(1)

        code, here, spreads = self._dynamics.code, value(states), deviations.std(0)
        slopes = np.zeros_like(spreads)
        for number in np.flatnonzero(spreads.any(0)):
            moved, column = states.copy(), code.column[number]
            step = spreads[:, number] + 1e-300 if code.is_number[number] else 1.0
            shifted = states[:, column] + step / self._q.units.slope[groups, column]
            moved[:, column] = shifted if code.is_number[number] else code.level[number]
            there = value(moved)
            np.subtract(there, here, out=slopes[:, number], where=np.isfinite(there) & np.isfinite(here))
            slopes[:, number] /= step
        return np.einsum("dro,ro->rd", deviations, slopes)
