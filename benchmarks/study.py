"""The command line of a study."""

from collections.abc import Callable
from pathlib import Path

import click

from nested_q.cli._options import jobs_options


def study_command(main: Callable[..., None]) -> click.Command:
    """Gives `main` the options that all studies share."""
    for option in (
        click.option("--first-seed", default=1000, help="Seeds below 1000 are for tuning."),
        click.option(
            "--share", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="Of the data sets."
        ),
        jobs_options,
        click.option(
            "--folder", type=Path, default="build/studies", help="Empty it after changing the code."
        ),
    ):
        main = option(main)
    return click.command(context_settings={"show_default": True})(main)
