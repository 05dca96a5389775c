"""The options that several commands share. Nothing heavy is imported here."""

from __future__ import annotations

import codecs
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from .._utils.classes import APPROXIMATORS, approximator

Decorator = Callable[[Any], Any]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


def names(_context: click.Context, _option: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else [name.strip() for name in value.split(",")]


def approximators(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    given = [name for value in values for name in names(context, option, value) or ()]
    return [click.Choice([*APPROXIMATORS, "factored"])(name, option, context) for name in given]


def with_options(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def _column(flag: str, text: str) -> Decorator:
    return click.option(flag, metavar="COLUMN", help=text)


def _columns(flag: str, text: str) -> Decorator:
    return click.option(flag, metavar="COLUMN,...", callback=names, help=text)


def _connect(context: click.Context, _option: click.Parameter, address: str | None) -> None:
    if address is not None:
        from .._utils.parallel import on_cluster

        context.with_resource(on_cluster(address))
        context.meta["on_cluster"] = True


def _support(context: click.Context, option: click.Parameter, value: str | None) -> bool | float | None:
    if value in ("on", "off"):
        return value == "on"
    return None if value is None else click.FloatRange(0, 1, max_open=True)(value, option, context)


def _encoding(context: click.Context, option: click.Parameter, name: str) -> str | None:
    """Only one that was typed overrules the file's own."""
    try:
        codecs.lookup(name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is no encoding. Try cp1252, latin1 or utf-16.") from None
    return None if context.get_parameter_source(str(option.name)) is ParameterSource.DEFAULT else name


file_options = with_options(
    click.argument("table", type=EXISTING_FILE),
    click.option(
        "--missing",
        multiple=True,
        metavar="[COLUMN=]VALUE",
        help="A value or label that means missing, in one column or in the state and the reward. Repeatable.",
    ),
    _columns("--real", "Columns whose values are all amounts, even those that look like codes for missing."),
    click.option(
        "--encoding", default="utf-8", callback=_encoding, help="Of the file's text, if it states none."
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where it is in doubt."),
    click.option("--sheet", metavar="NAME", help="An xlsx file's sheet, or an R file's data frame."),
)
table_options = with_options(
    click.option(
        "--episode", metavar="COLUMN,...", help="Identifies an episode. One row a patient needs none."
    ),
    _column("--time", "Orders an episode's rows."),
    _columns("--state", "Known before the action."),
    click.option("--action", metavar="COLUMN,...", help="The decision; several columns make combinations."),
    _column("--reward", "What followed the decision."),
    click.option(
        "--survival",
        type=(str, str, float),
        metavar="TIME EVENT[=CODE] UNTIL",
        help="In place of --reward: a censored time to an event, counted up to UNTIL.",
    ),
    click.option("--competing", metavar="COLUMN[=CODE]", help="An event that rules out that of --survival."),
    click.option("--risk", is_flag=True, help="Take the risk by UNTIL, and not the restricted mean."),
    click.option("--group", multiple=True, metavar="COLUMN", help="Each episode's group. May be repeated."),
    click.option(
        "--background",
        multiple=True,
        metavar="[COLUMN=]LEVEL",
        help="The level that the others borrow from; without one they are exchangeable. May be repeated.",
    ),
    _column("--terminal", "True where no value follows."),
    click.option(
        "--last-rows",
        type=click.Choice(["terminal", "truncated"]),
        help="What the last rows are that --terminal does not mark. By default the table decides.",
    ),
    _columns("--next-state", "Explicit next states, in --state's order."),
    _column("--subject", "The person behind several episodes."),
    _columns("--categorical", "State columns whose numbers are codes."),
    click.option(
        "--impute",
        type=click.Choice(["median", "carry"]),
        help="Fill missing states; carry takes the last value.",
    ),
    _columns("--scale-within-groups", "State columns whose scale differs by group."),
    click.option(
        "--date-format", metavar="FORMAT", help="Of --time, such as %d/%m/%Y, where it is in doubt."
    ),
    click.option(
        "--lags",
        multiple=True,
        metavar="[COLUMN=]HISTORY",
        help="History for the state: a number of steps, or mean, sum, min or max. May be repeated.",
    ),
    click.option(
        "--time-unit", metavar="UNIT", help="Discount for each such time, as in 7 or '7 days'; or step."
    ),
    click.option(
        "--weight",
        multiple=True,
        metavar="[KIND=]COLUMN",
        help="Weights of the kind survey, frequency or censoring. May be repeated.",
    ),
    click.option(
        "--minimize", is_flag=True, default=None, help="The outcome is a harm: the reward is its negative."
    ),
    click.option(
        "--actions", multiple=True, metavar="LABEL", help="Each action that there is. May be repeated."
    ),
    click.option(
        "--available",
        multiple=True,
        metavar="[ACTION=]COLUMN",
        help="Lists the actions that a row could take, as in a|b; or flags one, and may then be repeated.",
    ),
    file_options,
)
seed_option = click.option(
    "--seed", type=click.IntRange(0), default=0, help="The same seed gives the same result."
)
device_option = click.option("--device", default="auto", help="auto, cpu or cuda.")
class_options = with_options(
    click.option("--formula", help="The linear class's state terms, as in 'bs(k, df=5) + age * urine'."),
    click.option(
        "--by-group", metavar="TERMS", help="Those of its terms that vary by group; 1 for no slope."
    ),
    click.option("--by-action", metavar="TERMS", help="Those of its terms that vary by action."),
    click.option(
        "--kernel", type=click.Choice(["matern52", "matern32", "rbf"]), help="The Gaussian process's."
    ),
    click.option(
        "--prior",
        "priors",
        multiple=True,
        metavar="NAME=DISTRIBUTION",
        help="As in 'group_scale=HalfNormal(0.1)', for any class but the forest. May be repeated.",
    ),
)
model_options = with_options(
    class_options,
    click.option(
        "--scheme", default="joint", help="joint, two-stage, background-first, pooled, separate or transfer."
    ),
    click.option(
        "--gamma",
        type=click.FloatRange(0, 1),
        help="The discount. By default a study with an end is not discounted, and others use 0.9.",
    ),
    click.option("--draws", type=click.IntRange(2), help="Posterior draws."),
    click.option("--q-range", type=float, nargs=2, metavar="LOW HIGH", help="Known bounds on Q."),
    click.option(
        "--dynamics",
        type=click.Choice(list(APPROXIMATORS)),
        callback=lambda _context, _option, name: name and approximator(name),
        help="Also fit this class to the transitions, and add synthetic rows from it.",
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
    click.option(
        "--support",
        is_flag=False,
        flag_value="on",
        metavar="[on|off|PROBABILITY]",
        callback=_support,
        help="Keep to actions that the log supports. Without it, a fit warns of those that it does not.",
    ),
    click.option(
        "--history/--no-history",
        "find_history",
        default=None,
        help="Add what a patient's earlier rows say. By default only analyze and --approximator auto do.",
    ),
    click.option(
        "--rule-depth", type=click.IntRange(1), help="Make the policy a tree of at most this depth."
    ),
    click.option("--max-iter", type=click.IntRange(1), help="The most iterations."),
    seed_option,
    device_option,
    click.option("--level", type=SHARE, default=0.9, help="Of the reported intervals."),
)
jobs_options = with_options(
    click.option(
        "--jobs",
        type=click.IntRange(1),
        show_default="all cores",
        callback=lambda context, _option, jobs: -1 if "on_cluster" in context.meta else jobs or -1,
        help="Fits to run at once on this machine.",
    ),
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        is_eager=True,
        expose_value=False,
        callback=_connect,
        help="Run the fits on this Dask cluster instead.",
    ),
)
rule_options = with_options(
    click.option(
        "--rule",
        type=click.Choice(["mean", "lcb", "thompson", "keep"]),
        default="mean",
        help="How to recommend.",
    ),
    click.option("--usual", metavar="LABEL", help="The action that --rule keep keeps; low,high if combined."),
    click.option("--level", type=SHARE, default=0.9, help="Of the intervals, and of the rules lcb and keep."),
    click.option("--new-groups", is_flag=True, help="Draw an unseen level's terms from the fitted prior."),
)


def stage_options(*flags: str) -> Decorator:
    """In `compare`, --horizon has another meaning."""
    return with_options(
        click.option(*flags, "stages", type=click.IntRange(1), help="Fit a Q for each of so many stages."),
        click.option(
            "--share-stages", is_flag=True, help="Shrink the stages towards one Q, by a learned amount."
        ),
    )


def table_format(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    from .._tables.writing import check_format

    if path is not None:
        check_format(path)
    return path


def table_output(required: bool = True) -> Decorator:
    text = "The table to write, in the format that its name asks for."
    return click.option(
        "--out", required=required, type=Path, metavar="FILE", callback=table_format, help=text
    )


def file_output(flag: str, text: str, **more: Any) -> Decorator:
    return click.option(flag, type=Path, metavar="FILE", help=text, **more)
