"""`nested-q reproduce`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import click

_QUICK_SEEDS = 2


@click.group()
def reproduce() -> None:
    """Run a published study again. A run that was stopped resumes."""


def _study(name: str, seeds: int) -> Callable[[Callable[..., None]], click.Command]:
    def decorate(run: Callable[..., None]) -> click.Command:
        for option in (
            click.option("--jobs", type=click.IntRange(1), default=2, help="Fits to run at once."),
            click.option(
                "--seeds",
                type=click.IntRange(1),
                callback=lambda context, _, n: n or (_QUICK_SEEDS if context.params["quick"] else seeds),
                help=f"For each cell.  [default: {seeds}, or {_QUICK_SEEDS} with --quick]",
            ),
            click.option(
                "--quick",
                is_flag=True,
                is_eager=True,
                help="Tiny fits, which only show that everything runs.",
            ),
            click.option(
                "--out", type=Path, default=f"nested-q-{name}", metavar="FOLDER", help="Made if need be."
            ),
        ):
            run = option(run)
        return reproduce.command(name)(run)

    return decorate


def _tell(messages: Iterable[str]) -> None:
    for message in messages:
        click.echo(message)


@_study("cartpole", seeds=10)
def cartpole(out: Path, seeds: int, quick: bool, jobs: int) -> None:
    """The CartPole figures of the NFQI paper."""
    from ._studies.cartpole_figures import reproduce

    _tell(reproduce(out, seeds, quick, jobs))


@_study("ope", seeds=100)
def ope(out: Path, seeds: int, quick: bool, jobs: int) -> None:
    """The off-policy estimators' errors on the simulators of the SCOPE paper."""
    from ._studies.ope_figures import reproduce

    _tell(reproduce(out, seeds, quick, jobs))
