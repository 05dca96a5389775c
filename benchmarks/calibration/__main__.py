"""python -m benchmarks.calibration"""

from pathlib import Path

import click

from nested_q._studies.resumable import run

from ..study import study_command
from .cells import tasks
from .measure import as_table, trial
from .report import figures, markdown


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """Measure the intervals against exact Q*. Run it again to resume."""
    table = as_table(run(trial, tasks(first_seed, share), folder / "calibration.jsonl", jobs))
    figures(table).to_csv(folder / "calibration.csv", float_format="%.3g")
    click.echo(markdown(table))


if __name__ == "__main__":
    main()
