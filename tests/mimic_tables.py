"""Invented tables in MIMIC-IV's layout. Times are hours from the first stay's start."""

import pandas as pd

START = pd.Timestamp("2150-03-01 08:30")
POTASSIUM, INFUSION = 50971, 225166
COLUMNS = {
    "hosp/patients": {"gender": "F", "anchor_age": 60, "anchor_year": 2147},
    "hosp/admissions": {"hadm_id": 10, "dischtime": 500, "deathtime": None, "hospital_expire_flag": 0},
    "hosp/diagnoses_icd": {"hadm_id": 10, "icd_code": "0090", "icd_version": 9},
    "hosp/labevents": {
        "itemid": POTASSIUM,
        "charttime": 0,
        "storetime": None,
        "valuenum": 4.0,
        "comments": None,
    },
    "hosp/prescriptions": {
        "hadm_id": 10,
        "pharmacy_id": 1,
        "starttime": 0,
        "stoptime": None,
        "drug": "x",
        "route": "PO",
    },
    "hosp/emar": {
        "emar_id": "a",
        "pharmacy_id": None,
        "charttime": 0,
        "medication": "Potassium Chloride",
        "event_txt": None,
    },
    "hosp/emar_detail": {
        "emar_id": "a",
        "parent_field_ordinal": 1.1,
        "dose_given": 10,
        "dose_given_unit": "mEq",
        "product_description": "ER Tablet",
    },
    "icu/icustays": {"hadm_id": 10, "stay_id": 100, "intime": 0, "outtime": 22},
    "icu/inputevents": {
        "itemid": INFUSION,
        "starttime": 0,
        "endtime": 1,
        "amount": 20,
        "amountuom": "mEq",
        "patientweight": None,
    },
    "icu/procedureevents": {"itemid": 225441, "starttime": 0, "endtime": 1},
    "icu/chartevents": {"itemid": 220045, "charttime": 0, "storetime": None, "valuenum": 80},
}
ONE_STAY = {"patients": [{}], "admissions": [{}], "icustays": [{}]}


def write(folder, suffix=".csv.gz", **rows):
    """Each row gives what differs from `COLUMNS`. By default there is one stay of four steps."""
    for name, defaults in COLUMNS.items():
        defaults = {"subject_id": 1} | defaults
        given = (ONE_STAY | rows).get(name.split("/")[1], [])
        table = pd.DataFrame([defaults | row for row in given], columns=list(defaults), dtype=object)
        for column in table.filter(regex="time$"):
            table[column] = START + pd.to_timedelta(table[column].astype(float), "h").dt.round("ms")
        (path := folder / f"{name}{suffix}").parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(path) if suffix == ".parquet" else table.to_csv(path, index=False)
    return folder
