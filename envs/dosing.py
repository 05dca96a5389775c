"""A simulated dosing problem small enough to solve exactly."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ._batched import require_no_rendering, require_share

Array = NDArray[np.float64]

_DOSES = np.array([0.0, 0.25, 0.6])
_COSTS = np.array([0.0, 0.5, 0.7])
_NOISE = 0.25
_START_MEAN, _START_SD = 3.8, 0.6
_GRID = np.linspace(-1.0, 12.0, 651)


class NestedDosing(gymnasium.Env[Array, int]):
    """Keep a level k near 4 with no, a low or a high dose. Simulated; episodes never end by themselves.

    Args:
        difference: 0 is the background. 1 is the foreground, which clears the drug more slowly,
            rests at a higher level and responds more. Values between interpolate.
    """

    STEPS = 12
    """The length at which logged episodes are cut off."""
    LOGGING_POLICY = (0.6, 0.25, 0.15)

    def __init__(self, difference: float = 0.0, *, render_mode: None = None) -> None:
        require_no_rendering(render_mode)
        require_share(difference=difference)
        self.difference = difference
        self.observation_space = gymnasium.spaces.Box(_GRID[0], _GRID[-1], (1,), np.float64)
        self.action_space = gymnasium.spaces.Discrete(len(_DOSES))  # type: ignore[assignment]

    def _expected_next(self, level: Array, action: ArrayLike) -> Array:
        dose = _DOSES[np.asarray(action)]
        background = 0.25 * (3.1 - level) + dose
        foreground = 0.12 * (3.7 - level) + 1.5 * dose
        return level + background + self.difference * (foreground - background)

    def start(self, n: int, rng: np.random.Generator) -> Array:
        """First levels of `n` episodes."""
        return rng.normal(_START_MEAN, _START_SD, n)

    def advance(self, level: Array, action: ArrayLike, rng: np.random.Generator) -> tuple[Array, Array]:
        """Next levels and rewards, for many episodes at once."""
        following = rng.normal(self._expected_next(level, action), _NOISE).clip(_GRID[0], _GRID[-1])
        return following, _comfort(following) - _COSTS[np.asarray(action)]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._level = self.start(1, self.np_random)
        return self._level.copy(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(f"action must be 0, 1 or 2, not {action!r}.")
        self._level, reward = self.advance(self._level, action, self.np_random)
        return self._level.copy(), reward.item(), False, False, {}

    def log(self, episodes: int, seed: int | np.random.Generator = 0) -> pd.DataFrame:
        """Episodes under `LOGGING_POLICY`, with columns episode, time, k, action, reward and next_k."""
        rng = np.random.default_rng(seed)
        level = self.start(episodes, rng)
        steps = []
        for time in range(self.STEPS):
            action = rng.choice(len(_DOSES), episodes, p=self.LOGGING_POLICY)
            following, reward = self.advance(level, action, rng)
            columns = {"time": time, "k": level, "action": action, "reward": reward, "next_k": following}
            steps.append(pd.DataFrame({"episode": np.arange(episodes), **columns}))
            level = following
        return pd.concat(steps).sort_values(["episode", "time"], ignore_index=True)

    def _kernel(self, levels: Array) -> Array:
        """(level, action, grid point) transition probabilities."""
        distance = _GRID - self._expected_next(levels[:, None], np.arange(len(_DOSES)))[:, :, None]
        density = np.exp(-0.5 * (distance / _NOISE) ** 2)
        return density / density.sum(2, keepdims=True)

    @cached_property
    def _grid_kernel(self) -> Array:
        return self._kernel(_GRID)

    def optimal_q(self, levels: ArrayLike, gamma: float = 0.9) -> Array:
        """Q* as (level, action), by value iteration on a grid far finer than the noise."""
        if not 0 <= gamma < 1:
            raise ValueError(f"gamma must be at least 0 and below 1, not {gamma!r}.")
        values, change = np.zeros(len(_GRID)), np.inf
        while change > 1e-10:
            updated = (self._grid_kernel @ (_comfort(_GRID) + gamma * values) - _COSTS).max(1)
            values, change = updated, np.abs(updated - values).max()
        return (
            self._kernel(np.asarray(levels, dtype=float).ravel()) @ (_comfort(_GRID) + gamma * values)
            - _COSTS
        )


def _comfort(level: Array) -> Array:
    return -3 * (1 - np.exp(-((level - 4) ** 2) / 0.8))
