"""Other learners of a policy on the clinical problems. Each gives its CPU seconds and each group's value."""

import json
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import pairwise_distances_argmin

import nested_q as nq
from nested_q.transitions._episodes import filled_next_states

from .clinical_problems import GROUPS, ClinicalProblem
from .peers.environments import python_of, script

_PSEUDO_ROWS, _FEWEST_SEEN = 30, 5


def _inputs(states: np.ndarray | pd.DataFrame, groups: np.ndarray | int) -> np.ndarray:
    return np.c_[states, np.broadcast_to(groups, len(states))].astype(np.float32)


def extra_trees_fqi(problem: ClinicalProblem, data: nq.Transitions, seed: int) -> dict:
    """30 iterations of 30 trees with leaves of 5, on the state, the group and the action's number."""
    start, targets, numbers = time.process_time(), data.rewards, problem.codes(data.action_labels)
    inputs = np.c_[_inputs(data.states, data.groups), numbers[data.actions]]

    def q(states: np.ndarray) -> np.ndarray:
        return np.array([trees.predict(_inputs(states, number)) for number in numbers])

    for _ in range(30):
        trees = ExtraTreesRegressor(30, min_samples_leaf=5, random_state=seed).fit(inputs, targets)
        best = q(_inputs(filled_next_states(data), data.groups)).max(0)
        targets = data.rewards + problem.gamma * ~data.terminals * best
    seconds = time.process_time() - start
    values = problem.value(lambda states, group: numbers[q(_inputs(states, GROUPS.index(group))).argmax(0)])
    return {"seconds": seconds, **values}


def d3rlpy(name: str, problem: ClinicalProblem, data: nq.Transitions, seed: int) -> dict:
    nodes = [_inputs(problem.envs[group].nodes, code) for code, group in enumerate(GROUPS)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.npz")
        np.savez(
            path,
            observations=_inputs(data.states, data.groups),
            actions=data.actions,
            rewards=data.rewards,
            terminals=data.terminals,
            timeouts=np.roll(data.starts, -1) & ~data.terminals,
            queries=np.concatenate(nodes),
        )
        command = [python_of("d3rlpy"), script("learn_offline.py"), name, path, str(problem.gamma), str(seed)]
        answer = json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])
    actions = np.split(problem.codes(data.action_labels)[answer["actions"]], [len(nodes[0])])
    return {"seconds": answer["seconds"], **problem.value(lambda _, group: actions[GROUPS.index(group)])}


def shrunken_table(problem: ClinicalProblem, data: nq.Transitions, seed: int) -> dict:
    """Value iteration on a table of both groups together, for clusters, whose true centres it is given.

    Each advantage over the logged actions is shrunk by 30 pseudo-rows, and an action must be seen 5 times.
    """
    centres = type(problem.envs["background"])(noise=0).nodes
    locate = partial(pairwise_distances_argmin, Y=np.unique(centres, axis=0))
    start, now, following = time.process_time(), locate(data.states), locate(filled_next_states(data))
    shape = locate(centres).max() + 1, len(data.action_labels)

    def sums(weights: np.ndarray | None) -> np.ndarray:
        return np.bincount(now * shape[1] + data.actions, weights, np.prod(shape)).reshape(shape)

    counts, values = sums(None), np.zeros(shape[0])
    for _ in range(300):
        totals = sums(data.rewards + problem.gamma * ~data.terminals * values[following])
        usual = totals.sum(1) / counts.sum(1).clip(1)
        advantages = (totals - counts * usual[:, None]) / (counts + _PSEUDO_ROWS)
        advantages[counts < np.minimum(_FEWEST_SEEN, counts.max(1, keepdims=True))] = -np.inf
        values = usual + advantages.max(1)
    seconds, best = time.process_time() - start, problem.codes(data.action_labels)[advantages.argmax(1)]
    return {"seconds": seconds, **problem.value(lambda states, _: best[locate(states.to_numpy())])}


RIVALS = {
    "CQL": partial(d3rlpy, "CQL"),
    "BCQ": partial(d3rlpy, "BCQ"),
    "extra trees": extra_trees_fqi,
    "shrunken table": shrunken_table,
}
