"""`nested-q different-rules`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import nested_q as nq

from .._utils.classes import APPROXIMATORS
from . import _options
from ._outputs import check_outputs, deliver


@click.command("different-rules")
@_options.table_options
@_options.model_options
@_options.stage_options("--horizon", "--stages")
@click.option(
    "--approximator", type=click.Choice(list(APPROXIMATORS)), default="gp", help="The function class."
)
@click.option(
    "--margin", type=click.FloatRange(0), default=0.0, help="The largest loss that would not matter."
)
@_options.table_output(required=False)
def different_rules(approximator: str, level: float, margin: float, out: Path | None, **options: Any) -> None:
    """Fit a model to a TABLE, and test whether each group needs a rule other than the background's."""
    check_outputs([out], options["table"])
    from .._tables.writing import write_table
    from ..comparison._rules import check_question
    from ._inputs import study
    from ._report import with_group_columns

    data, models, _ = study([approximator], **options)
    check_question(models[approximator].get_params(deep=False), level, margin)
    result = nq.different_rules(models[approximator].fit(data), data, level=level, margin=margin)

    def write(path: Path) -> None:
        table = result.table.set_axis(result.table.index.to_flat_index().rename("group")).reset_index()
        write_table(path, [with_group_columns(table, data)])

    deliver((out, write), text=result.__str__)
