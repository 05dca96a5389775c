"""python -m benchmarks.generated_patients"""

import time
import warnings
from itertools import count, islice
from pathlib import Path

import click
import numpy as np
import pandas as pd

import nested_q as nq
from nested_q._patients.search import find_memory
from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS, approximator
from nested_q.envs import GeneratedProblem

from .study import study_command

_PROBLEMS = {"own response": 60, "own level": 20, "alike": 100}
_EPISODES, _LEVEL, _PATIENTS, _VISITS = 1500, 0.9, 60, (1, 10)
_CLEARLY = 0.02
"""Standard deviations of the logged returns. A share of a smaller gap is noise."""
_FEWEST_STEPS = 5


def _own_coverage(problem: GeneratedProblem, model: nq.NFQI) -> dict[str, float]:
    """Of the last action's contrast with the first, for the patients of a new log."""
    log, traits, covers = problem.log(1), problem.traits(1), {}
    for visit in _VISITS:
        rows = log[log["time"] == visit - 1].groupby("group").head(_PATIENTS // 2)
        if not len(rows):
            continue
        so_far = log[log["episode"].isin(rows["episode"]) & (log["time"] < visit)]
        q = model.posterior(so_far).contrast(problem.actions[-1], problem.actions[0])
        lower, upper = (pd.Series(end, so_far.index)[rows.index] for end in q.interval(_LEVEL))
        truth = pd.Series(np.nan, rows.index)
        for group, own in rows.groupby("group"):
            how = {"stage": visit, "gamma": model.gamma_, "episodes": 200, "traits": traits[own["episode"]]}
            truth[own.index] = problem.q(own[problem.state], group, problem.near_best, **how) @ (
                np.eye(len(problem.actions))[-1] - np.eye(len(problem.actions))[0]
            )
        is_free = rows["on"] == 0 if "on" in rows else slice(None)
        covers[f"covers at visit {visit}"] = truth.between(lower, upper)[is_free].mean()
    return covers


def trial(seed: int, patients: str, method: str) -> dict:
    warnings.simplefilter("ignore")
    problem = GeneratedProblem(seed, patients=patients)
    data = nq.Transitions.from_frame(log := problem.log(), **problem.roles)
    start = time.process_time()
    found = {"finds": bool(find_memory(data)), "search": time.process_time() - start, "rows": len(data)}
    unit = log.groupby("episode")["reward"].sum().std()

    def value(policy: object) -> float:
        return problem.value(policy, episodes=_EPISODES).mean() / unit

    if patients != "alike" or found["finds"]:
        found |= {"habit": value(None), "no memory": value(problem.near_best)}
        found["filtering"] = value(problem.filtering)
    # Where nothing is found, both fits are the same. One is then needed for coverage, unless it is too dear.
    for history in (
        (False, True) if found["finds"] else (True,) * (patients == "own response" and method != "recipe")
    ):
        start, settings = time.process_time(), {"find_history": history, "seed": seed, "device": "cpu"}
        if method == "recipe":
            model = nq.choose_model(data, **settings).model
        else:
            kind = approximator(method) if method in APPROXIMATORS else nq.FactoredModel()
            model = nq.NFQI(kind, support=0.01, draws=64, **settings).fit(data)
        name = "with" if history else "without"
        found |= {f"seconds {name}": time.process_time() - start, name: value(model)}
        if history and patients == "own response":
            found |= _own_coverage(problem, model)
    return found


def tables(results: list[dict]) -> str:
    lines = pd.DataFrame(results)
    lines["gain"], lines["gap"] = (
        (lines["with"] - lines["without"]).fillna(0),
        lines["filtering"] - lines["no memory"],
    )
    lines["points"] = 100 * (lines["gain"] / (lines["no memory"] - lines["habit"]).clip(0.05)).fillna(0)
    # The fit finds the search's result ready, so its seconds are those of a fit that is given the columns.
    lines["slower"] = 1 + lines["search"] / lines["seconds with"]
    clear, by = lines[lines["gap"] > _CLEARLY], ["method", "patients"]
    shares = clear.groupby(by).apply(
        lambda own: pd.Series(
            {
                "problems": len(own),
                "finds": own["finds"].mean(),
                "mean share": (own["gain"] / own["gap"]).clip(-1, 1).mean(),
                "share of the summed gaps": own["gain"].sum() / own["gap"].sum(),
                "past the best without memory": (own["with"] > own["no memory"]).mean(),
            }
        ),
        include_groups=False,
    )
    means = ["finds", "points", *lines.filter(like="covers")]
    overall = lines.groupby(by)[means].mean().assign(problems=lines.groupby(by).size())
    overall[["median slower", "most slower"]] = lines.groupby(by)["slower"].agg(["median", "max"])
    covers = lines.groupby(["method", "finds"])[means[2:]].agg(["mean", "count"])
    parts = shares, overall, covers.set_axis(covers.columns.map(", ".join), axis=1)
    return "\n\n".join(part.round(2).reset_index().to_markdown(index=False) for part in parts)


def _seeds(first: int, patients: str) -> list[int]:
    """Of problems that last long enough, and have an effect for a patient's own to add to."""
    problems = (GeneratedProblem(seed, patients=patients) for seed in count(first))
    wanted = (
        one.seed
        for one in problems
        if (one.horizon > 1 and patients == "alike")
        or (one.horizon >= _FEWEST_STEPS and one.levels["effect"] != "none")
    )
    return list(islice(wanted, _PROBLEMS[patients]))


@study_command
@click.option(
    "--method",
    "methods",
    multiple=True,
    type=click.Choice(["recipe", "factored", *APPROXIMATORS]),
    default=["recipe"],
)
@click.option(
    "--patients", "families", multiple=True, type=click.Choice(list(_PROBLEMS)), default=list(_PROBLEMS)
)
def main(
    first_seed: int,
    share: float,
    jobs: int,
    folder: Path,
    methods: tuple[str, ...],
    families: tuple[str, ...],
) -> None:
    """What finding history adds to a policy's value, and whether a patient's own contrast is covered."""
    wanted = sorted(
        (place / _PROBLEMS[patients], patients, seed)
        for patients in families
        for place, seed in enumerate(_seeds(first_seed, patients))
    )
    tasks = [
        {"seed": seed, "patients": patients, "method": method}
        for part, patients, seed in wanted
        for method in methods
        if part < share
    ]
    click.echo(tables(run(trial, tasks, folder / "generated_patients.jsonl", jobs)))


if __name__ == "__main__":
    main()
