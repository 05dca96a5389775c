"""python -m benchmarks.selection"""

from __future__ import annotations

import math
import warnings
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.base import clone

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q.approximators import HierarchicalLinear, RandomForest
from nested_q.comparison._held_out import Outcome, fit_and_predict
from nested_q.comparison._scores import score

from .calibration.cells import CLASSES, PROBLEMS, Cell
from .problems import GAMMA
from .study import study_command

_PROBLEMS = (
    "dosing",
    "difference 0",
    "heavy tails",
    "hidden effect",
    "noise columns",
    "linear Q*",
    "lead 0.25",
)
_DATA_SETS, _FOLDS = 8, 3


def candidates(problem: str, seed: int) -> dict[str, nq.NFQI]:
    """The four classes, and three stiff models, which an error against a model's own targets favours."""
    models = {name: Cell(problem, name).model(seed) for name in CLASSES}
    return models | {
        "pooled": clone(models["linear"]).set_params(scheme="pooled"),
        "additive": clone(models["linear"]).set_params(approximator=HierarchicalLinear(interactions=False)),
        "stumps": clone(models["forest"]).set_params(approximator=RandomForest(4, min_samples_leaf=400)),
    }


def _own_error(outcomes: list[Outcome], folds: list, group: int) -> float:
    errors = [
        own.predictions.residual[test.groups == group] for own, (_, test) in zip(outcomes, folds, strict=True)
    ]
    return float(np.mean(np.concatenate(errors) ** 2))


def trial(problem: str, seed: int) -> dict:
    truth, models = PROBLEMS[problem], candidates(problem, seed)
    data = truth.sample(seed)
    folds = list(data.folds(_FOLDS, seed=seed))
    outcomes = {
        name: [fit_and_predict(model, *fold, k, 0.9, None) for k, fold in enumerate(folds)]
        for name, model in models.items()
    }
    with warnings.catch_warnings(action="ignore", category=nq.FitWarning):
        refitted = {name: model.fit(data) for name, model in models.items()}
    records = []
    for group in (0, 1):
        table, states = score(outcomes, folds, group, GAMMA, 0.9).table, data.states[data.groups == group]
        for name, model in refitted.items():
            error = model.posterior(states, group).mean - truth.optimal_q(states, group)
            records.append(
                {
                    "group": group,
                    "model": name,
                    "rmse": float(np.sqrt(np.mean(error**2))),
                    "common targets": table.error[name],
                    "own targets": _own_error(outcomes[name], folds, group),
                }
            )
    return {"records": records}


def _picked_errors(lines: pd.DataFrame) -> pd.Series:
    four = lines[lines.model.isin(CLASSES)]
    return pd.Series(
        {
            "lowest": lines.rmse.min(),
            "pick by common targets": lines.rmse[lines["common targets"].idxmin()],
            "pick by own targets": lines.rmse[lines["own targets"].idxmin()],
            "mean of the four classes": four.rmse.mean(),
        }
    )


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """The true RMSE of the model that `compare` picks, once refitted on all the data."""
    seeds = range(first_seed, first_seed + math.ceil(share * _DATA_SETS))
    tasks = [{"problem": problem, "seed": seed} for seed in seeds for problem in _PROBLEMS]
    table = pd.json_normalize(
        run(trial, tasks, folder / "selection.jsonl", jobs), "records", ["problem", "seed"]
    )
    picked = table.groupby(["problem", "group", "seed"], sort=False).apply(_picked_errors)
    means = picked.groupby(["problem", "group"], sort=False).mean()
    by_model = table.groupby(["problem", "group", "model"]).rmse.mean()
    means.insert(1, "best fixed model", by_model.groupby(["problem", "group"]).min())
    text = means.map("{:.2f}".format).groupby("problem", sort=False).agg(" / ".join)
    ratios = means.div(means["lowest"], axis=0).groupby("group").mean()
    text.loc["mean ratio to the lowest"] = ratios.map("{:.2f}".format).agg(" / ".join)
    click.echo(text.to_markdown(disable_numparse=True))


if __name__ == "__main__":
    main()
