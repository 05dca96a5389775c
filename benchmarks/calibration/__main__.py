"""python -m benchmarks.calibration"""

from pathlib import Path

import click

from .cells import CELLS
from .report import figures, markdown
from .run import read, run


@click.command(context_settings={"show_default": True})
@click.option("--first-seed", default=1000, help="Seeds below 1000 are for tuning.")
@click.option("--share", type=click.FloatRange(0, 1), default=1.0, help="Of each cell's data sets to fit.")
@click.option("--jobs", default=2)
@click.option("--folder", type=Path, default="build/calibration", help="Empty it after changing the code.")
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """Measure the intervals against exact Q*. Run it again to resume."""
    fits = folder / f"fits-from-seed-{first_seed}.jsonl"
    run(CELLS, fits, first_seed, share, jobs)
    table = read(fits)
    figures(table).to_csv(folder / "calibration.csv", float_format="%.3g")
    click.echo(markdown(table))


if __name__ == "__main__":
    main()
