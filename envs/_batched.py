"""Simulators that move many episodes at once, as single and as vector Gymnasium environments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

Array = NDArray[np.float64]
Actions = NDArray[np.int64]


class BatchedEnv(gymnasium.Env[Any, Any], ABC):
    """States have one line for each episode."""

    STEPS: ClassVar[int]
    """Where the registered environment truncates an episode."""

    def __init__(self, render_mode: None = None) -> None:
        require_no_rendering(render_mode)

    @abstractmethod
    def _start(self, n: int, rng: np.random.Generator) -> NDArray[Any]: ...

    @abstractmethod
    def _advance(
        self, states: NDArray[Any], actions: Actions, rng: np.random.Generator
    ) -> tuple[NDArray[Any], Array, NDArray[np.bool_]]:
        """Next states, rewards, and whether each episode has terminated."""

    def _observe(self, states: NDArray[Any]) -> NDArray[Any]:
        return states.copy()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._states = self._start(1, self.np_random)
        return self._observe(self._states)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(f"The action must lie in {self.action_space}, not {action!r}.")
        self._states, rewards, ended = self._advance(self._states, np.array([action]), self.np_random)
        return self._observe(self._states)[0], rewards.item(), ended.item(), False, {}


def vectorized(kind: type[BatchedEnv]) -> Callable[..., VectorEnv]:
    """Gymnasium's vector entry point for a simulator."""

    def vector(num_envs: int = 1, max_episode_steps: int | None = None, **settings: Any) -> VectorEnv:
        return _Vector(kind(**settings), num_envs, max_episode_steps or kind.STEPS)

    return vector


class _Vector(VectorEnv):
    def __init__(self, simulator: BatchedEnv, num_envs: int, max_episode_steps: int) -> None:
        self._simulator, self.num_envs, self._max_steps = simulator, num_envs, max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = simulator.observation_space
        self.single_action_space = simulator.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._states = self._simulator._start(self.num_envs, self.np_random)
        self._steps, self._is_over = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self._simulator._observe(self._states), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if not self.action_space.contains(actions):
            raise ValueError(f"Give {self.num_envs} actions in {self.single_action_space}, not {actions!r}.")
        simulator, restarts = self._simulator, self._is_over
        self._states, rewards, ended = simulator._advance(self._states, np.asarray(actions), self.np_random)
        self._states[restarts] = simulator._start(restarts.sum(), self.np_random)
        self._steps = np.where(restarts, 0, self._steps + 1)
        ended, truncated = ended & ~restarts, self._steps >= self._max_steps
        self._is_over = ended | truncated
        return simulator._observe(self._states), np.where(restarts, 0.0, rewards), ended, truncated, {}


def runge_kutta(
    slopes: Callable[..., Sequence[Any]], states: Array, inputs: Array, duration: float, steps: int
) -> Array:
    """Classical RK4 on (episode, variable) states, for `slopes(*variables, *inputs)`."""
    # One episode is far quicker in Python's floats than in arrays.
    values, held = (a[0].tolist() if len(a) == 1 else list(a.T.copy()) for a in (states, inputs))
    h = duration / steps

    def slopes_after(time: float, along: Sequence[Any]) -> Sequence[Any]:
        return slopes(*[value + time * slope for value, slope in zip(values, along, strict=True)], *held)

    for _ in range(steps):
        k1 = slopes(*values, *held)
        k2 = slopes_after(h / 2, k1)
        k3 = slopes_after(h / 2, k2)
        k4 = slopes_after(h, k3)
        values = [
            y + h / 6 * (a + d + 2 * (b + c)) for y, a, b, c, d in zip(values, k1, k2, k3, k4, strict=True)
        ]
    return np.column_stack(values)


def require_no_rendering(render_mode: str | None) -> None:
    if render_mode is not None:
        raise ValueError(f"This environment draws nothing, so render_mode must be None, not {render_mode!r}.")


def require_share(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must lie between 0 and 1, not {value!r}.")
