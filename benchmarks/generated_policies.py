"""python -m benchmarks.generated_policies"""

import time
import warnings
from itertools import count, islice
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.base import clone

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS, approximator
from nested_q.envs import GeneratedProblem

from .boosted_fqi import BoostedFQI
from .study import study_command

_PROBLEMS, _EPISODES, _LEVEL = 100, 1000, 0.9
_EVERY = {"chosen": 1, "single": 3, "schemes": 3, "inside": 3}
"""The dearer parts take every third problem."""
_MOST_INSIDE = 8
"""Columns, for the classes inside the model of a step, where each column has a regression."""
_SINGLE = ["factored", *APPROXIMATORS]
_CLEARLY = 0.05
"""Standard deviations of the logged returns. A share of a smaller gap is noise, as is a smaller loss."""


def _coverage(problem: GeneratedProblem, model: nq.NFQI, log: pd.DataFrame, group: str) -> float:
    """Of each allowed action's contrast with the recommended one, in ten logged states, under near_best."""
    rows, covers = log[log["group"] == group], []
    for step in rows["time"].sample(2, random_state=0):
        some = rows[rows["time"] == step].head(5)
        truth = problem.q(some[problem.state], group, problem.near_best, stage=step + 1, episodes=200)
        truth, q = truth[:, [problem.actions.index(one) for one in model.actions_]], model.posterior(some)
        best = np.arange(len(some)), np.where(q.allowed, q.mean, -np.inf).argmax(1)
        lower, upper = np.quantile(q.draws - q.draws[:, *best, None], [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2], 0)
        truth, is_other = truth - truth[*best, None], np.arange(truth.shape[1]) != best[1][:, None]
        covers += ((lower <= truth) & (truth <= upper))[q.allowed & is_other].tolist()
    return float(np.mean(covers)) if covers else np.nan


def trial(seed: int, parts: str) -> dict:
    warnings.simplefilter("ignore")
    problem = GeneratedProblem(seed)
    data, lines = nq.Transitions.from_frame(log := problem.log(), **problem.roles), []
    habit, unit = problem.value(None, episodes=_EPISODES), log.groupby("episode")["reward"].sum().std()
    gap = (problem.value(problem.near_best, episodes=_EPISODES) - habit) / unit

    def scored(method: str, fit):
        start = time.process_time()
        model, seconds = fit(), time.process_time() - start
        gain = (problem.value(getattr(model, "model", model), episodes=_EPISODES) - habit) / unit
        lines.extend(
            {"method": method, "group": g, "gain": gain[g], "gap": gap[g], "seconds": seconds}
            for g in gap.index
        )
        return model

    settings = {"seed": seed, "device": "cpu"}
    choice = scored("choose_model", lambda: nq.choose_model(data, **settings))
    defers = "no change is recommended" in str(choice)
    for line in lines:
        line |= {"coverage": _coverage(problem, choice.model, log, line["group"]), "defers": defers}
    scored("boosted FQI", lambda: BoostedFQI(problem, log))
    settings |= {"support": 0.01, "draws": 32}
    others = {}
    if "single" in parts:
        others |= {name: nq.FactoredModel() if name == "factored" else approximator(name) for name in _SINGLE}
    if "inside" in parts and len(problem.state) <= _MOST_INSIDE:
        others |= {f"{name}, inside": nq.FactoredModel(approximator(name)) for name in APPROXIMATORS}
    for name, kind in others.items():
        scored(name, lambda kind=kind: nq.NFQI(kind, **settings).fit(data))
    for scheme in ("joint", "pooled", "separate") * ("schemes" in parts):
        scored(
            scheme, lambda scheme=scheme: clone(choice.model).set_params(scheme=scheme, **settings).fit(data)
        )
    return {"lines": lines, "weights": choice.weights.to_dict()}


def _shares(lines: pd.DataFrame, methods: list[str], by: list[str]) -> pd.DataFrame:
    """Mean percents, over the problems that have all these methods and a clear gap."""
    shares = lines[lines["gap"] > _CLEARLY].pivot_table("share", ["seed", "group", *by], "method")
    grouped = shares.reindex(columns=methods).dropna().groupby([*by, "group"])
    return grouped.mean().round().assign(problems=grouped.size())


def tables(results: list[dict]) -> str:
    lines = pd.json_normalize(results, "lines", "seed")
    lines["share"] = 100 * (lines["gain"] / lines["gap"]).clip(-1, 1)
    singles = lines[lines["method"].isin(_SINGLE)]
    best = singles.groupby(["seed", "method"])["gain"].sum().astype(float).groupby("seed").idxmax()
    best = singles.set_index(["seed", "method"]).loc[best].reset_index().assign(method="best in hindsight")
    lines = pd.concat([lines, best])
    levels = pd.DataFrame([{"seed": one["seed"], **GeneratedProblem(one["seed"]).levels} for one in results])
    families = levels.melt("seed", var_name="axis", value_name="level").astype({"level": str})
    by_family, rivals = lines.merge(families), ["choose_model", "boosted FQI"]
    chosen = lines[lines["method"] == "choose_model"]
    worse = lines.assign(worse=100 * (lines["gain"] < -_CLEARLY)).query("method in @rivals")
    parts = [
        _shares(lines, rivals, []),
        _shares(lines.merge(levels), rivals, ["episodes"]),
        _shares(lines, [*rivals, "best in hindsight", *_SINGLE], []),
        _shares(lines, [*_SINGLE, *(f"{name}, inside" for name in APPROXIMATORS)], []),
        _shares(lines, ["joint", "pooled", "separate"], []),
        worse.groupby(["method", "group"])["worse"].agg(["mean", "size"]).round(1),
        chosen.groupby("group")[["coverage", "defers"]]
        .agg(lambda own: 100 * own.astype(float).mean())
        .round(1),
        lines.groupby("method")["seconds"].agg(["mean", "median", "max"]).round(),
        pd.DataFrame([one["weights"] for one in results]).mean().round(2).to_frame("mean weight"),
    ]
    for rival in ("boosted FQI", "best in hindsight"):
        shares = (
            _shares(by_family, ["choose_model", rival], ["axis", "level"]).groupby(["axis", "level"]).mean()
        )
        parts.append(shares.assign(lead=shares["choose_model"] - shares[rival]).sort_values("lead").head(8))
    return "\n\n".join(part.reset_index().to_markdown(index=False) for part in parts)


@study_command
@click.option("--part", "parts", type=click.Choice(list(_EVERY)), multiple=True, default=list(_EVERY))
def main(first_seed: int, share: float, jobs: int, folder: Path, parts: tuple[str, ...]) -> None:
    """The share of the gap from the habit to the near-best policy that each method closes."""
    seeds = (seed for seed in count(first_seed) if GeneratedProblem(seed).levels["effect"] != "none")
    tasks = [
        {"seed": seed, "parts": " ".join(part for part in parts if number % _EVERY[part] == 0)}
        for number, seed in enumerate(islice(seeds, round(share * _PROBLEMS)))
    ]
    click.echo(tables(run(trial, tasks, folder / "generated_policies.jsonl", jobs)))


if __name__ == "__main__":
    main()
