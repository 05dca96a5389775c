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
from nested_q._rules.leaves import condition
from nested_q._rules.search import best_tree
from nested_q._tables.state import StateColumn
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import _ward_demo

COLUMNS = [StateColumn(name) for name in "xyz"]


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
        for path, action in best_tree(COLUMNS, states, values, 2)
    )
    every = np.ones(160, bool)
    assert best(every, 2) - found <= 0.031 * (values.max(1).sum() - best(every, 0))


def test_a_tree_follows_the_value_at_stake_and_not_the_labels():
    states = np.random.default_rng(0).random((1000, 3))
    gains = np.where(states[:, 0] > 0.9, 50.0, np.where(states[:, 1] > 0.5, 0.1, -1))
    (first, wait), (_, treat) = best_tree(COLUMNS, states, np.c_[0 * gains, gains], 1)
    assert (first[0].column, wait, treat) == (0, 0, 1)


def test_the_grades_on_either_side_of_the_normal_one_read_as_below_and_above_it():
    states = np.array(list(itertools.product([0.0, 1.0, 2.0], [0.0, 1.0]))).repeat(20, 0)
    tree = best_tree(COLUMNS[:2], states, np.eye(4)[[0, 0, 2, 3, 1, 1]].repeat(20, 0), 2)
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
