"""Gymnasium environments with a background and a foreground variant."""

import gymnasium

from . import cartpole
from ._generated import GeneratedProblem
from .cartpole import NestedCartPole
from .clusters import NestedClusters
from .dosing import NestedDosing
from .electrolyte import NestedElectrolyte
from .glioma import NestedGlioma
from .gridworld import NestedGridworld
from .hiv import NestedHIV
from .potassium import PotassiumReward
from .rollouts import collect, score
from .sparse import SparseReward, SparseVectorReward
from .two_doses import NestedTwoDoses
from .ward import NestedWard

gymnasium.register(
    "nested_q/NestedDosing-v0", "nested_q.envs:NestedDosing", max_episode_steps=NestedDosing.STEPS
)
gymnasium.register(
    "nested_q/NestedCartPole-v0",
    "nested_q.envs:NestedCartPole",
    vector_entry_point="nested_q.envs.cartpole:NestedCartPoleVector",
    max_episode_steps=cartpole.STEPS,
)
for _env in (
    NestedClusters,
    NestedElectrolyte,
    NestedGlioma,
    NestedGridworld,
    NestedHIV,
    NestedTwoDoses,
    NestedWard,
):
    gymnasium.register(
        f"nested_q/{_env.__name__}-v0",
        f"{_env.__module__}:{_env.__name__}",
        vector_entry_point=f"{_env.__module__}:vector",
        max_episode_steps=_env.STEPS,
    )

__all__ = [
    "GeneratedProblem",
    "NestedCartPole",
    "NestedClusters",
    "NestedDosing",
    "NestedElectrolyte",
    "NestedGlioma",
    "NestedGridworld",
    "NestedHIV",
    "NestedTwoDoses",
    "NestedWard",
    "PotassiumReward",
    "SparseReward",
    "SparseVectorReward",
    "collect",
    "score",
]
