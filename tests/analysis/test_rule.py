"""Policy trees, against exhaustive search and exact values."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import trial, trial_table

import nested_q as nq
from nested_q._rules.cuts import Cut, Values
from nested_q._rules.search import Log, best_tree
from nested_q._rules.wording import condition
from nested_q._tables.state import StateColumn
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import _ward_demo
from nested_q.transitions._stages import with_stages

COLUMNS = [StateColumn(name) for name in "xyz"]


def tree_of(columns, states, values, depth, subjects=None):
    subjects = np.arange(len(states)) if subjects is None else subjects
    log = Log(states, subjects, [Values.of(own, subjects) for own in states.T])
    return best_tree(columns, states, values, depth, log)


def in_words(column, x, treats, depth=1, subjects=None):
    """The conditions for treating, and the tree."""
    tree = tree_of([column], x[:, None].astype(float), np.eye(2)[treats.astype(int)], depth, subjects)
    return [condition(path, SimpleNamespace(columns=[column])) for path, action in tree if action], tree


def one_step(frame, effect, state, **columns):
    actions = np.arange(len(frame)) % 2
    frame = frame.assign(id=range(len(frame)), t=0, done=True, a=actions, y=actions * effect)
    frame["y"] += np.random.default_rng(0).normal(0, 0.1, len(frame))
    return nq.Transitions.from_frame(
        frame, episode="id", time="t", state=state, action="a", reward="y", terminal="done", **columns
    )


def rule(**settings):
    return nq.NFQI(HierarchicalLinear(), **({"gamma": 0, "draws": 32, "rule_depth": 2} | settings))


@given(st.integers(0, 1000))
def test_a_tree_of_depth_two_is_as_good_as_any_but_for_the_price_of_its_splits(seed):
    rng = np.random.default_rng(seed)
    states = np.array(list(itertools.product([0.0, 1.0], repeat=3))).repeat(20, 0)
    values = rng.normal(size=(8, 3)).repeat(20, 0)

    def best(rows, depth):
        splits = (best(rows & (x == 0), depth - 1) + best(rows & (x == 1), depth - 1) for x in states.T)
        return max(splits) if depth else values[rows].sum(0).max()

    found = sum(
        values[np.all([np.ones(160), *(cut.holds(states) for cut in path)], axis=0), action].sum()
        for path, action in tree_of(COLUMNS, states, values, 2)
    )
    every = np.ones(160, bool)
    assert best(every, 2) - found <= 0.031 * (values.max(1).sum() - best(every, 0))


def test_a_tree_follows_the_value_at_stake_and_not_the_labels():
    states = np.random.default_rng(0).random((1000, 3))
    gains = np.where(states[:, 0] > 0.9, 50.0, np.where(states[:, 1] > 0.5, 0.1, -1))
    (first, wait), (_, treat) = tree_of(COLUMNS, states, np.c_[0 * gains, gains], 1)
    assert (first[0].column, wait, treat) == (0, 0, 1)


def test_the_grades_on_either_side_of_the_normal_one_read_as_below_and_above_it():
    states = np.array(list(itertools.product([0.0, 1.0, 2.0], [0.0, 1.0]))).repeat(20, 0)
    tree = tree_of(COLUMNS[:2], states, np.eye(4)[[0, 0, 2, 3, 1, 1]].repeat(20, 0), 2)
    words = {action: condition(path, SimpleNamespace(columns=COLUMNS)) for path, action in tree}
    assert [words[0], words[1]] == ["x < 1", "x > 1"]


def test_the_words_the_table_and_the_file_are_the_policy(tmp_path):
    table = trial_table(200).assign(level=lambda t: 140 + 10 * t["level"])
    rule(forbid=[("high", ("level", "<", 120))]).fit(trial(table)).save(tmp_path / "rule.nq")
    model = nq.load(tmp_path / "rule.nq")
    chosen, leaves = pd.Series(model.predict(table)), model.leaves()
    assert not (chosen[table["level"] < 120] == "high").any()
    assert leaves.groupby("group")["share"].sum().tolist() == pytest.approx([1, 1])
    for leaf in leaves.itertuples():
        test = re.sub(r"is (\w+(?: or \w+)*)", lambda m: f"in {m[1].split(' or ')}", leaf.condition)
        rows = table[table["kidney"] == leaf.group].query(test.replace("≤", "<="))
        assert np.mean(chosen[rows.index] != leaf.action) == pytest.approx(leaf.overruled)
        assert np.mean(rows["dose"] == leaf.action) == pytest.approx(leaf.followed)
        assert rows["patient"].nunique() / (50 if leaf.group == "renal" else 150) == pytest.approx(
            leaf.patients
        )
        effect = (rows["kidney"] == "renal") - (rows["level"] - 140) / 10
        exact = np.mean(effect * (1 * (chosen[rows.index] == "high") - (rows["dose"] == "high")))
        assert leaf.contrast == pytest.approx(exact, abs=0.1)
        assert f"If {leaf.condition}: {leaf.action}" in str(model)


def test_a_rule_keeps_the_gain_where_a_small_loss_would_recur():
    """On the ward, a rule that never stops treating loses little at each step, and discharges nobody."""
    data = _ward_demo.simulate(0)
    model = nq.NFQI(nq.FactoredModel(), gamma=0.99, support=True, draws=8, rule_depth=3).fit(data)
    assert _ward_demo.exact_gain(model, "others", 20) > 0.5  # The optimum gains 0.64.


def test_what_a_rule_cannot_do_is_refused():
    with pytest.raises(nq.DataError, match="no tree for group 'east'"):
        rule().fit(trial(state="level", group="site", background=None)).predict(
            [0.0], "east", new_groups=True
        )
    with pytest.raises(ValueError, match="rule_depth=3"):
        rule(rule_depth=None).fit(trial()).leaves()


@pytest.mark.parametrize("kind", ["float64", "float32"])
@pytest.mark.parametrize(("tenths", "cut"), [(range(48, 58), 5.1), (range(48, 58), 5.3), (range(200), 5.3)])
def test_a_cut_is_typed_and_holds_at_itself_in_any_precision(kind, tenths, cut):
    x = np.repeat(tenths, 20) / 10
    (text,), tree = in_words(COLUMNS[0], x.astype(kind), x <= cut)
    printed = float(re.fullmatch(r"x ≤ (\d\.\d)", text)[1])
    assert printed == pytest.approx(cut, abs=0.11 * (len(tenths) > 10))
    single = np.float32(printed)
    at = np.array([printed, single, np.nextafter(printed, 9), np.nextafter(single, np.float32(9))])
    assert tree[0][0][0].holds(at[:, None]).tolist() == [True, True, False, False]


def test_cuts_read_as_a_person_would_write_them():
    thirds, large = np.repeat([0, 1, 2, 3], 20) / 3, np.repeat([1, 2, 3], 20) + 1_700_000_000_000
    assert in_words(COLUMNS[0], thirds, thirds > 0.4)[0] == ["x > 0.5"]
    assert in_words(COLUMNS[0], thirds, thirds == 0)[0] == ["x = 0"]
    assert in_words(COLUMNS[0], 1 * (thirds > 0), thirds > 0)[0] == ["x = 1"]
    assert in_words(COLUMNS[0], large, large > large[0])[0] == ["x > 1700000000001"]


@pytest.mark.parametrize("digits", [0, 1, 9])
def test_no_cut_is_a_subjects_own_value_and_each_leaf_has_five_subjects(digits):
    own, subjects = np.random.default_rng(0).normal(60, 12, 40).round(digits), np.arange(40).repeat(12)
    x = own[subjects]
    _, tree = in_words(COLUMNS[0], x, (x > np.sort(own)[-3]) | (x < np.median(own)), 3, subjects)
    assert len(tree) > 1
    for path, _ in tree:
        assert np.all([cut.holds(own[:, None]) for cut in path], axis=0).sum() >= 5
        assert not any(0 < np.sum(own == cut.value) < 5 for cut in path)


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning", "ignore::nested_q.DataWarning")
def test_a_group_of_under_five_subjects_gives_no_figures_of_its_own(tmp_path):
    frame = pd.DataFrame(
        {"x": np.random.default_rng(0).normal(size=200), "g": ["small"] * 4 + ["large"] * 196}
    )
    model = rule(rule_depth=1).fit(one_step(frame, frame["x"], "x", group="g", background="large"))
    small = model.leaves().query("group == 'small'")
    assert small["pooled"].all()
    assert small["share"].tolist() == [
        frame.eval(one.replace("≤", "<=")).mean() for one in small["condition"]
    ]
    table = trial_table(60).groupby("patient").head(2)
    is_second = table.duplicated("patient")
    late = rule(horizon=2).fit(
        trial(
            table[~is_second | (is_second.cumsum() <= 3)].assign(
                left=lambda t: ~t.duplicated("patient", keep="last")
            )
        )
    )
    late.save(tmp_path / "m.nq")
    assert (
        nq.load(tmp_path / "m.nq")
        .leaves()
        .query("stage == 2")[["followed", "usual", "contrast"]]
        .isna()
        .all(axis=None)
    )
    assert "fewer than five patients" in str(late)


@pytest.mark.parametrize(
    ("ordered", "treated", "expected"),
    [(True, "DCBA", "grade is D to A"), (False, "BDG", "grade is B or D or G")],
)
def test_categories_split_into_sets_and_ordered_ones_by_their_order(ordered, treated, expected, tmp_path):
    frame = pd.DataFrame(
        {"grade": pd.Categorical.from_codes(np.arange(8).repeat(30), list("HGFEDCBA"), ordered)}
    )
    treats = frame["grade"].isin(list(treated))
    rule(rule_depth=1).fit(one_step(frame, treats - 0.5, "grade")).save(tmp_path / "m.nq")
    model = nq.load(tmp_path / "m.nq")
    assert model.leaves().query("action == 1")["condition"].tolist() == [expected]
    assert model.predict(frame).tolist() == treats.tolist()


@pytest.mark.parametrize("levels", [4, 20])
def test_a_first_split_finds_the_categories_in_which_another_column_matters_alike(levels):
    states = np.array(list(itertools.product(range(levels), [0.0, 1.0]))).repeat(10, 0)
    best = ((states[:, 0] % 4 < 2) == states[:, 1]).astype(int)
    tree = tree_of([StateColumn("site", tuple(range(levels))), COLUMNS[0]], states, np.eye(2)[best], 2)
    for path, action in tree:
        assert (best[np.all([cut.holds(states) for cut in path], axis=0)] == action).all()


def test_derived_columns_and_the_stage_are_worded_in_the_tables_terms():
    frame = pd.DataFrame({"id": np.arange(6).repeat(3), "week": [0, 4, 12] * 6, "k": [4, np.nan, 5] * 6})
    frame = frame.assign(dose=["low", "high"] * 9, offer="low|high", r=0.0)
    roles = {"episode": "id", "time": "week", "state": "k", "action": "dose", "reward": "r"}
    data = nq.Transitions.from_frame(
        frame, **roles, impute="carry", available="offer", lags={"k": [2, "max"], "dose": 1}
    )
    schema = with_stages(data).schema
    for name, comparison, value, expected in [
        ("k_missing", "in", (1,), "k is missing"),
        ("available_high", "==", 1.0, "dose high is available"),
        ("available_low", "not in", (1,), "dose low is not available"),
        ("k_lag2", ">", 4.5, "k 2 visits earlier > 4.5"),
        ("k_max", "<=", 4.0, "the maximum of k over earlier visits ≤ 4"),
        ("dose_lag1", "in", (1, 2), "dose at the previous visit is not high"),
        ("dose_lag1", "in", (2,), "this is the first visit"),
        ("steps_before", "not in", (0,), "this is not the first visit"),
        ("steps_before", "in", (0, 1), "the number of earlier visits is 0 or 1"),
        ("(stage)", "<=", 1.0, "week = 0"),
        ("(stage)", "<=", 2.0, "week ≤ 4"),
        ("(stage)", "!=", 2.0, "week ≠ 4"),
        ("(stage)", ">", 2.0, "week > 4"),
    ]:
        assert condition((Cut(schema.names.index(name), comparison, value),), schema) == expected


@pytest.mark.filterwarnings("ignore::nested_q.DataWarning")
@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (np.tile([0, 7, 14, 21], 20), "day > 14"),
        (np.tile(np.float32([0, 0.1, 0.2, 0.3]), 20), "day > 0.2"),
        (
            pd.Categorical.from_codes([0, 1, 2, 3] * 20, ["entry", "day 3", "week 1", "exit"], True),
            "day > week 1",
        ),
        (np.tile([0, 7, 14, 21], 20) + np.arange(80) % 3, "the visit number > 3"),
        (np.tile([0, 7, 14, 21], 20) + np.arange(20).repeat(4) * 10, "the visit number > 3"),
        (np.tile(pd.date_range("2020-01-01", periods=4), 20), "the visit number > 3"),
    ],
)
def test_the_stage_is_worded_by_a_time_only_where_that_is_every_patients(times, expected):
    frame = pd.DataFrame({"id": np.arange(20).repeat(4), "day": times, "x": 0.0, "a": 0, "r": 0.0})
    data = nq.Transitions.from_frame(frame, episode="id", time="day", state="x", action="a", reward="r")
    assert condition((Cut(1, ">", 3.0),), with_stages(data).schema) == expected
