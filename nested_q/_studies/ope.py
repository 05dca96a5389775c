"""The experiments of the SCOPE supplement: its simulators and policies, and what one run measures."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._utils.arrays import Array
from ..approximators import HierarchicalLinear
from ..envs import NestedGridworld, collect, score
from ..errors import EvaluationWarning
from ..ope import evaluate
from ..transitions import Transitions
from ..transitions._transitions import take

Policy = Callable[[NDArray[Any], Any], Array]

GAMMA, HORIZON = 0.9, 40
_EPSILON, _LOGGING_EPSILON = 0.4, 0.6
_SIZES = (100, 300, 1000)
_SPARSITIES = (0.0, 0.3, 0.6, 0.9)
_SHARE = 0.35
_IN_THE_PAPER = ("is", "pdis", "wis", "pdwis", "fqe", "dr", "wdr", "mrdr", "magic", "scope")
_DRAWS = 16
"""Only FQE's mean is scored."""
_TRUTH_BATCH, _TRUTH_BATCHES = 5000, {"HIV": 10, "Glioma": 100}


def _softened(greedy: NDArray[Any], n_actions: int, epsilon: float | Array) -> Array:
    epsilon = np.reshape(epsilon, (-1, 1))
    return epsilon / n_actions + (1 - epsilon) * (greedy[:, None] == np.arange(n_actions))


def _gridworld(epsilon: float) -> Policy:
    """Right, then down in the last column."""
    return lambda states, groups: _softened(np.where(states[:, 0] % 6 < 5, 1, 2), 4, epsilon)


def _glioma(epsilon: float) -> Policy:
    """Dose while more than 5 mm of tissue is quiescent."""
    return lambda states, groups: _softened(states[:, 2] > 5, 2, epsilon)


def _hiv(epsilon_when_ill: float) -> Policy:
    """Both drugs above 10,000 copies of the virus per ml, and none below."""

    def policy(states: Array, groups: Any) -> Array:
        is_ill = states[:, 4] > 4
        return _softened(3 * is_ill, 4, np.where(is_ill, epsilon_when_ill, _EPSILON))

    return policy


class Task(NamedTuple):
    env: str
    settings: dict[str, Any]
    policy: Policy
    behavior: Policy
    sparsity: float
    """While the number of episodes varies."""

    def vector(self, size: int) -> Any:
        return gymnasium.make_vec(f"nested_q/Nested{self.env}-v0", size, **self.settings)


TASKS = {
    "sparse gridworld": Task("Gridworld", {}, _gridworld(_EPSILON), _gridworld(_LOGGING_EPSILON), 0.0),
    "dense gridworld": Task(
        "Gridworld", {"dense": True}, _gridworld(_EPSILON), _gridworld(_LOGGING_EPSILON), 0.0
    ),
    "HIV": Task("HIV", {}, _hiv(_EPSILON), _hiv(0.2), 0.3),
    "glioma": Task("Glioma", {}, _glioma(_EPSILON), _glioma(_LOGGING_EPSILON), 0.3),
}


def transitions(log: pd.DataFrame, categorical: bool = False) -> Transitions:
    """From a table of `collect`, whose first group is the background."""
    state = [name for name in log.columns if name.startswith("x")]
    roles: dict[str, Any] = {
        name: name for name in ("episode", "time", "action", "reward", "terminal", "group")
    }
    return Transitions.from_frame(
        log,
        state=state,
        next_state=[f"next_{name}" for name in state],
        background=log["group"].iloc[0],
        categorical=state if categorical else (),
        **roles,
    )


def logged(task: Task, episodes: int, seed: int) -> Transitions:
    log = collect({"all": task.vector(episodes)}, episodes, task.behavior, seed=seed)
    return transitions(log, categorical=task.env == "Gridworld")


def exact_value(task: Task) -> float:
    """On the gridworld."""
    return NestedGridworld(**task.settings).value(task.policy(np.arange(36)[:, None], None), GAMMA, HORIZON)


def true_value(task: str, quick: bool) -> dict[str, float]:
    """With no reward zeroed."""
    own = TASKS[task]
    if own.env == "Gridworld":
        return {"truth": exact_value(own), "truth_se": 0.0}
    size, batches = (20, 1) if quick else (_TRUTH_BATCH, _TRUTH_BATCHES[own.env])
    values = pd.concat(
        score({"all": own.vector(size)}, size, own.policy, gamma=GAMMA, seed=seed)["value"]
        for seed in range(batches)
    )
    return {"truth": values.mean(), "truth_se": values.sem()}


def estimates(task: Task, data: Transitions, seed: int, **options: Any) -> pd.DataFrame:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EvaluationWarning)
        return evaluate(data, task.policy, task.behavior, GAMMA, HORIZON, seed=seed, device="cpu", **options)


def cells(task: str, quick: bool) -> list[tuple[int, float]]:
    """(episodes, sparsity): one varies while the other is as in the supplement."""
    sizes, sparsities = ((20,), (0.3,)) if quick else (_SIZES, _SPARSITIES)
    by_sparsity = [] if task == "sparse gridworld" else [(sizes[-1], sparsity) for sparsity in sparsities]
    return list(dict.fromkeys([(size, TASKS[task].sparsity) for size in sizes] + by_sparsity))


def trial(task: str, seed: int, quick: bool) -> dict[str, Any]:
    """One log serves every cell, since simulating HIV costs more than evaluating on it."""
    own, lines = TASKS[task], []
    log = logged(own, max(cells(task, quick))[0], seed)
    uniform = np.random.default_rng(seed).random(len(log))
    for episodes, sparsity in cells(task, quick):
        data = take(
            replace(log, rewards=np.where(uniform < sparsity, 0, log.rewards)), log.episodes < episodes
        )
        tables = [
            estimates(
                own, data, seed, estimators=_IN_THE_PAPER, approximator=HierarchicalLinear(), draws=_DRAWS
            )
        ]
        for potential in ("linear", "neural"):
            table = estimates(
                own, data, seed, estimators="scope", potential=potential, potential_share=_SHARE
            )
            tables.append(table.assign(estimator=f"scope, {potential}, 35/65"))
        lines += [
            {"episodes": episodes, "sparsity": sparsity, **line}
            for line in pd.concat(tables)[["estimator", "value"]].to_dict("records")
        ]
    return {"lines": lines}
