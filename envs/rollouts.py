"""Logging and scoring episodes in any Gymnasium environments with discrete actions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import pandas as pd
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Model(Protocol):
    def predict(self, states: Any, group: Any) -> NDArray[Any]: ...


Policy = Model | Callable[[Array, NDArray[Any]], Array] | None
"""A fitted model; a function from states and groups to (row, action) probabilities; or None, for uniform."""


class _Batch:
    """One environment or a vector of them, seen as arrays with a line for each."""

    def __init__(self, env: Env | VectorEnv) -> None:
        self.env: Any = env
        self.is_vector = isinstance(env, VectorEnv)
        prefix = "single_" if self.is_vector else ""
        self.actions, self.space = (
            getattr(env, f"{prefix}{name}_space") for name in ("action", "observation")
        )
        if not isinstance(self.actions, spaces.Discrete):
            raise ValueError(f"The actions must be Discrete, not {self.actions}. Bin them with a wrapper.")
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        if self.is_vector and AutoresetMode(mode) != AutoresetMode.NEXT_STEP:
            raise ValueError("A vector environment must reset on the next step, or final states are lost.")

    def _states(self, observed: Any) -> Array:
        if isinstance(self.space, spaces.Tuple | spaces.Dict):
            each = iterate(self.env.observation_space, observed) if self.is_vector else [observed]
            return np.array([spaces.flatten(self.space, one) for one in each], dtype=float)
        return np.array(observed, dtype=float).reshape(self.env.num_envs if self.is_vector else 1, -1)

    def reset(self, seed: int) -> Array:
        return self._states(self.env.reset(seed=seed)[0])

    def step(self, actions: NDArray[np.int64]) -> tuple[Array, ...]:
        """Next states, rewards, and whether each has terminated or been truncated."""
        observed, *outcome, _ = self.env.step(actions if self.is_vector else actions.item())
        return self._states(observed), *(np.array(values, dtype=float, ndmin=1) for values in outcome)


def _choose(
    policy: Any, states: Array, group: Any, time: int, space: spaces.Discrete, rng: np.random.Generator
) -> Any:
    if policy is None:
        return space.start + rng.integers(space.n, size=len(states))
    when = {"stage": time + 1} if getattr(policy, "uses_time_", False) else {}
    if hasattr(policy, "predict"):
        return policy.predict(states, group, **when)
    probabilities = np.asarray(policy(states, np.full(len(states), group), **when), dtype=float)
    if (
        probabilities.shape != (len(states), space.n)
        or probabilities.min() < 0
        or not np.allclose(probabilities.sum(1), 1)
    ):
        raise ValueError(f"The policy must return {space.n} probabilities for each state, which add up to 1.")
    return space.start + (rng.random((len(states), 1)) >= probabilities.cumsum(1)[:, :-1]).sum(1)


def _steps(
    batch: _Batch, episodes: int, policy: Policy, group: Any, max_steps: int, rng: np.random.Generator
) -> Iterator[tuple[NDArray[Any], ...]]:
    """(episode, time, action, reward, terminal, state, next state) of the episodes still running."""
    started = 0
    while started < episodes:
        states = batch.reset(int(rng.integers(2**31)))
        ids = started + np.arange(len(states))
        running, started = ids < episodes, started + len(states)
        for time in range(max_steps):
            actions = np.full(len(states), batch.actions.start)
            actions[running] = _choose(policy, states[running], group, time, batch.actions, rng)
            following, rewards, terminated, truncated = batch.step(actions)
            row = (ids, np.full(len(ids), time), actions, rewards, terminated > 0, states, following)
            yield tuple(values[running] for values in row)
            states, running = following, running & (terminated + truncated == 0)
            if not running.any():
                break


def collect(
    envs: Mapping[Any, Env | VectorEnv],
    episodes: int | Mapping[Any, int],
    policy: Policy = None,
    *,
    max_steps: int = 1000,
    seed: int = 0,
) -> pd.DataFrame:
    """Log episodes as a table: group, episode, time, action, reward, terminal, x0, ..., next_x0, ...

    Args:
        envs: An environment, or a vector of them, for each group label.
        episodes: For all groups alike, or for each.
        max_steps: Where an episode that has not ended is truncated.
    """
    counts = dict(episodes) if isinstance(episodes, Mapping) else dict.fromkeys(envs, episodes)
    if not envs or counts.keys() != envs.keys() or min(*counts.values(), max_steps) < 1:
        raise ValueError(
            f"Give at least one episode and step to each of the groups {list(envs)}, and no other."
        )
    tables, first = [], 0
    for (group, env), rng in zip(envs.items(), np.random.default_rng(seed).spawn(len(envs)), strict=True):
        steps = _steps(_Batch(env), counts[group], policy, group, max_steps, rng)
        *columns, states, following = map(np.concatenate, zip(*steps, strict=True))
        table = pd.DataFrame(
            dict(zip(("episode", "time", "action", "reward", "terminal"), columns, strict=True))
        )
        table.insert(0, "group", group)
        table["episode"] += first
        tables.append(
            table.join([pd.DataFrame(states).add_prefix("x"), pd.DataFrame(following).add_prefix("next_x")])
        )
        first += counts[group]
    if len({table.shape[1] for table in tables}) > 1:
        raise ValueError("The groups' environments must have observations of the same size.")
    return pd.concat(tables).sort_values(["episode", "time"], ignore_index=True)


def score(
    envs: Mapping[Any, Env | VectorEnv],
    episodes: int | Mapping[Any, int],
    policy: Policy = None,
    *,
    gamma: float = 1.0,
    max_steps: int = 1000,
    seed: int = 0,
) -> pd.DataFrame:
    """One line per episode: its group, its steps and its discounted return. Arguments as for `collect`."""
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be a number from 0 to 1, not {gamma!r}.")
    log = collect(envs, episodes, policy, max_steps=max_steps, seed=seed)
    by_episode = log.assign(value=log["reward"] * gamma ** log["time"]).groupby("episode")
    return by_episode.agg(group=("group", "first"), steps=("time", "size"), value=("value", "sum"))
