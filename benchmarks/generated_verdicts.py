"""python -m benchmarks.generated_verdicts"""

import time
import warnings
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier, DummyRegressor

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import approximator
from nested_q.envs import GeneratedProblem

from .plain_aipw import plain_aipw
from .study import study_command

_PROBLEMS = {"fixed": 300, "learned": 100}
_WRONG = {
    "wrong Q": {"behavior": "propensity", "learners": [DummyRegressor()]},
    "wrong propensities": {"behavior": DummyClassifier()},
}
"""One leg knows nothing of the state."""
_COMPARED = 3
"""Every third problem also gets those, and the peer."""
_CLASSES = ("factored", "linear", "gp", "forest")
_EPISODES = 4000
"""Of each group, for a true gain. Both policies meet the same patients and noise."""


def _lines(method: str, table: pd.DataFrame, truth: pd.Series, scale: float) -> list[dict]:
    """In standard deviations of the logged returns, so that problems can be pooled."""
    figures = table[["gain", "lower", "upper"]].assign(truth=truth) / scale
    return figures.assign(method=method, verdict=table["verdict"]).reset_index().to_dict("records")


def _model(seed: int) -> nq.NFQI:
    """The classes take turns. A number for the support keeps a fit from deferring, which is no test."""
    name = _CLASSES[seed % len(_CLASSES)]
    settings = {"support": 0.01, "draws": 16, "find_history": True, "seed": seed, "device": "cpu"}
    return nq.NFQI(nq.FactoredModel() if name == "factored" else approximator(name), **settings)


def _problem(seed: int, family: str) -> GeneratedProblem:
    """With traits, episodes have a past, and the habit follows it in half of the problems."""
    if family == "survival":
        return GeneratedProblem(seed, censoring="informative", steps=GeneratedProblem.AXES["steps"][seed % 3])
    if family == "all":
        return GeneratedProblem(seed)
    steps, patients = (
        GeneratedProblem.AXES["steps"][1 + seed % 3],
        ("own level", "own response")[seed // 4 % 2],
    )
    return GeneratedProblem(seed, habit_recalls=seed // 8 % 2 == 1, patients=patients, steps=steps)


def trial(kind: str, seed: int, family: str) -> dict:
    warnings.simplefilter("ignore")
    problem = _problem(seed, family)
    roles = problem.roles | (
        {"reward": nq.Survival("stop", "died", problem.until)} if problem.censoring else {}
    )
    data, fixed = nq.Transitions.from_frame(problem.log(), **roles), problem.fixed_policies
    policy = list(fixed.values())[seed % len(fixed)] if kind == "fixed" else _model(seed)
    start, result = time.process_time(), nq.ope.assess(data, policy, seed=seed)
    seconds, table = time.process_time() - start, result.verdict.set_index("group")
    options = {name: result.verdict.attrs[name] for name in ("gamma", "horizon")} | {"episodes": _EPISODES}
    scale = np.bincount(data.episodes, data.rewards * options["gamma"] ** data.visits).std() or 1.0
    usual = problem.value(None, **options)
    truth = problem.value(result.model or policy, **options) - usual
    tables = {kind: table}
    if kind == "fixed" and seed % _COMPARED == 0 and family == "all":
        tables["fixed, compared"] = table
        for name, wrong in _WRONG.items():
            tables[name] = nq.ope.assess(data, policy, seed=seed, **wrong).verdict.set_index("group")
        tables["plain AIPW"] = peer = plain_aipw(data, policy, options["gamma"])
        peer["verdict"] = np.select(
            [peer["lower"] > 0, peer["upper"] < 0], ["better", "worse"], "cannot tell"
        )
    if problem.habit_recalls:
        tables[f"{kind}, habit recalls"] = table
    lines = [line for name, own in tables.items() for line in _lines(name, own, truth, scale)]
    return {"levels": problem.levels, "rows": len(data), "seconds": seconds, "lines": lines}


def _figures(lines: pd.DataFrame) -> pd.Series:
    errors, widths, truth = lines["gain"] - lines["truth"], lines["upper"] - lines["lower"], lines["truth"]
    is_found, is_null = lines["verdict"] == np.where(truth > 0, "better", "worse"), truth.abs() < 1e-9
    return pd.Series(
        {
            "intervals": len(lines),
            "covers": truth.between(lines["lower"], lines["upper"]).mean(),
            "no better": (is_null | (truth < 0)).sum(),
            "falsely better": (lines["verdict"] == "better")[is_null | (truth < 0)].mean(),
            "power": is_found[~is_null].mean(),
            "median width": widths.median(),
            "width / 3.29 RMSE": widths.mean() / (3.29 * np.sqrt((errors**2).mean())),
        }
    )


def tables(results: list[dict]) -> str:
    lines = pd.DataFrame(line | one["levels"] for one in results for line in one["lines"])
    families = lines.melt(
        list(lines.columns.difference(list(GeneratedProblem.AXES))), var_name="axis", value_name="level"
    )
    by_family = (
        families.astype({"level": str})
        .groupby(["method", "axis", "level"])
        .apply(_figures, include_groups=False)
    )
    overall = lines.groupby("method", sort=False).apply(_figures, include_groups=False)
    overall["least family's coverage"] = by_family["covers"].groupby("method").min()
    overall["most family's falsely better"] = by_family["falsely better"].groupby("method").max()
    shown = by_family[["covers", "falsely better", "power"]].unstack("method")
    shown = shown.loc[
        :, shown.columns.get_level_values(1).isin(["fixed", "learned", "fixed, compared", "plain AIPW"])
    ]
    shown.columns = shown.columns.map(": ".join)
    times = pd.DataFrame(results).query("kind == 'fixed' and 7000 <= rows <= 14000")["seconds"]
    parts = [
        overall,
        lines.groupby(["method", "group"]).apply(_figures, include_groups=False),
        shown.sort_values(shown.columns[0]),
    ]
    return "\n\n".join(
        [
            *(part.round(3).reset_index().to_markdown(index=False) for part in parts),
            f"CPU-seconds on 7,000 to 14,000 rows: median {times.median():.1f}, most {times.max():.1f}",
        ]
    )


@study_command
@click.option("--kind", "kinds", type=click.Choice(list(_PROBLEMS)), multiple=True, default=list(_PROBLEMS))
@click.option(
    "--family",
    type=click.Choice(["all", "traits", "survival"]),
    default="all",
    help="Traits are differences that no column shows. Survival is censored by the state and the action.",
)
def main(first_seed: int, share: float, jobs: int, folder: Path, kinds: tuple[str, ...], family: str) -> None:
    """The verdict's coverage, errors and power on generated problems, worst family first."""
    # Both kinds advance at the same pace, so that a run that is stopped early can still be read.
    wanted = sorted((n / _PROBLEMS[kind], kind, n) for kind in kinds for n in range(_PROBLEMS[kind]))
    tasks = [
        {"kind": kind, "seed": first_seed + n, "family": family} for part, kind, n in wanted if part < share
    ]
    click.echo(tables(run(trial, tasks, folder / "generated_verdicts.jsonl", jobs)))


if __name__ == "__main__":
    main()
