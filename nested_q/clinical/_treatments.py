"""Doses and treatments: those of the step before are state, and the potassium of the step is its action."""

from __future__ import annotations

import pandas as pd

from ._cohort import Flow
from ._database import STEP_HOURS, Database
from ._items import Items

# A record has a parent row, and a child for each tablet. IV doses come from inputevents instead.
_ORAL = """
    WITH routes AS (
        SELECT pharmacy_id, bool_or(matches(route, $oral_route)) AS is_oral FROM prescriptions GROUP BY 1
    ), parts AS (
        SELECT subject_id, name, emar_id, charttime, event_txt,
            try_cast(dose_given AS DOUBLE) AS given, given * factor AS converted,
            coalesce(nullif(matches(product_description, $oral_product), false), is_oral,
                if(product_description IS NULL, NULL, false)) AS by_mouth
        FROM emar JOIN named_drugs ON source = 'emar' AND medication = drug
        LEFT JOIN (FROM emar_detail WHERE parent_field_ordinal IS NOT NULL) USING (emar_id)
        LEFT JOIN routes USING (pharmacy_id)
        LEFT JOIN (SELECT name AS owner, unit, factor FROM units)
            ON owner = name AND unit = lower(replace(dose_given_unit, '.', ''))
    )
    SELECT subject_id, name, charttime AS starttime, charttime AS endtime, sum(converted) AS amount,
        CASE
            WHEN matches(event_txt, $not_given) THEN 'left out: not given'
            WHEN bool_or(by_mouth) IS NULL THEN 'left out: unknown route'
            WHEN count(converted) < count(given) THEN 'left out: unknown unit'
        END AS fault, false AS may_be_diluent
    FROM parts WHERE by_mouth IS NOT false GROUP BY subject_id, name, emar_id, charttime, event_txt
"""
_INPUTS = """
    SELECT subject_id, given_items.name, starttime, endtime, amount * if(most IS NULL, 1, factor),
        CASE
            WHEN unless_diluent AND matches(ordercomponenttypedescription, '^mixed solution')
                THEN 'left out: the diluent of a drug'
            WHEN most IS NOT NULL AND factor IS NULL AND amount > 0 THEN 'left out: unknown unit'
        END,
        unless_diluent AND ordercomponenttypedescription IS NULL
    FROM inputevents JOIN given_items USING (itemid) JOIN given USING (name)
    LEFT JOIN units ON units.name = given_items.name AND unit = lower(replace(amountuom, '.', ''))
    WHERE source = 'inputevents'
"""
_PROCEDURES = """
    SELECT subject_id, name, starttime, endtime, 1, NULL, false
    FROM procedureevents JOIN given_items USING (itemid) WHERE source = 'procedureevents'
"""
# An order with no stop runs until its admission ends.
_ORDERS = """
    SELECT subject_id, name, starttime, coalesce(stoptime, dischtime), 1, NULL, false
    FROM prescriptions JOIN named_drugs USING (drug)
    LEFT JOIN (SELECT hadm_id, dischtime FROM admissions) USING (hadm_id)
    WHERE source = 'prescriptions' AND matches(route, $oral_route)
"""
_JUDGED = f"""
    CREATE TABLE courses AS
    SELECT name, first_row, steps, hours(intime, starttime) AS began, hours(intime, endtime) AS ended,
        amount, coalesce(most, 1) AS cap, coalesce(amount > most, false) AS is_capped, may_be_diluent,
        CASE
            WHEN records.fault IS NOT NULL THEN records.fault
            WHEN began IS NULL OR ended IS NULL THEN 'left out: no time'
            WHEN ended < began THEN 'left out: stops before it starts'
            WHEN NOT coalesce(amount > 0 AND isfinite(amount), false)
                THEN 'left out: no amount'
            WHEN began >= length THEN 'left out: after death or discharge from hospital'
        END AS verdict
    FROM (({_ORAL}) UNION ALL {_INPUTS} UNION ALL {_PROCEDURES} UNION ALL {_ORDERS}) AS records
    JOIN given USING (name) JOIN stays USING (subject_id)
    WHERE began IS NULL OR starttime < outtime AND greatest(began, ended) >= -{STEP_HOURS}
"""
# Decimals add up the same in any order. An infusion is spread over the steps that it spans. Hours in which
# two overlap count once, and an oral dose counts for the hour of the step that it falls in.
_STEP_BEFORE = f"""
    WITH pieces AS (
        SELECT first_row + step + 1 AS row, ended = began AS is_instant,
            greatest(began, step * {STEP_HOURS}) AS since, least(ended, (step + 1) * {STEP_HOURS}) AS until,
            least(cap, amount * if(is_instant, 1, (until - since) / (ended - began))) AS part
        FROM (
            SELECT *,
                unnest(range(greatest(-1, step_of(began)), least(steps - 1, step_of(ended) + 1))) AS step
            FROM courses WHERE verdict IS NULL AND name = $name
        )
        WHERE is_instant OR until > since
    ), spans AS (
        SELECT row, part, if(is_instant, floor(since), since) AS opens,
            if(is_instant, floor(since) + 1, until) AS closes,
            max(closes) OVER (
                PARTITION BY row ORDER BY opens, closes ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
            ) AS covered
        FROM pieces
    )
    SELECT row, sum(part::DECIMAL(18, 2))::DOUBLE AS amount,
        round(sum(greatest(0, closes - greatest(opens, covered))::DECIMAL(18, 6)), 2)::DOUBLE AS hours
    FROM spans GROUP BY row
"""
# Amounts are stored as rate × time, and so miss 20 by a little.
_STARTED = """
    SELECT first_row + step_of(began) AS row,
        round(sum(least(cap, amount)::DECIMAL(18, 2)), 1)::DOUBLE AS amount
    FROM courses WHERE verdict IS NULL AND name = $name AND began >= 0 GROUP BY row
"""


def _define(database: Database, items: Items) -> None:
    doses, treatments = items.doses.items(), items.treatments.items()
    database.define(
        "given",
        "name VARCHAR, most DOUBLE, unless_diluent BOOL",
        [(name, dose.most, False) for name, dose in doses]
        + [(name, None, entry.unless_diluent) for name, entry in treatments],
    )
    database.define(
        "units",
        "name VARCHAR, unit VARCHAR, factor DOUBLE",
        ((name, unit, factor) for name, dose in doses for unit, factor in dose.units.items()),
    )
    database.define(
        "given_items",
        "name VARCHAR, source VARCHAR, itemid BIGINT",
        [(name, "inputevents", item) for name, dose in doses for item in dose.inputs]
        + [(name, "inputevents", item) for name, entry in treatments for item in entry.inputs]
        + [(name, "procedureevents", item) for name, entry in treatments for item in entry.procedures],
    )
    database.define(
        "given_drugs",
        "name VARCHAR, source VARCHAR, pattern VARCHAR",
        [(name, "emar", dose.medication) for name, dose in doses if dose.medication]
        + [(name, "prescriptions", entry.orders) for name, entry in treatments if entry.orders],
    )


def read_treatments(
    database: Database, items: Items, stay_ids: pd.Series, flow: Flow
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The state's columns; and each step's potassium by route, with whether oral doses were recorded."""
    _define(database, items)
    for table in ("procedureevents", "prescriptions", "emar"):
        database.load(table)
    # Patterns meet each distinct name once, not once for each of many million rows.
    database.run("""
        CREATE TABLE named_drugs AS
        SELECT name, source, drug FROM given_drugs
        JOIN (SELECT medication AS drug FROM emar UNION SELECT drug FROM prescriptions)
            ON matches(drug, pattern)
    """)
    database.load(
        "emar_detail",
        "emar_id IN (SELECT emar_id FROM emar JOIN named_drugs ON source = 'emar' AND medication = drug)",
    )
    database.run(
        _JUDGED, oral_route=items.oral_route, oral_product=items.oral_product, not_given=items.not_given
    )
    counts = database.frame(
        "SELECT name, verdict, count(*), count_if(is_capped), count_if(may_be_diluent) FROM courses "
        "GROUP BY ALL ORDER BY ALL NULLS FIRST"
    )

    def by_row(sql: str, name: str) -> pd.DataFrame:
        return database.frame(sql, name=name).set_index("row").reindex(stay_ids.index, fill_value=0.0)

    state = []
    for name in (*items.doses, *items.treatments):
        for _, verdict, count, capped, unsure in counts[counts["name"] == name].itertuples(index=False):
            flow.add(name, "used" if pd.isna(verdict) else verdict, count)
            flow.add(name, "of them out of range, so capped", capped * pd.isna(verdict))
            flow.add(name, "of them with no order component, so perhaps a diluent", unsure * pd.isna(verdict))
        before = by_row(_STEP_BEFORE, name)
        if name in items.doses:
            state.append(before.set_axis([f"{name}_{items.doses[name].unit}", f"{name}_hours"], axis=1))
        else:
            state.append((before["hours"] > 0).astype(int).rename(name))
    # Not a semi join, which DuckDB 1.1 gets wrong under these two inequalities.
    recorded = database.frame(
        "SELECT DISTINCT stay_id FROM stays JOIN emar USING (subject_id) "
        "WHERE charttime >= intime AND charttime < outtime"
    )
    given = {
        "given_iv_meq": by_row(_STARTED, "potassium_iv")["amount"],
        "given_oral_meq": by_row(_STARTED, "potassium_oral")["amount"],
        "oral_recorded": stay_ids.isin(recorded["stay_id"]),
    }
    return pd.concat(state, axis=1), pd.DataFrame(given)
