"""The commands. Heavy libraries are imported inside the commands, so that --help is quick."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import nested_q as nq

from .._utils.classes import APPROXIMATORS
from ._analyze import analyze
from ._evaluate import evaluate
from ._mimic import mimic
from ._options import (
    EXISTING_FILE,
    approximators,
    file_options,
    file_output,
    jobs_options,
    model_options,
    names,
    rule_options,
    stage_options,
    table_format,
    table_options,
    table_output,
)
from ._outputs import check_outputs, deliver, print_any_text, say
from ._reproduce import reproduce
from ._rules import different_rules

if TYPE_CHECKING:
    import pandas as pd


class _Commands(click.Group):
    """Reports a user's mistake, and any warning, as one line on stderr."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        print_any_text()
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", err=True)
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (ValueError, OSError, ImportError, MemoryError) as error:
                raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 110})
@click.version_option(package_name="nested-q")
def main() -> None:
    """Learn treatment policies for a small group beside a large one, with credible intervals on Q."""


@main.command()
@table_options
@model_options
@stage_options("--horizon", "--stages")
@click.option(
    "--approximator",
    type=click.Choice([*APPROXIMATORS, "factored", "auto"]),
    default="gp",
    help="The function class. auto chooses one from the data, and keeps to the support.",
)
@file_output("--out", "The model file to write.", required=True)
@click.option("--checkpoint", type=Path, metavar="FILE", help="Keep the work here, and resume from it.")
@click.option(
    "--coefficients",
    type=Path,
    metavar="FILE",
    callback=table_format,
    help="A table to write, of the linear class's coefficients and variance components.",
)
def fit(
    approximator: str,
    level: float,
    out: Path,
    checkpoint: Path | None,
    coefficients: Path | None,
    **options: Any,
) -> None:
    """Fit a model to a TABLE with one row per decision."""
    check_outputs([checkpoint, coefficients], options["table"], models=[out])
    if coefficients is not None and approximator != "linear":
        raise click.UsageError("--coefficients needs --approximator linear.")
    if checkpoint is not None and approximator == "auto":
        raise click.UsageError("--checkpoint needs a named --approximator.")
    from .._tables.labels import as_text
    from .._tables.writing import write_table
    from ..model._checkpoint import removing_checkpoints_last
    from ._inputs import study
    from ._report import describe_fit

    def write_coefficients(path: Path) -> None:
        table = model.coefficients(level)
        write_table(path, [table.assign(action=table["action"].map(as_text))])

    data, models, _ = study([approximator], **options)
    with removing_checkpoints_last():
        if approximator == "auto":
            given = models["auto"].get_params(deep=False) | {"find_history": options["find_history"]}
            settings = {name: value for name, value in given.items() if value is not None}
            del settings["approximator"]
            choice = nq.choose_model(data, **settings)
            model, reasons = choice.model, f"{choice}\n\n"
        else:
            model, reasons = models[approximator].fit(data, checkpoint=checkpoint), ""
        deliver(
            (out, model.save),
            (coefficients, write_coefficients),
            text=lambda: reasons + describe_fit(model, data, level),
            checkpoint=checkpoint,
        )


@main.command()
@table_options
@model_options
@stage_options("--stages")
@click.option(
    "--approximator",
    multiple=True,
    default=[",".join(APPROXIMATORS)],
    callback=approximators,
    metavar="NAME,...",
    help="The function classes to compare.",
)
@click.option("--folds", type=click.IntRange(2), default=5, help="Of the cross-validation.")
@click.option(
    "--policy-value/--no-policy-value", default=True, help="Also value each policy, as a verdict does."
)
@click.option("--horizon", type=click.IntRange(1), help="The steps that this value counts.")
@jobs_options
@table_output(required=False)
@file_output("--report", "An HTML page to write.")
def compare(
    approximator: list[str],
    level: float,
    folds: int,
    policy_value: bool,
    horizon: int | None,
    jobs: int,
    out: Path | None,
    report: Path | None,
    **options: Any,
) -> None:
    """Compare function classes on a TABLE, by cross-validation within groups."""
    check_outputs([out], options["table"], page=report)
    from .._tables.writing import write_table
    from ..model._settings import with_discount
    from ._inputs import study
    from ._report import with_group_columns

    data, models, _ = study(approximator, **options)
    gamma = with_discount(models[approximator[0]].get_params(deep=False), data)["gamma"]
    result = nq.compare(
        models,
        data,
        folds=folds,
        level=level,
        seed=options["seed"],
        policy_value=policy_value,
        horizon=horizon,
        n_jobs=jobs,
    )
    deliver(
        (out, lambda path: write_table(path, [with_group_columns(result.table, data)])),
        (report, result.report),
        text=lambda: (
            result
            if policy_value or data.schema.protocol.is_single
            else f"{result}\nThe discount is {gamma:g}."
        ),
    )


@main.command()
@click.argument("model_file", metavar="MODEL", type=EXISTING_FILE)
@rule_options
@file_options
@click.option("--stage", type=click.IntRange(1), help="Of all rows; by default read from the time column.")
@click.option("--seed", type=click.IntRange(0), help="Of --rule thompson or lcb; by default the model's.")
@click.option("--device", default="cpu", help="auto, cpu or cuda.")
@table_output()
def predict(
    model_file: Path,
    table: Path,
    rule: str,
    usual: str | None,
    level: float,
    new_groups: bool,
    stage: int | None,
    seed: int | None,
    device: str,
    out: Path,
    **options: Any,
) -> None:
    """Write Q and its interval for every row of a TABLE and every action."""
    check_outputs([out], model_file, table)
    import numpy as np

    from .._tables.labels import as_text
    from .._tables.reading import read_table
    from .._tables.writing import write_table
    from ..model._estimator import fitted
    from ..model._own_contrasts import with_own_responses
    from ._inputs import label_in, missing_codes, take_format, without_missing
    from ._report import discount

    model = nq.load(model_file, device)
    fit = fitted(model)
    columns = [*fit.schema.sources, *fit.schema.grouping.names]
    text = fit.schema.text_columns
    protocol = fit.schema.protocol
    keys = [*protocol.episode, protocol.time]
    if is_designed := len(fit.schema.own_columns) < len(fit.schema.columns) or protocol.carries:
        text += [
            name
            for name in (*protocol.episode, *[protocol.time] * bool(protocol.date_format))
            if name not in columns
        ]
        columns += [*keys, *fit.schema.names[len(fit.schema.own_columns) :]]
    if fit.memory:
        decisions = [column.name for column in fit.schema.action_columns]
        columns += [*decisions, protocol.reward]
        first = model.actions_[0] if len(decisions) > 1 else model.actions_[:1]
        text += [name for name, label in zip(decisions, first, strict=True) if isinstance(label, str)]
    frame = read_table(
        table,
        columns,
        take_format(options),
        text=text,
        measured=set(columns) - set(text),
        codes=[*(set(keys) - set(fit.schema.text_columns)), *(options["real"] or ())],
        missing=missing_codes(options["missing"], [], fit.schema.own_columns),
        time=protocol.time,
    )
    present = [column.name for column in fit.schema.own_columns if column.name in frame.columns]
    frame = without_missing(frame, missing_codes(options["missing"], present))
    absent = [name for name in fit.schema.grouping.names if name not in frame.columns]
    if absent and len(model.groups_) > 1:
        raise nq.DataError(f"{table} has no column {absent[0]!r}, which gives each row's group.")

    kept, rng = label_in(model.actions_, usual), np.random.default_rng(model.seed if seed is None else seed)

    serving, states = fit.locate(frame, None, new_groups, stage)

    def lines(rows: slice, q: nq.Posterior) -> pd.DataFrame:
        chosen = q.recommend(rule, level=level, usual=kept, seed=rng)
        table = with_own_responses(serving, q, rows).summary(level).drop(columns="sd")
        table["recommended"] = (chosen[:, None] == q.actions).ravel()
        if len(fit.schema.action_columns) > 1:
            for position, column in enumerate(fit.schema.action_columns):
                table[f"action_{column.name}"] = table["action"].str[position]
            table["action"] = table["action"].map(as_text)
        if is_designed:
            table["allowed"] = q.allowed.ravel()
        if fit.q.support is not None:
            care = serving.q.usual_care(states.values[rows], states.groups[rows])
            table = table.assign(propensity=care.propensities.ravel(), supported=care.supported.ravel())
            marks = serving.marks(states.values[rows], states.groups[rows], chosen)
            defers = marks["deferred"].to_numpy() | (rule == "lcb" and q.defers(level))
            table["deferred"] = table["recommended"] & defers.repeat(len(q.actions))
        if serving.past:
            table["typical"] = (serving.past.steps[rows] == 0).repeat(len(q.actions))
        return table

    write_table(out, (lines(*chunk) for chunk in serving.posterior_chunks(states)))
    kind = next(serving.posterior_chunks(states))[1].interval(level).description
    size = f"{len(frame):,} rows × {len(model.actions_)} actions{discount(model)}"
    say("\n".join(filter(None, [f"Wrote {out}: {size}", kind, fit.deferral])), err=True)


@main.command("wide-to-long")
@click.option("--action", required=True, metavar="COLUMN,...", callback=names, help="One for each stage.")
@click.option(
    "--reward", required=True, metavar="COLUMN,...", callback=names, help="Likewise, or one for the last."
)
@click.option(
    "--state",
    multiple=True,
    nargs=2,
    metavar="NAME COLUMN,...",
    help="Known before each stage, as in: response ,o1",
)
@click.option(
    "--blank",
    type=click.Choice(["dropout", "end"]),
    help="What a blank final outcome means: it is unknown, or nothing followed.",
)
@file_options
@table_output()
def wide_to_long(
    table: Path,
    action: list[str],
    reward: list[str],
    state: tuple[tuple[str, str], ...],
    blank: str | None,
    out: Path,
    **options: Any,
) -> None:
    """Turn a TABLE with one row per patient into one with a row per decision."""
    check_outputs([out], table)
    from .._tables.formats import is_text
    from .._tables.reading import read_table
    from .._tables.writing import write_table
    from ._inputs import missing_codes, take_format, without_missing

    states: dict[Any, Any] = {
        new: [name.strip() or None for name in sources.split(",")] for new, sources in state
    }
    rewards = reward[0] if len(reward) == 1 else [name or None for name in reward]
    values = [name for name in (*reward, *(one for sources in states.values() for one in sources)) if name]
    missing = missing_codes(options["missing"], values)
    frame = read_table(
        table,
        [*action, *values, *missing],
        take_format(options),
        measured=reward,
        codes=options["real"] or (),
        missing=missing,
        others="labels" if is_text(out) else "numbers",
    )
    frame = without_missing(frame, missing)
    long = nq.wide_to_long(frame, action=action, reward=rewards, state=states, blank=blank)
    write_table(out, [long])
    say(f"Wrote {out}: {len(long):,} decisions for {len(frame):,} patients", err=True)


@main.command()
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the simulated data and the fits.")
@file_output("--out", "The plot to write.", default="nested-q-demo.png")
@file_output("--report", "Analyze a ward instead, and write this HTML page.")
def demo(seed: int, out: Path, report: Path | None) -> None:
    """Set estimates beside the exact answers of a simulated problem.

    Without --report, that is Q for a dosing problem, from all four function classes.
    """
    check_outputs([], page=report, plot=None if report else out)
    from . import _demo, _ward_demo

    (_demo if report is None else _ward_demo).run(seed, report or out)


main.add_command(analyze)
main.add_command(evaluate)
main.add_command(mimic)
main.add_command(different_rules)
main.add_command(reproduce)
