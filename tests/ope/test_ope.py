import warnings

import numpy as np
import ope_examples as ex
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from support import QUICK, trial, trial_table

import nested_q as nq
from nested_q._studies import ope as study
from nested_q._tables.schema import Scaler
from nested_q.approximators import HierarchicalLinear
from nested_q.envs import NestedDosing, collect, score
from nested_q.ope import Policy, _behavior, evaluate
from nested_q.ope._log import within
from nested_q.ope._policies import query_log
from nested_q.transitions._episodes import steps_of
from nested_q.transitions._transitions import take

allow_poor_overlap = pytest.mark.filterwarnings("ignore::nested_q.OverlapWarning")

POLICY, BEHAVIOR = ex.lookup(ex.POLICY), ex.lookup(ex.BEHAVIOR)
WEIGHTED = ["is", "pdis", "wis", "pdwis"]
LINEAR = {"approximator": HierarchicalLinear(), "draws": 32}


def evenly(states, groups):
    return np.full((len(states), 3), 1 / 3)


def always(action):
    return lambda states, groups: np.eye(2)[np.full(len(states), action)]


@pytest.fixture(scope="module")
def data():
    return ex.sample(1500)


@pytest.fixture(scope="module")
def model():
    return nq.NFQI(HierarchicalLinear(), gamma=0.5, draws=32).fit(trial(trial_table(80, seed=1)))


@allow_poor_overlap
def test_three_episodes():
    table = evaluate(ex.transitions(ex.THREE_EPISODES), POLICY, BEHAVIOR, estimators=WEIGHTED)
    assert list(table)[:6] == ["group", "estimator", "value", "lower", "upper", "ess"]
    assert_allclose(table["value"], [2.284952381, 2.178285714, 1.689577465, 1.674077500])
    weights = np.array([3.2, 0.4 / 0.7 * 0.4 * 2, 0.4])
    assert_allclose(table["ess"], weights.sum() ** 2 / (weights @ weights))
    assert_allclose(table["logged"], (1.8 + (-1 + 0.9 + 1.62) + 1) / 3)


@pytest.mark.parametrize("behavior", [BEHAVIOR, None], ids=["known", "estimated"])
def test_all_estimators_find_the_true_value_and_gain(data, behavior):
    table = evaluate(data, POLICY, behavior, level=0.99, **LINEAR).set_index("estimator")
    assert (len(table), set(table["behavior"])) == (11, {"known" if behavior else "estimated"})
    assert_allclose(table["value"], ex.VALUE, atol=3 * np.sqrt(10.23 / 1500))  # The variance is that of IS.
    episodes, probabilities = ex.every_episode()
    gain, rest = ex.VALUE - probabilities @ ex.weighted(episodes)[1].returns, table.drop("fqe")
    assert (rest["lower"] < ex.VALUE).all() & (rest["upper"] > ex.VALUE).all()
    assert (rest["difference_lower"] < gain).all() & (rest["difference_upper"] > gain).all()
    width = table["upper"] - table["lower"]
    assert (width[["dr", "wdr", "mrdr", "scope"]] < width["pdis"] / 2).all()


@pytest.mark.parametrize("name", QUICK)
def test_fqe_matches_dynamic_programming_with_every_class(data, name):
    (line,) = evaluate(
        data, POLICY, BEHAVIOR, estimators="fqe", approximator=QUICK[name], draws=16
    ).itertuples()
    assert line.value == pytest.approx(ex.VALUE, abs=0.1)


@pytest.mark.parametrize("horizon", [1, 2])
def test_every_estimator_targets_a_shorter_horizon(data, horizon):
    table = evaluate(data, POLICY, BEHAVIOR, horizon=horizon, **LINEAR)
    assert_allclose(table["value"], ex.START @ (ex.POLICY * ex.true_q(horizon)[0]).sum(1), atol=0.1)
    assert set(table["horizon"]) == {horizon}


def test_the_logged_policy_gets_its_mean_return_and_no_gain(data):
    table = evaluate(data, BEHAVIOR, BEHAVIOR, estimators=[*WEIGHTED, "scope"])
    assert_allclose(table["value"], np.sum(data.rewards * 0.9 ** steps_of(data)) / 1500)
    assert_allclose(table["ess"], 1500)
    assert_allclose(table[["difference_lower", "difference_upper"]], 0, atol=1e-12)


@pytest.mark.parametrize(("potential", "share"), [("linear", None), ("linear", 0.35), ("neural", 0.35)])
def test_scope_keeps_the_value_and_cuts_the_error_on_the_sparse_gridworld(potential, share):
    task = study.TASKS["sparse gridworld"]
    options = {"estimators": ["pdis", "scope"], "potential": potential, "potential_share": share}
    plain, scope = study.estimates(task, study.logged(task, 600, seed=0), 0, **options).itertuples()
    assert scope.value == pytest.approx(0.219714188, abs=0.008)
    assert scope.upper - scope.lower < (plain.upper - plain.lower) / 3


@allow_poor_overlap
def test_no_model_has_seen_the_episode_that_it_is_used_on(monkeypatch):
    """Every fit learns a scaler, and every use applies it; here a state names its episode."""
    learn, apply, learned = Scaler.learn.__func__, Scaler.__call__, []

    def learning(cls, columns, states):
        learned.append((learn(cls, columns, states), set(states[:, 0])))
        return learned[-1][0]

    def applying(scaler, states):
        (seen,), asked = (own for known, own in learned if known is scaler), set(states[:, 0])
        if asked.isdisjoint(seen):
            used.add(id(scaler))
        else:
            assert asked <= seen
        return apply(scaler, states)

    used, rng, episodes = set(), np.random.default_rng(0), np.repeat(np.arange(40), 2)
    monkeypatch.setattr(Scaler, "learn", classmethod(learning))
    monkeypatch.setattr(Scaler, "__call__", applying)
    rows = {"actions": rng.integers(3, size=80), "rewards": rng.normal(size=80), "episodes": episodes}
    data = nq.Transitions.from_arrays(states=episodes, next_states=episodes, **rows)
    evaluate(data, evenly, estimators=["wdr", "mrdr", "scope"], **LINEAR)
    # Five folds each for MRDR and SCOPE, and two for FQE. The leak check scales all rows, as do the
    # propensities, whose folds are tested with the model of usual care.
    assert len(used) == len(learned) - 2 == 12


def test_estimated_propensities_approach_a_logging_policy_with_a_threshold():
    def logging(states, groups):
        return np.where((states < 3.8) & (groups[:, None] == "a"), [0.1, 0.2, 0.7], [0.7, 0.2, 0.1])

    log = collect({"a": NestedDosing(), "b": NestedDosing(1)}, 150, logging, max_steps=8)
    data = study.transitions(log)
    found = _behavior.estimate(query_log(evenly, within(data, 8), 8, 0.9), seed=0)
    assert np.abs(found - logging(data.states, log["group"].to_numpy())).mean() < 0.05


def test_estimated_propensities_of_many_actions_find_a_habit_that_no_line_does():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (3000, 2))
    truth = 0.4 / 8 + 0.6 * np.eye(8)[2 * (x[:, 0] * x[:, 1] > 0) + (np.abs(x[:, 0]) > 0.5)]
    actions = (rng.random((3000, 1)) > truth.cumsum(1)).sum(1)
    data = nq.Transitions.from_arrays(states=x, next_states=x, actions=actions, rewards=actions)
    found = _behavior.estimate(query_log(lambda s, g: truth, within(data, 1), 1, 0.9), seed=0)
    assert np.abs(found - truth).mean() < np.abs(truth.mean(0) - truth).mean() / 2


def test_propensities_follow_the_tables_rows_however_it_is_ordered():
    frame = trial_table(120).assign(left=lambda f: f["week"] == f.groupby("patient")["week"].transform("max"))
    frame["chance"] = np.random.default_rng(0).uniform(0.25, 0.4, len(frame))
    weights = (1 / 3 / frame["chance"]).groupby(frame["patient"]).cumprod()
    by_hand = (weights * frame["outcome"] * 0.9 ** frame["week"]).groupby(frame["kidney"]).sum() / [30, 90]
    shuffled = frame.sample(frac=1, random_state=0)
    repeated = shuffled.set_axis(shuffled["patient"].to_numpy())
    for table, given in (
        (shuffled, shuffled["chance"].to_numpy()),
        (shuffled, frame["chance"]),
        (repeated, repeated["chance"]),
        (shuffled, shuffled[["chance"]]),
    ):
        found = evaluate(trial(table), evenly, given, gamma=0.9, estimators="pdis").set_index("group")
        assert_allclose(found.loc[by_hand.index, "value"], by_hand)
        assert set(found["behavior"]) == {"logged"}
    with pytest.raises(nq.DataError, match="index does not match"):
        evaluate(trial(frame), evenly, frame["chance"][5:], estimators="pdis")


def test_a_function_gets_the_users_values_and_may_name_its_columns():
    frame, seen = trial_table(), []

    def named(states, groups):
        seen.append((states, groups))
        return pd.DataFrame({"none": 0.4, "low": 0.3, "high": 0.3}, index=range(len(states)))

    options = {"behavior": evenly, "estimators": "pdis", "horizon": 1}
    found = evaluate(trial(frame), named, **options)
    ((states, groups),), first = seen, frame.query("week == 0").sort_values("patient")
    assert (states.tolist(), groups.tolist()) == (
        first[["level", "site"]].values.tolist(),
        first["kidney"].tolist(),
    )
    ordered = evaluate(trial(frame), lambda s, g: np.tile([0.3, 0.3, 0.4], (len(s), 1)), **options)
    pd.testing.assert_frame_equal(found, ordered)


def test_truncated_episodes_set_the_horizon_or_are_filled_in(data):
    is_lost = (data.episodes % 3 == 0) & (steps_of(data) == 2)
    cut = take(data, ~is_lost)
    with pytest.warns(nq.EvaluationWarning, match="horizon of 2 steps"):
        assert set(evaluate(cut, POLICY, BEHAVIOR, estimators=WEIGHTED)["horizon"]) == {2}
    with pytest.raises(nq.DataError, match="Lower it to 2"):
        evaluate(cut, POLICY, BEHAVIOR, horizon=3)
    with pytest.raises(ValueError, match="'pdis' has no model"):
        evaluate(cut, POLICY, BEHAVIOR, estimators="pdis", extrapolate=True)
    table = evaluate(cut, POLICY, BEHAVIOR, extrapolate=True, **LINEAR)
    assert table["estimator"].tolist() == ["fqe", "dr", "wdr", "magic", "drl"]
    assert_allclose(table["value"], ex.VALUE, atol=0.15)
    assert_allclose(table["logged"], np.sum(data.rewards * 0.9 ** steps_of(data)) / 1500, atol=0.04)


def test_a_policy_that_no_episode_follows_is_undefined():
    data = ex.transitions([((0, 1, 2), (0, 1)), ((1, 2), (1,)), ((0, 0, 2), (0, 1))])
    with pytest.warns(nq.OverlapWarning) as caught:
        table = evaluate(data, always(0), BEHAVIOR, estimators=[*WEIGHTED, "mrdr", "scope"])
    assert "'is', 'pdis', 'wis', 'pdwis', 'mrdr', 'scope' in group 'all': undefined" in str(
        caught[-1].message
    )
    assert table[["value", "lower", "upper", "difference"]].isna().all(axis=None)
    assert set(table["ess"]) == {0}


def test_poor_overlap_names_a_horizon_that_is_free_of_it():
    data = study.transitions(collect({"all": NestedDosing()}, 200, max_steps=6))
    options = {
        "policy": lambda s, g: np.tile([0.9, 0.05, 0.05], (len(s), 1)),
        "behavior": evenly,
        "estimators": "pdis",
    }
    with pytest.warns(nq.OverlapWarning, match="use horizon=2,"):
        evaluate(data, **options)
    assert evaluate(data, horizon=2, **options)["ess"].item() >= 30


def test_an_action_that_was_never_logged_is_named(data):
    with (
        pytest.warns(nq.OverlapWarning, match="takes 2 where the logging policy never does"),
        pytest.warns(nq.OverlapWarning, match="cannot support drl"),
    ):
        table = evaluate(data, lambda s, g: np.tile([0.45, 0.45, 0.1], (len(s), 1)), BEHAVIOR, **LINEAR)
    assert table["value"].notna().all()


@allow_poor_overlap
def test_a_model_is_warned_of_its_own_episodes_even_after_saving(model, tmp_path):
    model.save(tmp_path / "m.nq")
    trial_table(80, seed=1)[::-1].query("site != 'west'").to_csv(tmp_path / "t.csv", index=False)
    options = {"behavior": evenly, "estimators": "wis", "horizon": 1}
    with pytest.warns(nq.EvaluationWarning, match="fitted on at least 54 of these 54"):
        evaluate(trial(pd.read_csv(tmp_path / "t.csv")), nq.load(tmp_path / "m.nq"), **options)
    assert set(evaluate(trial(), model, **options)["gamma"]) == {0.5}


@allow_poor_overlap
def test_episodes_that_repeat_by_chance_are_not_taken_for_training_episodes(data):
    model = nq.NFQI(HierarchicalLinear(), draws=8).fit(data)
    evaluate(ex.sample(1500, seed=1), model, BEHAVIOR, estimators="wis")
    with pytest.warns(nq.EvaluationWarning, match="fitted on"):
        evaluate(data, model, BEHAVIOR, estimators="wis")


def test_a_policy_gives_the_probabilities_of_its_rule(model):
    frame = trial_table()
    greedy = model.predict(frame)[:, None] == np.array(model.actions_)
    assert_allclose(Policy(model, epsilon=0.3)(frame), 0.7 * greedy + 0.1)
    assert_allclose(Policy(model, "lcb")(frame), model.posterior(frame).probabilities("lcb"))
    assert_allclose(Policy(model, "thompson")(frame), model.posterior(frame).prob_best)


@allow_poor_overlap
def test_where_the_weights_die_out_the_model_still_gives_a_value_and_an_interval():
    envs = {"typical": NestedDosing(), "renal": NestedDosing(1)}

    def rule(states, groups):
        return np.eye(3)[np.where(states[:, 0] < 3.7, 2, 0)]

    data = study.transitions(collect(envs, {"typical": 150, "renal": 50}, max_steps=12))
    table = evaluate(data, rule, evenly, estimators="fqe", level=0.99, approximator=QUICK["gp"])
    truth = score(envs, 400, rule, gamma=0.9, max_steps=12).groupby("group")["value"].mean()[table["group"]]
    assert (table["lower"] < truth.array).all() & (table["upper"] > truth.array).all()
    assert (table["difference_lower"] > 0).all()


def test_it_is_seeded_and_leaves_no_trace():
    data, before = ex.sample(200), (np.random.get_state()[1].tolist(), torch.get_rng_state())  # noqa: NPY002
    whole = evaluate(data, POLICY, potential="neural", **LINEAR)
    part = evaluate(data, POLICY, estimators=["scope", "drl"], potential="neural", **LINEAR)
    pd.testing.assert_frame_equal(whole[-2:].reset_index(drop=True), part)
    assert np.random.get_state()[1].tolist() == before[0]  # noqa: NPY002
    assert torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimators": ["ips"]}, "An estimator must be one of"),
        ({"estimators": []}, "An estimator must be one of"),
        ({"gamma": 2}, "gamma must"),
        ({"horizon": 0}, "horizon must"),
        ({"level": 90}, "level must"),
        ({"potential_share": 35}, "potential_share must"),
        ({"approximator": "gp"}, "such as GaussianProcess"),
        ({"policy": "greedy"}, "A policy is a fitted model"),
        ({"policy": lambda s, g: np.ones(len(s))}, r"gave shape \(6,\)"),
        ({"policy": lambda s, g: np.ones((len(s), 1))}, "but the actions are 0, 1"),
        ({"policy": lambda s, g: np.ones((len(s), 2))}, "row 0 .* add up to 2"),
        ({"policy": lambda s, g: np.tile([1.5, -0.5], (len(s), 1))}, "negative"),
        ({"behavior": always(0)}, "row 0 .* the propensity is 0"),
        ({"behavior": [0.5] * 5 + [50]}, "row 5: the propensity is 50"),
        ({"behavior": [0.5] * 5 + [np.nan]}, "row 5: the value is missing"),
        ({"behavior": [0.5] * 5}, "each of the 6 rows"),
    ],
)
def test_mistakes_are_named(options, message):
    sound = {"policy": POLICY, "behavior": BEHAVIOR, "estimators": "pdis"}
    with pytest.raises(ValueError, match=message):
        evaluate(ex.transitions(ex.THREE_EPISODES), **sound | options)


def test_the_opioid_table_is_evaluated_over_its_shortest_truncated_episode(opioid_csv):
    frame = pd.read_csv(opioid_csv)
    data = nq.Transitions.from_frame(
        frame,
        episode="patient",
        time="week",
        state=["dose_mg", "urine"],
        action="dose_change",
        reward="clean_next_week",
        group="medication",
        background="buprenorphine",
        terminal="left_care",
    )
    usual = frame["dose_change"].value_counts(normalize=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        table = evaluate(data, lambda s, g: pd.DataFrame(usual.to_dict(), range(len(s))), **LINEAR)
    assert "horizon of 18 steps" in str(caught[0].message)
    assert table["value"].notna().sum() == 22
