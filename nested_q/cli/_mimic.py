"""`nested-q mimic`."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path
from typing import Any

import click

import nested_q as nq

from ._options import EXISTING_FILE, EXISTING_FOLDER, table_output
from ._outputs import check_outputs, deliver, say

chart_option = click.option(
    "--chart", type=EXISTING_FILE, help="The chartevents table, if it is not in icu/."
)


def _show_items(context: click.Context, _option: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo((files("nested_q.clinical") / "items.toml").read_bytes(), nl=False)
        context.exit()


@click.command()
@click.argument("folder", metavar="DIR", type=EXISTING_FOLDER)
@chart_option
@click.option("--items", type=EXISTING_FILE, help="Your own item ids and codes.")
@click.option(
    "--show-items",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_items,
    help="Print the default ones, and exit.",
)
@click.option(
    "--actions", type=click.Choice(["dose", "route"]), default="dose", help="none/low/high, or none/oral/iv."
)
@click.option("--low-dose", default=20.0, help="The most mEq in a step that count as low.")
@click.option(
    "--weights", type=float, nargs=4, default=(1, 1, 1, 1), metavar="ORAL IV HIGH LOW", help="Of the costs."
)
@click.option("--sigma", default=3.5, help="How steeply potassium outside the target costs.")
@click.option("--target", type=float, nargs=2, default=(3.5, 4.5), metavar="LOW HIGH", help="In mmol/L.")
@click.option("--death", default=100.0, help="The penalty for dying in the ICU.")
@click.option("--hindsight", is_flag=True, help="Add the features that leak the future.")
@table_output()
def mimic(folder: Path, out: Path, **options: Any) -> None:
    """Turn MIMIC-IV, with hosp/ and icu/ in DIR, into a table of potassium decisions."""
    from .._tables.writing import is_parquet, write_table
    from ..clinical._database import find_tables

    inputs = [*find_tables(folder, options["chart"]).values(), *filter(None, [options["items"]])]
    check_outputs([out], *inputs)
    reward = nq.envs.PotassiumReward(*(options.pop(name) for name in ("weights", "sigma", "target", "death")))
    cohort = nq.clinical.read_mimic(folder, reward=reward, **options)
    deliver((out, lambda path: write_table(path, [cohort.table])), text=cohort.__str__)
    if not is_parquet(out):
        roles = cohort.table.attrs["roles"]
        flags = (f"--{role} {','.join(value) if role == 'state' else value}" for role, value in roles.items())
        say(f"Only Parquet records what the columns are for. Read it with: {' '.join(flags)}")
