"""python -m benchmarks.hard_cases"""

import math
from pathlib import Path

import click

from nested_q._studies.resumable import run

from .calibration.measure import as_table, trial
from .study import study_command

_CELLS = [
    ("lead 0.25", "gp", 50),
    ("lead 0", "gp", 30),
    ("interactions", "forest", 20),
    ("interactions", "neural", 20),
    ("rare event, unequal", "neural", 30),
]
"""With their numbers of data sets."""


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """Coverage of 90% intervals in the cells of benchmarks.calibration that are hardest for each class."""
    tasks = [
        {"problem": problem, "approximator": name, "variant": "default", "seed": first_seed + number}
        for problem, name, data_sets in _CELLS
        for number in range(math.ceil(share * data_sets))
    ]
    lines = as_table(run(trial, tasks, folder / "hard_cases.jsonl", jobs)).query("quantity != 'difference'")
    table = lines.groupby(["problem", "approximator", "quantity", "group"])["cover90"].agg(["mean", "sem"])
    click.echo((100 * table).round().reset_index().to_markdown(index=False))


if __name__ == "__main__":
    main()
