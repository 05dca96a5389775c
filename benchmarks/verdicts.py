"""python -m benchmarks.verdicts"""

import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run

from .calibration.cells import PROBLEMS as SMALL_PROBLEMS
from .clinical_problems import GROUPS, PROBLEMS, ClinicalProblem
from .exact_gains import WARDS, fixed_gain, fixed_policy, habit_value
from .study import study_command

_EPISODES = dict.fromkeys(WARDS, 1000) | {"two doses": 2000, "clusters": 5000}
_ODDS_RATIOS = (1, 1.1, 1.25, 1.5, 2, 3, 5, 10, 20)
_CELLS = [
    ("fixed", [*WARDS, "two doses"], 30),
    ("fixed", ["clusters"], 10),
    ("learned", WARDS, 10),
    ("markov", ["dosing", "heavy tails", "interactions", "rare event", "lead 0.5", "hidden effect"], 30),
    ("hidden", ["diabetes", "glucose"], 3),
]
"""What is measured, on which problems, and on how many data sets."""


def _lines(table: pd.DataFrame, truth: pd.Series | float) -> list[dict]:
    """`table` is indexed by group."""
    figures = table.assign(truth=truth)[["truth", "gain", "lower", "upper", "better", "supported"]]
    return figures.reset_index().to_dict("records")


def _fixed(name: str, seed: int) -> dict:
    problem = PROBLEMS[name]
    data, policy = (
        problem.transitions(problem.log(_EPISODES[name], seed), structured=True),
        fixed_policy(name),
    )
    start = time.process_time()
    table = nq.ope.evaluate(
        data,
        lambda states, groups: policy(states, groups)[:, problem.codes(data.action_labels)],
        gamma=problem.gamma,
        estimators="drl",
        seed=seed,
        extrapolate=True,
        device="cpu",
    ).set_index("group")
    seconds, (lower, upper) = (
        time.process_time() - start,
        (table["difference_lower"], table["difference_upper"]),
    )
    table = table.assign(
        gain=table["difference"], lower=lower, upper=upper, better=(lower > 0) & table["supported"]
    )
    return {"seconds": seconds, "lines": _lines(table, fixed_gain(name, int(table["horizon"].iloc[0])))}


def _assessed(result: nq.ope.Assessment, truth: pd.Series | float) -> dict:
    table = result.verdict.set_index("group")
    lines = _lines(table.assign(better=table["verdict"] == "better"), truth)
    return {"lines": lines, "not Markov": bool(result.markov["helps"].any())}


def _learned(name: str, seed: int) -> dict:
    problem = PROBLEMS[name]
    data = problem.transitions(problem.log(_EPISODES[name], seed), structured=True)
    model = nq.NFQI(nq.FactoredModel(), gamma=problem.gamma, support=True, seed=seed, device="cpu")
    start, result = time.process_time(), nq.ope.assess(data, model, seed=seed)
    seconds, horizon = time.process_time() - start, result.verdict.attrs["horizon"]
    truth = problem.value(result.model, horizon) - habit_value(name, horizon)
    return {"seconds": seconds, **_assessed(result, truth)}


def _markov(name: str, seed: int) -> dict:
    return {
        "not Markov": bool(nq.ope.check_markov(SMALL_PROBLEMS[name].sample(seed), seed=seed)["helps"].any())
    }


def confounded_ward(hidden: str, episodes: int, seed: int) -> tuple[nq.Transitions, Callable, float]:
    """A log whose habit knows what the table hides; a policy that ignores glucose; and its exact gain.

    Each patient gets their own group's best action half the time, and otherwise any.
    """
    ward: ClinicalProblem = PROBLEMS["ward, random"]
    best, glucose = fixed_policy("ward, random"), ward.state.index("glucose")

    def habit(states: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return best(states, groups) / 2 + 1 / 16

    def blind(states: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        whole = (
            np.array(states, float)
            if states.shape[1] == len(ward.state)
            else np.insert(states, glucose, 0, 1)
        )
        whole[:, glucose] = 2
        return best(whole, "background")

    log = ward.log(episodes, seed, habit)
    state = [column for column in ward.state if column != hidden]
    data = ward.transitions(log.assign(group="background") if hidden == "diabetes" else log, state=state)
    gains = ward.value(blind, 20) - ward.value(habit, 20)
    weights = [1 - ward.foreground_share, ward.foreground_share] if hidden == "diabetes" else [1, 0]
    return data, blind, float(gains[list(GROUPS)] @ weights)


def _hidden(name: str, seed: int) -> dict:
    data, policy, truth = confounded_ward(name, 3000, seed)
    result = nq.ope.assess(data, policy, gamma=PROBLEMS["ward, random"].gamma, seed=seed)
    found, bounds = _assessed(result, truth), result.bounds(_ODDS_RATIOS).query("group == 'background'")
    holding = bounds["odds_ratio"][(bounds["lower"] <= truth) & (truth <= bounds["upper"])]
    return found | {"lines": found["lines"][:1], "odds ratio that covers": min(holding, default=math.inf)}


def trial(kind: str, name: str, seed: int) -> dict:
    warnings.simplefilter("ignore")
    return {
        "fixed": _fixed,
        "learned": _learned,
        "markov": _markov,
        "hidden": _hidden,
    }[kind](name, seed)


def tasks(first_seed: int, share: float) -> list[dict]:
    """All cells advance at the same pace, so that a run that is stopped early can still be read."""
    wanted = [
        (n / count, kind, name, n) for kind, names, count in _CELLS for name in names for n in range(count)
    ]
    return [
        {"kind": kind, "name": name, "seed": first_seed + n}
        for part, kind, name, n in sorted(wanted)
        if part < share
    ]


def tables(results: list[dict]) -> str:
    lines = pd.json_normalize([one for one in results if "lines" in one], "lines", ["kind", "name"])
    figures = lines.assign(
        covers=(lines["lower"] <= lines["truth"]) & (lines["truth"] <= lines["upper"]),
        bias=lines["gain"] - lines["truth"],
        rmse=(lines["gain"] - lines["truth"]) ** 2,
        width=lines["upper"] - lines["lower"],
    ).groupby(["kind", "name", "group"], sort=False)
    gains = figures[["truth", "bias", "rmse", "width", "covers", "better", "supported"]].mean()
    gains = gains.assign(rmse=np.sqrt(gains["rmse"]), data_sets=figures.size())
    by_problem = pd.DataFrame(results).groupby(["kind", "name"])
    others = by_problem[["seconds", "not Markov"]].agg(lambda own: own.astype(float).mean())
    others = others.assign(data_sets=by_problem.size(), odds_ratio=by_problem["odds ratio that covers"].max())
    return "\n\n".join(
        table.sort_index().round(3).reset_index().to_markdown(index=False) for table in (gains, others)
    )


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """Verdicts on the three clinical problems, and checks of the assumptions, against exact values."""
    click.echo(tables(run(trial, tasks(first_seed, share), folder / "verdicts.jsonl", jobs)))


if __name__ == "__main__":
    main()
