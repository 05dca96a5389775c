"""python -m benchmarks.structured_actions"""

import time
import warnings
from pathlib import Path

import click
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS, approximator

from .clinical_problems import GROUPS, PROBLEMS
from .study import study_command

_PROBLEM, _EPISODES, _DATA_SETS = PROBLEMS["two doses"], 2000, 10


def trial(name: str, actions: str, seed: int) -> dict:
    warnings.simplefilter("ignore")
    log = _PROBLEM.log(_EPISODES, seed)
    # As a number, the action would have an order to borrow along.
    log["action"] = pd.Categorical(log["action"])
    data, start = _PROBLEM.transitions(log, structured=actions == "two columns"), time.process_time()
    model = nq.NFQI(approximator(name), gamma=_PROBLEM.gamma, seed=seed, device="cpu").fit(data)
    seconds, regret = time.process_time() - start, _PROBLEM.optimal_value - _PROBLEM.value(model)
    return {"seconds": seconds, "converged": model.converged_, **regret}


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """Exact regret on "two doses", with the doses as two ordered columns or as 25 unrelated labels."""
    tasks = [
        {"name": name, "actions": actions, "seed": first_seed + number}
        for number in range(round(share * _DATA_SETS))
        for name in APPROXIMATORS
        for actions in ("25 labels", "two columns")
    ]
    fits = pd.DataFrame(run(trial, tasks, folder / "structured_actions.jsonl", jobs))
    figures = dict.fromkeys(GROUPS, ("mean", "sem")) | {"seconds": "mean", "converged": "mean"}
    click.echo(fits.groupby(["name", "actions"], sort=False).agg(figures).round(3).to_string())
    click.echo(f"The habit's regret: {(_PROBLEM.optimal_value - _PROBLEM.habit_value).round(3).to_dict()}")


if __name__ == "__main__":
    main()
