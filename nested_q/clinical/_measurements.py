"""Laboratory results and vital signs, as they were known when each step began."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ._cohort import Flow
from ._database import Database
from ._items import Converted, Items

_FROM_TABLE = """
    SELECT stay_id, name, hours(intime, charttime) AS taken, hours(intime, storetime) AS stored,
        valuenum * scale + shift AS value, {comments} AS comments
    FROM {table} JOIN measured_items USING (itemid) JOIN stays USING (subject_id)
    WHERE source = '{table}'
"""
_FROM_INPUTS = """
    SELECT stay_id, name, hours(intime, starttime) AS taken, taken, patientweight, NULL
    FROM inputevents JOIN stays USING (subject_id), measured
    WHERE from_inputs AND patientweight IS NOT NULL AND taken >= -$lookback
    QUALIFY row_number() OVER (PARTITION BY stay_id, name ORDER BY taken, patientweight) = 1
"""
_JUDGED = """
    CREATE TABLE readings AS
    SELECT position, first_row, steps, taken, value, stored IS NULL AS is_unstamped,
        greatest(taken, stored) AS known,
        CASE
            WHEN taken IS NULL THEN 'left out: no time'
            WHEN value IS NULL THEN 'left out: no number'
            WHEN value NOT BETWEEN low AND high THEN 'left out: out of range'
            WHEN matches(comments, unless_comment) THEN 'left out: a comment calls it false'
            WHEN known >= length THEN 'left out: reported after the stay'
        END AS fault
    FROM ({sources}) JOIN stays USING (stay_id) JOIN measured USING (name)
    WHERE taken IS NULL OR taken >= -$lookback AND taken < length
"""
# `step` is the first to know of a reading. One that is reported late must not replace a newer one.
_NEWS = """
    SELECT first_row + step AS row, step = steps AS is_final, value FROM (
        SELECT first_row, steps, greatest(0, step_of(known) + 1) AS step, taken, median(value) AS value
        FROM readings WHERE fault IS NULL AND position = $position
        GROUP BY first_row, steps, step, taken
        QUALIFY taken = max(taken) OVER (PARTITION BY first_row ORDER BY step)
    )
"""


def _judge(database: Database, items: Items, names: list[str]) -> None:
    entries = {name: items.measurements[name] for name in names}
    database.define(
        "measured",
        "position SMALLINT, name VARCHAR, low DOUBLE, high DOUBLE, unless_comment VARCHAR, from_inputs BOOL",
        ((i, name, *e.range, e.unless_comment, e.from_inputs) for i, (name, e) in enumerate(entries.items())),
    )
    database.define(
        "measured_items",
        "name VARCHAR, source VARCHAR, itemid BIGINT, scale DOUBLE, shift DOUBLE",
        (
            (name, source, one.item, one.scale, one.offset)
            for name, entry in entries.items()
            for source, listed in (
                ("labevents", map(Converted, entry.labs)),
                ("chartevents", map(Converted, entry.chart)),
                ("labevents" if entry.labs else "chartevents", entry.converted),
            )
            for one in listed
        ),
    )
    tables = {"labevents": "comments"} | ({"chartevents": "NULL"} if database.has_chart else {})
    for table in tables:
        database.load(table, "itemid IN (SELECT itemid FROM measured_items)")
    sources = [_FROM_TABLE.format(table=table, comments=comments) for table, comments in tables.items()]
    database.run(
        _JUDGED.format(sources=" UNION ALL ".join([*sources, _FROM_INPUTS])), lookback=items.lookback_hours
    )


def read_measurements(
    database: Database, items: Items, stay_ids: pd.Series, flow: Flow
) -> tuple[pd.DataFrame, pd.Series]:
    """The state's columns, and the potassium known at each step's end, which is NaN before the first."""
    names = [n for n, e in items.measurements.items() if database.has_chart or e.labs or e.from_inputs]
    _judge(database, items, names)
    counts = database.frame(
        "SELECT position, fault, count(*), count_if(is_unstamped) FROM readings GROUP BY ALL"
        " ORDER BY ALL NULLS FIRST"
    )
    columns = {}
    for position, name in enumerate(names):
        for _, fault, count, unstamped in counts[counts["position"] == position].itertuples(index=False):
            flow.add(name, "used" if pd.isna(fault) else fault, count)
            flow.add(name, "of them with no store time", unstamped * pd.isna(fault))
        news = database.frame(_NEWS, position=position)
        known = _scattered(news[~news["is_final"]], len(stay_ids)).groupby(stay_ids).ffill()
        flow.add(name, "steps imputed", known.isna().sum())
        columns[name] = known.fillna(items.measurements[name].default)
        if name == "potassium":
            at_end = _scattered(news.assign(row=news["row"] - 1)[news["is_final"]], len(stay_ids))
            following = known.groupby(stay_ids).shift(-1).fillna(at_end).fillna(known)
    return pd.DataFrame(columns), following


def _scattered(news: pd.DataFrame, rows: int) -> pd.Series:
    values = np.full(rows, np.nan)
    values[news["row"]] = news["value"]
    return pd.Series(values)
