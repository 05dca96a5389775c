"""`nested-q reproduce`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

import nested_q as nq

from .._utils.files import check_writable
from ._mimic import chart_option
from ._options import EXISTING_FOLDER, jobs_options, with_options
from ._outputs import say

_QUICK_SEEDS = 2


@click.group()
def reproduce() -> None:
    """Run a published study again. A run that was stopped resumes."""


def _study(command: Callable[..., None]) -> click.Command:
    default = f"nested-q-{command.__name__}"
    return reproduce.command()(
        with_options(
            click.option("--out", type=Path, default=default, metavar="FOLDER", help="Made if need be."),
            click.option(
                "--quick",
                is_flag=True,
                is_eager=True,
                help="Tiny fits, which only show that everything runs.",
            ),
            jobs_options,
        )(command)
    )


def _seeds(seeds: int) -> Callable[[Any], Any]:
    return click.option(
        "--seeds",
        type=click.IntRange(1),
        callback=lambda context, _, n: n or (_QUICK_SEEDS if context.params["quick"] else seeds),
        help=f"For each cell.  [default: {seeds}, or {_QUICK_SEEDS} with --quick]",
    )


def _check_folder(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"Cannot write to {out}: it is a file. Give a folder's name.")
    out.mkdir(parents=True, exist_ok=True)
    for path in (out / "tables.csv", *out.glob("*.csv"), *out.glob("*.png")):
        check_writable(path)


def _tell(messages: Iterable[str]) -> None:
    for message in messages:
        say(message)


@_study
@_seeds(10)
def cartpole(out: Path, seeds: int, quick: bool, jobs: int) -> None:
    """The CartPole figures of the NFQI paper."""
    _check_folder(out)
    from .._studies.cartpole_figures import reproduce

    _tell(reproduce(out, seeds, quick, jobs))


@_study
@_seeds(100)
def ope(out: Path, seeds: int, quick: bool, jobs: int) -> None:
    """The off-policy estimators' errors on the simulators of the SCOPE paper."""
    _check_folder(out)
    from .._studies.ope_figures import reproduce

    _tell(reproduce(out, seeds, quick, jobs))


@_study
@click.option("--mimic", type=EXISTING_FOLDER, metavar="DIR", help="MIMIC-IV; else the cohort is simulated.")
@chart_option
def clinical(out: Path, quick: bool, jobs: int, mimic: Path | None, chart: Path | None) -> None:
    """The potassium repletion experiment of the NFQI paper."""
    if chart is not None and mimic is None:
        raise click.UsageError("--chart needs --mimic.")
    _check_folder(out)
    from .._studies.clinical_figures import reproduce

    cohort = nq.clinical.simulate() if mimic is None else nq.clinical.read_mimic(mimic, chart=chart)
    _tell(reproduce(cohort, out, quick, jobs))
