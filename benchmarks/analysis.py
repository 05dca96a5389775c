"""python -m benchmarks.analysis [WEEKLY_CSV]"""

import resource
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd

import nested_q as nq

from . import opioid
from .clinical_problems import PROBLEMS

_ROWS, _EPISODES = 200_000, 23_000


def _large_log() -> nq.Transitions:
    log = PROBLEMS["clusters"].log(_EPISODES, 1000)
    chosen = log.groupby("episode").size().sample(frac=1, random_state=0).cumsum() <= _ROWS
    return PROBLEMS["clusters"].transitions(log[log["episode"].map(chosen)], structured=True)


@click.command()
@click.argument("table", required=False, type=click.Path(exists=True, path_type=Path))
def main(table: Path | None) -> None:
    """The CPU time and peak memory of an analysis with its page: of the opioid table, or a large log."""
    warnings.simplefilter("ignore")
    data = _large_log() if table is None else opioid.transitions(pd.read_csv(table))
    start, gamma = time.process_time(), PROBLEMS["clusters"].gamma if table is None else 0.9
    with TemporaryDirectory() as folder:
        (result := nq.analyze(data, gamma=gamma, device="cpu")).report(Path(folder) / "page.html")
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    click.echo(
        f"{result}\n\n{len(data):,} rows of {data.states.shape[1]} columns: {seconds:.0f} s, {peak:.1f} GB"
    )


if __name__ == "__main__":
    main()
