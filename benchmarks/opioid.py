"""python -m benchmarks.opioid WEEKLY_CSV"""

import warnings
from pathlib import Path

import click
import pandas as pd

import nested_q as nq
from nested_q.approximators import GaussianProcess


def transitions(frame: pd.DataFrame) -> nq.Transitions:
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
    )


@click.command()
@click.argument("table", type=click.Path(exists=True, path_type=Path))
def main(table: Path) -> None:
    """On the weekly doses of trial CTN-0027: raises at high doses, the Markov check, and five verdicts."""
    warnings.simplefilter("ignore")
    frame = pd.read_csv(table)
    data = transitions(frame)
    high, recipe = frame.query("medication == 'buprenorphine' and dose_mg >= 32"), nq.choose_model(data).model
    raises = {"usual care": high["dose_change"], "recipe": recipe.predict(high.join(recipe.recall(frame)))}
    for support in (False, True):
        raises[f"gp, support={support}"] = nq.NFQI(GaussianProcess(), support=support).fit(data).predict(high)
    for name, actions in raises.items():
        click.echo(f"{name}: {(actions == 'raise').sum()} raises in {len(high)} weeks at 32 mg or more")
    click.echo(f"Without history\n{nq.ope.check_markov(data).round(3).to_string()}")
    for seed in range(5):
        result = nq.analyze(data, seed=seed)
        click.echo(f"\nSeed {seed}: {result.model.history_columns_}")
        for table in (result.verdict.drop(columns="reason"), result.markov):
            click.echo(table.round(3).to_string())


if __name__ == "__main__":
    main()
