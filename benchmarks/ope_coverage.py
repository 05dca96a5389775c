"""python -m benchmarks.ope_coverage"""

import math
from pathlib import Path

import click
import pandas as pd

from nested_q._studies import ope as study
from nested_q._studies.resumable import run
from nested_q.approximators import HierarchicalLinear

from .study import study_command

_DATA_SETS = 200
_EPISODES = 200
_SPARSE = study.TASKS["sparse gridworld"]
_CASES = {"sparse": _SPARSE, "dense and windy": _SPARSE._replace(settings={"dense": True, "wind": 0.2})}


def trial(case: str, seed: int) -> dict:
    task = _CASES[case]
    table = study.estimates(
        task, study.logged(task, _EPISODES, seed), seed, approximator=HierarchicalLinear()
    )
    truth = study.exact_value(task)
    gain = truth - study.exact_value(task._replace(policy=task.behavior))
    figures = table[["estimator"]].assign(
        value=(table["lower"] <= truth) & (truth <= table["upper"]),
        difference=(table["difference_lower"] <= gain) & (gain <= table["difference_upper"]),
        width=table["upper"] - table["lower"],
        mse=(table["value"] - truth) ** 2,
    )
    return {"lines": figures.to_dict("records")}


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """How often the 90% intervals of `ope.evaluate` hold the gridworld's exact value."""
    seeds = range(first_seed, first_seed + math.ceil(share * _DATA_SETS))
    tasks = [{"case": case, "seed": seed} for seed in seeds for case in _CASES]
    lines = pd.json_normalize(run(trial, tasks, folder / "ope-coverage.jsonl", jobs), "lines", "case")
    table = lines.groupby(["case", "estimator"], sort=False).mean()
    click.echo(table.assign(rmse=table.pop("mse") ** 0.5).round(4).to_markdown())


if __name__ == "__main__":
    main()
