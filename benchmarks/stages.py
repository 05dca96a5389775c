"""python -m benchmarks.stages"""

import warnings
from pathlib import Path

import click
import numpy as np
import pandas as pd
from scipy.special import expit

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import approximator

from .study import study_command
from .trials import COLUMNS, EXAMPLES, GRID, Stages

_BACKGROUND = Stages(((0.2, -0.8), (-0.2, 0.8)))
_FOREGROUNDS = {
    "alike": _BACKGROUND,
    "unlike": Stages(((0.7, 0), (-0.7, 0.2))),
    "opposite": Stages(((-0.4, 0.6), (0.4, -0.6))),
}
_COURSES = {"alike": Stages(((0.1, 0.5),) * 4), "unlike": Stages(((0.1, 0.5), (-0.3, -0.5)) * 2)}
_CELLS = [
    ("coverage", list(EXAMPLES), 150),
    ("nesting", [f"{kind}, {name}" for name in ("linear", "gp") for kind in _FOREGROUNDS], 24),
    ("sharing", [f"{kind}, linear" for kind in _COURSES], 30),
    ("verdict", ["randomized", "observed", "no effect"], 50),
]


def _coverage(name: str, seed: int) -> dict:
    example, x1 = EXAMPLES[name], np.array([-1, 1])
    model = nq.NFQI(approximator("linear").set_params(formula=example.FORMULA), gamma=1, horizon=2, seed=seed)
    q = model.fit(example.transitions(300, seed)).posterior({"x1": x1}, stage=1).contrast(1, -1)
    truth, (lower, upper) = example.first_q(x1, 1) - example.first_q(x1, -1), q.interval(0.9)
    covers = (lower <= truth) & (truth <= upper)
    return {"covers": covers.mean(), "bias": np.mean(q.mean - truth), "width": np.mean(upper - lower)}


def _states(x: np.ndarray) -> pd.DataFrame:
    u, v = np.random.default_rng(0).normal(size=(2, len(x)))
    return pd.DataFrame({"x": x, "u": u, "v": v})


def _value(model: nq.NFQI, problem: Stages, group: str | None = None) -> float:
    def chance_to_treat(x: np.ndarray, stage: int) -> np.ndarray:
        return model.predict(_states(x.repeat(20)), group, stage=stage).reshape(len(x), -1).mean(1)

    return problem.solve(chance_to_treat)[1]


def _errors(model: nq.NFQI, problem: Stages, name: str, group: str | None = None) -> dict:
    (truth, best), x = problem.solve(), np.random.default_rng(1).normal(size=200)
    errors, covers = [], []
    for stage, q in enumerate(truth, 1):
        contrast = model.posterior(_states(x), group, stage=stage).contrast(1, 0)
        exact, (lower, upper) = np.interp(x, GRID, q[:, 1] - q[:, 0]), contrast.interval(0.9)
        errors.append(contrast.mean - exact)
        covers.append((lower <= exact) & (exact <= upper))
    value = _value(model, problem, group)
    figures = {"rmse": np.sqrt(np.mean(np.square(errors))), "value": value, "regret": best - value}
    return {f"{name} {key}": value for key, value in (figures | {"covers": np.mean(covers)}).items()}


def _nesting(name: str, seed: int) -> dict:
    kind, function_class = name.split(", ")
    logs = {"background": _BACKGROUND.log(400, seed), "foreground": _FOREGROUNDS[kind].log(40, [seed, 1])}
    log = pd.concat(logs, names=["group"]).reset_index("group")
    columns = COLUMNS | {"episode": ["group", "episode"], "group": "group", "background": "background"}
    data, found = nq.Transitions.from_frame(log, state=Stages.STATE, **columns), {}
    for scheme in ("joint", "separate"):
        model = nq.NFQI(approximator(function_class), gamma=1, horizon=2, scheme=scheme, seed=seed).fit(data)
        found |= _errors(model, _FOREGROUNDS[kind], scheme, "foreground")
    return found


def _sharing(name: str, seed: int) -> dict:
    kind, function_class = name.split(", ")
    data, found = nq.Transitions.from_frame(_COURSES[kind].log(80, seed), state=Stages.STATE, **COLUMNS), {}
    for label, shares in (("shared", True), ("apart", False)):
        model = nq.NFQI(approximator(function_class), gamma=1, horizon=4, share_stages=shares, seed=seed)
        found |= _errors(model.fit(data), _COURSES[kind], label)
    return found


def _verdict(name: str, seed: int) -> dict:
    habit = 1.0 * (name != "randomized")
    log = _BACKGROUND.log(300, seed, habit)
    if name == "no effect":
        log["action"] = 1 * (np.random.default_rng([seed, 1]).random(len(log)) < expit(log["x"]))
    data = nq.Transitions.from_frame(log, state=Stages.STATE, **COLUMNS)
    result = nq.ope.assess(data, nq.NFQI(approximator("linear"), gamma=1, horizon=2, draws=32), seed=seed)
    line, truth = result.verdict.iloc[0], 0.0
    if name != "no effect":
        usual = _BACKGROUND.solve(lambda x, _: expit(habit * x))[1]
        truth = np.mean([_value(model, _BACKGROUND) for model in result.models]) - usual
    covers, better = line["lower"] <= truth <= line["upper"], line["verdict"] == "better"
    return {"truth": truth, "bias": line["gain"] - truth, "covers": float(covers), "better": float(better)}


def trial(kind: str, name: str, seed: int) -> dict:
    warnings.simplefilter("ignore")
    return {"coverage": _coverage, "nesting": _nesting, "sharing": _sharing, "verdict": _verdict}[kind](
        name, seed
    )


def tables(results: list[dict]) -> str:
    parts = []
    for _, own in pd.DataFrame(results).groupby("kind"):
        by_name = own.dropna(axis=1).drop(columns=["kind", "seed"]).groupby("name")
        parts.append(by_name.mean().assign(data_sets=by_name.size()).round(3).to_markdown())
    return "\n\n".join(parts)


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """Fits with a horizon, against exact answers: coverage, nesting, sharing between stages, and verdicts."""
    tasks = [
        {"kind": kind, "name": name, "seed": first_seed + n}
        for kind, names, count in _CELLS
        for n in range(round(share * count))
        for name in names
    ]
    click.echo(tables(run(trial, tasks, folder / "stages.jsonl", jobs)))


if __name__ == "__main__":
    main()
