"""python -m benchmarks.dynamics"""

import math
import warnings
from pathlib import Path

import click
import pandas as pd

import nested_q as nq
from nested_q._studies import cartpole
from nested_q._studies.results import mean_and_margin
from nested_q._studies.resumable import run
from nested_q.approximators import BayesianNeural, GaussianProcess

from .calibration.measure import measure
from .problems import GAMMA, Dosing
from .study import study_command

_FORCE = 5
_DOSING_SETS = 50
_SEEDS = {"joint": 20, "pooled": 4, "separate": 4, "10 foreground episodes": 4}


def cartpole_trial(variant: str, seed: int) -> dict:
    data = cartpole.logged(_FORCE, 200, 10 if variant == "10 foreground episodes" else 50, seed)
    model = nq.NFQI(BayesianNeural(), gamma=0.99, q_range=(-1, 0), dynamics=GaussianProcess(), seed=seed)
    if variant in ("pooled", "separate"):
        model.set_params(scheme=variant)
    return cartpole.fit_and_score(model, data, _FORCE)


def dosing_trial(seed: int) -> dict:
    problem = Dosing()
    data = problem.sample(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", nq.FitWarning)
        model = nq.NFQI(GaussianProcess(), gamma=GAMMA, dynamics=GaussianProcess(), seed=seed).fit(data)
    return {"records": [line for line in measure(model, problem, data, seed) if line["quantity"] == "q"]}


def dosing_table(results: list[dict]) -> pd.DataFrame:
    by_group = pd.json_normalize(results, "records").groupby("group")
    figures = by_group[["cover90", "width90", "mse"]].mean().assign(error=by_group["cover90"].sem())
    return figures.assign(rmse=figures.pop("mse") ** 0.5).round(3)


def cartpole_table(results: list[dict]) -> pd.DataFrame:
    fits = pd.json_normalize(results)
    table = (
        fits.groupby("variant", sort=False)["seconds"]
        .agg(seeds="size", seconds="mean", longest="max")
        .round()
    )
    for group in cartpole.GROUPS:
        steps = mean_and_margin(fits, ["variant"], f"steps.{group}").set_index("variant")
        table[group] = steps["mean"].map("{:.0f}".format) + steps["margin"].map(" ± {:.0f}".format)
    return table


@study_command
@click.option("--only", multiple=True, type=click.Choice(["dosing", *_SEEDS]), help="By default, all parts.")
def main(first_seed: int, share: float, jobs: int, folder: Path, only: tuple[str, ...]) -> None:
    """What `dynamics=` gives on nested CartPole, and whether its intervals cover on the dosing problem."""

    def seeds(part: str, count: int) -> range:
        return range(first_seed, first_seed + math.ceil(share * count) * (not only or part in only))

    if tasks := [{"seed": seed} for seed in seeds("dosing", _DOSING_SETS)]:
        results = run(dosing_trial, tasks, folder / "dynamics-dosing.jsonl", jobs)
        click.echo(dosing_table(results).to_markdown() + "\n")
    if tasks := [{"variant": name, "seed": seed} for name, n in _SEEDS.items() for seed in seeds(name, n)]:
        results = run(cartpole_trial, tasks, folder / "dynamics-cartpole.jsonl", jobs)
        click.echo(cartpole_table(results).to_markdown())


if __name__ == "__main__":
    main()
