"""Who was studied, and who was left out."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._report import MOST_GROUPS_DRAWN
from .._tables.labels import as_text
from .._tables.outcome import event_name
from .._utils.arrays import Flags
from ..approximators._sharing import FEWEST_SUBJECTS
from ..transitions import Transitions
from ..transitions._follow_up import CENSORED, COMPETING, EVENT

_MOST_COLUMNS, _MOST_LEVELS = 40, 12


def _count(flags: Flags) -> str:
    if 0 < flags.sum() < FEWEST_SUBJECTS:
        return f"under {FEWEST_SUBJECTS}"
    return f"{flags.sum():,} ({flags.mean():.0%})"


def _mean(values: np.ndarray, unit: float) -> str:
    decimals = max(0, 1 - int(np.floor(np.log10(unit))))
    return f"{values.mean():z,.{decimals}f} ({values.std(ddof=1):,.{decimals}f})".replace("-", "−")


def characteristics(data: Transitions) -> pd.DataFrame:
    """At the first decision, as text: means with standard deviations, and counts with shares."""
    first, schema, lines = data.starts, data.schema, dict[str, np.ndarray]()
    for column, values in list(zip(schema.own_columns, data.states[first].T, strict=False))[:_MOST_COLUMNS]:
        if not np.ptp(values):
            continue
        if column.levels is not None:
            commonest = np.sort(np.argsort(-np.bincount(values.astype(int)), kind="stable")[:_MOST_LEVELS])
            lines |= {f"{column.name} = {as_text(column.levels[code])}": values == code for code in commonest}
        elif np.isin(values, (0, 1)).all():
            lines[f"{column.name} = 1"] = values == 1
        else:
            lines[f"{column.name}, mean (sd)"] = values
    given = "Given" if schema.protocol.is_single else "First given"
    for code in np.unique(data.actions[first])[:_MOST_LEVELS]:
        lines[f"{given} {schema.action_name(schema.actions[code])}"] = data.actions[first] == code
    if (survival := schema.protocol.follow_up) and data.fates is not None:
        fates = data.fates[np.roll(first, -1)]
        for name, event, fate in (
            ("Event", survival.event, EVENT),
            ("Competing event", survival.competing, COMPETING),
        ):
            if event is not None:
                lines[f"{name} by {survival.until:,g} ({event_name(event)})"] = fates == fate
        lines[f"Censored before {survival.until:,g}"] = fates == CENSORED

    groups, sizes = data.groups[first], np.bincount(data.groups[first])
    members = {
        as_text(schema.groups[code]): groups == code
        for code in np.sort(np.argsort(-sizes, kind="stable")[:MOST_GROUPS_DRAWN])
        if len(np.unique(data.subjects[data.groups == code])) >= FEWEST_SUBJECTS
    }
    table = {"Characteristic": ["Episodes" if schema.protocol.subject else "Patients", *lines]}
    for name, rows in (members | {"All groups": groups >= 0} if len(sizes) > 1 else members).items():
        cells = (
            _count(own[rows]) if own.dtype == bool else _mean(own[rows], own.std()) for own in lines.values()
        )
        table[name] = [f"{rows.sum():,}", *cells]
    return pd.DataFrame(table)


def flow(data: Transitions, fitted: Transitions) -> pd.DataFrame:
    """From the table's rows to those that Q was fitted to. `fitted` lacks any beyond the last stage."""
    survival, aside = data.schema.protocol.follow_up, data.schema.protocol.rows_set_aside
    left_out = {
        f"at or after {survival.until:,g}" if survival else "a blank outcome, taken as a dropout": aside,
        "after the last stage": len(data) - len(fitted),
        "censored before the next decision" if survival else "cut off, with no next state": int(
            np.sum(~fitted.usable)
        ),
    }
    steps = {"In the table": len(data) + aside} | {
        f"Left out: {why}": rows for why, rows in left_out.items() if rows
    }
    return pd.DataFrame([*steps.items(), ("Fitted", int(fitted.usable.sum()))], columns=["Rows", "Number"])
