"""python -m benchmarks.treatment"""

import math
import warnings
from itertools import product
from pathlib import Path

import click
import gymnasium
import pandas as pd

import nested_q as nq
from nested_q._studies.ope import GAMMA, transitions
from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS, approximator
from nested_q.envs import collect, score

from .study import study_command

_SEEDS = 3
_RESISTANCE = {"background": 0.0, "foreground": 0.75}
_EPISODES = {"background": 100, "foreground": 20}


def _envs(name: str, size: int) -> dict:
    return {
        group: gymnasium.make_vec(f"nested_q/Nested{name}-v0", size, resistance=resistance)
        for group, resistance in _RESISTANCE.items()
    }


def trial(simulator: str, seed: int) -> dict:
    log = collect(_envs(simulator, max(_EPISODES.values())), _EPISODES, seed=seed)
    returns = (log["reward"] * GAMMA ** log["time"]).groupby([log["group"], log["episode"]]).sum()
    lines = [{"model": "logged", "scheme": "", **returns.groupby("group").mean()}]
    for name, scheme in product(APPROXIMATORS, ("joint", "pooled", "separate")):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", nq.FitWarning)
            model = nq.NFQI(approximator(name), gamma=GAMMA, scheme=scheme, seed=seed).fit(transitions(log))
        # The simulators and the policy are deterministic, so one episode gives the true value.
        values = score(_envs(simulator, 1), 1, model, gamma=GAMMA).set_index("group")["value"]
        lines.append({"model": name, "scheme": scheme, **values})
    return {"lines": lines}


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """The true value of each class's policy on nested HIV and glioma, learned from random treatment."""
    seeds = range(first_seed, first_seed + math.ceil(share * _SEEDS))
    tasks = [{"simulator": simulator, "seed": seed} for seed in seeds for simulator in ("HIV", "Glioma")]
    lines = pd.json_normalize(run(trial, tasks, folder / "treatment.jsonl", jobs), "lines", "simulator")
    table = lines.groupby(["simulator", "model", "scheme"], sort=False).agg(["mean", "sem"])
    click.echo(table.to_markdown(floatfmt=".4g"))


if __name__ == "__main__":
    main()
