import gzip

import mimic_tables
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from mimic_tables import INFUSION, POTASSIUM
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import nested_q as nq
from nested_q.cli import main
from nested_q.clinical import _items, read_mimic


@pytest.fixture
def read(tmp_path):
    return lambda settings=None, **rows: read_mimic(mimic_tables.write(tmp_path, **rows), **settings or {})


def counts(cohort, item):
    return cohort.flow[cohort.flow["item"] == item].set_index("what")["count"].to_dict()


def lab(taken, value, stored=None, **more):
    return {"charttime": taken, "storetime": taken if stored is None else stored, "valuenum": value, **more}


def infusion(start, end, amount, **more):
    return {"starttime": start, "endtime": end, "amount": amount, **more}


def test_a_result_counts_once_it_is_reported_and_rewards_the_step_before(read):
    results = [lab(-30, 2.0), lab(5, 5.5, stored=6.5), lab(13, 3.0), lab(12.5, 7, stored=19), lab(21, 2.5)]
    cohort = read(labevents=[*results, lab(21.5, 9, stored=23)])
    assert cohort.table["potassium"].tolist() == [4.1, 4.1, 5.5, 3.0]
    assert_allclose(cohort.table["next_potassium"], [np.nan, 5.5, 3.0, 2.5])
    assert_allclose(cohort.table["reward"], [0, -5, -10 / (1 + np.exp(1.75)), -5])
    assert counts(cohort, "potassium") == {
        "used": 4,
        "left out: reported after the stay": 1,
        "steps imputed": 2,
    }


def test_false_results_are_left_out_and_counted(read):
    results = [
        lab(-1, 3.6, comments="VERIFIED.  NOT HEMOLYZED."),
        lab(-1, 3.8, comments='A "note",\non two lines'),
        lab(1, 6.0, comments="HEMOLYSIS FALSELY ELEVATES K.."),
        lab(7, None),
        lab(13, 999999),
        lab(14, 5.0, itemid=51097),
    ]
    cohort = read(labevents=results)
    assert_allclose(cohort.table["potassium"], 3.7)
    assert sorted(counts(cohort, "potassium").values()) == [1, 1, 1, 2]


def test_units_are_converted_and_an_early_weight_is_kept(read):
    chart = [lab(1, 37, itemid=223762), lab(7, 99, itemid=223762), lab(-5, 200, itemid=226531), lab(1, 0)]
    table = read(chartevents=chart).table
    assert_allclose(table[["temperature_f", "weight_kg", "heart_rate"]], [[98.6, 90.718474, 85]] * 4)
    assert table[["age", "male"]].iloc[0].tolist() == [63, 0]


def test_infusions_make_the_action_and_then_the_state(read):
    inputs = [
        infusion(-2, -1, 10),
        infusion(5, 7, 20.004),
        infusion(5, 7, 50, itemid=227522, amountuom="ml"),
        infusion(6, 8, 20, amountuom="mEq."),
        infusion(6.5, 7, 10),
        infusion(13, 14, 0),
        infusion(13, 14, 5, amountuom="dose"),
        infusion(19, 20, 218),
    ]
    cohort = read(inputevents=inputs)
    assert cohort.table["action"].tolist() == ["low", "high", "none", "high"]
    assert cohort.table["given_iv_meq"].tolist() == [20, 30, 0, 100]
    assert cohort.table["potassium_iv_meq"].tolist() == [10, 10, 40, 0]
    assert cohort.table["potassium_iv_hours"].tolist() == [1, 1, 2, 0]
    assert cohort.table["reward"].tolist() == [-1, -1, 0, -1]
    assert sorted(counts(cohort, "potassium_iv").values()) == [1, 1, 1, 5]


@pytest.mark.parametrize(
    ("settings", "actions"),
    [
        ({}, "high low none high"),
        ({"low_dose": 30}, "low low none low"),
        ({"actions": "route"}, "oral oral none iv"),
    ],
)
def test_oral_doses_are_those_that_were_given(read, settings, actions):
    records = {
        "tablets": ({"charttime": 1}, [{"parent_field_ordinal": None, "dose_given": 30}, {}, {}, {}]),
        "by its order": ({"charttime": 7, "pharmacy_id": 1}, [{"product_description": None}]),
        "refused": ({"charttime": 13, "event_txt": "Not Given"}, [{}]),
        "another drug": ({"charttime": 13, "medication": "Losartan Potassium"}, [{}]),
        "infused": ({"charttime": 13}, [{"product_description": "20 mEq / 50 mL Sterile Water"}]),
        "no route": ({"charttime": 13}, [{"product_description": None}]),
        "both": ({"charttime": 19, "medication": "POTASSIUM CHLORIDE Replacement "}, [{}]),
    }
    cohort = read(
        settings,
        emar=[{"emar_id": name, **record} for name, (record, _) in records.items()],
        emar_detail=[{"emar_id": name, **part} for name, (_, parts) in records.items() for part in parts],
        prescriptions=[{"drug": "Potassium Chloride"}] * 2,
        inputevents=[infusion(19, 20, 20)],
    )
    assert cohort.table["action"].tolist() == actions.split()
    assert cohort.table["given_oral_meq"].tolist() == [30, 10, 0, 10]
    assert cohort.table["potassium_oral_hours"].tolist() == [0, 1, 1, 0]
    assert cohort.table["reward"].tolist() == [-1, -1, 0, -2]
    assert counts(cohort, "potassium_oral") == {
        "used": 3,
        "left out: not given": 1,
        "left out: unknown route": 1,
    }


def test_treatments_of_the_step_before(read):
    orders = [
        {"drug": "amLODIPine", "starttime": 7},
        {"drug": "Furosemide", "starttime": 7, "stoptime": 2},
        {"drug": "Metoprolol", "route": "IV"},
    ]
    table = read(prescriptions=orders, procedureevents=[{"starttime": 1.00001, "endtime": 6}]).table
    assert table["calcium_blockers"].tolist() == [0, 0, 1, 1]
    assert table["dialysis"].tolist() == [0, 1, 0, 0]
    assert not table[["loop_diuretics", "beta_blockers", "oral_recorded"]].any(axis=None)


@pytest.mark.parametrize("has_component", [True, False])
def test_dextrose_that_carries_a_drug_is_no_treatment(tmp_path, has_component):
    inputs = [infusion(1, 2, 100, itemid=220949), infusion(7, 8, 500, itemid=225823)]
    path = mimic_tables.write(tmp_path, inputevents=inputs) / "icu/inputevents.csv.gz"
    if has_component:
        components = ["Mixed solution", "Main order parameter"]
        pd.read_csv(path).assign(ordercomponenttypedescription=components).to_csv(path, index=False)
    cohort = read_mimic(tmp_path)
    assert cohort.table["dextrose"].tolist() == [0, not has_component, 1, 0]
    assert counts(cohort, "dextrose") == (
        {"used": 1, "left out: the diluent of a drug": 1}
        if has_component
        else {"used": 2, "of them with no order component, so perhaps a diluent": 2}
    )


def test_the_items_hold_every_preparation_that_the_dictionary_lists(mimic_demo):
    listed, items = pd.read_csv(mimic_demo / "icu/d_items.csv.gz"), _items.read_items(None)
    listed = listed[listed["category"].isin(["Medications", "Fluids/Intake"])]
    for name, pattern in {
        "dextrose": "Dextrose|D5",
        "calcium_blockers": "dipine|Diltiazem|Verapamil",
        "vasopressors": "phrine|Vasopressin|Dopamine|Angiotensin",
    }.items():
        assert items.treatments[name].inputs == set(listed["itemid"][listed["label"].str.contains(pattern)])


def test_death_ends_a_stay_and_unusable_stays_are_counted(read):
    stays = [{}, {"stay_id": 101, "intime": 30, "outtime": 40}, {"stay_id": 102, "outtime": None}]
    cohort = read(icustays=[*stays, {"stay_id": 103, "subject_id": 2}], admissions=[{"deathtime": 11}])
    assert cohort.table[["terminal", "reward"]].to_numpy().tolist() == [[False, 0], [True, -100]]
    assert sum(n for what, n in counts(cohort, "stays").items() if what.startswith("left out")) == 3
    steps = counts(cohort, "steps")
    assert steps["before exclusions"] == steps["kept"] + sum(n for w, n in steps.items() if "left out" in w)
    assert read(admissions=[{"deathtime": 100}]).table["reward"].sum() == 0


def test_diagnoses_and_the_features_that_need_hindsight(read):
    rows = {
        "admissions": [{}, {"hadm_id": 9, "dischtime": -100}, {"hadm_id": 11, "dischtime": 900}],
        "diagnoses_icd": [
            {"icd_code": "N183", "icd_version": 10},
            {"icd_code": "5849"},
            {"icd_code": "E2100"},
            {"icd_code": "42731", "hadm_id": 9},
            {"icd_code": "72888", "hadm_id": 11},
        ],
    }
    names = ["acute_kidney_failure", "parathyroid_disease", "atrial_fibrillation", "rhabdomyolysis"]
    plain, leaky = (read({"hindsight": hindsight}, **rows).table for hindsight in (False, True))
    assert [table[names].iloc[0].tolist() for table in (plain, leaky)] == [[0, 0, 1, 0], [1, 0, 0, 0]]
    assert set(plain["group"]) == {"renal"}
    assert set(leaky) - set(plain) == {"expired", "length_of_stay_days"}
    assert "chronic_kidney_disease" not in plain.attrs["roles"]["state"]


def history(seed, since, until):
    """Events of every kind that become known in this span. Some results were taken well before it."""
    rng = np.random.default_rng(seed)
    times = [since, *rng.uniform(since, until, 11).round(2)]

    def spans(**more):
        return [{"starttime": time, "endtime": time + rng.uniform(0, 9), **more} for time in times]

    return {
        "labevents": [lab(t - rng.uniform(0, 9), rng.uniform(2, 7), t, itemid=POTASSIUM) for t in times],
        "chartevents": [lab(t - rng.uniform(0, 2), rng.uniform(50, 150), t) for t in times],
        "inputevents": spans(itemid=INFUSION, patientweight=60 + seed) + spans(itemid=221906)[::5],
        "procedureevents": spans()[::6],
        "prescriptions": [{"drug": "Atenolol", "starttime": times[0], "stoptime": times[0] + 3}],
        "emar": [{"emar_id": f"{seed} {time}", "charttime": time} for time in times],
        "emar_detail": [{"emar_id": f"{seed} {time}"} for time in times],
    }


@pytest.mark.parametrize("step", [0, 1, 4])
def test_changing_any_later_event_changes_no_earlier_state(read, step):
    now, states = 6 * step, []
    past = history(0, -8, now - 0.01) if step else {}
    for seed, end, death in ((1, 60, None), (2, now + 14, now + 13)):
        future = history(seed, now, 60)
        table = read(
            icustays=[{"outtime": end}],
            admissions=[{"deathtime": death}],
            diagnoses_icd=[{"icd_code": "5849"}] * (seed - 1),
            **{name: past.get(name, []) + rows for name, rows in future.items()},
        ).table
        states.append(table[table.attrs["roles"]["state"]])
    assert_frame_equal(states[0][: step + 1], states[1][: step + 1], check_exact=True)
    assert not states[0].iloc[step + 2].equals(states[1].iloc[step + 2])


def test_parquet_and_any_row_order_give_the_same_table(tmp_path):
    rows = history(0, -8, 30)
    plain = read_mimic(mimic_tables.write(tmp_path / "csv", **rows))
    backwards = {name: own[::-1] for name, own in rows.items()}
    other = read_mimic(mimic_tables.write(tmp_path / "it's [2.2]", ".parquet", **backwards))
    assert_frame_equal(plain.table, other.table, check_exact=True)


def test_what_is_missing_or_damaged_is_named(tmp_path):
    folder = mimic_tables.write(tmp_path, labevents=[lab(1, 4)])
    (folder / "icu/chartevents.csv.gz").unlink()
    with pytest.warns(nq.DataWarning, match="no vital signs"):
        assert "heart_rate" not in read_mimic(folder).table
    labs = folder / "hosp/labevents.csv.gz"
    text = gzip.decompress(labs.read_bytes())
    for damaged, message in (
        (gzip.compress(text.replace(b"valuenum", b"value")), "labevents.csv.gz has no column 'valuenum'"),
        (gzip.compress(text.replace(b",4,", b",four,")), "labevents.csv.gz.*four"),
        (b"<html>Forbidden</html>", "Cannot read .*labevents"),
        (gzip.compress(text * 50)[:-30], "Cannot read .*labevents"),
    ):
        labs.write_bytes(damaged)
        with pytest.raises(nq.DataError, match=message):
            read_mimic(folder, chart=mimic_tables.write(tmp_path / "other") / "icu/chartevents.csv.gz")
    labs.unlink()
    with pytest.raises(nq.DataError, match="lacks 'hosp/labevents'"):
        read_mimic(folder)
    with pytest.raises(nq.DataError, match="own stay_id"):
        read_mimic(mimic_tables.write(tmp_path, icustays=[{}, {}]))


def test_the_items_can_be_replaced(read, tmp_path):
    text, path = CliRunner().invoke(main, "mimic --show-items").stdout, tmp_path / "items.toml"
    path.write_text(
        text.replace('renal = "chronic_kidney_disease"', 'renal = "acute_kidney_failure"'), "utf-8-sig"
    )
    table = read({"items": path}, diagnoses_icd=[{"icd_code": "5849"}]).table
    assert set(table["group"]) == {"renal"}
    assert "chronic_kidney_disease" in table.attrs["roles"]["state"]
    for old, new, message in (
        ("from_inputs", "from_input", "unknown field `from_input`"),
        ("sarcoidosis =", "reward =", "second column 'reward'"),
        ("'furosemide", "'(furosemide", "not a regular expression"),
        ("\npotassium =", "\nk =", "needs an entry 'potassium'"),
    ):
        path.write_text(text.replace(old, new), "utf-8")
        with pytest.raises(nq.DataError, match=message):
            read({"items": path})


def test_the_demo_has_its_known_counts(mimic_demo):
    cohort = read_mimic(mimic_demo, chart=mimic_demo / "derived/chartevents.csv.gz", hindsight=True)
    table, stays = cohort.table, cohort.table.drop_duplicates("stay_id")
    assert (len(stays), (stays["group"] == "renal").sum(), stays["oral_recorded"].sum()) == (140, 33, 55)
    assert (counts(cohort, "steps")["before exclusions"], table["died"].sum()) == (2126, 12)
    assert stays[list(_items.read_items(None).diagnoses)].sum().tolist() == [37, 37, 32, 33, 49, 2, 0, 1, 1]
    iv, oral = table["given_iv_meq"], table["given_oral_meq"]
    assert (iv.between(0, 20, "right").sum(), (iv > 20).sum(), ((iv > 0) & (oral > 0)).sum()) == (148, 94, 2)
    assert ((iv == 0) & (oral > 0)).sum() == 33 + 1  # One is oral by its order alone.
    assert len({*table.attrs["roles"]["state"], "chronic_kidney_disease"} - {"days_in_icu"}) == 61
    assert (
        counts(cohort, "dextrose")["left out: the diluent of a drug"] > 5 * counts(cohort, "dextrose")["used"]
    )
    train, test = (table.loc[part.index, "subject_id"] for part in cohort.transitions().split())
    assert not set(train) & set(test)


@pytest.mark.filterwarnings("ignore::nested_q.EvaluationWarning", "ignore::nested_q.DataWarning")
def test_the_commands_take_the_demos_table_as_it_is(mimic_demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quickly = "table.parquet --approximator linear --gamma 0.5 --draws 8 --q-range -24 0"
    for command in (
        ["mimic", str(mimic_demo), "--death", "0", "--out", "table.parquet"],
        f"fit {quickly} --out model.nq",
        f"compare {quickly} --folds 2 --jobs 1 --no-policy-value",
        "evaluate model.nq table.parquet --horizon 2 --estimators pdwis",
    ):
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert "renal" in result.stdout
    assert pd.read_parquet("table.parquet")["reward"].min() > -12
