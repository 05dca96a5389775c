"""`nested-q analyze`."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import click

import nested_q as nq

from .._utils.files import is_stream
from . import _options
from ._outputs import check_outputs, deliver


@click.command()
@_options.table_options
@click.option("--propensity", metavar="COLUMN", help="The logged action's probability; else it is estimated.")
@_options.model_options
@_options.stage_options("--horizon", "--stages")
@click.option(
    "--approximator",
    multiple=True,
    callback=_options.approximators,
    metavar="NAME,...",
    help="Your own candidates. By default all are compared, and one is chosen from the data.",
)
@click.option("--randomized", is_flag=True, default=None, help="The actions were assigned at random.")
@click.option(
    "--regime",
    nargs=4,
    multiple=True,
    metavar="ACTION COLUMN COMPARISON VALUE",
    help="A stated rule to value too, as in: --regime start cd4 '<' 350. May be repeated.",
)
@click.option(
    "--otherwise", metavar="ACTION", help="What each --regime takes elsewhere, of over two actions."
)
@click.option("--folds", type=click.IntRange(2), default=3, help="Of the verdict.")
@_options.jobs_options
@_options.file_output("--report", "The HTML page to write.")
@click.option(
    "--export",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Gets the page's tables as CSV, and its pictures as SVG.",
)
@_options.file_output("--out", "The model file to write.")
@_options.file_output("--rule-out", "A model file to write, whose policy is the rule.")
@click.option(
    "--checkpoint",
    type=Path,
    metavar="FILE",
    help="Keep the work here, and resume from it. By default it lies beside the first output.",
)
def analyze(
    propensity: str | None,
    approximator: list[str],
    randomized: bool | None,
    regime: tuple[tuple[str, ...], ...],
    otherwise: str | None,
    folds: int,
    jobs: int,
    report: Path | None,
    export: Path | None,
    out: Path | None,
    rule_out: Path | None,
    checkpoint: Path | None,
    level: float,
    rule_depth: int | None,
    **options: Any,
) -> None:
    """From a TABLE of decisions to a policy, a rule in words, and a verdict on each."""
    if export and not report:
        raise click.UsageError("--export needs the page that it exports. Give --report too.")
    if otherwise and not regime:
        raise click.UsageError("--otherwise needs --regime.")
    outputs = [path for path in (report, out, rule_out) if path is not None]
    if checkpoint is None:
        checkpoint = next((Path(f"{path}.checkpoint") for path in outputs if not is_stream(path)), None)
    check_outputs([checkpoint], options["table"], models=[out, rule_out], page=report)
    from ..model._checkpoint import removing_checkpoints_last
    from ._inputs import regimes, study

    with warnings.catch_warnings(record=True) as of_table:
        warnings.simplefilter("always", nq.DataWarning)
        data, models, behavior = study(approximator or ["auto"], propensity=propensity, **options)
    for caught in of_table:
        warnings.warn(caught.message, stacklevel=1)
    settings = next(iter(models.values())).get_params(deep=False) | {"find_history": options["find_history"]}
    settings = {
        name: value for name, value in settings.items() if value is not None and name != "approximator"
    }
    with removing_checkpoints_last():
        result = nq.analyze(
            data,
            candidates=models if approximator else None,
            regimes=regimes(data, regime, otherwise),
            randomized=randomized,
            rule_depth=rule_depth or 3,
            behavior=behavior,
            folds=folds,
            level=level,
            n_jobs=jobs,
            checkpoint=checkpoint,
            **settings,
        )
        result.notes[:0] = [str(one.message) for one in of_table if issubclass(one.category, nq.DataWarning)]
        deliver(
            (out, result.model.save),
            (rule_out, result.rule.save),
            (report, partial(result.report, export=export)),
            text=result.__str__,
            checkpoint=checkpoint,
        )
