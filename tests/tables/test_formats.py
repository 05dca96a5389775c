"""Files of the statistics packages, and what the commands write."""

import warnings
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
import rdata
from click.testing import CliRunner
from pyarrow import feather, parquet
from support import ROOT

import nested_q as nq
from nested_q._tables.reading import Format, read_table
from nested_q._tables.value_labels import off_scale
from nested_q._tables.writing import write_table
from nested_q.cli import main

CODED = pd.DataFrame({"x": [1.5, np.nan, -2.0], "a": [2.0, 1, 2], "r": [0.0, 1, 1], "s": ["u", "", "v"]})
LABELS = {"a": {1: "low", 2: "high"}, "r": {0: "relapse", 1: "well"}}
R = ROOT / "tests/fixtures/r"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("ending", ["dta", "sav"])
def test_value_labels_are_kept_where_a_label_is_wanted(ending, tmp_path):
    labels = LABELS | {"x": {-2: "floor"}}
    getattr(pyreadstat, f"write_{ending}")(CODED, f"t.{ending}", variable_value_labels=labels)
    with pytest.raises(nq.DataError, match=r"'x' is used as a number.*-2 = floor"):
        read_table(tmp_path / f"t.{ending}", CODED, Format(), measured=["r"])
    frame = read_table(tmp_path / f"t.{ending}", CODED, Format(), measured=["r"], codes=["x"])
    assert frame["a"].tolist() == ["high", "low", "high"]
    assert frame["a"].cat.categories.tolist() == ["low", "high"]
    assert (frame["r"].tolist(), frame["s"].isna().tolist()) == ([0, 1, 1], [False, True, False])
    pd.testing.assert_series_equal(frame["x"], CODED["x"])


def test_sas_transport_files_and_r_data_frames(tmp_path):
    pyreadstat.write_xport(CODED.rename(columns=str.upper), "t.xpt")
    factor = pd.Categorical.from_codes([0, 1, 0], pd.Index(["high", "low"], dtype=object))
    rdata.write_rds("t.rds", CODED[["x"]].assign(a=factor))
    for name, actions in (("t.xpt", [2, 1, 2]), ("t.rds", ["high", "low", "high"])):
        frame = read_table(tmp_path / name, CODED, Format())
        assert frame["a"].tolist() == actions
        pd.testing.assert_series_equal(frame["x"], CODED["x"])
    rdata.write_rds("t.rds", [1, 2])
    with pytest.raises(nq.DataError, match="not hold a data frame"):
        read_table(tmp_path / "t.rds", CODED, Format())


@pytest.mark.parametrize(
    ("ending", "read"),
    [
        ("dta", pd.read_stata),
        ("feather", pd.read_feather),
        *((ending, pd.read_csv) for ending in ("zip", "csv.zip", "csv.bz2", "csv.xz")),
    ],
)
def test_the_format_that_is_named_is_written(ending, read, tmp_path):
    table = pd.DataFrame({"action": ["é", "b", "c"], "q": [-1.5, 0, 2]})
    write_table(path := tmp_path / f"q.{ending}", [table[:1], table[1:]])
    for found in (read(path), read_table(path, table, Format())):
        assert found.to_dict("list") == table.to_dict("list")


@pytest.mark.parametrize("ending", ["json", "xls", "sav", "rds", "parquet.gz"])
def test_other_formats_are_refused_before_the_work(ending, tmp_path):
    (tmp_path / "t.csv").touch()
    result = CliRunner().invoke(main, f"compare t.csv --out q.{ending}")
    assert (result.exit_code, "is not written" in result.stderr) == (1, True)


def test_stata_takes_infinity_and_time_zones(tmp_path):
    table = pd.DataFrame({"n": [np.inf, 2], "t": pd.Timestamp("2024-07-01 08:30", tz="America/New_York")})
    with pytest.warns(nq.DataWarning, match="missing in 'n'"):
        write_table(tmp_path / "t.dta", [table])
    found = pd.read_stata("t.dta")
    assert (cells(found["n"]), found["t"][0]) == ([None, 2], pd.Timestamp("2024-07-01 08:30"))


def test_an_archive_must_hold_one_table(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", "x\n1\n")
        archive.writestr("__MACOSX/._t.csv", "")
    assert read_table(path, ["x"], Format())["x"].tolist() == [1]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("other.csv", "x\n2\n")
    with pytest.raises(nq.DataError, match="holds 2 files"):
        read_table(path, ["x"], Format())


@pytest.mark.parametrize("ending", ["csv", "xlsx", "parquet", "feather", "dta"])
def test_a_long_table_reads_back(ending, tmp_path):
    (tmp_path / "wide.csv").write_text("excess;code;a1;a2;y\n-3,6;007;+10mg;-10mg;1\n.;7;-10mg;;-2,5\n")
    CliRunner().invoke(main, f"wide-to-long wide.csv --action a1,a2 --reward y --out long.{ending}")
    expected = {
        "excess": [-3.6, -3.6, 0],
        "code": ["007", "007", "7"],
        "action": ["+10mg", "-10mg", "-10mg"],
        "reward": [0, 1, -2.5],
    }
    long = read_table(tmp_path / f"long.{ending}", expected, Format())
    assert long[list(expected)].fillna({"excess": 0}).to_dict("list") == expected


def test_value_labels_that_haven_left_in_an_r_data_frame(tmp_path):
    def r_vector(values, attributes):
        classes = {rdata.parser.RObject: lambda made, _: made}
        converter = rdata.conversion.ConverterFromPythonToR(constructor_dict=classes)
        made = converter.convert_to_r_object(np.array(values))
        attributes = converter.convert_to_r_attributes(attributes)
        return replace(made, attributes=attributes, info=replace(made.info, attributes=True, object=True))

    data = rdata.conversion.convert_python_to_r_data(CODED[["a"]])
    labels = r_vector([1.0, 2.0], {"names": np.array(["low", "high"])})
    data.object.value[0] = r_vector(CODED["a"], {"labels": labels, "class": "haven_labelled"})
    rdata.unparser.unparse_file(tmp_path / "t.rds", data)
    assert read_table(tmp_path / "t.rds", ["a"], Format())["a"].tolist() == ["high", "low", "high"]


def cells(column):
    return [None if pd.isna(value) else value for value in column]


def test_the_columns_of_a_tibble_that_r_wrote():
    day, eastern = pd.Timestamp, {"tz": "America/New_York"}
    expected = {
        "id": [1, 2, 3],
        "big": [2**53 + 1, -5, None],
        "coded": [5.5, None, 7.5],
        "ranged": [None, "yes", "no"],
        "sex": ["Male", "Female", None],
        "tagged": ["no", None, "yes"],
        "health": ["poor", "Refused", None],
        "flag": [True, None, False],
        "text": ["é", None, None],
        "windows": ["é", "b", "c"],
        "level": ["b", None, "a"],
        "grade": ["low", "high", None],
        "day": [day("2024-01-01"), None, day("9999-12-31")],
        "iday": [day("2024-01-01"), None, day("1960-01-02")],
        "moment": [day("2024-07-01 08:30", **eastern), None, day("2024-01-01", **eastern)],
        "stay": [1, 2.5, None],
        "scaled": [-1, 0, 1],
    }
    frame = read_table(R / "tibble.rds", expected, Format())
    assert {name: cells(frame[name]) for name in expected} == expected
    assert (frame["grade"].max(), frame["level"].cat.ordered) == ("high", False)
    for name, hours in (("stay", [168, 420, None]), ("clock", [8, 25, None])):
        times = read_table(R / "tibble.rds", [name], Format(), time=name)[name]
        assert cells(times / pd.Timedelta(hours=1)) == hours
    assert read_table(R / "tibble.rds", ["unmarked"], Format("cp1252"))["unmarked"][2] == "é"


@pytest.mark.parametrize(
    ("file", "column", "sheet", "message"),
    [
        ("tibble.rds", "matrix", None, "'matrix': it is a matrix"),
        ("tibble.rds", "nested", None, "'nested': it is no plain vector"),
        ("tibble.rds", "unmarked", None, "--encoding"),
        ("several.RData", "x", None, "'visits', 'pilot', 'sites'. Name one with --sheet"),
        ("several.RData", "x", "main", "no data frame 'main'"),
    ],
)
def test_what_an_r_file_leaves_open_is_refused(file, column, sheet, message):
    with pytest.raises(nq.DataError, match=message):
        read_table(R / file, [column], Format(sheet=sheet))


@pytest.mark.filterwarnings("error")
def test_a_workspace_gives_its_only_data_frame_or_the_named_one():
    assert read_table(R / "one.rda", ["x"], Format())["x"].tolist() == [0.5, 1.5]
    assert read_table(R / "several.RData", ["x"], Format(sheet="pilot"))["x"].tolist() == [7, 8]


@pytest.mark.parametrize(("ending", "writer"), [("dta", "dta"), ("sav", "sav"), ("xpt", "xport")])
def test_an_encoding_is_used_and_an_unused_column_stops_nothing(ending, writer, tmp_path):
    path, dates = tmp_path / f"t.{ending}", {"dta": "%td", "sav": "DATE11", "xpt": "DATE9."}
    frame = pd.DataFrame({"day": [1e12, 3], "note": ["caf#s", "b"], "x": [1.5, 2]})
    getattr(pyreadstat, f"write_{writer}")(frame, str(path), variable_format={"day": dates[ending]})
    path.write_bytes(path.read_bytes().replace(b"caf#", b"caf\xe9"))
    assert read_table(path, ["x"], Format())["x"].tolist() == [1.5, 2]
    assert read_table(path, ["note"], Format("latin-1"))["note"].tolist() == ["cafés", "b"]
    for column, message in (("note", "--encoding"), ("day", "Cannot read")):
        with pytest.raises(nq.DataError, match=message):
            read_table(path, [column], Format())


def test_an_unused_arrow_column_stops_nothing(tmp_path):
    table = pa.table({"day": pa.array([10**8], pa.date32()), "x": [1.5]})
    for name, write in (("t.parquet", parquet.write_table), ("t.feather", feather.write_feather)):
        write(table, name)
        assert read_table(tmp_path / name, ["x"], Format())["x"].tolist() == [1.5]


def scale(*codes):
    return {code: f"level {code}" for code in codes}


@pytest.mark.parametrize(
    ("unlabelled", "labels", "doubtful"),
    [
        ([], scale(0, 1), []),
        ([], {0: "Accepted", 1: "Refused"}, []),
        ([], {0: "No response", 1: "Partial", 2: "Complete"}, []),
        ([], {-1: "Declined", 0: "Same", 1: "Improved"}, []),
        ([], scale(*range(11)), []),
        ([], scale(-2, -1, 0, 1, 2), []),
        ([], scale(0, 25, 50, 75, 100), []),
        ([2, 3, 4], scale(1, 5), []),
        ([1, 2, 3, 4], scale(0, 10), []),
        (range(18, 88), {90: "90 or older"}, []),
        (range(1, 30), {0: "none"}, []),
        (range(-5, 6, 2), {0: "no change"}, []),
        ([], scale(1, 2, 3, 4, 5, 8), [8]),
        ([], scale(1, 2, 7, 8, 9), [7, 8, 9]),
        ([], scale(1, 9), [9]),
        ([], scale(*range(1, 10)), [9]),
        ([], scale(-1, 0, 1, 2, 3), [-1]),
        ([], scale(-2, -1, 1, 2, 3), [-2, -1]),
        ([-2, -1, 1, 2], scale(-3, 0, 3), []),
        ([], scale(0, 10, 20, 98, 99), [98, 99]),
        ([], scale(1, 2, 3, 4, 5) | {6: "Don't know"}, [6]),
        ([], scale(1, 2, 3) | {0: "Weiß nicht"}, [0]),
        (range(18, 97), scale(99), [99]),
        (range(100, 150), scale(99), [99]),
        (range(30), scale(-1), [-1]),
        (range(90, 180), scale(0), [0]),
        ([1, 2, 3], scale(0, 10, 888), [888]),
    ],
)
def test_codes_that_are_no_amount_are_known_in_any_language(unlabelled, labels, doubtful):
    assert off_scale(pd.Series([*unlabelled, *labels]), labels) == doubtful


@pytest.mark.parametrize("missing", ["y=odmowa", "y=9", "Odmowa"])
def test_a_labelled_refusal_is_never_an_outcome(missing):
    # Each episode earns 2, and then its last outcome is withheld, so every Q that counts no 9 is 2.
    frame = pd.DataFrame({"id": np.arange(120) // 2, "t": [0, 1] * 60, "a": np.arange(120) // 2 % 2})
    frame = frame.assign(y=2 + 7 * frame["t"], k=np.r_[999, np.linspace(3, 5, 119)])
    labels = {"y": scale(1, 2, 3) | {9: "Odmowa"}, "k": {999: "Brak"}}
    pyreadstat.write_dta(frame, "t.dta", variable_value_labels=labels)
    fit = "fit t.dta --episode id --time t --state k --action a --reward y --approximator linear --gamma 0"
    fit += " --draws 8 --impute median --out m.nq"
    assert "9 = Odmowa" in CliRunner().invoke(main, f"{fit} --missing k=Brak").stderr
    assert "999 = Brak" in CliRunner().invoke(main, f"{fit} --missing {missing}").stderr
    with warnings.catch_warnings(action="ignore"):
        CliRunner().invoke(main, f"{fit} --missing k=Brak --missing {missing}", catch_exceptions=False)
    frame.to_csv("t.csv")
    for table in ("t.dta", "t.csv"):
        CliRunner().invoke(main, f"predict m.nq {table} --out {table}.csv")
        assert pd.read_csv(f"{table}.csv")["mean"].to_numpy() == pytest.approx(2, abs=0.01)
    assert set(nq.model._estimator.fitted(nq.load("m.nq")).schema.columns[0].missing) >= {"999", "Brak"}


def test_a_long_table_holds_no_refusal_as_a_number():
    wide = pd.DataFrame({"age": [30, 40, 999], "a1": [0, 1, 1], "y": [1, 9, 2]})
    labels = {"age": {999: "Refused"}, "y": scale(1, 2) | {9: "Refused"}}
    pyreadstat.write_sav(wide, "t.sav", variable_value_labels=labels)
    command = "wide-to-long t.sav --action a1 --reward y --blank dropout --out t.csv"
    assert "9 = Refused" in CliRunner().invoke(main, command).stderr
    for option, rewards in (("--missing y=Refused", [1, None, 2]), ("--real y", [1, 9, 2])):
        CliRunner().invoke(main, f"{command} {option}")
        long = pd.read_csv("t.csv")
        assert (cells(long["reward"]), long["age"].tolist()) == (rewards, ["30", "40", "Refused"])
