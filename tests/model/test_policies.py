"""Rules that act on uncertainty, pessimism in the backup, and forbidden actions."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from support import ACTIONS, GAMMA, STATES, posterior, tabular, trial, trial_table, value_iteration

import nested_q as nq
from nested_q._fqi.backups import Maximum
from nested_q.approximators import HierarchicalLinear
from nested_q.posterior._draws import RULES


@pytest.fixture(scope="module")
def normal():
    """b leads a by 1 with probability Φ(1), and c by 3 with probability Φ(3)."""
    return posterior(np.random.default_rng(0).normal([0, 1, -2], math.sqrt(0.5), (20_000, 1, 3)))


def test_keep_switches_at_the_closed_form_probability(normal):
    for level, expected in ((norm.cdf(1) - 0.02, "b"), (norm.cdf(1) + 0.02, "a")):
        assert normal.recommend("keep", usual="a", level=level).item() == expected
    assert normal.recommend("keep", usual="c").item() == "b"
    assert normal.restrict([False, True, True]).recommend("keep", usual="a", level=0.999).item() == "b"


def test_lcb_departs_from_usual_care_at_the_closed_form_probability(normal):
    """Against an even mixture of a and c, b gains 2 with a variance of 0.75. A shared level cancels."""
    level = np.random.default_rng(1).normal(0, 100, (20_000, 1, 1))
    q, sure = (
        replace(normal, draws=normal.draws + level, usual_care=np.array([[0.5, 0, 0.5]])),
        norm.cdf(2 / 0.75**0.5),
    )
    assert (q.recommend("lcb", level=sure - 0.005).item(), q.defers(sure - 0.005).item()) == ("b", False)
    assert q.defers(sure + 0.005).item()
    assert q.probabilities("lcb", level=sure + 0.005).tolist() == [[0.5, 0, 0.5]]
    assert q.restrict([True, True, False]).recommend("lcb", level=sure + 0.005).item() == "a"


def test_lcb_leaves_a_useless_treatment_to_usual_care():
    """It helps where x is above 0, and does nothing below. Usual care gives it to a fifth."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(3000), "t": 0, "x": rng.choice([-1, 1], 3000), "end": True})
    frame["a"] = 1 * (rng.random(3000) < 0.2)
    frame["y"] = rng.normal(frame.a * (frame.x > 0))
    frame.loc[frame.x < 0, "y"] -= frame[frame.x < 0].groupby("a")["y"].transform("mean")
    roles = {"episode": "id", "time": "t", "state": "x", "action": "a", "reward": "y", "terminal": "end"}
    model = nq.NFQI(HierarchicalLinear()).fit(nq.Transitions.from_frame(frame, **roles))
    advice = model.predict(frame, rule="lcb", marks=True).groupby(frame.x)[["action", "deferred"]].mean()
    assert_allclose(advice.astype(float), [[0.2, 1], [1, 0]], atol=0.04)


def test_keep_prefers_a_sure_gain_to_a_larger_doubtful_one():
    q = posterior([[[0, 1, 9]], [[0, 1, -1]]])
    assert (q.recommend().item(), q.recommend("keep", usual="a").item()) == ("c", "b")


def test_plausible_actions_at_the_closed_form_probability(normal):
    assert normal.plausible(norm.cdf(1) - 0.02).tolist() == [[False, True, False]]
    assert normal.plausible(norm.cdf(1) + 0.02).tolist() == [[True, True, False]]
    assert posterior(np.zeros((4, 1, 3))).plausible().all()


@given(seed=st.integers(0, 999), level=st.floats(0.05, 0.95), rule=st.sampled_from(RULES))
def test_every_rule_stays_within_the_allowed_actions(seed, level, rule):
    rng = np.random.default_rng(seed)
    allowed = rng.permuted(np.c_[np.full(8, True), rng.random((8, 2)) < 0.5], axis=1)
    q = posterior(rng.normal(size=(30, 8, 3)) + rng.normal(size=(8, 3))).restrict(allowed)
    q = replace(q, usual_care=rng.dirichlet(np.ones(3), 8))
    usual = rng.choice(q.actions, 8) if rule == "keep" else None
    assert allowed[q.recommend(rule, level=level, usual=usual, seed=0)[:, None] == q.actions].all()
    assert q.plausible(level)[q.recommend()[:, None] == q.actions].all()
    assert (q.plausible(level) <= q.plausible(0.99)).all()
    assert (q.plausible(0.99) <= allowed).all()


def test_a_mask_given_as_a_frame_is_matched_by_label(normal):
    assert normal.restrict(pd.DataFrame({"c": [True], "b": [False], "a": [False]})).recommend().item() == "c"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda q: q.recommend("keep"), "needs the usual action"),
        (lambda q: q.recommend("lcb"), "no model of usual care"),
        (lambda q: q.recommend("mean", usual="a"), "no other rule"),
        (lambda q: q.recommend("keep", usual="z"), "'z' is unknown"),
        (lambda q: q.recommend("keep", usual=["a", "b"]), "1 states but 2 usual"),
        (lambda q: q.recommend("keep", usual="a", level=90), "level must lie"),
        (lambda q: q.recommend("best"), "rule must be one of"),
        (lambda q: q.restrict([0, 1]), "booleans shaped"),
        (lambda q: q.restrict([False] * 3).recommend(), "No action is left at row 0"),
    ],
)
def test_mistakes(normal, use, message):
    with pytest.raises(ValueError, match=message):
        use(normal)


def test_each_states_usual_action_survives_chunking():
    model, frame = nq.NFQI(HierarchicalLinear(), gamma=0.5).fit(trial()), pd.concat([trial_table()] * 30)
    assert len(frame) > 4096
    expected = model.posterior(frame).recommend("keep", usual=frame["dose"])
    assert_array_equal(model.predict(frame, rule="keep", usual=frame["dose"]), expected)
    assert 0.5 < np.mean(expected == frame["dose"]) < 1


def test_pessimism_by_hand():
    q = torch.tensor([[[0.0, 1.0, 9.0]], [[4.0, 1.0, 9.0]]])
    assert Maximum("max", 1)(q, torch.tensor([[True, True, False]])).tolist() == [
        [1],
        [2],
    ]


def test_pessimism_steers_away_from_a_state_with_little_data():
    """Both first actions are well known. One leads to a sure 1; the other to 1.2, seen eight times."""
    first = np.tile(["sure", "risky"], 200)
    states = np.r_[["start"] * 400, ["sure"] * 200, ["risky"] * 8]
    data = nq.Transitions.from_arrays(
        states=states,
        actions=np.r_[first, np.tile(["sure", "risky"], 104)],
        rewards=np.r_[np.zeros(400), np.ones(200), 1.2 + np.repeat([-2, 2], 4)],
        next_states=np.r_[first, states[400:]],
        terminals=states != "start",
    )
    model = nq.NFQI(HierarchicalLinear(), gamma=1, backup="max")
    assert model.fit(data).predict(["start"]).item() == "risky"
    assert model.set_params(pessimism=2).fit(data).predict(["start"]).item() == "sure"
    assert "pessimistic (2 sd)" in model.posterior(["start"]).interval().description


@pytest.mark.parametrize("scheme", ["joint", "separate", "two-stage"])
def test_forbidden_actions_match_value_iteration_without_them(scheme, tmp_path):
    data, allowed = tabular(2, (150, 50)), np.ones((STATES, ACTIONS), dtype=bool)
    best = value_iteration(data, [1]).argmax(1).tolist()
    allowed[[1, 2], best[1:3]] = False
    rules = [(best[state], ("x0", "==", state), ("groups", "!=", 0)) for state in (1, 2)]
    nq.NFQI(HierarchicalLinear(), gamma=GAMMA, scheme=scheme, forbid=rules).fit(data).save(tmp_path / "m.nq")
    model, expected = nq.load(tmp_path / "m.nq"), value_iteration(data, [1], allowed)
    assert np.abs(expected - value_iteration(data, [1])).max() > 0.2
    assert_allclose(model.posterior(np.arange(STATES), 1).mean, expected, atol=0.03)
    assert_array_equal(model.predict(np.arange(STATES), 1), np.where(allowed, expected, -np.inf).argmax(1))
    assert model.posterior(np.arange(STATES), 0).allowed.all()


def test_rules_on_numbers_and_rules_without_conditions():
    model = nq.NFQI(HierarchicalLinear(), gamma=0.5, forbid=[("high", ("level", "<=", -1)), ("none",)])
    states = pd.DataFrame({"level": [-2, -1, -0.9], "site": "west"})
    assert model.fit(trial()).predict(states, "renal").tolist() == ["low", "low", "high"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (("high", ("level", ">", 1)), "must list rules"),
        (lambda states: True, "must list rules"),
        ([("high", "level", ">", 1)], "A condition of forbid is"),
        ([("huge", ("level", ">", 1))], "'huge', which is not an action"),
        ([("high", ("age", ">", 1))], "'age', which is not a state column"),
        ([("high", ("level", "=>", 1))], "'=>', which is not a comparison"),
        ([("high", ("level", ">", "1"))], "Give a number"),
        ([("high", ("site", ">", "west"))], "for the categories of 'site'"),
        ([("high", ("site", "==", "east"))], "not a label of 'site'"),
        ([("high",), ("low",), ("none", ("level", ">", 2))], r"No action is left at row \d+"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rules(rules, message):
    with pytest.raises(ValueError, match=message):
        nq.NFQI(HierarchicalLinear(), forbid=rules).fit(trial())
