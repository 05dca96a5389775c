"""python -m benchmarks.opioid WEEKLY_CSV"""

import warnings
from pathlib import Path

import click
import pandas as pd

import nested_q as nq
from nested_q.approximators import GaussianProcess

_HISTORIES = {
    "none": None,
    "the reward's mean": {"clean_next_week": "mean"},
    "last week": 1,
    "both, and more means": {
        "dose_mg": [1, "mean"],
        "days_dosed": [1, "mean"],
        "urine": 2,
        "dose_change": 1,
        "clean_next_week": "mean",
    },
}


def transitions(frame: pd.DataFrame, lags: object = None) -> nq.Transitions:
    return nq.Transitions.from_frame(
        frame,
        episode="patient",
        time="week",
        state=["age", "male", "dose_mg", "days_dosed", "urine"],
        action="dose_change",
        reward="clean_next_week",
        group="medication",
        background="buprenorphine",
        terminal="left_care",
        lags=lags,
    )


@click.command()
@click.argument("table", type=click.Path(exists=True, path_type=Path))
def main(table: Path) -> None:
    """On the weekly doses of trial CTN-0027: raises at high doses, five verdicts, and what history does."""
    warnings.simplefilter("ignore")
    frame = pd.read_csv(table)
    data = transitions(frame)
    high, recipe = frame.query("medication == 'buprenorphine' and dose_mg >= 32"), nq.choose_model(data).model
    raises = {"usual care": high["dose_change"], "recipe": recipe.predict(high)}
    for support in (False, True):
        raises[f"gp, support={support}"] = nq.NFQI(GaussianProcess(), support=support).fit(data).predict(high)
    for name, actions in raises.items():
        click.echo(f"{name}: {(actions == 'raise').sum()} raises in {len(high)} weeks at 32 mg or more")
    for seed in range(5):
        result = nq.ope.assess(data, nq.NFQI(recipe.approximator, support=True, seed=seed), seed=seed)
        click.echo(result.verdict.drop(columns="reason").round(2).to_string(header=not seed))
    click.echo(f"{result}\n\n{result.markov.to_string()}")
    for name, lags in _HISTORIES.items():
        helping = nq.ope.check_markov(transitions(frame, lags)).query("helps")
        click.echo(f"\nHistory: {name}\n{helping.round(3).to_string()}")


if __name__ == "__main__":
    main()
