"""Simulated problems whose Q* is known exactly. States are (row, column) arrays; groups count from 0."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.stats import norm

import nested_q as nq
from nested_q.envs import NestedDosing

Array = NDArray[np.float64]
Codes = NDArray[np.int64]
Rng = np.random.Generator

GAMMA = 0.9
STEPS = 12
_ROLLOUTS, _ROLLOUT_STEPS = 48, 40


@dataclass(frozen=True)
class Problem(ABC):
    episodes: tuple[int, ...] = (200, 40)
    logging_policy = (1 / 3, 1 / 3, 1 / 3)
    categorical = ()

    @abstractmethod
    def start(self, n: int, rng: Rng) -> Array: ...

    @abstractmethod
    def step(self, states: Array, actions: Codes, group: int, rng: Rng) -> tuple[Array, Array]:
        """Next states and rewards."""

    @abstractmethod
    def optimal_q(self, states: Array, group: int) -> Array: ...

    @abstractmethod
    def queries(self) -> Array:
        """The states at which intervals are checked."""

    def patient_effects(self, n: int, rng: Rng) -> Array:
        """(episode, action) shifts of the reward that the state does not show."""
        return np.zeros((n, len(self.logging_policy)))

    def logged_actions(self, states: Array, rng: Rng) -> Codes:
        return rng.choice(len(self.logging_policy), len(states), p=self.logging_policy)

    def regret(self, policy: Callable[[Array], Codes], group: int, seed: int) -> float:
        """V* − V of a policy from the start: the discounted sum of what each of its actions gives up."""
        rng = np.random.default_rng(seed)
        states, total = self.start(_ROLLOUTS, rng), 0.0
        # With one numeric variable, the policy is looked up on a grid instead of called at every step.
        grid = np.linspace(0, 10, 501)
        table = policy(grid[:, None]) if states.shape[1] == 1 and not self.categorical else None
        for step in range(_ROLLOUT_STEPS):
            actions = policy(states) if table is None else table[np.abs(states - grid).argmin(1)]
            q = self.optimal_q(states, group)
            total += GAMMA**step * (q.max(1) - q[np.arange(len(q)), actions]).mean()
            states, _ = self.step(states, actions, group, rng)
        return float(total)

    def sample(self, seed: int, logging: Callable[[Array, Rng], Codes] | None = None) -> nq.Transitions:
        rng, steps = np.random.default_rng(seed), []
        for group, n in enumerate(self.episodes):
            states, effects = self.start(n, rng), self.patient_effects(n, rng)
            ids = sum(self.episodes[:group]) + np.arange(n)
            for _ in range(STEPS):
                actions = (logging or self.logged_actions)(states, rng)
                following, rewards = self.step(states, actions, group, rng)
                steps.append(
                    (states, actions, rewards + effects[np.arange(n), actions], following, [group] * n, ids)
                )
                states = following
        names = ("states", "actions", "rewards", "next_states", "groups", "episodes")
        arrays = dict(zip(names, map(np.concatenate, zip(*steps, strict=True)), strict=True))
        return nq.Transitions.from_arrays(**arrays, background=0, categorical=self.categorical)


_LEVELS = np.linspace(0, 10, 1001)


@cache
def _dosing_q(difference: float) -> Array:
    return NestedDosing(difference).optimal_q(_LEVELS, GAMMA)


@dataclass(frozen=True)
class Dosing(Problem):
    """The package's dosing problem."""

    differences: tuple[float, ...] = (0.0, 1.0)
    logging_policy = NestedDosing.LOGGING_POLICY

    def start(self, n: int, rng: Rng) -> Array:
        return NestedDosing().start(n, rng)[:, None]

    def step(self, states: Array, actions: Codes, group: int, rng: Rng) -> tuple[Array, Array]:
        following, rewards = NestedDosing(self.differences[group]).advance(states[:, 0], actions, rng)
        return following[:, None], rewards

    def optimal_q(self, states: Array, group: int) -> Array:
        return np.column_stack(
            [np.interp(states[:, 0], _LEVELS, q) for q in _dosing_q(self.differences[group]).T]
        )

    def queries(self) -> Array:
        return np.linspace(3, 5, 11)[:, None]


@dataclass(frozen=True)
class HeavyTails(Dosing):
    """Rewards carry t(3) noise that grows with the level and the dose."""

    def step(self, states: Array, actions: Codes, group: int, rng: Rng) -> tuple[Array, Array]:
        following, rewards = super().step(states, actions, group, rng)
        scale = (0.2 + 0.8 * norm.cdf(states[:, 0], 4.2, 0.5)) * (1 + 0.5 * actions)
        return following, rewards + scale * rng.standard_t(3, len(rewards))


@dataclass(frozen=True)
class HiddenEffect(Dosing):
    """Each patient has a reward level and a response to each dose that the state does not show.

    Neither changes the state or the logged action, so the population's Q* is the dosing problem's.
    """

    def patient_effects(self, n: int, rng: Rng) -> Array:
        return rng.normal(0, 0.6, (n, 1)) + rng.normal(0, 0.3, (n, 3))


@dataclass(frozen=True)
class NoOverlap(Dosing):
    """No dose is ever logged above a level of 3.8."""

    def logged_actions(self, states: Array, rng: Rng) -> Codes:
        return super().logged_actions(states, rng) * (states[:, 0] <= 3.8)


@dataclass(frozen=True)
class NoiseColumns(Dosing):
    """The level, a second variable that adds to the reward, and eight that do nothing."""

    persistence = 0.7
    slope = 0.3

    def start(self, n: int, rng: Rng) -> Array:
        return np.c_[super().start(n, rng), rng.standard_normal((n, 9))]

    def step(self, states: Array, actions: Codes, group: int, rng: Rng) -> tuple[Array, Array]:
        level, rewards = super().step(states, actions, group, rng)
        others = rng.normal(self.persistence * states[:, 1:], np.sqrt(1 - self.persistence**2))
        return np.c_[level, others], rewards + self.slope * states[:, 1]

    def optimal_q(self, states: Array, group: int) -> Array:
        return super().optimal_q(states, group) + self.slope * states[:, 1:2] / (1 - GAMMA * self.persistence)

    def queries(self) -> Array:
        return np.c_[np.tile(super().queries(), (2, 1)), np.random.default_rng(0).standard_normal((22, 9))]


@dataclass(frozen=True)
class Tabular(Problem):
    """Ten states and three actions, with unit reward noise. The best action leads both others by `lead`."""

    lead: float = 0.0
    categorical = ("x0",)

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array]:
        """(group, state, action) Q* and mean rewards, and the cumulative transition probabilities."""
        rng = np.random.default_rng(0)
        values = rng.standard_normal(10) + np.array([[0], [1]]) * rng.normal(1, 0.5, 10)
        q = values[:, :, None] - self.lead * (np.arange(3) != rng.integers(3, size=(10, 1)))
        moves = rng.dirichlet(np.ones(10), size=(10, 3))
        return q, q - GAMMA * np.einsum("san,gn->gsa", moves, values), moves.cumsum(2)

    def start(self, n: int, rng: Rng) -> Array:
        return rng.integers(10, size=(n, 1)).astype(float)

    def step(self, states: Array, actions: Codes, group: int, rng: Rng) -> tuple[Array, Array]:
        _, rewards, moves = self._tables
        now = states[:, 0].astype(int)
        following = (rng.random((len(now), 1)) > moves[now, actions, :-1]).sum(1, keepdims=True)
        return following.astype(float), rng.normal(rewards[group, now, actions])

    def optimal_q(self, states: Array, group: int) -> Array:
        return self._tables[0][group, states[:, 0].astype(int)]

    def queries(self) -> Array:
        return np.arange(10.0)[:, None]


@dataclass(frozen=True)
class Linear(Problem):
    """x0 persists and actions push it; x1 is drawn afresh and decides which action pays. Q* is linear."""

    persistence = 0.6
    push = np.array([-0.3, 0.0, 0.3])
    slope = (0.5, 0.8)
    payoff = np.array([[0.3, 0.2, -0.3], [0.6, 0.1, -0.5]])
    modifier = np.array([[-0.5, 0.0, 0.5], [-0.5, 0.3, 0.9]])

    def start(self, n: int, rng: Rng) -> Array:
        return rng.standard_normal((n, 2))

    def step(self, states: Array, actions: Codes, group: int, rng: Rng) -> tuple[Array, Array]:
        following = rng.standard_normal(states.shape)
        following[:, 0] = self.persistence * states[:, 0] + self.push[actions] + 0.7 * following[:, 0]
        mean = self.slope[group] * states[:, 0] + self.payoff[group, actions]
        return following, rng.normal(mean + self.modifier[group, actions] * states[:, 1])

    def optimal_q(self, states: Array, group: int) -> Array:
        worth = self.slope[group] / (1 - GAMMA * self.persistence)
        gain = self.payoff[group] + GAMMA * worth * self.push
        nodes = norm.ppf((np.arange(20_000) + 0.5) / 20_000)[:, None]
        best = (gain + self.modifier[group] * nodes).max(1).mean()
        return (
            worth * states[:, :1] + gain + self.modifier[group] * states[:, 1:] + GAMMA * best / (1 - GAMMA)
        )

    def queries(self) -> Array:
        return np.array([(a, b) for a in (-1.0, 0.0, 1.0) for b in (-1.5, -0.5, 0.5, 1.5)])


@dataclass(frozen=True)
class Interactions(Problem):
    """Four variables that interact, and four actions whose logged choice follows the state.

    Q* is written down, and each reward is what the Bellman equation leaves of it.
    """

    logging_policy = (0.25,) * 4

    def start(self, n: int, rng: Rng) -> Array:
        return rng.standard_normal((n, 4))

    def logged_actions(self, states: Array, rng: Rng) -> Codes:
        return (0.5 * states[:, :1] * [-1, -0.3, 0.3, 1] + rng.gumbel(size=states.shape)).argmax(1)

    def step(self, states: Array, actions: Codes, group: int, rng: Rng) -> tuple[Array, Array]:
        following = 0.6 * states + 0.8 * rng.standard_normal(states.shape)
        following[:, 0] -= 0.3 * (actions - 1.5)
        own = self.optimal_q(states, group)[np.arange(len(states)), actions]
        return following, own - GAMMA * self.optimal_q(following, group).max(1) + rng.normal(0, 1, len(own))

    def optimal_q(self, states: Array, group: int) -> Array:
        a, b, c, _ = states.T
        effects = [0 * a, 0.6 * np.sin(1.5 * b), 0.4 * np.tanh(a * c), 0.5 * np.abs(a) - 0.4]
        own = np.outer(0.4 * np.tanh(b + c), [0, 1, -1, 0]) - 0.5
        return np.column_stack(effects) + (np.cos(a + b) + 0.5 * c)[:, None] + group * own

    def queries(self) -> Array:
        return 0.8 * self.start(12, np.random.default_rng(0))


@dataclass(frozen=True)
class RareEvent(Problem):
    """Five steps, each with a small risk of an event that costs 1 and ends it. The state is noise."""

    episodes: tuple[int, ...] = (200, 12)
    risks: tuple[tuple[float, float], ...] = ((0.03, 0.03), (0.03, 0.03))
    """(group, action)"""
    steps = 5

    def start(self, n: int, rng: Rng) -> Array:
        return rng.standard_normal((n, 1))

    def step(self, states: Array, actions: Codes, group: int, rng: Rng) -> tuple[Array, Array]:
        has_event = rng.random(len(states)) < np.take(self.risks[group], actions)
        return self.start(len(states), rng), np.where(has_event, -1.0, 0.0)

    @staticmethod
    def _value(risk: float) -> float:
        return -risk / (1 - GAMMA * (1 - risk))

    def optimal_q(self, states: Array, group: int) -> Array:
        risks = np.array(self.risks[group])
        return np.tile(GAMMA * (1 - risks) * self._value(risks.min()) - risks, (len(states), 1))

    def queries(self) -> Array:
        return np.linspace(-1, 1, 5)[:, None]

    def regret(self, policy: Callable[[Array], Codes], group: int, seed: int) -> float:
        actions = policy(norm.ppf((np.arange(200) + 0.5) / 200)[:, None])
        return self._value(min(self.risks[group])) - self._value(np.take(self.risks[group], actions).mean())

    def sample(self, seed: int, logging: Callable[[Array, Rng], Codes] | None = None) -> nq.Transitions:
        rng, steps = np.random.default_rng(seed), []
        for group, n in enumerate(self.episodes):
            states, ids = self.start(n, rng), sum(self.episodes[:group]) + np.arange(n)
            for _ in range(self.steps):
                actions = logging(states, rng) if logging else rng.integers(2, size=len(ids))
                following, rewards = self.step(states, actions, group, rng)
                steps.append(
                    (states, actions, rewards, following, rewards < 0, np.full_like(ids, group), ids)
                )
                states, ids = following[rewards == 0], ids[rewards == 0]
        names = ("states", "actions", "rewards", "next_states", "terminals", "groups", "episodes")
        arrays = dict(zip(names, map(np.concatenate, zip(*steps, strict=True)), strict=True))
        return nq.Transitions.from_arrays(**arrays, background=0)
