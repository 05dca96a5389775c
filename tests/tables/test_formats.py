"""Files of the statistics packages, and what the commands write."""

import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata
from click.testing import CliRunner

import nested_q as nq
from nested_q._tables.reading import Format, read_table
from nested_q._tables.writing import write_table
from nested_q.cli import main

CODED = pd.DataFrame({"x": [1.5, np.nan, -2.0], "a": [2.0, 1, 2], "r": [0.0, 1, 1], "s": ["u", "", "v"]})
LABELS = {"a": {1: "low", 2: "high"}, "r": {0: "relapse", 1: "well"}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("ending", ["dta", "sav"])
def test_value_labels_are_kept_where_a_label_is_wanted(ending, tmp_path):
    labels = LABELS | {"x": {-2: "refused"}}
    getattr(pyreadstat, f"write_{ending}")(CODED, f"t.{ending}", variable_value_labels=labels)
    with pytest.warns(nq.DataWarning, match="'x' has value labels for only some.*refused"):
        frame = read_table(tmp_path / f"t.{ending}", CODED, Format(), measured=["r"])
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
