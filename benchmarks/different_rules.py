"""python -m benchmarks.different_rules"""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run

from .calibration.cells import CLASSES, PROBLEMS, Cell
from .problems import GAMMA, Array, Codes, Problem
from .study import study_command

_CASES = {
    "difference 0": ("difference 0", 0.0, 40),
    "level only": ("difference 0", 1.0, 40),
    "all tied": ("lead 0", 0.0, 40),
    "difference 0.2": ("difference 0.2", 0.0, 25),
    "difference 0.5": ("difference 0.5", 0.0, 25),
    "difference 1": ("dosing", 0.0, 25),
}
"""The problem, what is added to each of the foreground's rewards, and the number of data sets."""
_GRID = np.linspace(0, 10, 1001)
_ROLLOUTS, _STEPS = 2000, 60


def _true_loss(problem: Problem, policy: Callable[[Array], Codes]) -> float:
    """As `Problem.regret`, with rollouts enough to judge an interval by."""
    rng, grid = np.random.default_rng(0), problem.queries()[:, 0] if problem.categorical else _GRID
    states, table, total = problem.start(_ROLLOUTS, rng), policy(grid[:, None]), 0.0
    for step in range(_STEPS):
        actions = table[np.searchsorted((grid[1:] + grid[:-1]) / 2, states[:, 0])]
        q = problem.optimal_q(states, 1)
        total += GAMMA**step * (q.max(1) - q[np.arange(len(q)), actions]).mean()
        states, _ = problem.step(states, actions, 1, rng)
    return float(total)


def trial(case: str, approximator: str, seed: int) -> dict:
    name, shift, _ = _CASES[case]
    data = PROBLEMS[name].sample(seed)
    # No episode ends, so a shift of the rewards moves Q by a constant, and leaves the loss as it is.
    data = replace(data, rewards=data.rewards + shift * data.groups)
    with warnings.catch_warnings(action="ignore", category=nq.FitWarning):
        model = Cell(name, approximator).model(seed).fit(data)
    start = time.process_time()
    line = nq.different_rules(model, data).table.iloc[0]
    seconds = time.process_time() - start
    return {
        "truth": _true_loss(PROBLEMS[name], lambda states: model.predict(states, 0)),
        **{column: float(line[column]) for column in ("loss", "lower", "upper", "contrasts_differ")},
        "verdict": line["verdict"],
        "seconds": seconds,
    }


def _figures(trials: pd.DataFrame) -> pd.Series:
    counted = {
        "different rules": trials["verdict"] == "different rules",
        "contrasts differ": trials["contrasts_differ"],
        "covers": trials["truth"].between(trials["lower"], trials["upper"]),
    }
    means = trials[["truth", "loss", "lower", "upper"]].mean()
    return pd.Series(
        {"data sets": len(trials)}
        | {name: f"{found.mean():.0%}" for name, found in counted.items()}
        | {
            "true loss": f"{means['truth']:.2f}",
            "estimate": "{loss:.2f} ({lower:.2f}, {upper:.2f})".format(**means),
        }
    )


@study_command
@click.option("--approximator", multiple=True, type=click.Choice(CLASSES), default=["linear", "gp"])
def main(first_seed: int, share: float, jobs: int, folder: Path, approximator: tuple[str, ...]) -> None:
    """The size and the power of `different_rules`, and how often its interval covers the true loss."""
    wanted = [
        (n / data_sets, {"case": case, "approximator": name, "seed": first_seed + n})
        for case, (*_, data_sets) in _CASES.items()
        for name in approximator
        for n in range(math.ceil(share * data_sets))
    ]
    tasks = [task for _, task in sorted(wanted, key=lambda one: one[0])]
    trials = pd.DataFrame(run(trial, tasks, folder / "different_rules.jsonl", jobs))
    table = trials.groupby(["case", "approximator"], sort=False).apply(_figures)
    click.echo(table.reset_index().to_markdown(index=False, disable_numparse=True))
    click.echo(f"\nThe test took {trials['seconds'].median():.2f} s of CPU after the fit, at the median.")


if __name__ == "__main__":
    main()
