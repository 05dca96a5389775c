from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import support
from click.testing import CliRunner
from factor_examples import Ridge, clinics, crossed
from numpy.testing import assert_allclose
from support import QUICK, STATES, tabular, trial, trial_table, value_iteration

import nested_q as nq
from benchmarks import different_rules as study
from nested_q.approximators import HierarchicalLinear
from nested_q.cli._rules import different_rules as command
from nested_q.comparison import _rules
from nested_q.transitions._transitions import take

EVERY_STATE = np.arange(STATES)


def exact(data, **settings):
    """Least squares with next to no noise, which solves a table's empirical process."""
    return nq.NFQI(Ridge(1e-3), **{"gamma": support.GAMMA, "draws": 64, "tol": 1e-4} | settings).fit(data)


def true_loss(data, group, allowed=True, background_allowed=True):
    """By dynamic programming. Each row is an episode, so the first states are uniform."""
    policy = np.where(allowed & background_allowed, value_iteration(data, [0], background_allowed), -np.inf)
    only = np.eye(2, dtype=bool)[policy.argmax(1)]
    best, followed = (
        np.where(mask, value_iteration(data, [group], mask), -np.inf).max(1) for mask in (allowed, only)
    )
    return (best - followed).mean()


@pytest.fixture(scope="module")
def table():
    return tabular(3, (20, 20, 20))


@pytest.fixture(scope="module")
def solved(table):
    return exact(table)


@pytest.mark.parametrize(("scheme", "gamma"), [("joint", 0.8), ("separate", 0.8), ("background-first", 0)])
def test_loss_and_contrasts_match_dynamic_programming(table, scheme, gamma, monkeypatch):
    monkeypatch.setattr(support, "GAMMA", gamma)
    result = nq.different_rules(exact(table, scheme=scheme), table)
    truth = [true_loss(table, group) for group in (1, 2)]
    assert_allclose(result.table["loss"], truth, rtol=0.04)
    assert ((result.table["lower"] <= truth) & (truth <= result.table["upper"])).all()
    # With a future, group 2 has the background's best actions, though its contrasts are its own.
    assert result.table["verdict"].tolist() == ["different rules", "one rule" if gamma else "different rules"]
    assert result.table["contrasts_differ"].all()
    own, background = (value_iteration(table, [group]) for group in (2, 0))
    rows, actions, baselines = np.array(result.contrasts[2].index.tolist()).T
    difference = (own - background)[table.states[table.index.get_indexer(rows), 0].astype(int)]
    expected = np.diff(np.take_along_axis(difference, np.c_[baselines, actions], 1))[:, 0]
    assert_allclose(result.contrasts[2].mean, expected, atol=0.01)
    assert result.table.loc[2, "disagreement"] == np.mean(own.argmax(1) != background.argmax(1))


def test_forbidden_actions_bind_both_policies(table):
    action, allowed = value_iteration(table, [0]).argmax(1)[2], np.ones((STATES, 2), bool)
    allowed[2, action] = False
    group = table.schema.grouping.names[0]
    model = exact(table, forbid=[(action, ("x0", "==", 2), (group, "==", 1))])
    result = nq.different_rules(model, table)
    assert abs(true_loss(table, 1, allowed) - true_loss(table, 1)) > 0.05
    assert_allclose(result.table["loss"], [true_loss(table, 1, allowed), true_loss(table, 2)], rtol=0.04)
    assert "Where group 1 may not take" in repr(result)
    rows = result.contrasts[1].index.get_level_values("row")
    assert set(table.states[table.index.get_indexer(rows), 0]) == {0, 1, 3}
    with pytest.raises(nq.DataError, match="No one rule can serve group 1"):
        nq.different_rules(exact(table, forbid=[(0, (group, "==", 1)), (1, (group, "==", 0))]), table)


def corridor(moves=(0, 1), costs=((2.0, 1.0), (1.0, 2.0)), ends=(True, True)):
    """Three states in a row. An action moves on by `moves` of them, at a (group, action) cost."""
    group, state, action = np.indices((2, 3, 2, 10)).reshape(4, -1)[:3]
    following = state + np.take(moves, action)
    return nq.Transitions.from_arrays(
        states=state,
        actions=action,
        rewards=-np.array(costs)[group, action],
        next_states=following.clip(max=2),
        terminals=(following > 2) & np.take(ends, action),
        groups=group,
        background=0,
        categorical="x0",
    )


def test_undiscounted_loss_counts_every_step_left():
    data = corridor(moves=(1, 1))
    model = exact(data, gamma=1)
    assert nq.different_rules(model, data).loss.mean == pytest.approx([(3 + 2 + 1) / 3], rel=0.03)
    with pytest.warns(nq.EvaluationWarning, match="episodes of group 1 do not end.* at most 6 steps"):
        stuck = nq.different_rules(model, corridor(moves=(1, 0)))
    assert stuck.loss.mean == pytest.approx([6], rel=0.01)
    with pytest.raises(nq.DataError, match="No row of group 1 is terminal"):
        nq.different_rules(model, corridor(ends=(False, False)))
    with pytest.warns(nq.EvaluationWarning, match="an action that group 1 never took"):
        nq.different_rules(model, take(data, data.actions == 0))


def test_a_difference_in_level_is_no_reason_for_another_rule():
    data = corridor(moves=(1, 1), costs=((2.0, 1.0), (7.0, 6.0)))
    model = exact(data)
    assert (model.group_difference([0, 1, 2]).interval()[1] < -4).all()
    line = nq.different_rules(model, data).table.loc[1]
    assert (line["verdict"], line["upper"], line["contrasts_differ"]) == ("one rule", 0, False)


def test_a_margin_turns_the_verdict(table, solved):
    loss = nq.different_rules(solved, table).table.loc[1, "loss"]
    lines = [nq.different_rules(solved, table, margin=share * loss).table.loc[1] for share in (0.5, 1, 2)]
    assert [line["verdict"] for line in lines] == ["different rules", "undecided", "one rule"]
    assert [line["prob_loss"] for line in lines] == pytest.approx([1, 0.5, 0], abs=0.15)


def test_a_large_group_is_thinned_and_says_so(table, solved, monkeypatch):
    whole = nq.different_rules(solved, table)
    monkeypatch.setattr(_rules, "_MOST_ROWS", 160)
    result = nq.different_rules(solved, table)
    assert result.table["episodes"].tolist() == [160, 160]
    assert "a sample of about 160 rows" in repr(result)
    assert result.table.loc[1, "lower"] < true_loss(table, 1) < result.table.loc[1, "upper"]
    assert result.loss.sd[0] > whole.loss.sd[0]


def opposed(patients=60):
    """The renal group gains by "high" where the others lose."""
    frame = trial_table(patients)
    return frame.assign(outcome=frame.outcome + 3 * (frame.kidney == "renal") * (frame.dose == "high"))


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
@pytest.mark.parametrize("name", QUICK)
def test_every_class_finds_a_plain_difference(name):
    data = trial(opposed())
    result = nq.different_rules(nq.NFQI(QUICK[name], gamma=0.3, draws=32).fit(data), data)
    assert result.table.loc["renal", ["verdict", "contrasts_differ"]].tolist() == ["different rules", True]


def test_a_loaded_model_the_command_and_another_table_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = opposed().replace({"renal": "<b>renal"})
    data = trial(frame)
    model = nq.NFQI(HierarchicalLinear(), gamma=0.5).fit(data)
    result = nq.different_rules(model, data)
    model.save("model.nq")
    alone = trial(frame[frame.kidney != "typical"], background=None, state=["site", "level"])
    pd.testing.assert_frame_equal(nq.different_rules(nq.load("model.nq"), alone).table, result.table)
    assert "<b>" not in result._repr_html_()
    assert "&lt;b&gt;renal" in result._repr_html_()
    exported = result.to_arviz().posterior
    assert_allclose(exported["loss"].sel(group="<b>renal")[0], result.loss.draws[:, 0])
    assert_allclose(exported["contrast_difference"][0], result.contrasts["<b>renal"].draws)

    frame.to_csv("table.csv", index=False)
    ran = CliRunner().invoke(
        command,
        "table.csv --episode patient --time week --state level,site --action dose --reward outcome --group "
        "kidney --background typical --terminal left --approximator linear --gamma 0.5 --out rules.csv",
        catch_exceptions=False,
    )
    assert "different rules" in ran.stdout
    pd.testing.assert_frame_equal(pd.read_csv("rules.csv", index_col="group"), result.table, atol=1e-3)
    with pytest.raises(nq.DataError, match="knows no action 'most'"):
        nq.different_rules(model, trial(frame.replace({"high": "most"})))


@pytest.mark.parametrize(
    ("roles", "groups"),
    [
        ({}, [("typical", "A"), ("typical", "B"), ("typical", "C"), ("renal", "A"), ("renal", "B")]),
        ({"group": "kidney", "background": None}, ["renal", "typical"]),
    ],
)
def test_a_typical_level_stands_in_for_a_missing_background(roles, groups):
    frame = clinics()
    frame["outcome"] += 3 * (frame.kidney == "renal") * (frame.dose == "high")
    data = crossed(frame, **roles)
    model = nq.NFQI(HierarchicalLinear(), gamma=0).fit(data)
    result = nq.different_rules(model, data)
    assert result.table.index.tolist() == groups
    assert "typical" in result.table.attrs["value"]
    assert result.to_arviz().posterior["loss"].shape == (1, 128, len(groups))
    for group, contrasts in result.contrasts.items():
        row, action, baseline = contrasts.index[0]
        expected = model.group_difference(frame.loc[[row]], group).contrast(action, baseline)
        assert_allclose(contrasts.draws[:, :1], expected.draws, atol=1e-8)
    if not roles:
        assert result.table["verdict"].eq("different rules").tolist() == [False] * 3 + [True] * 2


def test_questions_without_an_answer_are_refused(table, solved):
    for settings, message in (
        ({"scheme": "pooled"}, "forces one rule"),
        ({"scheme": "transfer"}, "forces one rule"),
        ({"pessimism": 1}, "pessimism=0"),
    ):
        with pytest.raises(ValueError, match=message):
            nq.different_rules(exact(table, gamma=0, **settings), table)
    for arguments in ({"margin": -1}, {"margin": np.nan}, {"level": 90}):
        with pytest.raises(ValueError, match=f"{next(iter(arguments))} must"):
            nq.different_rules(solved, table, **arguments)
    with pytest.raises(nq.DataError, match="no foreground group"):
        nq.different_rules(solved, take(table, table.groups == 0))
    open_ended = replace(table, next_states=np.nan * table.states, terminals=table.groups < 0)
    with pytest.raises(nq.DataError, match="terminal or has a next state"):
        nq.different_rules(solved, open_ended)
    with pytest.warns(nq.FitWarning):
        unfinished = exact(table, max_iter=2)
    with pytest.warns(nq.EvaluationWarning, match="has not converged"):
        nq.different_rules(unfinished, table)


def test_the_study_finds_no_loss_where_all_actions_tie():
    found = study.trial("all tied", "linear", 0)
    assert found["truth"] == found["lower"] == 0 < found["upper"]
