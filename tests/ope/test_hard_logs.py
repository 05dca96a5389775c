"""Verdicts on logs that mislead simpler estimators. Each true gain has a closed form, or is simulated."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.base import clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

LINEAR = nq.NFQI(HierarchicalLinear(), draws=8)


def read(columns, steps=1, **options):
    """Episodes of equal length, with the action `a`, the reward `r`, and every column `x…` as the state."""
    table = pd.DataFrame(columns)
    table = table.assign(id=table.index // steps, t=table.index % steps, end=table.index % steps == steps - 1)
    roles = {"episode": "id", "time": "t", "action": "a", "reward": "r", "terminal": "end"}
    return nq.Transitions.from_frame(table, state=list(table.filter(regex="^x")), **roles, **options)


def always(action, n_actions=2):
    return lambda states, groups: np.eye(n_actions)[np.full(len(states), action)]


def verdict(data, policy, **options):
    return nq.ope.assess(data, policy, **options).verdict.iloc[0]


def confounded(steps=6, n=2400):
    """By the product of two columns. The action has no effect."""
    rng = np.random.default_rng(0)
    states = pd.DataFrame(rng.normal(size=(n, 8))).add_prefix("x")
    chances = 0.1 + 0.8 * expit(2 * (risk := states.x0 * states.x1))
    treated = rng.random(n) < chances
    return read(
        states.assign(a=1 * treated, r=rng.normal(size=n) - risk, p=np.where(treated, chances, 1 - chances)),
        steps,
    )


def test_a_drug_that_works_in_a_band_of_one_column():
    def helps(x):
        return 1 * (np.sin(3 * x[:, 1]) * np.sign(x[:, 2]) > 0)

    def run(n, policy=None):
        rng = np.random.default_rng(1)
        x, alive, rows = np.c_[np.ones(n), rng.normal(size=(n, 6))], np.ones(n, bool), []
        for t in range(12):
            a = rng.integers(2, size=n) if policy is None else policy(x)
            illness = x[:, 0] + a * (0.3 - 0.8 * helps(x)) + rng.normal(0, 0.25, n)
            r = 1.0 * (illness < -0.5) - (illness > 2)
            rows.append(pd.DataFrame(x).add_prefix("x").assign(id=range(n), t=t, a=a, r=r, end=r != 0)[alive])
            x, alive = np.c_[illness, 0.7 * x[:, 1:] + rng.normal(0, 0.7, (n, 6))], alive & (r == 0)
        return pd.concat(rows, ignore_index=True)

    better, usual = ((own.r @ 0.9**own.t) / 30_000 for own in (run(30_000, helps), run(30_000)))
    roles = {"episode": "id", "time": "t", "action": "a", "reward": "r", "terminal": "end"}
    data = nq.Transitions.from_frame(run(1000).assign(p=0.5), state=[f"x{n}" for n in range(7)], **roles)
    line = verdict(data, lambda s, g: np.eye(2)[helps(s)], behavior="p", gamma=0.9, level=0.99)
    assert line.lower < better - usual < line.upper < line.lower + 0.2


def test_confounding_by_a_product_of_columns_gives_no_verdict():
    line = verdict(confounded(), always(0))
    assert line.lower < 0 < line.upper < 0.8
    assert "could still be predicted" not in line.reason


def test_weights_that_leave_the_action_predictable_are_named_and_mended():
    line = verdict(confounded(), always(0), learners=[LinearRegression(), LogisticRegression()])
    assert "could still be predicted" in line.reason
    assert line.lower < 0 < line.upper


def test_the_level_of_a_final_outcome_changes_nothing_and_a_fifth_stage_little():
    def interval(steps, shift):
        rng = np.random.default_rng(0)
        x, last, noise = rng.normal(size=120), rng.integers(2, size=120), rng.normal(size=120)
        actions = np.c_[rng.integers(2, size=(120, steps - 1)), last]
        rewards = np.c_[np.zeros((120, steps - 1)), shift + x + 1.5 * last + noise]
        data = read({"x": x.repeat(steps), "a": actions.ravel(), "r": rewards.ravel(), "p": 0.5}, steps)
        return verdict(data, always(1), behavior="p", repeats=1)[["lower", "upper"]].to_numpy(float)

    four, five = interval(4, 0), interval(5, 0)
    assert_allclose(interval(5, 500), five, atol=0.01)
    assert five[0] < 0.75 < five[1]
    assert np.ptp(five) == pytest.approx(np.ptp(four), rel=0.35)


@pytest.mark.parametrize("seed", range(4))
def test_harm_to_patients_who_are_never_treated_is_allowed_for(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=1000)
    treated, effects = rng.random(1000) < expit(3 * x), 0.5 + 4 * (x + 1).clip(max=0)
    line = verdict(
        read({"x": x, "a": 1 * treated, "r": x + treated * effects + rng.normal(0, 0.5, 1000)}), always(1)
    )
    assert line.lower < np.mean((1 - expit(3 * x)) * effects) < 0 < line.upper
    assert line.modelled > 0.05
    assert "Few rows are like" in line.reason or not line.supported


@pytest.mark.parametrize("seed", range(3))
def test_ess_counts_those_who_follow_to_the_end(seed):
    """Only arm 0 at all four stages pays."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(4, size=(300, 4))
    on_course = np.cumprod(actions == 0, 1)
    rewards = np.c_[np.zeros((300, 3)), 5 * on_course[:, 3] + rng.normal(size=300)]
    columns = {"x": np.c_[np.ones(300), on_course[:, :3]].ravel(), "a": actions.ravel(), "r": rewards.ravel()}
    line = verdict(read(columns | {"p": 0.25}, 4), always(0, 4), behavior="p", repeats=1)
    assert line.ess == pytest.approx(on_course[:, 3].sum())
    assert (line.verdict, line.supported) == ("cannot tell", False)


@pytest.mark.parametrize("behavior", ["p", None])
def test_a_small_trial_has_no_rare_action(behavior):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        columns = {"x": rng.normal(size=120), "a": rng.integers(3, size=120), "r": rng.normal(size=120)}
        line = verdict(read(columns | {"p": 1 / 3}, 2), always(0, 3), behavior=behavior, repeats=1)
        assert "hardly ever" not in line.reason


def test_censoring_weights_that_follow_the_arm_do_not_refute_the_propensities():
    rng = np.random.default_rng(0)
    treated, frail = rng.integers(2, size=(2, 4000))
    stays = np.where(frail & treated, 0.25, 0.9)
    table = pd.DataFrame({"x": rng.normal(size=4000), "a": treated, "c": 1 / stays, "p": 0.5})
    table = table.assign(r=treated * (0.1 + frail) + rng.normal(size=4000))[rng.random(4000) < stays]
    line = verdict(read(table.reset_index(), weight={"censoring": "c"}), always(1), behavior="p", level=0.99)
    assert 0.15 < line.lower < 0.3 < line.upper


@pytest.mark.parametrize("value", [nq.ope.assess, nq.ope.evaluate])
def test_an_unavailable_action_is_refused(value):
    rng = np.random.default_rng(0)
    may = np.arange(200) % 5 > 0
    columns = {"x": rng.normal(size=200), "a": may * rng.integers(2, size=200), "r": rng.normal(size=200)}
    with pytest.raises(nq.DataError, match="takes 1 at row 0, where `available` rules it out"):
        value(read(columns | {"may": may}, available={1: "may"}), always(1))


def test_a_constant_reward_gets_no_verdict():
    rng = np.random.default_rng(0)
    line = verdict(
        read({"x": rng.normal(size=1200), "a": rng.integers(2, size=1200), "r": 0.1}, 3), always(1)
    )
    assert (line.verdict, line.supported) == ("cannot tell", False)
    assert "same total reward" in line.reason


def small_trial(effect, n=150, seed=1):
    rng = np.random.default_rng(seed)
    x, treated = rng.normal(size=n), rng.integers(2, size=n)
    return read({"x": x, "a": treated, "r": x + effect * treated + rng.normal(size=n), "p": 0.5})


def test_repeated_splits_steady_a_small_study():
    data = small_trial(0.3, 100)
    results = {
        n: [nq.ope.assess(data, LINEAR, repeats=n, seed=seed) for seed in range(16)] for n in (1, None)
    }
    once, repeated = (np.std([one.verdict["gain"] for one in own]) for own in results.values())
    assert repeated < 0.75 * once
    assert len(results[None][0].models) == 12


def test_the_interval_holds_for_the_fit_to_all_rows_whatever_the_folds_chose(monkeypatch):
    fit = nq.NFQI.fit

    def perverse(model, data, **options):
        return fit(model, replace(data, rewards=-data.rewards) if len(data) == 600 else data, **options)

    monkeypatch.setattr(nq.NFQI, "fit", perverse)
    result = nq.ope.assess(small_trial(1.0, 600), LINEAR)
    line = result.verdict.iloc[0]
    assert not result.model.predict({"x": [0.0]}).item()
    assert line.lower < -0.5 < 0.3 < line.gain
    assert (line.verdict, line.agreement) == ("cannot tell", 0)
    assert "unsettled" in line.reason


def test_a_model_that_has_seen_the_rows_is_valued_by_fits_that_have_not():
    data = small_trial(0.0, 400)
    with pytest.warns(nq.EvaluationWarning, match="fitted again without each fold"):
        seen = nq.ope.assess(data, model := clone(LINEAR).fit(data))
    pd.testing.assert_frame_equal(seen.verdict, nq.ope.assess(data, LINEAR).verdict)
    assert seen.model is model


def test_a_column_and_its_name_are_the_same_propensities_in_any_part_of_a_table():
    rng = np.random.default_rng(0)
    chances = rng.uniform(0.2, 0.8, 800)
    treated = rng.random(800) < chances
    table = pd.DataFrame({"x": chances, "a": 1 * treated, "r": rng.normal(size=800)})
    table = table.assign(p=np.where(treated, chances, 1 - chances)).sample(frac=1, random_state=0)
    part, _ = read(table).split(0.3)
    by_name, by_column = (verdict(part, always(1), behavior=given) for given in ("p", table["p"]))
    pd.testing.assert_series_equal(by_name, by_column)


def test_a_users_learners_are_used_and_left_unfitted():
    data, classifier = confounded(1, 1000), make_pipeline(StandardScaler(), LogisticRegression())
    options = ({}, {"learners": [DummyRegressor()]}, {"behavior": classifier}, {"learners": [classifier]})
    gains = [verdict(data, always(0), **own).gain for own in options]
    assert len(set(gains[:3])) == 3
    assert gains[2] == gains[3]
    assert not hasattr(classifier[-1], "coef_")
    assert (
        nq.ope.evaluate(data, always(0), DummyClassifier(), estimators="wis")["behavior"].item()
        == "estimated"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"behavior": "x"}, "names no column of the table whose numbers.* Those are 'p'"),
        ({"behavior": LinearRegression()}, "takes a classifier"),
        ({"learners": [LinearSVC()]}, "with predict_proba"),
        ({"learners": []}, "must be a list"),
        ({"repeats": 0}, "repeats must be"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        verdict(small_trial(0.0), always(1), **options)


def test_weights_do_not_explode_where_the_policy_leaves_the_logged_states():
    problem = nq.envs.GeneratedProblem(1142)
    data = nq.Transitions.from_frame(problem.log(), **problem.roles)
    line = verdict(data, policy := problem.fixed_policies["treat all"], seed=1142)
    truth = problem.gain(policy, episodes=2000)["background"]
    assert line.lower < truth < line.upper
    assert abs(line.gain) < abs(line.baseline)
