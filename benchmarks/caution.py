"""python -m benchmarks.caution"""

import warnings
from dataclasses import dataclass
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

_PROBLEMS, _LEVELS, _CLASSES = 60, (0.6, 0.75, 0.9), ("factored", "gp", "forest")
_PROBLEM_HARM, _PATIENT_HARM = 0.005, 0.05
"""Standard deviations of the logged returns. A smaller loss is within the simulation's own noise."""


@dataclass
class Advice:
    """The model's action where it is likely enough to beat usual care, and else the clinician's own."""

    model: nq.NFQI
    actions: list
    level: float

    @property
    def uses_time_(self) -> bool:
        return self.model.uses_time_

    def advise(self, frame: pd.DataFrame, usual: np.ndarray, **when) -> np.ndarray:
        q, chances = self.model.posterior(frame, **when), np.zeros_like(usual)
        places = [self.actions.index(action) for action in self.model.actions_]
        chances[:, places] = q.probabilities("lcb", level=self.level)
        return np.where(q.defers(self.level)[:, None], usual, chances)


def trial(seed: int, name: str) -> dict:
    warnings.simplefilter("ignore")
    problem = GeneratedProblem(seed)
    data = nq.Transitions.from_frame(log := problem.log(), **problem.roles)
    kind = nq.FactoredModel() if name == "factored" else approximator(name)
    plain, pessimistic = (
        nq.NFQI(kind, seed=seed, draws=64, pessimism=k, device="cpu").fit(data) for k in (0, 1)
    )
    policies = {"mean": plain, "pessimism=1": pessimistic}
    policies |= {f"lcb, {level}": Advice(plain, problem.actions, level) for level in _LEVELS}
    unit, habit = log.groupby("episode")["reward"].sum().std(), problem.patient_values(None, episodes=24)
    lines = [
        {
            "rule": rule,
            "gain": gains.mean(),
            "problems harmed": 100.0 * (gains.mean() < -_PROBLEM_HARM),
            "patients harmed": 100 * (gains < -_PATIENT_HARM).mean(),
            "converged": 100.0 * getattr(policy, "model", policy).converged_,
        }
        for rule, policy in policies.items()
        for gains in (problem.patient_values(policy, episodes=24) - habit) / (unit or 1)
    ]
    return {"lines": lines}


def tables(results: list[dict]) -> str:
    lines, parts = pd.json_normalize(results, "lines", "name"), []
    for name, own in [("all", lines), *lines.groupby("name")]:
        table = own.drop(columns="name").groupby("rule", sort=False).mean()
        table.insert(1, "gain kept", 100 * table["gain"] / table["gain"]["mean"])
        parts.append(table.round(3).reset_index(names=name).to_markdown(index=False))
    return "\n\n".join(parts)


def _is_wanted(seed: int) -> bool:
    levels = GeneratedProblem(seed).levels
    return levels["episodes"] <= 500 and levels["effect"] != "none"


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """Each rule's gain over usual care, and how many problems and patients it leaves worse off, by group."""
    seeds = islice(filter(_is_wanted, count(first_seed)), round(share * _PROBLEMS))
    tasks = [{"seed": seed, "name": name} for seed in seeds for name in _CLASSES]
    click.echo(tables(run(trial, tasks, folder / "caution.jsonl", jobs)))


if __name__ == "__main__":
    main()
