"""Simulated rows. They are not evidence, so each draw's rewards follow its own draw of the model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from .._fqi.qfunction import QFunction, chunks
from .._fqi.rows import Rows
from .._utils.arrays import Array, Codes
from .simulator import Simulator

TRIED = 4
"""Actions in a state. They share their random numbers, so that contrasts are measured in pairs."""
_SCENARIOS, _FEWEST_STATES, _MOST_STATES, _FEWEST_OF_GROUP = 8, 600, 2000, 30
"""They keep the time of a fit near that of a direct one."""


class Visited(NamedTuple):
    states: Array
    groups: Codes
    subjects: Codes

    def at(self, rows: Codes) -> Visited:
        return Visited(self.states[rows], self.groups[rows], self.subjects[rows])


def logged_states(rows: Rows, groups: list[int], q: QFunction, rng: np.random.Generator) -> Visited:
    """As many for each of these groups. One that has too few of its own takes the others' too."""
    each = max(_FEWEST_OF_GROUP, np.clip(len(rows), _FEWEST_STATES, _MOST_STATES) // len(groups))
    shuffled = rng.permutation(len(rows))
    chosen = np.concatenate(
        [np.resize(shuffled[np.argsort(rows.groups[shuffled] != one, kind="stable")], each) for one in groups]
    )
    states, owners = q.units.to_background(rows.states[chosen], rows.groups[chosen]), np.repeat(groups, each)
    return Visited(q.units.from_background(states, owners), owners, rows.owners[chosen])


class Sampler:
    """A row takes one action, and then follows the present policy for `steps` − 1 more.

    It has one next state. What further scenarios say of the present values goes into its reward, as a control
    variate, so that the loop has few states to value and yet its targets have little noise.

    References:
        Janner, Fu, Zhang and Levine (2019), When to trust your model: model-based policy optimization,
        NeurIPS.
    """

    def __init__(
        self, simulator: Simulator, q: QFunction, gamma: float, rng: np.random.Generator, steps: int = 1
    ) -> None:
        self._simulator, self._q, self._gamma, self._rng, self._steps = simulator, q, gamma, rng, steps
        self._mean = q.quick_mean()

    def _best(self, states: Array, groups: Codes) -> tuple[Codes, Array]:
        """The present policy's actions, and their values."""
        means, allowed = self._mean(states, groups), self._q.allowed(states, groups)
        actions = np.where(allowed, means, -np.inf).argmax(1)
        return actions, means[np.arange(len(actions)), actions]

    def _uniform(self, pairs: Codes, scenarios: int, columns: int) -> Array:
        """A Latin hypercube for each of the pairs."""
        kinds, places = np.unique(pairs, return_inverse=True)
        shape = len(kinds), scenarios, 1 + columns
        return ((self._rng.random(shape).argsort(1) + self._rng.random(shape)) / scenarios)[places]

    def _step(
        self,
        states: Array,
        actions: Codes,
        groups: Codes,
        pairs: Codes,
        scenarios: int,
        *,
        by_draw: bool = False,
    ) -> tuple[Array, ...]:
        """A next state, its chance, the reward with the control variate, and the draws' deviations or 0."""
        uniform, parts = self._uniform(pairs, scenarios, states.shape[1]), []
        for rows in chunks(len(states)):
            forecast, following, rewards, continues = self._simulator(
                states[rows], actions[rows], groups[rows], uniform[rows]
            )
            if scenarios > 1:
                values = self._best(np.concatenate(following), groups[rows].repeat(scenarios))[1]
                values = self._gamma * values.reshape(continues.shape)
                rewards += (continues * values).mean(1) - (continues * values)[:, 0]
            deviations = (
                self._simulator.model.deviations(forecast, values) if by_draw else 0 * rewards[:, None]
            )
            parts.append((following[:, 0], continues[:, 0], rewards, deviations))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def _follow(self, states: Array, groups: Codes, pairs: Codes, continues: Array, rewards: Array) -> None:
        """In place. The draws' deviations are costly, so one random step of each row stands for all."""
        probed, live = self._rng.integers(1, self._steps, pairs.max() + 1)[pairs], np.arange(len(states))
        weights, probes, actions = np.zeros(len(states)), states.copy(), 0 * pairs
        scenarios = max(1, _SCENARIOS // (self._steps - 1))
        for step in range(1, self._steps):
            live = live[(continues[live] > 1e-3) & ~self._simulator.is_outside(states[live], groups[live])]
            if not len(live):
                break
            taken, due = self._best(states[live], groups[live])[0], probed[live] == step
            continues[live] *= self._gamma
            probes[live[due]], actions[live[due]] = states[live[due]], taken[due]
            weights[live[due]] = (self._steps - 1) * continues[live[due]]
            states[live], goes_on, earned, _ = self._step(
                states[live], taken, groups[live], pairs[live], scenarios
            )
            rewards[live] += (continues[live] * earned)[:, None]
            continues[live] *= goes_on
        rewards += weights[:, None] * self._step(probes, actions, groups, pairs, _SCENARIOS, by_draw=True)[3]

    def rows(self, visited: Visited, like: Rows, *, rough: bool = False) -> Rows:
        """With `rough`, there are no values yet, and so all draws have one reward."""
        chances = self._rng.random((len(visited.states), self._q.supported.shape[1]))
        if not rough:  # Q matters most where it is highest.
            chances[np.arange(len(chances)), self._best(visited.states, visited.groups)[0]] = 0
        is_permitted = self._q.permitted(visited.states, visited.groups)
        ranks = np.where(is_permitted, chances, 2).argsort(1).argsort(1)
        pairs, actions = np.nonzero(is_permitted & (ranks < TRIED))
        states, groups, subjects = visited.at(pairs)
        following, continues, earned, deviations = self._step(
            states, actions, groups, pairs, 1 if rough else _SCENARIOS, by_draw=not rough
        )
        rewards = earned[:, None] + deviations
        if self._steps > 1:
            self._follow(following, groups, pairs, continues, rewards)
        rows = Rows(
            states=states,
            actions=actions,
            groups=groups,
            next_states=following,
            rewards=rewards,
            continues=continues[:, None],
            clusters=pairs,
            index=pd.RangeIndex(len(states)),
            noise=self._rng.standard_normal((self._q.n_draws, len(chances)), np.float32),
            action_columns=like.action_columns,
            subjects=subjects,
        )
        return rows[np.flatnonzero(self._q.permitted(following, groups).any(1))]
