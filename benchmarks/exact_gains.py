"""A fixed policy for each clinical problem, and exact values to judge estimates by.

They are apart from the study's script, since a worker cannot unpickle a cached function of `__main__`.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd

from .clinical_problems import PROBLEMS

WARDS = [name for name in PROBLEMS if name.startswith("ward")]
_USUAL = 0.05
"""Off the ward, the fixed policy is the best among the actions that the habit takes so often."""


def fixed_policy(name: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """As probabilities of all the problem's actions."""
    problem = PROBLEMS[name]

    def policy(states: np.ndarray, groups: np.ndarray | str) -> np.ndarray:
        states, q = np.asarray(states, float), np.empty((len(states), len(problem.actions)))
        for group, env in problem.envs.items():
            if (rows := np.broadcast_to(groups == group, len(q))).any():
                q[rows] = env.optimal_q(states[rows])
        if name not in WARDS:
            q[problem.envs["background"].habit(problem.habit)(states) < _USUAL] = -math.inf
        return np.eye(q.shape[1])[q.argmax(1)]

    return policy


@cache
def habit_value(name: str, horizon: int) -> pd.Series:
    problem = PROBLEMS[name]
    return problem.value(problem.envs["background"].habit(problem.habit), horizon)


@cache
def fixed_gain(name: str, horizon: int) -> pd.Series:
    return PROBLEMS[name].value(fixed_policy(name), horizon) - habit_value(name, horizon)
