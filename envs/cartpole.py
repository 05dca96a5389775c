"""Gymnasium's CartPole, with a constant push to the left."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

STEPS = 1000
_MOTOR = 10.0
_TRACK = 2.4


class _Settings:
    def __init__(self, force: float, failure_angle: float, start_position: float, start_angle: float) -> None:
        if not math.isfinite(force):
            raise ValueError(f"force must be a finite number of newtons, not {force!r}.")
        if not 0 < failure_angle <= math.pi:
            raise ValueError(f"failure_angle is in radians, above 0 and up to π; got {failure_angle!r}.")
        for name, value, limit in (
            ("start_position", start_position, _TRACK),
            ("start_angle", start_angle, failure_angle),
        ):
            if not 0 <= value <= limit:
                raise ValueError(
                    f"{name} must lie between 0 and the point of failure, {limit:.3g}; got {value!r}."
                )
        self.force = force
        self.start = np.array([start_position, 0.0, start_angle, 0.0])
        reach = np.array([2 * _TRACK, np.inf, 2 * failure_angle, np.inf], dtype=np.float32)
        self.space = Box(-reach, reach)

    def magnitude(self, action: ArrayLike) -> Any:
        """Gymnasium gives this the action's sign, which makes −10 − c and +10 − c."""
        return np.where(np.equal(action, 1), _MOTOR - self.force, _MOTOR + self.force)


class NestedCartPole(CartPoleEnv):
    """Balance a pole against a constant force. Failure pays −1, and every other step 0.

    Args:
        force: Newtons to the left: 0 is the background, and 5 the usual foreground.
        failure_angle: The lean, in radians, beyond which the pole has fallen.
        start_position, start_angle: Episodes start at rest, uniformly within ± these.
    """

    def __init__(
        self,
        force: float = 0.0,
        *,
        failure_angle: float = math.pi / 2,
        start_position: float = 1.0,
        start_angle: float = 0.3,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(sutton_barto_reward=True, render_mode=render_mode)
        self._settings = _Settings(force, failure_angle, start_position, start_angle)
        self.theta_threshold_radians, self.observation_space = failure_angle, self._settings.space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-self._settings.start, self._settings.start)
        return self.state.astype(np.float32), {}

    def step(self, action: Any) -> Any:
        self.force_mag = float(self._settings.magnitude(action))
        return super().step(action)


class NestedCartPoleVector(CartPoleVectorEnv):
    """Many of `NestedCartPole` as one array; `gymnasium.make_vec` builds it."""

    def __init__(
        self,
        num_envs: int = 1,
        force: float = 0.0,
        *,
        failure_angle: float = math.pi / 2,
        start_position: float = 1.0,
        start_angle: float = 0.3,
        max_episode_steps: int = STEPS,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(num_envs, max_episode_steps, render_mode, sutton_barto_reward=True)
        self._settings = _Settings(force, failure_angle, start_position, start_angle)
        self.theta_threshold_radians, self.single_observation_space = failure_angle, self._settings.space
        self.observation_space = batch_space(self._settings.space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        # Gymnasium restarts a finished episode within these bounds.
        start: Any = self._settings.start[:, None]
        self.low, self.high = -start, start
        self.state: Any = self.np_random.uniform(-start, start, (4, self.num_envs))
        return self.state.T.astype(np.float32), {}

    def step(self, action: Any) -> Any:
        self.force_mag = self._settings.magnitude(action)
        return super().step(action)
