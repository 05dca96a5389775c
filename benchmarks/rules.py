"""python -m benchmarks.rules"""

import warnings
from pathlib import Path

import click
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q.model._estimator import as_rules

from .clinical_problems import GROUPS, PROBLEMS
from .study import study_command

_EPISODES = {"two doses": 2000, "ward, mostly right": 1000, "ward, blind spot": 1000}
_DATA_SETS = 5


def trial(name: str, seed: int) -> dict:
    warnings.simplefilter("ignore")
    problem, lines = PROBLEMS[name], []
    data = problem.transitions(problem.log(_EPISODES[name], seed), structured=True)
    model = nq.choose_model(data, gamma=problem.gamma, seed=seed, device="cpu").model
    [rule] = as_rules(model, data, [3])
    gains, leaves = [problem.value(one) - problem.habit_value for one in (model, rule)], rule.leaves()
    for group in GROUPS:
        own = leaves[leaves["group"] == group]
        figures = {"policy": gains[0][group], "rule": gains[1][group], "leaves": len(own)}
        lines.append({"group": group, **figures, "overruled": own["overruled"] @ own["share"]})
    return {"lines": lines}


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """The exact gain over the habit of the recipe's policy, and of its tree of depth 3."""
    seeds = range(first_seed, first_seed + round(share * _DATA_SETS))
    results = run(
        trial,
        [{"name": name, "seed": seed} for seed in seeds for name in _EPISODES],
        folder / "rules.jsonl",
        jobs,
    )
    means = pd.json_normalize(results, "lines", "name").groupby(["name", "group"]).mean()
    click.echo(
        means.assign(kept=means["rule"] / means["policy"]).round(3).reset_index().to_markdown(index=False)
    )


if __name__ == "__main__":
    main()
