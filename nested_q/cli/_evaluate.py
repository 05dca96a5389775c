"""`nested-q evaluate`."""

from __future__ import annotations

from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import nested_q as nq

from .._utils.classes import APPROXIMATORS, approximator
from . import _options
from ._options import EXISTING_FILE
from ._outputs import check_outputs, deliver

if TYPE_CHECKING:
    import pandas as pd

    from .._tables.schema import Schema

_SETTINGS = (
    "gamma",
    "horizon",
    "estimators",
    "approximator",
    "extrapolate",
    "potential",
    "level",
    "seed",
    "device",
)


def _background(schema: Schema, frame: pd.DataFrame, name: Hashable) -> Any:
    """The model's, if it has one for this column; where the table lacks that level, the next."""
    from .._tables.columns import pick
    from .._tables.labels import find

    column = next((one for one in schema.grouping.columns if one.name == name), schema.grouping.columns[0])
    present = pick(frame, name).dropna().unique().tolist()
    candidates = (*column.levels, *present) if column.has_background else ()
    return next((level for level in candidates if find(level, present) is not None), None)


def _as_fitted(model: nq.NFQI, frame: pd.DataFrame, given: dict[str, Any]) -> dict[str, Any]:
    """The table's options, with the model's own state and groups where none are given."""
    from ..model._estimator import fitted
    from ..transitions._arguments import arguments
    from ._inputs import group_columns, missing_codes

    schema = fitted(model).schema
    own = arguments(schema)
    state, groups = given["state"] or own["state"], group_columns(given["group"], frame) or own["group"]
    as_fitted = {
        "state": state,
        "group": groups,
        "background": {name: _background(schema, frame, name) for name in groups} or None,
        **{
            role: [name for name in own[role] if name in state]
            for role in ("categorical", "scale_within_groups")
        },
        "real": [name for name in own["real"] if name in frame.columns],
        **{role: own[role] or None for role in ("impute", "lags", "available", "time_unit", "minimize")},
    }
    known = [column for column in schema.own_columns if column.name in state]
    missing = missing_codes(given["missing"], [*state, given["reward"]], known)
    if codes := own["missing"].get(given["reward"]):
        missing[given["reward"]] = [*codes, *missing.get(given["reward"], ())]
    return (
        given
        | {name: value for name, value in as_fitted.items() if given[name] in (None, ())}
        | {"missing": missing}
    )


def _text_actions(known: tuple[Any, ...], typed: str | None) -> list[Any]:
    """The action columns in which the model's labels are text."""
    from .._tables.labels import are_combinations
    from ._inputs import comma_separated

    columns: Any = [(typed, known)]
    if are_combinations(known):
        columns = zip(comma_separated(typed), zip(*known, strict=True), strict=False)
    return [name for name, labels in columns if all(isinstance(label, str) for label in labels)]


def _refuse_beside_verdict(has_folds: bool) -> None:
    context = click.get_current_context()
    for name in ("estimators", "approximator", "potential", "plot", *["held_out"] * has_folds):
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            flag = "--" + name.replace("_", "-")
            raise click.UsageError(f"{flag} does not go with a verdict (--verdict, --folds or --against).")


@click.command()
@click.argument("model_file", metavar="MODEL", type=EXISTING_FILE)
@_options.table_options
@click.option("--propensity", metavar="COLUMN", help="The logged action's probability; else it is estimated.")
@click.option(
    "--held-out",
    type=_options.SHARE,
    metavar="SHARE",
    help="If MODEL was fitted on TABLE: evaluate on this share of it, after a refit on the rest.",
)
@click.option("--verdict", is_flag=True, help="Say whether the policy is better, and check the assumptions.")
@click.option(
    "--folds",
    type=click.IntRange(2),
    help="If MODEL was fitted on TABLE: a verdict from all of it, after a refit without each fold.",
)
@click.option("--against", type=EXISTING_FILE, metavar="MODEL", help="A verdict against this model's policy.")
@_options.rule_options
@click.option("--epsilon", type=click.FloatRange(0, 1), default=0.0, help="The chance of a random action.")
@click.option("--gamma", type=click.FloatRange(0, 1), help="The discount; by default the model's.")
@click.option("--horizon", type=click.IntRange(1), help="By default, the shortest truncated episode.")
@click.option("--extrapolate", is_flag=True, help="Let a model fill in truncated episodes.")
@click.option("--estimators", metavar="NAME,...", callback=_options.names, help="By default, all.")
@click.option("--approximator", type=click.Choice(list(APPROXIMATORS)), default="gp", help="Behind FQE.")
@click.option("--potential", type=click.Choice(["linear", "neural"]), default="linear", help="Behind SCOPE.")
@_options.seed_option
@_options.device_option
@_options.table_output(required=False)
@_options.file_output("--plot", "A forest plot to write, as PNG, PDF or SVG.")
def evaluate(
    model_file: Path,
    table: Path,
    propensity: str | None,
    held_out: float | None,
    verdict: bool,
    folds: int | None,
    against: Path | None,
    rule: str,
    usual: str | None,
    new_groups: bool,
    epsilon: float,
    out: Path | None,
    plot: Path | None,
    **options: Any,
) -> None:
    """Estimate what MODEL's policy would earn, from a TABLE of decisions.

    If it was fitted on that table, give --folds 3.

    The state and the groups are the model's, unless they are given.
    """
    check_outputs([out], model_file, table, *filter(None, [against]), plot=plot)
    if verdict := verdict or folds is not None or against is not None:
        _refuse_beside_verdict(folds is not None)
    from sklearn.base import clone

    from .._tables.columns import pick
    from .._tables.writing import write_table
    from ..model._estimator import fitted
    from ._inputs import label_in, read_decisions, transitions
    from ._report import describe_assessment, describe_evaluation, with_group_columns, write_forest_plot

    settings = {name: options.pop(name) for name in _SETTINGS}
    settings["approximator"] = approximator(settings["approximator"])
    model = nq.load(model_file, settings["device"])
    schema = fitted(model).schema
    text = schema.text_columns + _text_actions(model.actions_, options["action"])
    also = [*schema.sources, *schema.grouping.names, propensity]
    measured = [name for name in also if name not in text]
    frame = read_decisions(table, options, also, text, measured, schema.own_columns)
    behavior = None if propensity is None else pick(frame, propensity)
    data = transitions(frame, **_as_fitted(model, frame, options))
    models = [model] if against is None else [model, nq.load(against, settings["device"])]
    if held_out is not None:
        train, data = data.split(held_out, seed=settings["seed"])
        models = [one.fit(train) for one in models]
    policy, *other = (
        nq.ope.Policy(
            one if folds is None else clone(one).set_params(device=settings["device"]),
            rule,
            level=settings["level"],
            usual=label_in(one.actions_, usual),
            epsilon=epsilon,
            new_groups=new_groups,
        )
        for one in models
    )
    if verdict:
        common = {name: settings[name] for name in ("gamma", "horizon", "level", "seed")}
        found = nq.ope.assess(
            data, policy, against=next(iter(other), None), behavior=behavior, folds=folds, **common
        )
        result = found.verdict
    else:
        result = nq.ope.evaluate(data, policy, behavior, **settings)
    deliver(
        (out, lambda path: write_table(path, [with_group_columns(result, data)])),
        (plot, lambda path: write_forest_plot(path, result)),
        text=lambda: describe_assessment(found) if verdict else describe_evaluation(result),
    )
