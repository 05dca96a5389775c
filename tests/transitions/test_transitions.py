import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import trial, trial_table

import nested_q as nq

NAN = np.nan
FIELDS = ("states", "actions", "rewards", "next_states", "terminals", "groups", "episodes", "subjects")


@pytest.fixture
def small():
    return pd.DataFrame(
        {
            "patient": ["a", "a", "a", "b", "c", "c", "d"],
            "week": [1, 2, 3, 1, 5, 6, 1],
            "kidney": ["typical"] * 4 + ["renal"] * 3,
            "level": [1.0, 2, 3, 4, 5, 6, 7],
            "site": ["n", "s", "n", "n", "s", "s", "w"],
            "dose": [0, 10, 0, 10, 0, 10, 0],
            "outcome": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7],
            "left": [False, False, True, True, False, False, False],
        },
        index=range(100, 107),
    )


def test_rows_are_linked_and_only_terminal_ends_value(small):
    data = trial(small)
    assert_array_equal(data.next_states[:, 0], [2, 3, NAN, NAN, 6, NAN, NAN])
    assert_array_equal(data.next_states[:, 1], [1, 0, NAN, NAN, 1, NAN, NAN])
    assert_array_equal(data.usable, [True, True, True, True, True, False, False])
    assert_array_equal(data.rewards, small["outcome"])
    assert (data.action_labels, data.group_labels) == ((0, 10), ("typical", "renal"))
    assert data.summary().to_dict("list") == {
        "episodes": [2, 2],
        "terminal": [2, 0],
        "truncated": [0, 2],
        "rows_used": [4, 1],
        "rows_left_out": [0, 2],
        "imputed": [0, 0],
    }


@given(st.integers(0, 1000))
def test_row_order_does_not_matter(seed):
    frame = trial_table(12, seed)
    ordered, shuffled = trial(frame), trial(frame.sample(frac=1, random_state=seed))
    for name in (*FIELDS, "index"):
        assert_array_equal(getattr(shuffled, name), getattr(ordered, name))


def test_the_table_is_not_changed(small):
    small.loc[101, "level"] = NAN
    before = small.copy()
    trial(small, impute="median")
    pd.testing.assert_frame_equal(small, before)


def test_explicit_next_states_keep_truncated_rows(small):
    small["level2"] = [11, 12, NAN, np.inf, 15, 16, NAN]
    small["site2"] = ["n", "n", None, "gone", "s", "east", None]
    data = trial(small, next_state=["level2", "site2"])
    assert_array_equal(data.next_states[:, 0], [11, 12, NAN, NAN, 15, 16, NAN])
    assert data.schema.columns[1].levels == ("east", "n", "s", "w")
    small.loc[105, "site2"] = None
    with pytest.raises(nq.DataError, match="'site2', row 105"):
        trial(small, next_state=["level2", "site2"])


@pytest.mark.parametrize(
    ("column", "row", "value", "cause"),
    [
        *((name, 101, None, "missing") for name in ("level", "site", "dose", "outcome", "kidney", "left")),
        ("patient", 101, None, "missing"),
        ("week", 101, None, "missing"),
        ("level", 104, np.inf, "infinite"),
        ("outcome", 106, -np.inf, "infinite"),
        ("dose", 106, np.inf, "infinite"),
        ("level", 102, "high", "'high' is not a number"),
        ("outcome", 102, "good", "'good' is not a number"),
        ("week", 102, 2, "repeated"),
        ("week", 102, "third", "not a number"),
        ("kidney", 102, "renal", "changes to 'renal' within an episode"),
        ("left", 100, True, "terminal but its episode goes on"),
        ("left", 103, "maybe", "neither true nor false"),
    ],
)
def test_bad_values_name_column_and_row(small, column, row, value, cause):
    small[column] = small[column].astype(object)
    small.loc[row, column] = value
    with pytest.raises(nq.DataError, match=f"'{column}', row {row}.*{cause}"):
        trial(small)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": ["levle"]}, "no column 'levle'. Did you mean 'level'"),
        ({"reward": "gain"}, "no column 'gain'"),
        ({"background": "healthy"}, "'kidney'.*'healthy'.*'renal', 'typical'"),
        ({"group": None}, "no groups are given"),
        ({"state": []}, "no columns"),
        ({"state": ["level", "level"]}, "twice"),
        ({"state": ["level", "outcome"]}, "both the reward and a state"),
        ({"next_state": ["level"]}, "one for each"),
        ({"categorical": ["dose"]}, "not in the state"),
        ({"time": "site"}, "'site', row 100.*not a time"),
        ({"subject": "site"}, "'site', row 101.*changes"),
    ],
)
def test_bad_options_are_named(small, changes, message):
    with pytest.raises(nq.DataError, match=message):
        trial(small, **changes)


def test_empty_tables_repeated_columns_and_continuous_actions_are_refused(small):
    with pytest.raises(nq.DataError, match="no rows"):
        trial(small[:0])
    with pytest.raises(nq.DataError, match="2 columns are named 'level'"):
        trial(pd.concat([small, small["level"]], axis=1))
    with pytest.raises(nq.DataError, match="Bin it"):
        trial(trial_table().assign(dose=lambda frame: frame["level"]))


def test_imputation_is_explicit_and_counted(small):
    small.loc[101, ["level", "site"]] = None
    data = trial(small, impute="median")
    assert_array_equal(data.states[1], [3, 0])
    assert data.summary()["imputed"].tolist() == [2, 0]


@pytest.mark.parametrize(
    "convert",
    [
        lambda weeks: pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * weeks, unit="D"),
        lambda weeks: (pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * weeks, unit="D")).astype(str),
        lambda weeks: (weeks + 8).astype(str),
        lambda weeks: pd.Categorical.from_codes(weeks, list("zyxwvut"), ordered=True),
    ],
)
def test_kinds_of_time_give_the_same_order(small, convert):
    other = small.assign(week=convert(small["week"]))[::-1]
    assert_array_equal(trial(other).next_states, trial(small).next_states)


def test_a_gap_in_regular_times_is_flagged():
    frame = trial_table()
    gap = frame.index[frame["week"] == 3][0]
    with pytest.warns(nq.DataWarning, match=f"skips ahead at row {gap} "):
        trial(frame.drop(gap - 1))


def test_kinds_of_state_column(small):
    small = small.assign(
        flag=small["level"] > 3, code=small["dose"] + 1, nullable=small["week"].astype("Int64")
    )
    data = trial(small, state=["week", "flag", "code", "nullable"], categorical="code")
    assert [column.levels for column in data.schema.columns] == [None, (False, True), (1, 11), None]


def test_arrays_need_no_continuity():
    data = nq.Transitions.from_arrays(
        states=[[0, "a"], [5, "b"], [9, "a"]],
        actions=[1, -1, 1],
        rewards=[1, 2, 3],
        next_states=[[7, "b"], [8, "b"], [NAN, None]],
        terminals=[0, 0, 1],
        groups=[2, 2, 1],
        episodes=[0, 0, 1],
        background=2,
    )
    assert_array_equal(data.next_states, [[7, 1], [8, 1], [NAN, NAN]])
    assert (data.action_labels, data.group_labels) == ((-1, 1), (2, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, 2]}, r"rewards has shape \(2,\)"),
        ({"next_states": np.zeros((3, 2))}, "must match"),
        ({"states": np.zeros((3, 1, 1))}, "rows, columns"),
        ({"rewards": [1, NAN, 2]}, "'rewards', row 1"),
        ({"next_states": [0, np.inf, 2]}, r"next_states\[x0\]', row 1"),
        ({"next_states": [0, 1, NAN]}, r"next_states\[x0\]', row 2"),
    ],
)
def test_bad_arrays_are_named(changes, message):
    arrays = {"states": [0, 1, 2], "actions": [0, 1, 0], "rewards": [1, 2, 3], "next_states": [1, 2, 3]}
    with pytest.raises(nq.DataError, match=message):
        nq.Transitions.from_arrays(**(arrays | changes))


@given(st.integers(0, 1000), st.integers(2, 5))
def test_splits_keep_subjects_whole_within_groups(seed, n_folds):
    frame = trial_table(48)
    data = trial(frame.assign(person=frame["patient"].str[1:].astype(int) // 2), subject="person")
    folds = list(data.folds(n_folds, seed=seed))
    for train, test in [*folds, data.split(0.3, seed=seed)]:
        assert not set(train.subjects) & set(test.subjects)
        assert len(train) + len(test) == len(data)
        assert set(train.groups) == set(test.groups) == {0, 1}
    assert sorted(np.concatenate([test.index for _, test in folds])) == sorted(data.index)


def test_a_split_takes_its_share_of_each_group(small):
    assert trial().split(0.2)[1].summary()["episodes"].tolist() == [6, 2]
    with pytest.raises(nq.DataError, match="'renal' has 2 independent"):
        trial(small).folds(3)


@pytest.mark.parametrize("column", ["dose", "site", "kidney"])
@pytest.mark.parametrize("respell", [str.upper, " {} ".format, "{}\u00a0".format, "{}\0".format])
def test_spellings_of_a_label_merge_with_a_notice_unless_they_are_categorical(column, respell):
    frame, clean = trial_table(), trial()
    frame.loc[0, column] = respell(frame.loc[0, column])
    with pytest.warns(nq.DataWarning, match=f"{column!r} spells a label in several ways"):
        merged = trial(frame)
    assert merged.schema == clean.schema
    assert (merged.states == clean.states).all() & (merged.actions == clean.actions).all()
    if column != "kidney":
        assert trial(frame.astype({column: "category"})).schema != clean.schema


def test_ids_that_look_alike_stay_apart_with_a_notice():
    frame = trial_table().replace({"patient": {"p2": "P1"}})
    with pytest.warns(nq.DataWarning, match="'p1', 'P1'"):
        assert trial(frame).starts.sum() == 40


@pytest.mark.parametrize(
    "write", ["{:.1f} mg".format, "${:.1f}".format, lambda x: f"{x:.1f}".replace(".", ",")]
)
def test_numbers_written_as_text_do_not_silently_become_categories(write):
    frame = trial_table().assign(level=lambda table: table["level"].map(write))
    with pytest.raises(nq.DataError, match=r"'level', row 0.*number written as text"):
        trial(frame)
    assert len(trial(frame, categorical="level").schema.columns[0].levels) == frame["level"].nunique()
