"""Rewards that go missing at random."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorRewardWrapper

from ._batched import require_share


class _Zeroing:
    """It has a generator of its own, so the episodes are those of the bare environment."""

    def _set_up(self, share: float) -> None:
        require_share(share=share)
        self.share, self._zeroing = share, np.random.default_rng()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._zeroing = np.random.default_rng(seed).spawn(1)[0]
        return super().reset(seed=seed, options=options)  # type: ignore[misc]

    def _zeroed(self, rewards: Any) -> Any:
        return np.where(self._zeroing.random(np.shape(rewards)) < self.share, 0.0, rewards)


class SparseReward(_Zeroing, gymnasium.RewardWrapper, RecordConstructorArgs):
    """Sets each reward to 0 with probability `share`, which multiplies every policy's value by 1 − share."""

    def __init__(self, env: gymnasium.Env, share: float = 0.3) -> None:
        RecordConstructorArgs.__init__(self, share=share)
        gymnasium.RewardWrapper.__init__(self, env)
        self._set_up(share)

    def reward(self, reward: Any) -> float:
        return float(self._zeroed(reward))


class SparseVectorReward(_Zeroing, VectorRewardWrapper):
    """`SparseReward` for a vector environment."""

    def __init__(self, env: VectorEnv, share: float = 0.3) -> None:
        super().__init__(env)
        self._set_up(share)

    def rewards(self, rewards: Any) -> Any:
        return self._zeroed(rewards)
