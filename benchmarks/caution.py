"""python -m benchmarks.caution"""

from __future__ import annotations

import math
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import click
import numpy as np
import pandas as pd
from scipy.stats import bootstrap
from sklearn.base import clone

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q.approximators import GaussianProcess, HierarchicalLinear

from .problems import GAMMA, Array, Codes, Dosing, Linear, Problem, Tabular
from .study import study_command

_EPISODES, _DATA_SETS, _EXPLORATION = (50, 15), 60, 0.1
_PROBLEMS = {
    "dosing": (Dosing(_EPISODES), GaussianProcess()),
    "linear Q*": (Linear(_EPISODES), HierarchicalLinear()),
    "lead 0.5": (Tabular(_EPISODES, lead=0.5), HierarchicalLinear()),
}


def _usual(problem: Problem, habit: str, states: Array) -> Codes:
    """A good habit is the background's optimal policy for everyone; a poor one is a fixed action."""
    return problem.optimal_q(states, 0).argmax(1) if habit == "good" else np.zeros(len(states), dtype=int)


def trial(problem: str, habit: str, seed: int) -> dict:
    truth, approximator = _PROBLEMS[problem]
    usual, rng = partial(_usual, truth, habit), np.random.default_rng(seed)

    def logging(states: Array, rng: np.random.Generator) -> Codes:
        return np.where(
            rng.random(len(states)) < _EXPLORATION, rng.integers(3, size=len(states)), usual(states)
        )

    data, model = truth.sample(seed, logging), nq.NFQI(approximator, gamma=GAMMA, seed=seed, device="cpu")
    with warnings.catch_warnings(action="ignore", category=nq.FitWarning):
        plain, pessimistic = model.fit(data), clone(model).set_params(pessimism=1.0).fit(data)
    policies = {
        "mean": lambda states: plain.predict(states, 1),
        "lcb": lambda states: plain.predict(states, 1, "lcb"),
        "pessimism=1, lcb": lambda states: pessimistic.predict(states, 1, "lcb"),
        "keep": lambda states: plain.predict(states, 1, "keep", usual=usual(states)),
        "thompson": lambda states: plain.posterior(states, 1).recommend("thompson", seed=rng),
        "the habit": usual,
    }
    return {name: truth.regret(policy, 1, seed) for name, policy in policies.items()}


def _worst_tenth(regrets: Array, axis: int = -1) -> Array:
    return np.quantile(regrets, 0.9, axis=axis)


def _describe(regrets: pd.Series, baseline: pd.Series) -> str:
    """An arrow marks a worst tenth that differs from the baseline's, by a paired 95% bootstrap interval."""
    differences = bootstrap(
        (regrets, baseline),
        lambda own, other, axis: _worst_tenth(own, axis) - _worst_tenth(other, axis),
        paired=True,
        method="percentile",
        random_state=0,
    ).confidence_interval
    arrow = " ↓" if differences.high < 0 else " ↑" if differences.low > 0 else ""
    return f"{_worst_tenth(regrets):.2f}{arrow} ({regrets.mean():.2f})"


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """Foreground regret of each rule on poorly covered data: its worst tenth and (in brackets) its mean."""
    seeds = range(first_seed, first_seed + math.ceil(share * _DATA_SETS))
    tasks = [
        {"problem": problem, "habit": habit, "seed": seed}
        for seed, habit, problem in product(seeds, ("good", "poor"), _PROBLEMS)
    ]
    table = pd.DataFrame(run(trial, tasks, folder / "caution.jsonl", jobs)).drop(columns="seed")
    text = table.groupby(["habit", "problem"], sort=False).apply(
        lambda lines: lines.apply(_describe, baseline=lines["mean"])
    )
    click.echo(text.reset_index().to_markdown(index=False, disable_numparse=True))


if __name__ == "__main__":
    main()
