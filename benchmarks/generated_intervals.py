"""python -m benchmarks.generated_intervals"""

import time
import warnings
from itertools import count, islice
from pathlib import Path

import click
import numpy as np
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import approximator
from nested_q.envs import GeneratedProblem

from .study import study_command

_PROBLEMS, _LEVEL, _MOST_ROWS = 100, 0.9, 10_000
_VISITS, _STATES, _ROLLOUTS = 3, 4, 500
"""For each group: so many logged visits, states at each, and simulated episodes behind each true Q."""


def problem_of(seed: int) -> GeneratedProblem:
    """With unlogged traits, a state has no Q of its own: benchmarks.generated_patients measures those.
    Where no ending is marked, the fit takes care to go on, and so aims at another Q than the simulator's."""
    endings = GeneratedProblem(seed).levels["endings"].replace("unmarked", "planned")
    return GeneratedProblem(seed, patients="alike", endings=endings)


def true_q(problem: GeneratedProblem, log: pd.DataFrame, gamma: float) -> tuple[pd.DataFrame, np.ndarray]:
    """Some logged rows, and their (row, action) Q under the near-best policy."""
    rows, truths = [], []
    for group, own in log.groupby("group"):
        for step in own["time"].sample(_VISITS, random_state=0):
            at_step = own[own["time"] == step]
            rows.append(some := at_step.sample(min(_STATES, len(at_step)), random_state=len(rows)))
            options = {"stage": step + 1, "gamma": gamma, "episodes": _ROLLOUTS}
            truths.append(problem.q(some[problem.state], group, problem.near_best, **options))
    return pd.concat(rows, ignore_index=True), np.concatenate(truths)


def coverage(q: nq.Posterior, truth: np.ndarray, groups: pd.Series) -> list[dict]:
    """Of each allowed action's Q, and of the contrasts between all pairs of those."""
    first, second = np.triu_indices(len(q.actions), 1)
    pairs = q.draws[..., first] - q.draws[..., second], truth[:, first] - truth[:, second]
    quantities = {
        "Q": (q.draws, truth, q.allowed),
        "contrast": (*pairs, q.allowed[:, first] & q.allowed[:, second]),
    }
    lines = []
    for name, (draws, true, counts) in quantities.items():
        lower, upper = nq.posterior.Draws(draws, q.index, q.method).interval(_LEVEL)
        for group in groups.unique():
            if (own := counts & (groups == group).to_numpy()[:, None]).any():
                figures = {
                    "covers": 100 * ((lower <= true) & (true <= upper))[own].mean(),
                    "width": (upper - lower)[own].mean(),
                    "rmse": np.sqrt(np.mean((draws.mean(0) - true)[own] ** 2)),
                }
                lines.append({"quantity": name, "group": group} | figures)
    return lines


def trial(seed: int) -> dict:
    warnings.simplefilter("ignore")
    problem, lines, truth = problem_of(seed), [], None
    data = nq.Transitions.from_frame(log := problem.log(), **problem.roles)
    for name in ["gp", "neural", "forest"] + ["linear"] * (problem.levels["form"] == "linear"):
        start = time.process_time()
        model = nq.NFQI(approximator(name), seed=seed, device="cpu").fit(data)
        own = {"class": name, "seconds": time.process_time() - start, "converged": model.converged_}
        if truth is None:
            rows, truth = true_q(problem, log, model.gamma_)
            truth = truth[:, [problem.actions.index(one) for one in model.actions_]]
        lines += [own | line for line in coverage(model.posterior(rows), truth, rows["group"])]
    return {"lines": lines}


def tables(results: list[dict]) -> str:
    lines = pd.json_normalize(results, "lines", "seed")
    levels = pd.DataFrame([{"seed": one["seed"], **problem_of(one["seed"]).levels} for one in results])
    families = levels.drop(columns="patients").melt("seed", var_name="axis", value_name="level")
    flexible = lines[lines["class"] != "linear"].merge(families.astype({"level": str}))
    by_family = flexible.pivot_table("covers", ["axis", "level"], ["class", "quantity"])
    by_family = by_family.loc[by_family.min(axis=1).sort_values().index]
    parts = [
        lines.pivot_table("covers", ["quantity", "class"], "group", margins=True).iloc[:-1],
        by_family.set_axis(by_family.columns.map(", ".join), axis=1).assign(
            problems=flexible.groupby(["axis", "level"])["seed"].nunique()
        ),
        lines.groupby("class").agg(
            problems=("seed", "nunique"), seconds=("seconds", "mean"), converged=("converged", "mean")
        ),
    ]
    return "\n\n".join(part.round(2).reset_index().to_markdown(index=False) for part in parts)


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """How often 90% intervals on Q and on contrasts hold the truth, worst family first."""
    seeds = (
        seed
        for seed in count(first_seed)
        if sum((one := problem_of(seed)).episodes.values()) * one.horizon <= _MOST_ROWS
    )
    tasks = [{"seed": seed} for seed in islice(seeds, round(share * _PROBLEMS))]
    click.echo(tables(run(trial, tasks, folder / "generated_intervals.jsonl", jobs)))


if __name__ == "__main__":
    main()
