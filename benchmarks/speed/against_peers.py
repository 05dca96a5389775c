"""Time, peak memory and policy quality on nested CartPole, beside d3rlpy and mushroom-rl."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from nested_q._studies import cartpole
from nested_q._studies.results import mean_and_margin
from nested_q.envs import score
from nested_q.transitions._episodes import filled_next_states

from ..peers.environments import python_of, script
from ..processes import peak_gigabytes

PEER_OF = {"linear": "d3rlpy", "gp": "d3rlpy", "neural": "d3rlpy", "forest": "mushroom-rl"}
LEARNERS = [*dict.fromkeys(PEER_OF.values()), *PEER_OF]
_FORCE, _EPISODES = 5, 50
_ARRAYS = ("states", "actions", "rewards", "next_states", "terminals", "groups", "episodes")


class _Learner:
    """A fitted policy in another process, so that one scorer serves all libraries."""

    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process

    def predict(self, states: np.ndarray, group: str) -> np.ndarray:
        print(
            json.dumps([states.tolist(), cartpole.GROUPS.index(group)]), file=self.process.stdin, flush=True
        )
        return np.array(json.loads(self.process.stdout.readline()))


def trial(learner: str, seed: int) -> dict:
    data = cartpole.logged(_FORCE, 200, 50, seed)
    python = sys.executable if learner in PEER_OF else python_of(learner)
    with tempfile.TemporaryDirectory() as folder:
        arrays = {name: getattr(data, name) for name in _ARRAYS} | {"next_states": filled_next_states(data)}
        np.savez(path := Path(folder) / "log.npz", **arrays)
        command = [python, script("learn_cartpole.py"), learner, path, str(seed)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            found = json.loads(process.stdout.readline()) | {"peak GB": peak_gigabytes(process.pid)}
            lasted = score(cartpole.simulators(_FORCE), _EPISODES, _Learner(process), seed=seed + 1)
    return found | lasted.groupby("group")["steps"].mean().to_dict()


def table(results: list[dict]) -> pd.DataFrame:
    fits = pd.DataFrame(results)
    means = fits.groupby("learner", sort=False)[["seconds", "CPU seconds", "peak GB"]].mean()
    means["times faster"] = pd.Series(PEER_OF).map(means["seconds"]) / means["seconds"]
    for group in cartpole.GROUPS:
        steps = mean_and_margin(fits, ["learner"], group).set_index("learner")
        means[group] = steps["mean"].map("{:.0f}".format) + steps["margin"].map(" ± {:.0f}".format)
    return means.round(2)
