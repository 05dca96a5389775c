"""Mean contrasts over logged rows, as a paper reports them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from .._fqi.qfunction import chunks
from .._tables.columns import listed
from .._tables.frames import aligned, as_pandas
from .._tables.labels import as_text, position_of
from .._utils.arrays import Array, Codes
from ..errors import DataError
from ..posterior import Draws
from ..transitions import Transitions
from ..transitions._episodes import weights_of
from ._fitted import Fitted, States

_MOST_VALUES = 8
"""A number with more is cut at its quartiles."""
_FIGURES = ["mean", "sd", "lower", "upper", "prob_benefit"]


def _strata(fit: Fitted, data: Transitions, logged: States, key: Any) -> tuple[Hashable, Codes, list[Any]]:
    """The key's name, each row's stratum, and the strata's labels in order."""
    schema, groups = fit.schema, fit.schema.grouping
    if isinstance(key := as_pandas(key), pd.Series):
        name, values = key.name or "by", aligned(key, data.index, "by")
    elif isinstance(key, Hashable) and key in schema.names:
        name, values = key, schema.decode(logged.values)[key]
    elif isinstance(key, Hashable) and (key == "group" or [key] == groups.names):
        return key, logged.groups, list(schema.groups)
    elif isinstance(key, Hashable) and key in groups.names:
        place = groups.names.index(key)
        return key, groups.levels[logged.groups, place], list(groups.columns[place].levels)
    elif isinstance(key, str) and key == "stage":
        return key, data.visits, list(range(1, data.visits.max() + 2))
    else:
        known = listed(["group", "stage", *groups.names, *fit.plain_schema.names], 30)
        raise DataError(f"by must be one of {known}, or a column of your table as a series.")
    if values.isna().any():
        raise DataError(f"Column {name!r} is blank in {values.isna().sum():,} rows. Give those a value too.")
    if values.dtype.kind in "iuf" and values.nunique() > _MOST_VALUES:
        ends = values.groupby(bins := pd.qcut(values, 4, labels=False, duplicates="drop")).agg(["min", "max"])
        return name, bins.to_numpy(), [f"{low:.4g} to {high:.4g}" for low, high in ends.to_numpy()]
    codes, labels = pd.factorize(values, sort=True)
    return name, codes, labels.tolist()


def _event(data: Transitions, gamma: float) -> float | None:
    """The reward of the event, 1 or −1, if the return is yes or no. Q is then that times its risk."""
    if survival := data.schema.protocol.follow_up:
        return -1.0 if survival.risk else None
    events = np.unique(data.rewards[data.rewards != 0])
    comes_last = not data.rewards[~data.terminals].any() and (gamma == 1 or data.starts.all())
    return (
        float(events[0]) if len(events) == 1 and abs(events[0]) == 1 and (comes_last or not gamma) else None
    )


def _lines(own: Array, other: Array, event: float | None) -> Iterator[tuple[str, Array, Array]]:
    """Each effect's name, its draws, and those of the benefit."""
    if event is None:
        yield "contrast", own - other, own - other
        return
    yield "risk difference", (own - other) / event, own - other
    # A model that gives a negative risk in some draws has no ratio to report.
    is_risk = (np.minimum(own / event, other / event) > 0).all()
    yield "risk ratio", own / other if is_risk else np.nan * own, own - other


def effects_table(
    fit: Fitted, data: Transitions, action: Any, baseline: Any, by: Any, level: float
) -> pd.DataFrame:
    fit, logged = fit.locate_logged(data)
    data, pair = (
        fit.view(data),
        [position_of(one, fit.schema.actions, "action") for one in (action, baseline)],
    )
    keys = [] if by is None else by if isinstance(by, list) else [by]
    strata = [_strata(fit, data, logged, key) for key in keys]
    names = [name for name, _, _ in strata]
    if len(rows := np.flatnonzero(fit.q.permitted(logged.values, logged.groups)[:, pair].all(1))) == 0:
        raise DataError(f"In no row could both {action!r} and {baseline!r} be taken.")
    codes = np.column_stack([np.zeros(len(data), np.int64), *(own for _, own, _ in strata)])[rows]
    cells, of_row, sizes = np.unique(codes, axis=0, return_inverse=True, return_counts=True)
    of_row, weights = of_row.ravel(), weights_of(data)[rows]
    shares, means = weights / np.bincount(of_row, weights)[of_row], np.zeros((len(cells), 2, fit.q.n_draws))
    for chunk in chunks(len(rows)):
        draws = fit.draws(logged.values[rows[chunk]], logged.groups[rows[chunk]])[:, :, pair].cpu().numpy()
        np.add.at(means, of_row[chunk], draws.transpose(1, 2, 0) * shares[chunk, None, None])

    event, places = (
        _event(data, fit.settings["gamma"]),
        {tuple(cell): n for n, cell in enumerate(cells[:, 1:])},
    )
    found = {cell: list(_lines(means[place, 0], means[place, 1], event)) for cell, place in places.items()}

    def labels(cell: tuple[int, ...]) -> list[Any]:
        return [known[code] for (_, _, known), code in zip(strata, cell, strict=True)]

    lines = [(labels(cell), *line, sizes[places[cell]]) for cell, own in found.items() for line in own]
    of_groups = [n for n, name in enumerate(names) if name in ("group", *fit.schema.grouping.names)]
    for place in of_groups[:1]:
        for cell, ((effect, draws, benefit), *_) in found.items():
            if cell[place] and (first := (*cell[:place], 0, *cell[place + 1 :])) in found:
                shown, (_, other_draws, other_benefit) = labels(cell), found[first][0]
                shown[place] = f"{as_text(shown[place])} − {as_text(labels(first)[place])}"
                size = sizes[places[cell]] + sizes[places[first]]
                lines.append((shown, effect, draws - other_draws, benefit - other_benefit, size))

    shown, effects, draws, benefits, counts = zip(*lines, strict=True)
    summary = Draws(np.column_stack(draws), pd.RangeIndex(len(lines)), fit.method).summary(level)
    summary["prob_benefit"] = (np.column_stack(benefits) > 0).mean(0)
    table = pd.DataFrame(list(shown), columns=pd.Index(names, dtype=object), dtype=object).infer_objects()
    table = pd.concat([table, pd.Series(effects, name="effect"), summary[_FIGURES]], axis=1)
    table["rows"], table.attrs = counts, summary.attrs
    return table
