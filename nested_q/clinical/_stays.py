"""Stays, their steps, and what holds for a whole stay."""

from __future__ import annotations

import pandas as pd

from ..errors import DataError
from ._cohort import Flow
from ._database import STEP_HOURS, Database
from ._items import Items

_JUDGED = f"""
    CREATE TABLE all_stays AS
    WITH joined AS (
        SELECT icustays.*, dischtime, (gender = 'M')::INTEGER AS male,
            anchor_age + year(intime) - anchor_year AS age,
            coalesce(deathtime, if(hospital_expire_flag = 1, dischtime, NULL)) AS death
        FROM icustays LEFT JOIN patients USING (subject_id) LEFT JOIN admissions USING (hadm_id)
    )
    SELECT *, hours(intime, least(outtime, coalesce(death, dischtime))) AS length,
        greatest(0, ceil(hours(intime, outtime) / {STEP_HOURS})) AS bins,
        CASE
            WHEN intime IS NULL OR outtime IS NULL THEN 'left out: no start or end'
            WHEN age IS NULL OR male IS NULL THEN 'left out: no age or sex in patients'
            WHEN dischtime IS NULL THEN 'left out: no discharge in admissions'
            WHEN length <= 0 THEN 'left out: over before it began'
        END AS fault
    FROM joined;

    CREATE TABLE stays AS
    SELECT *, ceil(length / {STEP_HOURS})::INTEGER AS steps,
        (sum(steps) OVER (ORDER BY stay_id) - steps)::BIGINT AS first_row
    FROM all_stays WHERE fault IS NULL
"""
_STEPS = f"""
    SELECT subject_id, stay_id, step, intime + to_hours({STEP_HOURS} * step) AS start_time,
        step = steps - 1 AS terminal, terminal AND coalesce(death <= outtime, false) AS died,
        age, male, step * {STEP_HOURS} / 24 AS days_in_icu,
        (death IS NOT NULL)::INTEGER AS expired, length / 24 AS length_of_stay_days
    FROM (SELECT *, unnest(range(steps)) AS step FROM stays) ORDER BY stay_id, step
"""
_DIAGNOSES = """
    SELECT DISTINCT stay_id, name
    FROM diagnoses_icd AS coded
    JOIN prefixes ON coded.icd_version = version AND starts_with(icd_code, prefix)
    JOIN admissions USING (hadm_id) JOIN stays USING (subject_id)
    WHERE if(coded.hadm_id = stays.hadm_id, own, NOT own AND admissions.dischtime < intime)
"""


def read_steps(database: Database, flow: Flow) -> pd.DataFrame:
    """One row for each step. Leaves the table `stays`, whose `first_row` points into them."""
    for table, key in (("patients", "subject_id"), ("admissions", "hadm_id"), ("icustays", "stay_id")):
        database.load(table)
        bad = database.frame(f"SELECT {key} FROM {table} GROUP BY 1 HAVING count({key}) <> 1 ORDER BY 1")
        if len(bad):
            raise DataError(f"In {table}, each row needs its own {key}, but one has {bad[key].iloc[0]}.")
    database.run(_JUDGED)
    stays = database.frame("SELECT fault, bins FROM all_stays")
    flow.add("stays", "in icustays", len(stays))
    for fault, count in sorted(stays["fault"].value_counts().items()):
        flow.add("stays", fault, count)
    steps = database.frame(_STEPS)
    if not len(steps):
        raise DataError(f"No stay can be used.\n{flow}")
    flow.add("steps", "before exclusions", stays["bins"].sum())
    flow.add("steps", "left out with their stay", stays.loc[stays["fault"].notna(), "bins"].sum())
    cut = stays.loc[stays["fault"].isna(), "bins"].sum() - len(steps)
    flow.add("steps", "left out: after death or discharge from hospital", cut)
    return steps


def read_diagnoses(database: Database, items: Items, stay_ids: pd.Series, hindsight: bool) -> pd.DataFrame:
    database.define(
        "prefixes",
        "name VARCHAR, version INTEGER, prefix VARCHAR, own BOOLEAN",
        (
            (name, version, prefix, hindsight or name == items.renal or not entry.arises_in_hospital)
            for name, entry in items.diagnoses.items()
            for version, prefixes in ((9, entry.icd9), (10, entry.icd10))
            for prefix in prefixes
        ),
    )
    database.load("diagnoses_icd")
    found = database.frame(_DIAGNOSES)
    flags = {name: stay_ids.isin(found.loc[found["name"] == name, "stay_id"]) for name in items.diagnoses}
    return pd.DataFrame(flags).astype(int)
