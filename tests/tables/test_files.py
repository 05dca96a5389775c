"""Tables as people save them give the clean file's result."""

import csv
import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from support import trial, trial_table

import nested_q as nq
from nested_q._tables.reading import Format, read_table
from nested_q._tables.writing import write_table
from nested_q.cli import _inputs, main

pytestmark = pytest.mark.filterwarnings("ignore::nested_q.DataWarning")
ROLES = dict.fromkeys(["next_state", "subject", "categorical", "missing", "date_format"]) | {
    "episode": "patient",
    "time": "week",
    "state": ["age", "male", "dose_mg", "urine"],
    "action": "dose_change",
    "reward": "clean_next_week",
    "group": "medication",
    "background": "buprenorphine",
    "terminal": "left_care",
    "impute": "median",
}


@pytest.fixture(scope="module", params=["invented", "opioid"])
def clean(request):
    if request.param == "opioid":
        frame = pd.read_csv(request.getfixturevalue("opioid_csv"))
        frame = frame[frame["patient"].isin(frame["patient"].unique()[:30])].copy()
    else:
        rows = trial_table(30)
        frame = pd.DataFrame(
            {
                "patient": rows["patient"].str[1:].astype(int),
                "week": rows["week"],
                "medication": rows["kidney"].map({"typical": "buprenorphine", "renal": "methadone"}),
                "age": (40 + rows["level"]).round(1),
                "male": np.where(rows["site"] == "north", "Yes", "No"),
                "dose_mg": (1000 + 90 * rows["level"]).round(2),
                "urine": rows["site"],
                "dose_change": rows["dose"],
                "clean_next_week": (rows["outcome"] > 0).astype(int),
                "left_care": rows["left"],
            }
        )
    frame.loc[3, "age"] = np.nan
    return frame


def dated(frame, form):
    return frame.assign(
        week=(pd.Timestamp("2023-12-04") + pd.to_timedelta(7 * frame["week"], "D")).dt.strftime(form)
    )


def untidy(frame):
    frame = frame.copy()
    for name in ("medication", "urine", "dose_change"):
        frame.loc[::5, name] = " " + frame[name].str.upper() + " "
    return frame.rename(columns=lambda name: f" {name.replace('_', ' ').title()} ")


def flagged(frame):
    def spelled(flags):
        return [
            (("FALSE", "TRUE"), ("no", "yes"), ("0", "1"))[row % 3][int(flag)]
            for row, flag in enumerate(flags)
        ]

    names = ("left_care", "clean_next_week")
    return frame.assign(
        male=spelled(frame["male"] == "Yes"), **{name: spelled(frame[name]) for name in names}
    )


def text(frame, **options):
    return frame.to_csv(**{"index": False} | options)


TEXTS = {
    "semicolons and decimal commas": lambda f: text(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: text(f, decimal=","),
    "thousands": lambda f: text(f, float_format="{:,.2f}".format),
    "tabs": lambda f: text(f, sep="\t"),
    "a byte-order mark and CRLF": lambda f: "\ufeff" + text(f, lineterminator="\r\n"),
    "a title": lambda f: 'Weekly doses, by patient\n"Two\nlines",,,\n\n' + text(f),
    "Excel's hint": lambda f: "sep=;\n" + text(f, sep=";"),
    "empty rows": lambda f: "\n" + text(f).replace("\n", "\n\n,,,\n", 9) + ",,\n\n",
    "case and spaces": lambda f: text(untidy(f)),
    "spaces after commas": lambda f: text(f).replace(",", ", "),
    "flags": lambda f: text(flagged(f)),
    "ISO dates": lambda f: text(dated(f, "%Y-%m-%d")),
    "day first": lambda f: text(dated(f, "%d.%m.%Y")),
    "month first": lambda f: text(dated(f, "%m/%d/%y %H:%M")),
    "month names": lambda f: text(dated(f, "%d-%b-%Y")),
    "write.csv": lambda f: text(f, index=True, na_rep="NA", quoting=csv.QUOTE_NONNUMERIC),
    "write.table": lambda f: text(f, index=True, index_label=False, sep="\t"),
    "write.table's spaces": lambda f: text(
        f, index=True, index_label=False, sep=" ", na_rep="NA", quoting=csv.QUOTE_NONNUMERIC
    ),
    "SAS": lambda f: text(dated(f, "%d%b%Y:08:30:00"), na_rep="."),
    "SQL": lambda f: text(f, na_rep="NULL", sep=";", decimal=","),
    "trailing separators": lambda f: text(f).replace("\n", ",\n").replace(",\n", "\n", 1),
    "other order": lambda f: text(f.iloc[::-1, ::-1]),
}


def read(path, **form):
    options = ROLES | form
    return _inputs.transitions(_inputs.read_decisions(path, options), **options)


def assert_same(found, clean):
    expected = nq.Transitions.from_frame(clean, **{name: one for name, one in ROLES.items() if one})
    assert (found.action_labels, found.group_labels) == (expected.action_labels, expected.group_labels)
    for name in ("states", "next_states", "actions", "rewards", "terminals", "groups", "episodes"):
        assert_array_equal(getattr(found, name), getattr(expected, name), name)


@pytest.mark.parametrize("variant", TEXTS)
def test_text_files(clean, variant, tmp_path):
    (path := tmp_path / "table.csv").write_bytes(TEXTS[variant](clean).encode())
    assert_same(read(path), clean)


def test_other_formats(clean, tmp_path):
    clean.set_index(["patient", "week"]).to_parquet(tmp_path / "table.parquet")
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(text(clean).encode()))
    with pd.ExcelWriter(tmp_path / "table.xlsx") as book:
        pd.DataFrame({"Notes": ["patient", "week"]}).to_excel(book, sheet_name="About")
        with_dates = clean.assign(week=pd.to_datetime(dated(clean, "%F")["week"]))
        untidy(with_dates).to_excel(book, sheet_name="Data", startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "Weekly doses"
    for path in tmp_path.iterdir():
        assert_same(read(path), clean)


@pytest.mark.parametrize(
    ("content", "message", "option", "expected"),
    [
        (b"t;x\n1;1,500\n2;2,250\n", "--decimal", {"decimal": ","}, [1.5, 2.25]),
        (b't,x\n1,"1,500"\n2,"2,250"\n', "--decimal", {"decimal": "."}, [1500, 2250]),
        (b"t,x\n02/01/2024,1\n01/02/2024,2\n", "--date-format", {"date_format": "%m/%d/%Y"}, [2, 1]),
        ("t,x,é\n1,1,\n2,2,\n".encode("cp1252"), "--encoding", {"encoding": "cp1252"}, [1, 2]),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_option(content, message, option, expected, tmp_path):
    (path := tmp_path / "table.csv").write_bytes(content)

    def states(date_format=None, **form):
        frame = read_table(path, ["t", "x"], Format(**form)).assign(e=0, a=0, r=0)
        return nq.Transitions.from_frame(
            frame, episode="e", time="t", state="x", action="a", reward="r", date_format=date_format
        ).states

    with pytest.raises(nq.DataError, match=message):
        states()
    assert states(**option).ravel().tolist() == expected


def test_a_stray_word_and_rival_sheets_are_refused(clean, tmp_path):
    strayed = clean.astype({"dose_mg": object})
    strayed.loc[7, "dose_mg"] = "unknown"
    (path := tmp_path / "table.csv").write_text(text(strayed, sep=";").replace(".", ","))
    with pytest.raises(nq.DataError, match="'dose_mg', row 7: 'unknown' is not a number"):
        read(path)
    with pd.ExcelWriter(path := tmp_path / "table.xlsx") as book:
        clean[:9].to_excel(book, sheet_name="Old")
        clean.to_excel(book, sheet_name="New")
    with pytest.raises(nq.DataError, match="--sheet"):
        read(path)
    assert_same(read(path, sheet="New"), clean)


@pytest.mark.parametrize("word", ["inf", "-Infinity"])
def test_an_infinite_number_does_not_make_categories(clean, word, tmp_path):
    strayed = clean.astype({"age": object})
    strayed.loc[7, "age"] = word
    (path := tmp_path / "table.csv").write_text(text(strayed))
    with pytest.raises(nq.DataError, match="'age', row 7: the value is infinite"):
        read(path)


def test_a_label_with_stray_punctuation_gets_a_notice(clean):
    strayed = clean.copy()
    strayed.loc[7, "dose_change"] += "."
    with pytest.warns(nq.DataWarning, match="look alike"):
        data = nq.Transitions.from_frame(strayed, **{name: one for name, one in ROLES.items() if one})
    assert len(data.action_labels) == clean["dose_change"].nunique() + 1


@pytest.mark.parametrize(
    "name",
    [
        f"table.{end}"
        for end in [
            "xlsx",
            "parquet",
            "csv.gz",
            "xls",
            "feather",
            "dta",
            "sav",
            "xpt",
            "sas7bdat",
            "rds",
            "zip",
            "csv.xz",
            "csv.bz2",
            "dta.gz",
        ]
    ],
)
def test_a_damaged_file_gets_one_line(name, tmp_path):
    (tmp_path / name).write_bytes(b"\x1f\x8b\x08 not what its name says")
    result = CliRunner().invoke(
        main, ["fit", str(tmp_path / name), "--out", str(tmp_path / "m")], catch_exceptions=False
    )
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert name in result.stderr


def test_labels_stay_text_in_every_format(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "<b>", "$x$"], "q": [-1.5, 0, 2]})
    for name in ("q.xlsx", "q.tsv", "q.parquet", "q.csv.gz"):
        write_table(tmp_path / name, [table[:1], table[1:]])
    cells = openpyxl.load_workbook(tmp_path / "q.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(v, "s") for v in ["=name", *table["=name"]]]
    assert pd.read_csv(tmp_path / "q.tsv", sep="\t")["'=name"].tolist() == ["'=1+1", "<b>", "$x$"]
    assert pd.read_csv(tmp_path / "q.csv.gz")["q"].tolist() == [-1.5, 0, 2]
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "q.parquet"), table)


def test_a_model_knows_its_labels_in_other_spellings():
    frame = trial_table().assign(smoker=lambda rows: np.where(rows["level"] > 0, "Yes", "No"))
    model = nq.NFQI(nq.approximators.HierarchicalLinear(), gamma=0, draws=4).fit(
        trial(frame, state=["site", "smoker"])
    )
    other = frame.assign(
        site=frame["site"].str.upper(), smoker=frame["level"] > 0, kidney=frame["kidney"] + " "
    )
    assert_array_equal(model.posterior(other).draws, model.posterior(frame).draws)


WIDE = pd.DataFrame(
    {"age": [30, 40], "a1": ["drug", "talk"], "o1": ["poor", "good"], "a2": ["switch", None], "y": [5.0, 7.0]}
)


def test_a_wide_trial_becomes_one_row_for_each_decision(tmp_path, monkeypatch):
    long = nq.wide_to_long(WIDE, action=["a1", "a2"], reward="y", state={"response": [None, "o1"]})
    assert long.to_numpy().tolist() == [
        [0, 1, "drug", 0, False, "(not yet)", 30],
        [0, 2, "switch", 5, True, "poor", 30],
        [1, 1, "talk", 7, True, "(not yet)", 40],
    ]
    monkeypatch.chdir(tmp_path)
    WIDE.to_csv("wide.csv", sep=";", decimal=",", index=False)
    CliRunner().invoke(
        main, "wide-to-long wide.csv --action a1,a2 --reward y --state response ,o1 --out long.csv"
    )
    pd.testing.assert_frame_equal(pd.read_csv("long.csv"), long, check_dtype=False)
    both = nq.wide_to_long(
        WIDE.assign(y1=[1, 2], y=[5, None]), action=["a1", "a2"], reward=["y1", "y"], blank="end"
    )
    assert both["reward"].tolist() == [1, 5, 2]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (WIDE.assign(a1=[None, "talk"]), {}, "'a1', row 0: the action is missing"),
        (WIDE, {"state": {"response": ["o1"]}}, "each of the 2 stages"),
        (WIDE.assign(stage=3), {}, "two columns 'stage'"),
    ],
)
def test_a_wide_table_that_would_lose_something_is_refused(frame, options, message):
    with pytest.raises(nq.DataError, match=message):
        nq.wide_to_long(frame, action=["a1", "a2"], reward="y", **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_datasets(tmp_path, monkeypatch):
    import minari
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    observed = np.arange(6.0).reshape(3, 2)
    box, datasets = spaces.Box(0, 9, (2,), np.float64), {}
    for group, ends in (("typical", True), ("renal", False)):
        flags = {"terminations": [False, ends], "truncations": [False, not ends]}
        episode = EpisodeBuffer(observations={"level": observed}, actions=[1, 0], rewards=[0.5, 2.0], **flags)
        options = {"observation_space": spaces.Dict(level=box), "action_space": spaces.Discrete(2)}
        datasets[group] = minari.create_dataset_from_buffers(f"{group}-v0", [episode], **options)
    data = nq.Transitions.from_minari(datasets | {"renal": "renal-v0"}, background="typical")
    assert (data.group_labels, data.terminals.tolist()) == (("typical", "renal"), [False, True, False, False])
    assert_allclose(
        np.c_[data.states, data.next_states, data.actions][2:], [[0, 1, 2, 3, 1], [2, 3, 4, 5, 0]]
    )
