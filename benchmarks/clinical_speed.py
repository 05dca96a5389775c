"""python -m benchmarks.clinical_speed"""

import json
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS, approximator
from nested_q.transitions._episodes import filled_next_states

from .clinical_problems import PROBLEMS
from .peers.environments import python_of, script
from .processes import in_new_process

_WARD, _CLUSTERS = "ward, mostly right", "clusters"
_PEERS = {_WARD: "CQL", _CLUSTERS: "extra trees"}
_WARD_EPISODES, _CLUSTERS_ROWS = 1000, 30_000


def logged(problem: str, seed: int) -> nq.Transitions:
    if problem == _WARD:
        return PROBLEMS[problem].transitions(PROBLEMS[problem].log(_WARD_EPISODES, seed))
    steps = len(PROBLEMS[problem].log(2000, seed)) / 2000
    return PROBLEMS[problem].transitions(PROBLEMS[problem].log(round(_CLUSTERS_ROWS / steps), seed))


def extra_trees_fqi(data: nq.Transitions, gamma: float, seed: int) -> dict:
    """30 iterations of 30 trees with leaves of 5, on the state, the group and the action's number."""
    start, targets = time.process_time(), data.rewards
    inputs, following = (
        np.c_[states, data.groups, data.actions].astype(np.float32)
        for states in (data.states, filled_next_states(data))
    )
    for _ in range(30):
        trees = ExtraTreesRegressor(30, min_samples_leaf=5, random_state=seed).fit(inputs, targets)
        best = np.full(len(data), -np.inf)
        for action in range(len(data.action_labels)):
            following[:, -1] = action
            best = np.maximum(best, trees.predict(following))
        targets = data.rewards + gamma * ~data.terminals * best
    return {"seconds": time.process_time() - start}


def cql(data: nq.Transitions, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.npz")
        np.savez(
            path,
            observations=np.c_[data.states, data.groups].astype(np.float32),
            actions=data.actions,
            rewards=data.rewards,
            terminals=data.terminals,
            timeouts=np.roll(data.starts, -1) & ~data.terminals,
        )
        command = [python_of("d3rlpy"), script("time_cql.py"), path, str(seed)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])


def _measure(problem: str, learner: str, seed: int) -> dict:
    warnings.simplefilter("ignore")
    data, gamma = logged(problem, seed), PROBLEMS[problem].gamma
    if learner in _PEERS.values():
        return cql(data, seed) if learner == "CQL" else extra_trees_fqi(data, gamma, seed)
    model = nq.NFQI(
        approximator("linear" if learner == "wdr" else learner), gamma=gamma, seed=seed, device="cpu"
    )
    model.fit(data.split(0.95)[0], callbacks=[lambda _: learner != "wdr"])  # Loads libraries and kernels.
    start = time.process_time()
    if learner == "wdr":
        nq.ope.evaluate(data, model, estimators="wdr", device="cpu")
        return {"seconds": time.process_time() - start}
    model.fit(data)
    seconds, values = time.process_time() - start, PROBLEMS[problem].value(model)
    return {
        "seconds": seconds,
        "rows": len(data),
        "iterations": len(model.history_),
        "converged": model.converged_,
        **values,
    }


def trial(problem: str, learner: str, seed: int) -> dict:
    return in_new_process(_measure, problem, learner, seed)


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1000, help="Seeds below 1000 are for tuning.")
@click.option("--folder", type=Path, default="build/studies", help="Empty it after changing the code.")
def main(seed: int, folder: Path) -> None:
    """CPU time beside a peer's, with the policy's exact value in each group. Set OMP_NUM_THREADS=1."""
    tasks = [
        {"problem": problem, "learner": learner, "seed": seed}
        for problem, peer in _PEERS.items()
        for learner in (peer, *APPROXIMATORS, *["wdr"] * (problem == _WARD))
    ]
    fits = pd.DataFrame(run(trial, tasks, folder / "clinical_speed.jsonl", 1)).drop(columns="seed")
    fits.insert(3, "times faster", fits.groupby("problem")["seconds"].transform("first") / fits["seconds"])
    click.echo(fits.round(3).to_markdown(index=False))


if __name__ == "__main__":
    main()
