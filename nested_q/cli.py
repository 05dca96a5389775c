"""The `nested-q` command. Heavy libraries are imported inside the commands, so that --help is quick."""

from __future__ import annotations

import warnings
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
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_LEVEL = click.FloatRange(0, 1, min_open=True, max_open=True)


class _Commands(click.Group):
    """Reports a user's mistake, and any warning, as one line on stderr."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (ValueError, OSError) as error:
                raise click.ClickException(str(error)) from error


def _names(_context: click.Context, _option: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else [name.strip() for name in value.split(",")]


def _check_output(out: Path, *inputs: Path) -> None:
    check_writable(out)
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise click.UsageError(f"--out {out} is also an input, and would be overwritten.")


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 110})
@click.version_option(package_name="nested-q")
def main() -> None:
    """Learn treatment policies for a small group beside a large one, with credible intervals on Q."""


@main.command()
@click.argument("table", type=_EXISTING_FILE)
@click.option("--episode", required=True, metavar="COLUMN", help="Identifies an episode.")
@click.option("--time", required=True, metavar="COLUMN", help="Orders an episode's rows.")
@click.option(
    "--state", required=True, metavar="COLUMN,...", callback=_names, help="Known before the action."
)
@click.option("--action", required=True, metavar="COLUMN", help="The decision.")
@click.option("--reward", required=True, metavar="COLUMN", help="What followed the decision.")
@click.option("--group", metavar="COLUMN", help="Each episode's group.")
@click.option("--background", metavar="LABEL", help="The group that the others borrow from.")
@click.option("--terminal", metavar="COLUMN", help="True where no value follows.")
@click.option(
    "--next-state", metavar="COLUMN,...", callback=_names, help="Explicit next states, in --state's order."
)
@click.option("--subject", metavar="COLUMN", help="The person behind several episodes.")
@click.option(
    "--categorical", metavar="COLUMN,...", callback=_names, help="State columns whose numbers are codes."
)
@click.option("--impute", type=click.Choice(["median"]), help="Fill missing states instead of refusing them.")
@click.option(
    "--approximator", type=click.Choice(list(APPROXIMATORS)), default="gp", help="The function class."
)
@click.option("--scheme", default="joint", help="joint, two-stage, pooled, separate or transfer.")
@click.option("--gamma", type=click.FloatRange(0, 1), default=0.9, help="The discount.")
@click.option("--draws", type=click.IntRange(2), help="Posterior draws.")
@click.option("--q-range", type=float, nargs=2, metavar="LOW HIGH", help="Known bounds on Q.")
@click.option("--perturbation", default="episode", help="What counts as independent: episode or row.")
@click.option("--max-iter", type=click.IntRange(1), help="The most iterations.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The same seed gives the same fit.")
@click.option("--device", default="auto", help="auto, cpu or cuda.")
@click.option("--level", type=_LEVEL, default=0.9, help="Of the printed intervals.")
@click.option("--out", required=True, type=Path, metavar="FILE", help="The model file to write.")
def fit(table: Path, approximator: str, level: float, out: Path, **options: Any) -> None:
    """Fit a model to a CSV TABLE with one row per decision."""
    _check_output(out, table)
    from ._columns import pick
    from ._report import describe_fit
    from ._tables import label_in, read_table

    model = nq.NFQI(getattr(nq.approximators, APPROXIMATORS[approximator])())
    model.set_params(**{name: options.pop(name) for name in model.get_params(deep=False) if name in options})
    frame = read_table(table, text=[options["episode"], options["subject"]])
    if options["group"] is not None:
        options["background"] = label_in(pick(frame, options["group"]), options["background"])
    data = nq.Transitions.from_frame(
        frame, **{name: value for name, value in options.items() if value is not None}
    )
    model.fit(data).save(out)
    click.echo(f"{describe_fit(model, data, level)}\n\nWrote {out}")


@main.command()
@click.argument("model_file", metavar="MODEL", type=_EXISTING_FILE)
@click.argument("table", type=_EXISTING_FILE)
@click.option("--level", type=_LEVEL, default=0.9, help="Of the intervals.")
@click.option("--device", default="cpu", help="auto, cpu or cuda.")
@click.option("--out", required=True, type=Path, metavar="FILE", help="The CSV file to write.")
def predict(model_file: Path, table: Path, level: float, device: str, out: Path) -> None:
    """Write Q and its interval for every row of a CSV TABLE and every action."""
    _check_output(out, model_file, table)
    from ._tables import read_table, write_table

    model = nq.load(model_file, device)
    frame = read_table(table, text=model._schema.text_columns)
    if model._schema.group_column not in frame.columns and len(model.groups_) > 1:
        raise nq.DataError(
            f"{table} has no column {model._schema.group_column!r}, which gives each row's group."
        )

    def lines(q: nq.Posterior) -> pd.DataFrame:
        summary = q.summary(level).drop(columns="sd")
        return summary.assign(recommended=(q.recommend()[:, None] == q.actions).ravel())

    write_table(out, map(lines, model._posterior_chunks(frame, None)))
    kind = model.posterior(frame[:1]).interval(level).description
    click.echo(f"Wrote {out}: {len(frame):,} rows × {len(model.actions_)} actions\n{kind}", err=True)


@main.command()
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the simulated data and the fits.")
@click.option("--out", type=Path, default="nested-q-demo.png", metavar="FILE", help="The plot to write.")
def demo(seed: int, out: Path) -> None:
    """Fit all four approximators to a simulated dosing problem whose Q* is known."""
    _check_output(out)
    from ._demo import run

    run(seed, out, click.echo)
