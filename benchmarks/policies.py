"""python -m benchmarks.policies"""

import math
import time
import warnings
from itertools import product
from pathlib import Path

import click
import numpy as np
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q.approximators import BayesianNeural

from .clinical_problems import GROUPS, PROBLEMS, ClinicalProblem
from .rivals import RIVALS
from .study import study_command

_DATA_SETS, _FEW_EPISODES, _LEVEL, _COVERAGE_ROWS = 10, 100, 0.9, 2000
_WARD = [(name, 1000) for name in PROBLEMS if name.startswith("ward")]
_CLUSTERS = [("clusters", 3000), ("clusters", 20_000)]
_LOGS = [*_WARD, ("two doses", 2000), *_CLUSTERS]
_RECIPES = {
    "recipe": {},
    "pooled": {"scheme": "pooled"},
    "separate": {"scheme": "separate"},
    "pessimism": {"pessimism": 1.0},
}
_NETWORKS = {"network": {"support": False}, "network, support": {"support": True}}
_CELLS = [
    (["recipe"], _LOGS, 1),
    (["recipe"], [(name, _FEW_EPISODES) for name in PROBLEMS], 2),
    (["pooled", "separate"], _WARD, 1),
    (["shrunken table"], _CLUSTERS, 1),
    (list(_NETWORKS), _WARD, 0.2),
    (["CQL", "BCQ"], _LOGS, 0.1),
    (["pessimism", "extra trees"], _LOGS[:-1], 0.1),
]
"""Learners, their logs, and a multiple of the data sets. The slow learners skip the largest log."""


def coverage(problem: ClinicalProblem, model: nq.NFQI, log: pd.DataFrame, group: str) -> float:
    """Of logged states and actions, against the exact Q of the model's own policy."""
    env, rows = problem.envs[group], log[log["group"] == group]
    rows = rows.sample(min(len(rows), _COVERAGE_ROWS), random_state=0)
    policy = problem.codes(model.predict(pd.DataFrame(env.nodes, columns=problem.state, dtype=float), group))
    truth = env.policy_q(policy, rows[problem.state])[:, problem.codes(model.actions_)]
    lower, upper = model.posterior(rows[problem.state], group).interval(_LEVEL)
    is_taken = rows["action"].to_numpy()[:, None] == problem.codes(model.actions_)
    return ((lower <= truth) & (truth <= upper))[is_taken].mean()


def _keeping(problem: ClinicalProblem, model: nq.NFQI) -> pd.Series:
    """The value of the rule "keep", where the usual action is the habit's likeliest."""
    habit, logged = problem.envs["background"].habit(problem.habit), problem.codes(model.actions_)

    def policy(states: pd.DataFrame, group: str) -> np.ndarray:
        usual = [model.actions_[position] for position in habit(states)[:, logged].argmax(1)]
        return problem.codes(model.predict(states, group, "keep", usual=pd.Series(usual)))

    return problem.value(policy)


def _fit(learner: str, problem: ClinicalProblem, log: pd.DataFrame, seed: int) -> nq.NFQI:
    data, common = problem.transitions(log, structured=True), {"gamma": problem.gamma, "seed": seed}
    if learner in _NETWORKS:
        return nq.NFQI(BayesianNeural(), device="cpu", **common, **_NETWORKS[learner]).fit(data)
    return nq.choose_model(data, device="cpu", **common, **_RECIPES[learner]).model


def trial(name: str, episodes: int, learner: str, seed: int) -> dict:
    warnings.simplefilter("ignore")
    problem = PROBLEMS[name]
    log = problem.log(episodes, seed)
    if learner in RIVALS:
        return RIVALS[learner](problem, problem.transitions(log), seed)
    start, model = time.process_time(), _fit(learner, problem, log, seed)
    found = {"seconds": time.process_time() - start, "class": type(model.approximator).__name__}
    found |= dict(problem.value(model))
    if learner == "recipe":
        found |= {f"coverage {group}": coverage(problem, model, log, group) for group in GROUPS}
    if learner not in ("pooled", "separate"):
        found |= dict(problem.value(model, rule="lcb").add_prefix("lcb "))
        found |= dict(_keeping(problem, model).add_prefix("keep "))
    return found


def tasks(first_seed: int, share: float) -> list[dict]:
    return [
        {"name": name, "episodes": episodes, "learner": learner, "seed": first_seed + number}
        for learners, logs, multiple in _CELLS
        for number in range(math.ceil(share * multiple * _DATA_SETS))
        for learner, (name, episodes) in product(learners, logs)
    ]


def _summary(fits: pd.DataFrame) -> pd.Series:
    problem, values = PROBLEMS[fits.name[0]], fits[list(GROUPS)]
    habit, gap = problem.habit_value, problem.optimal_value - problem.habit_value

    def pair(figures: pd.Series, form: str) -> str:
        return "" if figures.isna().any() else " / ".join(format(figure, form) for figure in figures)

    def mean(prefix: str) -> pd.Series:
        return fits.reindex(columns=[f"{prefix} {group}" for group in GROUPS]).mean()

    return pd.Series(
        {
            "data sets": len(fits),
            "value": pair(values.mean(), ".3f"),
            "error": pair(values.sem(), ".3f"),
            "gap closed": pair((values.mean() - habit) / gap, ".0%"),
            "below the habit": pair((values < habit).mean(), ".0%"),
            "worst change": pair((values - habit).min(), "+.3f"),
            "coverage": pair(mean("coverage"), ".0%"),
            "lcb": pair(mean("lcb"), ".3f"),
            "keep": pair(mean("keep"), ".3f"),
            "stacks": (fits["class"] == "Stack").sum(),
            "seconds": round(fits["seconds"].mean()),
        }
    )


@study_command
@click.option("--only", multiple=True, help="A learner, such as recipe. By default, all.")
def main(first_seed: int, share: float, jobs: int, folder: Path, only: tuple[str, ...]) -> None:
    """The exact value of `choose_model`'s policy on the clinical problems, beside its variants and peers."""
    wanted = [task for task in tasks(first_seed, share) if task["learner"] in only or not only]
    fits = pd.DataFrame(run(trial, wanted, folder / "policies.jsonl", jobs))
    table = fits.groupby(["name", "episodes", "learner"]).apply(_summary).reset_index()
    click.echo(table.to_markdown(index=False, disable_numparse=True))


if __name__ == "__main__":
    main()
