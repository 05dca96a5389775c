"""The options that describe a study's design, as arguments of `Transitions.from_frame`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import click
import pandas as pd

from .._tables.outcome import Survival
from .._tables.spelling import as_number


def columns_of(options: Mapping[str, Any]) -> list[str]:
    """All that the typed options may name."""
    keyed = [*options.get("weight", ()), *options.get("available", ())]
    events = [*(options.get("survival") or ())[:2], options.get("competing") or ""]
    names = [
        *events,
        *(one.rpartition("=")[0] for one in events),
        *keyed,
        *(one.partition("=")[2] for one in keyed),
        *(one.rpartition("=")[0] for one in options.get("lags", ())),
    ]
    return [name.strip() for name in names if name]


def _lags(typed: Sequence[str]) -> Any:
    by_column: dict[str, list[int | str]] = {}
    for name, _, history in (one.rpartition("=") for one in typed):
        by_column.setdefault(name.strip(), []).append(
            int(history) if history.isdecimal() else history.strip()
        )
    if "" in by_column and len(typed) > 1:
        raise click.UsageError("--lags takes one number, or else COLUMN=HISTORY for each column.")
    return by_column[""][0] if "" in by_column else by_column


def _column_or_mapping(flag: str, typed: Sequence[str], frame: pd.DataFrame) -> Any:
    if len(typed) == 1 and (typed[0] in frame.columns or "=" not in typed[0]):
        return typed[0]
    pairs = {key.strip(): name.strip() for key, _, name in (one.partition("=") for one in typed)}
    if len(pairs) < len(typed) or not all(pairs.values()):
        raise click.UsageError(f"Write each of several {flag} as KEY=COLUMN, with another key.")
    return pairs


def survival(options: dict[str, Any], frame: pd.DataFrame) -> Survival | None:
    """Takes its options out."""
    typed, competing, risk = (options.pop(name, None) for name in ("survival", "competing", "risk"))
    if typed is None:
        if competing or risk:
            raise click.UsageError("--competing and --risk need --survival.")
        return None
    if options["reward"] is not None:
        raise click.UsageError("Give --reward or --survival, and not both.")

    def event(text: str) -> Any:
        name, _, code = text.rpartition("=")
        return text if text in frame.columns or not name else {name.strip(): code.strip()}

    return Survival(
        typed[0], event(typed[1]), typed[2], competing=competing and event(competing), risk=bool(risk)
    )


def design(options: Mapping[str, Any], frame: pd.DataFrame) -> dict[str, Any]:
    """What was not typed is None, and what is an argument already stays."""
    parsed: dict[str, Any] = {}
    for name in ("lags", "weight", "available"):
        if isinstance(typed := options.get(name), tuple):
            parsed[name] = None
            if typed:
                parsed[name] = (
                    _lags(typed) if name == "lags" else _column_or_mapping(f"--{name}", typed, frame)
                )
    if isinstance(parsed.get("available"), dict) and "," in "".join(parsed["available"]):
        parsed["available"] = {tuple(key.split(",")): name for key, name in parsed["available"].items()}
    return parsed


def declared(typed: Sequence[str], columns: Sequence[pd.Series]) -> list[Any] | None:
    """The typed actions, as numbers where their column holds numbers."""

    def label(text: str, column: pd.Series) -> Any:
        number = as_number(text) if column.dtype.kind in "iuf" else float("nan")
        return text.strip() if pd.isna(number) else int(number) if number % 1 == 0 else float(number)

    if len(columns) == 1:
        return [label(one, columns[0]) for one in typed] or None
    return [tuple(map(label, one.split(","), columns)) for one in typed] or None
