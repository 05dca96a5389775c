"""python -m benchmarks.clinical_speed"""

import time
import warnings
from pathlib import Path

import click
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS, approximator

from .clinical_problems import PROBLEMS
from .processes import in_new_process
from .rivals import RIVALS

_WARD, _CLUSTERS = "ward, mostly right", "clusters"
_PEERS = {_WARD: "CQL", _CLUSTERS: "extra trees"}
_WARD_EPISODES, _CLUSTERS_ROWS = 1000, 30_000


def logged(problem: str, seed: int) -> nq.Transitions:
    if problem == _WARD:
        return PROBLEMS[problem].transitions(PROBLEMS[problem].log(_WARD_EPISODES, seed))
    steps = len(PROBLEMS[problem].log(2000, seed)) / 2000
    return PROBLEMS[problem].transitions(PROBLEMS[problem].log(round(_CLUSTERS_ROWS / steps), seed))


def _measure(problem: str, learner: str, seed: int) -> dict:
    warnings.simplefilter("ignore")
    data, gamma = logged(problem, seed), PROBLEMS[problem].gamma
    if learner in RIVALS:
        return RIVALS[learner](PROBLEMS[problem], data, seed)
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
