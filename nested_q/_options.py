"""The options that several commands share, and what they turn into."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import nested_q as nq

from ._files import check_writable

if TYPE_CHECKING:
    import pandas as pd

APPROXIMATORS = {
    "linear": "HierarchicalLinear",
    "neural": "BayesianNeural",
    "gp": "GaussianProcess",
    "forest": "RandomForest",
}
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
LEVEL = click.FloatRange(0, 1, min_open=True, max_open=True)


def names(_context: click.Context, _option: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else [name.strip() for name in value.split(",")]


def approximator(name: str) -> Any:
    return getattr(nq.approximators, APPROXIMATORS[name])()


def _column(flag: str, text: str) -> Callable[[Any], Any]:
    return click.option(flag, metavar="COLUMN", help=text)


def _columns(flag: str, text: str) -> Callable[[Any], Any]:
    return click.option(flag, metavar="COLUMN,...", callback=names, help=text)


_NEEDED = ("episode", "time", "state", "action", "reward")
_TABLE_OPTIONS = (
    click.argument("table", type=EXISTING_FILE),
    _column("--episode", "Identifies an episode."),
    _column("--time", "Orders an episode's rows."),
    _columns("--state", "Known before the action."),
    _column("--action", "The decision."),
    _column("--reward", "What followed the decision."),
    _column("--group", "Each episode's group."),
    click.option("--background", metavar="LABEL", help="The group that the others borrow from."),
    _column("--terminal", "True where no value follows."),
    _columns("--next-state", "Explicit next states, in --state's order."),
    _column("--subject", "The person behind several episodes."),
    _columns("--categorical", "State columns whose numbers are codes."),
    click.option(
        "--impute", type=click.Choice(["median"]), help="Fill missing states instead of refusing them."
    ),
)


_MODEL_OPTIONS = (
    click.option(
        "--scheme", default="joint", help="joint, two-stage, background-first, pooled, separate or transfer."
    ),
    click.option("--gamma", type=click.FloatRange(0, 1), default=0.9, help="The discount."),
    click.option("--draws", type=click.IntRange(2), help="Posterior draws."),
    click.option("--q-range", type=float, nargs=2, metavar="LOW HIGH", help="Known bounds on Q."),
    click.option(
        "--dynamics",
        type=click.Choice(list(APPROXIMATORS)),
        callback=lambda _context, _option, name: name and approximator(name),
        help="Also fit this class to the transitions, and imagine rows in it.",
    ),
    click.option("--perturbation", default="episode", help="What counts as independent: episode or row."),
    click.option("--pessimism", default=0.0, help="Standard deviations to take off Q in the backup."),
    click.option(
        "--forbid",
        nargs=4,
        multiple=True,
        metavar="ACTION COLUMN COMPARISON VALUE",
        help="Rule an action out, as in: --forbid raise dose_mg '>=' 120. May be repeated.",
    ),
    click.option("--max-iter", type=click.IntRange(1), help="The most iterations."),
    click.option("--seed", type=click.IntRange(0), default=0, help="The same seed gives the same result."),
    click.option("--device", default="auto", help="auto, cpu or cuda."),
    click.option("--level", type=LEVEL, default=0.9, help="Of the reported intervals."),
)


def with_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


table_options = with_options(*_TABLE_OPTIONS)
table_and_model_options = with_options(*_TABLE_OPTIONS, *_MODEL_OPTIONS)
jobs_options = with_options(
    click.option("--jobs", type=click.IntRange(1), default=2, help="Fits to run at once."),
)
rule_options = with_options(
    click.option(
        "--rule",
        type=click.Choice(["mean", "lcb", "thompson", "keep"]),
        default="mean",
        help="How to recommend.",
    ),
    click.option("--usual", metavar="LABEL", help="The action that --rule keep keeps."),
    click.option("--level", type=LEVEL, default=0.9, help="Of the intervals, and of the rules lcb and keep."),
)


def check_outputs(outputs: Sequence[Path | None], *inputs: Path) -> None:
    paths = [path for path in outputs if path is not None]
    for path in paths:
        check_writable(path)
        if path.exists() and any(path.samefile(other) for other in inputs):
            raise click.UsageError(f"{path} is also an input, and would be overwritten.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise click.UsageError("Two outputs name the same file.")


def transitions(frame: pd.DataFrame, **given: Any) -> nq.Transitions:
    """A Parquet file's own roles stand in for the options that are not given."""
    from ._columns import pick
    from ._tables import label_in

    roles = frame.attrs.get("roles", {})
    options = {name: roles.get(name) if value is None else value for name, value in given.items()}
    if missing := [f"'--{name}'" for name in _NEEDED if options[name] is None]:
        raise click.UsageError(f"Missing option {', '.join(missing)}.")
    if options["group"] is not None and isinstance(options["background"], str):
        options["background"] = label_in(
            pick(frame, options["group"]).dropna().unique(), options["background"]
        )
    return nq.Transitions.from_frame(
        frame, **{name: value for name, value in options.items() if value is not None}
    )


def data_and_models(
    approximators: list[str], table: Path, **options: Any
) -> tuple[nq.Transitions, dict[str, nq.NFQI]]:
    from ._settings import check_settings
    from ._tables import label_in, read_table

    models = {name: nq.NFQI(approximator(name)) for name in approximators}
    settings = {name: options.pop(name) for name in models[approximators[0]].get_params() if name in options}
    for model in models.values():
        check_settings(model.set_params(**settings))
    frame = read_table(table, text=[options["episode"], options["subject"]])
    data = transitions(frame, **options)
    levels = {column.name: column.levels for column in data.schema.columns} | {
        data.schema.group_column: data.group_labels
    }
    rules = [
        (label_in(data.action_labels, action), (column, comparison, label_in(levels.get(column), value)))
        for action, column, comparison, value in settings["forbid"]
    ]
    return data, {name: model.set_params(forbid=rules or None) for name, model in models.items()}
