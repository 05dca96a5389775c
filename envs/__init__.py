"""Gymnasium environments with a background and a foreground variant."""

import gymnasium

from . import cartpole
from .cartpole import NestedCartPole
from .dosing import NestedDosing
from .rollouts import collect, score

gymnasium.register(
    "nested_q/NestedDosing-v0", "nested_q.envs:NestedDosing", max_episode_steps=NestedDosing.STEPS
)
gymnasium.register(
    "nested_q/NestedCartPole-v0",
    "nested_q.envs:NestedCartPole",
    vector_entry_point="nested_q.envs.cartpole:NestedCartPoleVector",
    max_episode_steps=cartpole.STEPS,
)

__all__ = ["NestedCartPole", "NestedDosing", "collect", "score"]
