"""From MIMIC-IV's tables to one row for each six hours of an ICU stay."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from ..envs import PotassiumReward
from ..errors import DataError, DataWarning
from ._cohort import GROUPS, Cohort, Flow, with_roles
from ._database import find_tables, opened
from ._items import read_items
from ._measurements import read_measurements
from ._stays import read_diagnoses, read_steps
from ._treatments import read_treatments

_HINDSIGHT = ["expired", "length_of_stay_days"]
_PERSON = ["age", "male", "days_in_icu"]


def read_mimic(
    folder: str | os.PathLike[str],
    *,
    chart: str | os.PathLike[str] | None = None,
    items: str | os.PathLike[str] | None = None,
    actions: str = "dose",
    low_dose: float = 20.0,
    reward: PotassiumReward | None = None,
    hindsight: bool = False,
) -> Cohort:
    """Build the potassium repletion task. docs/clinical.md gives the rules.

    Args:
        folder: Holds hosp/ and icu/, as CSV, gzipped CSV or Parquet.
        chart: The chartevents table, if it lies elsewhere. Without one there are no vital signs.
        items: A file of item ids and codes, in place of the one that `nested-q mimic --show-items` prints.
        actions: "dose" gives none, low and high; "route" gives none, oral and iv.
        low_dose: The most mEq in a step that count as low.
        hindsight: Add the features that leak the future, as the NFQI paper has them.
    """
    if actions not in ("dose", "route"):
        raise ValueError(f"actions must be 'dose' or 'route', not {actions!r}.")
    if not low_dose > 0:
        raise ValueError(f"low_dose must be above 0, not {low_dose!r}.")
    codes, flow = read_items(items), Flow()
    with opened(find_tables(Path(folder), None if chart is None else Path(chart))) as database:
        if not database.has_chart:
            warnings.warn(
                f"{folder} has no icu/chartevents, so the table has no vital signs. "
                "If it lies elsewhere, give its path as chart= (--chart).",
                DataWarning,
                stacklevel=2,
            )
        steps = read_steps(database, flow)
        stay_ids = steps["stay_id"]
        database.load("inputevents")
        measured, next_potassium = read_measurements(database, codes, stay_ids, flow)
        treated, given = read_treatments(database, codes, stay_ids, flow)
        diagnosed = read_diagnoses(database, codes, stay_ids, hindsight)

    iv, oral = given["given_iv_meq"], given["given_oral_meq"]
    if actions == "dose":
        action = np.select([(iv + oral).round(1) > low_dose, iv + oral > 0], ["high", "low"], "none")
    else:
        action = np.select([iv > 0, oral > 0], ["iv", "oral"], "none")
    outcome = given.assign(
        group=np.take(GROUPS, diagnosed[codes.renal]),
        action=action,
        next_potassium=next_potassium,
        reward=(reward or PotassiumReward())(next_potassium, oral > 0, iv > 0, steps["died"]),
    )
    person = _PERSON + _HINDSIGHT * hindsight
    parts = [steps.drop(columns=_PERSON + _HINDSIGHT), outcome, steps[person], measured, treated, diagnosed]
    table = pd.concat(parts, axis=1)
    if len(repeated := table.columns[table.columns.duplicated()]):
        raise DataError(f"The items in {items} make a second column {repeated[0]!r}. Rename that entry.")

    flow.add_kept(table)
    flow.add("stays", "of them ended by death", steps["died"].sum())
    unrecorded = stay_ids[~given["oral_recorded"]].nunique()
    flow.add("stays", "of them with no emar record, so oral doses are unknown", unrecorded)
    flow.add("steps", "of them with both routes", ((iv > 0) & (oral > 0)).sum())
    flow.add("steps", "of them with no potassium result to reward", next_potassium.isna().sum())
    state = [*person, *measured, *treated, *diagnosed.columns.drop(codes.renal)]
    source = "MIMIC-IV" if database.has_chart else "MIMIC-IV without vital signs"
    return Cohort(with_roles(table, state), flow.frame(), source)
