"""Verdicts, and the checks of their assumptions."""

import math

import numpy as np
import ope_examples as ex
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from support import trial, trial_table

import nested_q as nq
from benchmarks import opioid
from benchmarks.problems import Dosing, HiddenEffect
from benchmarks.verdicts import confounded_ward
from nested_q.approximators import HierarchicalLinear, RandomForest
from nested_q.ope import Policy, assess, check_markov
from nested_q.transitions._fingerprints import shared_episodes
from nested_q.transitions._transitions import splitter, take

POLICY, BEHAVIOR, WORSE = (ex.lookup(own) for own in (ex.POLICY, ex.BEHAVIOR, np.array([[0.5, 0.5], [1, 0]])))
MODEL = nq.NFQI(HierarchicalLinear(), gamma=0.5, draws=16)


@pytest.fixture(scope="module")
def data():
    return ex.sample(1500)


def line_of(result):
    (line,) = result.verdict.itertuples()
    return line


def test_a_better_a_worse_and_an_equal_policy(data):
    better, worse, equal = (line_of(assess(data, policy)) for policy in (POLICY, WORSE, BEHAVIOR))
    assert [better.verdict, worse.verdict, equal.verdict] == ["better", "worse", "cannot tell"]
    assert better.value == pytest.approx(ex.VALUE, abs=0.05)
    assert "episodes of this group would settle it" in equal.reason
    assert equal.episodes_needed > 1500


def test_the_difference_of_two_policies_is_paired(data):
    own, other = (line_of(assess(data, policy)) for policy in (POLICY, WORSE))
    paired, same = (line_of(assess(data, POLICY, against=policy)) for policy in (WORSE, POLICY))
    assert (paired.gain, paired.baseline) == pytest.approx((own.gain - other.gain, other.value))
    assert (same.verdict, same.gain, same.episodes_needed) == ("cannot tell", 0, math.inf)


def test_it_agrees_with_evaluate(data):
    line, table = (
        line_of(assess(data, POLICY, behavior=BEHAVIOR)),
        nq.ope.evaluate(data, POLICY, BEHAVIOR, estimators="drl"),
    )
    assert_allclose([[line.lower, line.upper]], table[["difference_lower", "difference_upper"]])


def test_the_episodes_needed_give_a_power_of_80_percent():
    line = line_of(assess(ex.sample(60), ex.lookup(0.8 * ex.BEHAVIOR + 0.2 * ex.POLICY)))
    error = (line.upper - line.gain) / 1.645 * math.sqrt(60 / line.episodes_needed)
    assert abs(line.gain) / error == pytest.approx(1.645 + 0.842, rel=0.03)


def test_a_learned_policy_is_valued_on_all_episodes_and_on_none_that_chose_it():
    data = trial(trial_table(400))
    result = assess(data, MODEL, horizon=1)
    assert not hasattr(MODEL, "history_")
    for model, test in zip(result.models, splitter(data).folds(3, 0), strict=True):
        held_out, trained = take(data, test), take(data, ~test)
        assert not shared_episodes(model._fit.trained_on, held_out.states, held_out)
        assert shared_episodes(model._fit.trained_on, trained.states, trained)
    # "high" pays 1[renal] − level, and usual care gives it a third of the time.
    table = result.verdict.set_index("group")
    assert_allclose(table["gain"], [0.399, 1.083 - 1 / 3], atol=0.15)
    assert table[["verdict", "episodes"]].to_numpy().tolist() == [["better", 300], ["better", 100]]
    assert "learned without each of 3 folds" in table.attrs["value"]


def test_a_policy_that_has_learned_noise_is_not_called_better():
    greedy, gains = nq.NFQI(RandomForest(3, min_samples_leaf=1), gamma=0, draws=8, support=False), []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        states = rng.integers(40, size=600)
        columns = {
            "actions": rng.integers(3, size=600),
            "rewards": rng.normal(size=600),
            "terminals": [True] * 600,
        }
        line = line_of(
            assess(nq.Transitions.from_arrays(states=states, next_states=states, **columns), greedy)
        )
        gains.append((line.gain, line.verdict == "better"))
    assert (np.mean(gains, axis=0) < [0.08, 0.2]).all()


def test_a_rule_of_an_unfitted_model_is_kept():
    (gain,) = assess(
        trial(trial_table(200), group=None, background=None), Policy(MODEL, epsilon=1.0), horizon=1
    ).verdict["gain"]
    assert gain == pytest.approx(0, abs=0.05)


def test_too_few_subjects_and_labels_that_stay_text():
    frame = trial_table(80).query("kidney == 'typical' or patient == 'p0'").replace({"renal": "<b>"})
    result = assess(trial(frame), lambda states, groups: np.full((len(states), 3), 1 / 3))
    small = result.verdict.set_index("group").loc["<b>"]
    assert (small["verdict"], small["supported"], small["episodes"]) == ("cannot tell", False, 1)
    assert "Too few subjects" in str(result)
    assert "&lt;b&gt;" in result._repr_html_()


def test_a_policy_beyond_the_log_gets_no_verdict():
    data = ex.transitions([((n % 2, 0, 1, 2), (n % 2, 0, 1)) for n in range(200)])
    line = line_of(assess(data, ex.lookup(np.array([[0, 1.0], [1, 0]]))))
    assert (line.verdict, line.supported) == ("cannot tell", False)
    assert "hardly ever takes" in line.reason


def test_the_bounds_widen_and_reach_zero_at_the_stated_odds_ratio(data):
    result = assess(data, POLICY)
    line = line_of(result)
    bounds = result.bounds([1, line.odds_ratio, 10])
    assert_allclose(
        bounds.loc[0, ["least", "most", "lower", "upper"]].tolist(),
        [line.gain, line.gain, line.lower, line.upper],
    )
    assert bounds["lower"][1] == pytest.approx(0, abs=0.002)
    assert bounds["least"].is_monotonic_decreasing
    assert bounds["most"].is_monotonic_increasing


def test_hidden_glucose_biases_the_gain_and_the_bounds_hold_the_truth():
    data, policy, truth = confounded_ward("glucose", 2000, seed=0)
    bounds = assess(data, policy, gamma=0.99).bounds([1, 5]).query("group == 'background'")
    assert ((bounds["lower"] < truth) & (truth < bounds["upper"])).tolist() == [False, True]


def test_the_markov_check_passes_a_simulator_and_names_a_hidden_effect():
    assert sum(check_markov(Dosing().sample(seed))["helps"].any() for seed in range(10)) <= 1
    table = check_markov(HiddenEffect().sample(0))
    assert table.loc[0, ["column", "predicts", "helps"]].tolist() == ["rewards", "reward", True]
    assert not table["confounds"].any()


@pytest.mark.parametrize("habit_knows", [False, True])
def test_a_lagged_effect_is_named_and_withholds_the_verdict_if_it_confounds(habit_knows):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(3000, 2))
    lagged = np.roll(states[:, 1], 1)
    actions = (habit_knows * lagged + rng.logistic(size=3000) > 0).astype(int)
    frame = pd.DataFrame({"x0": states[:, 0], "x1": states[:, 1], "action": actions})
    frame = frame.assign(
        reward=actions + lagged + rng.normal(size=3000), episode=frame.index // 6, time=frame.index % 6
    )
    roles = {name: name for name in ("episode", "time", "action", "reward")} | {"last_rows": "terminal"}
    result, found = (
        assess(
            nq.Transitions.from_frame(frame, state=["x0", "x1"], lags=lags, **roles),
            lambda states, groups: np.eye(2)[[1] * len(states)],
            gamma=1,
        )
        for lags in (0, None)
    )
    assert result.markov.query("helps")[["column", "history"]].iloc[0].tolist() == ["x1", "last"]
    assert line_of(result).verdict == ("cannot tell" if habit_knows else "better")
    assert "history of 'x1'" in line_of(result).reason
    # Left to itself, the verdict adds that history. Treating the untreated half gains 3 in six steps.
    assert not found.markov["helps"].any()
    assert line_of(found).verdict == "better"
    assert line_of(found).gain == pytest.approx(3, abs=0.6)


@pytest.mark.filterwarnings("ignore::nested_q.DataWarning")
def test_past_screens_predict_the_next_in_the_opioid_table(opioid_csv):
    table = check_markov(opioid.transitions(pd.read_csv(opioid_csv)))
    assert set(table.query("t > 10 and predicts == 'reward'")["column"]) == {"clean_next_week", "urine"}


def test_history_in_the_state_does_not_fail_the_markov_check_by_itself():
    log, roles = (
        nq.envs.NestedDosing().log(400),
        {name: name for name in ("episode", "time", "action", "reward")},
    )
    data = nq.Transitions.from_frame(log, state="k", lags={"k": [1, "mean"], "reward": "max"}, **roles)
    table = check_markov(data)
    assert set(table["column"]) == {"k_lag1", "action", "reward"}
    assert not table["helps"].any()


def test_single_decisions_have_no_history_to_test():
    assert check_markov(trial(trial_table().query("week == 0").assign(left=True))).empty


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: assess(data, POLICY, folds=1), "folds must be"),
        (lambda data: assess(data, "greedy"), "A policy is"),
        (lambda data: assess(data, POLICY, level=90), "level must"),
        (lambda data: assess(data, POLICY).bounds(0.5), "odds ratio must be"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(ex.sample(40))


def test_evaluate_sends_an_unfitted_model_to_assess(data):
    with pytest.raises(NotFittedError, match="assess"):
        nq.ope.evaluate(data, MODEL)


def test_levels_that_differ_only_by_rounding_do_not_stop_the_markov_check():
    rng = np.random.default_rng(0)
    states = rng.choice([0, 0.3, 0.1 + 0.2, 1], 600)
    rows = {
        "actions": rng.integers(2, size=600),
        "rewards": rng.normal(size=600),
        "episodes": np.arange(600) // 4,
    }
    data = nq.Transitions.from_arrays(states=states, next_states=np.roll(states, -1), **rows)
    assert not check_markov(data)["helps"].any()


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
@pytest.mark.parametrize("horizon", [None, 3])
def test_a_fitted_model_that_uses_the_visit_is_assessed_on_other_patients(horizon):
    problem = nq.envs.GeneratedProblem(0, steps="2 to 4", endings="planned", habit="randomized", episodes=500)
    seen, other = (nq.Transitions.from_frame(problem.log(seed), **problem.roles) for seed in (0, 1))
    horizon = horizon and problem.horizon
    model = nq.NFQI(nq.approximators.HierarchicalLinear(), horizon=horizon, draws=8).fit(seen)
    line, truth = assess(other, model, level=0.99).verdict.iloc[0], problem.gain(model, episodes=2000)
    assert model.uses_time_
    assert line["lower"] < truth["background"] < line["upper"]
