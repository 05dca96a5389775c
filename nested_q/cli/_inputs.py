"""What the command line's options turn into: tables, transitions and models."""

from __future__ import annotations

import csv
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import click
import pandas as pd
import torch

from .._dynamics.factored import FactoredModel
from .._tables.columns import as_list, listed, pick, pick_each, plain
from .._tables.labels import are_combinations, as_text, find
from .._tables.reading import Format, read_table
from .._tables.spelling import as_numbers, blanked, holds_text
from .._tables.state import StateColumn
from .._utils.classes import approximator
from ..approximators.base import Approximator
from ..model import NFQI
from ..model._settings import check_settings
from ..model._settings_json import DISTRIBUTIONS, build_distribution
from ..transitions import Transitions
from . import _design

_NEEDED = ("state", "action", "reward")
_FACTORED = ("factored", "auto")
_SINGLE_COLUMNS = ("episode", "time", "action", "reward", "terminal", "subject")
_CLASS_OPTIONS = {
    "formula": "--formula",
    "by_group": "--by-group",
    "by_action": "--by-action",
    "kernel": "--kernel",
    "priors": "--prior",
}


def label_in(known: Iterable[Any] | None, typed: str | None) -> Any:
    """The label that was typed on the command line, such as 0 for "0". With no labels, the number.

    What matches nothing stays as typed, for the caller to refuse.
    """
    if typed is None:
        return None
    if known is None:
        number = plain(pd.to_numeric(typed, errors="coerce"))
        return typed if pd.isna(number) else number
    labels = [plain(label) for label in known]
    if are_combinations(labels):
        return _combination_in(labels, typed)
    position = find(typed, labels)
    return typed if position is None else labels[position]


def _combination_in(known: list[tuple[Any, ...]], typed: str) -> Any:
    """A label may hold a comma itself, so whole spellings are tried before the parts."""
    spelled = [label for label in known if typed in (as_text(label), str(label))]
    parts = next(csv.reader([typed], skipinitialspace=True))
    if len(spelled) == 1 or len(parts) != len(known[0]):
        return spelled[0] if len(spelled) == 1 else typed
    return tuple(map(label_in, map(set, zip(*known, strict=True)), parts))


def comma_separated(typed: str | None) -> list[str]:
    return [] if typed is None else [name.strip() for name in typed.split(",")]


def take_format(options: dict[str, Any]) -> Format:
    return Format(**{f.name: options.pop(f.name) for f in fields(Format) if f.name in options})


def read_decisions(
    table: Path,
    options: dict[str, Any],
    also: Sequence[Hashable] = (),
    text: Sequence[Hashable] = (),
    measured: Sequence[Hashable] = (),
    known: Sequence[StateColumn] = (),
) -> pd.DataFrame:
    """Takes the file's own options out of `options`. The other arguments add to those of `read_table`.

    Args:
        known: A fitted model's state.
    """
    state, following = options["state"] or [], options["next_state"] or []
    keys, coded = comma_separated(options["episode"]), options["categorical"] or []
    groups = [name for typed in as_list(options["group"] or ()) for name in (typed, *comma_separated(typed))]
    columns = [*(options[name] for name in _SINGLE_COLUMNS), *groups]
    columns += [*also, *keys, *comma_separated(options["action"]), *state, *following]
    columns += _design.columns_of(options)
    labels = [*groups, *coded, *(b for a, b in zip(state, following, strict=False) if a in coded)]
    others = [*groups, *state]
    ids = [name for name in (options["episode"], *keys, options["subject"]) if name not in others]
    dates = [options["time"]] if options["date_format"] else []
    real = options.get("real") or []
    outcome = options["reward"] or next(iter(options.get("survival") or ()), None)
    missing = missing_codes(options["missing"], [*state, outcome], known)
    missing |= {b: missing[a] for a, b in zip(state, following, strict=False) if a in missing}
    real = [*real, *(b for a, b in zip(state, following, strict=False) if a in real)]
    return read_table(
        table,
        columns,
        take_format(options),
        text=[*ids, *dates, *text],
        labels=labels,
        measured=[outcome, *measured],
        codes=[*ids, options["time"], options["terminal"], *real],
        missing=missing,
        time=options["time"],
    )


def missing_codes(
    typed: Sequence[str] | None, everywhere: Sequence[Hashable], known: Sequence[StateColumn] = ()
) -> dict[Any, list[Any]]:
    """By column, from VALUE and COLUMN=VALUE. A value may hold an equals sign itself, as <=0.5 does.

    Args:
        known: A fitted model's state, with the codes that it remembers.
    """
    codes = {column.name: list(column.missing) for column in known if column.missing}
    for one in typed or ():
        name, equals, value = one.partition("=")
        is_named = bool(equals and name.strip("<> "))
        for column in [name.strip()] if is_named else dict.fromkeys([*everywhere, *(c.name for c in known)]):
            codes.setdefault(column, []).append(value if is_named else one)
    return codes


def without_missing(frame: pd.DataFrame, missing: dict[Any, list[Any]]) -> pd.DataFrame:
    """For the commands that build no transitions."""
    frame = frame.copy(deep=False)
    frame.attrs.pop("missing", None)
    for name, codes in missing.items():
        column = pick(frame, name)
        cells = blanked(column, codes)
        frame[name] = as_numbers(cells) if holds_text(cells) and cells.count() < column.count() else cells
    return frame


def group_columns(typed: Any, frame: pd.DataFrame) -> list[Any]:
    given = as_list(typed or ())
    return [name for one in given for name in ([one] if one in frame.columns else comma_separated(one))]


def _levels(frame: pd.DataFrame, name: Hashable) -> list[Any]:
    return pick(frame, name).dropna().unique().tolist()


def _backgrounds(typed: Sequence[str], frame: pd.DataFrame, groups: Sequence[Hashable]) -> dict[Any, Any]:
    """By column, from LEVEL and COLUMN=LEVEL. A level may hold an equals sign itself, as age>=65 does."""
    levels, found = {name: _levels(frame, name) for name in groups}, {}
    for one in typed:
        owners = [name for name, known in levels.items() if find(one, known) is not None]
        name, equals, level = one.partition("=")
        if owners or not (equals and name.strip() in levels):
            if not owners and len(groups) > 1:
                raise click.UsageError(f"--background {one} names no level of {listed(groups)}.")
            column, level = (owners or groups)[0], one
        else:
            column = name.strip()
        if column in found:
            raise click.UsageError(f"--background is given twice for {column!r}. Write each as COLUMN=LEVEL.")
        found[column] = label_in(levels[column], level)
    return found


def transitions(frame: pd.DataFrame, **given: Any) -> Transitions:
    """A Parquet file's own roles stand in for the options that are not given."""
    roles = dict(frame.attrs.get("roles", {}))
    survival = _design.survival(given, frame)
    given |= _design.design(given, frame) | {"reward": given["reward"] or (survival and survival.time)}
    given["group"] = group_columns(given["group"], frame) or None
    if (
        "background" in roles
        and given["group"]
        and not any(find(roles["background"], _levels(frame, name)) is not None for name in given["group"])
    ):
        del roles["background"]  # It belongs to another column.
    if not isinstance(given["background"], dict):
        typed = as_list(given["background"] or ())
        groups = as_list(given["group"] or roles.get("group") or ())
        # Without a group column, the label is left for `from_frame` to refuse.
        given["background"] = _backgrounds(typed, frame, groups) if typed and groups else typed or None
    options: dict[str, Any] = {
        name: roles.get(name) if value is None else value for name, value in given.items()
    }
    if missing := [f"'--{name}'" for name in _NEEDED if options[name] is None]:
        raise click.UsageError(f"Missing option {', '.join(missing)}.")
    for name in ("episode", "action"):
        if isinstance(options[name], str) and options[name] not in frame.columns:
            options[name] = comma_separated(options[name])
    options["actions"] = _design.declared(
        options.get("actions") or (), pick_each(frame, options["action"], "action")
    )
    if not isinstance(options["missing"], dict):
        options["missing"] = missing_codes(options["missing"], [*options["state"], options["reward"]])
    for name, codes in options["missing"].items():
        pick(frame, name)
        # The model remembers a code with its label, since a later file may hold either.
        codes += [one for one in frame.attrs.get("missing", {}).get(name, ()) if one not in codes]
    # The others, such as a dose that is the action, concern only a file's value labels.
    real = [pick(frame, name).name for name in options.get("real") or ()]
    options["real"] = [name for name in real if name in (*options["state"], options["reward"])]
    options["reward"] = survival or options["reward"]
    return Transitions.from_frame(
        frame, **{name: value for name, value in options.items() if value is not None}
    )


def _priors(typed: Sequence[str]) -> dict[str, Any]:
    priors: dict[str, Any] = {}
    for text in typed:
        parts = re.fullmatch(r"(\w+)=(\w+)\((.+)\)", text.replace(" ", ""))
        name, kind, numbers = parts.groups() if parts else ("", "", "")
        try:
            if len(numbers.split(",")) != len(DISTRIBUTIONS.get(kind, ())):
                raise ValueError
            prior = build_distribution(kind, list(map(float, numbers.split(","))), torch.float64)
        except ValueError:
            known = ", ".join(f"{kind}({', '.join(arguments)})" for kind, arguments in DISTRIBUTIONS.items())
            raise click.UsageError(
                f"--prior {text!r} must be like 'group_scale=HalfNormal(0.1)', "
                f"with valid numbers in one of {known}."
            ) from None
        if priors.setdefault(name, prior) is not prior:
            raise click.UsageError(f"--prior gives {name} twice.")
    return priors


def _approximators(names: Sequence[str], options: dict[str, Any]) -> dict[str, Approximator]:
    """Each takes those of the classes' options that it has."""
    approximators = {name: FactoredModel() if name in _FACTORED else approximator(name) for name in names}
    options["priors"] = _priors(options["priors"]) or None
    for setting, flag in _CLASS_OPTIONS.items():
        if (value := options.pop(setting)) is not None:
            takers = [one for one in approximators.values() if setting in one.get_params()]
            if not takers:
                raise click.UsageError(f"{flag} does not apply to --approximator {','.join(names)}.")
            for one in takers:
                one.set_params(
                    **{setting: value}
                ).describe()  # Refuses a bad setting before the table is read.
    return approximators


def rule(data: Transitions, action: str, column: str, comparison: str, value: str) -> tuple[Any, ...]:
    levels = dict(reversed(data.schema.levels))
    return label_in(data.action_labels, action), (column, comparison, label_in(levels.get(column), value))


def regimes(data: Transitions, typed: Sequence[tuple[str, ...]], otherwise: str | None) -> dict[str, Any]:
    """Each takes its action where its condition holds, and elsewhere the only other one, or `otherwise`."""
    found = {}
    for words in typed:
        first, labels = rule(data, *words), data.action_labels
        others = [label_in(labels, otherwise)] if otherwise else [one for one in labels if one != first[0]]
        if len(others) > 1 and first[0] in labels:
            raise click.UsageError(
                f"Say with --otherwise which of {listed(others)} a --regime takes elsewhere."
            )
        found[f"{words[0]} if {' '.join(words[1:])}"] = [first, (others[0],)]
    return found


class Study(NamedTuple):
    data: Transitions
    models: dict[str, NFQI]
    propensities: pd.Series | None


def study(approximators: list[str], table: Path, propensity: str | None = None, **options: Any) -> Study:
    models = {name: NFQI(one) for name, one in _approximators(approximators, options).items()}
    options["horizon"], options["find_history"] = options.pop("stages"), bool(options["find_history"])
    settings = {name: options.pop(name) for name in models[approximators[0]].get_params() if name in options}
    for name, model in models.items():
        model.set_params(**settings)
        if name != "auto":  # That chooses a class to suit them.
            check_settings(model.get_params(deep=False))
    frame = read_decisions(table, options, also=[propensity], measured=[propensity])
    data = transitions(frame, **options)
    rules = [rule(data, *typed) for typed in settings["forbid"]]
    models = {name: model.set_params(forbid=rules or None) for name, model in models.items()}
    return Study(data, models, None if propensity is None else pick(frame, propensity))
