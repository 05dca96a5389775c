"""Gymnasium environments with a background and a foreground variant."""

import gymnasium

from .dosing import NestedDosing

gymnasium.register(
    "nested_q/NestedDosing-v0", "nested_q.envs:NestedDosing", max_episode_steps=NestedDosing.STEPS
)

__all__ = ["NestedDosing"]
