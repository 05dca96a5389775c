"""The doubly robust estimate, against dynamic programming."""

import numpy as np
import ope_examples as ex
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.dummy import DummyClassifier, DummyRegressor

import nested_q as nq
from benchmarks.clinical_problems import PROBLEMS
from nested_q.ope import evaluate
from nested_q.ope._gains import Side, instability

POLICY, BEHAVIOR = ex.lookup(ex.POLICY), ex.lookup(ex.BEHAVIOR)


def exact_value(policy, horizon, gamma):
    values = np.zeros(3)
    for _ in range(horizon):
        values = np.r_[(policy * (ex.REWARDS + gamma * ex.MOVES @ values)).sum(1), 0]
    return ex.START @ values[:2]


def logged(n, steps, dropout=(0, 0), has_last_state=True, seed=0):
    """After each step, a patient drops out with a chance that depends on the state that it began in."""
    rng, rows = np.random.default_rng(seed), []
    episodes, states = np.arange(n), rng.choice(2, n, p=ex.START)
    for step in range(steps):
        actions = (rng.random(len(states)) < ex.BEHAVIOR[states, 1]).astype(int)
        following = (rng.random((len(states), 1)) > ex.MOVES[states, actions].cumsum(1)[:, :2]).sum(1)
        stays = (rng.random(len(states)) > np.take(dropout, states)) & (step < steps - 1)
        is_known = stays | has_last_state | (following == ex.END)
        rows.append(np.c_[episodes, states, actions, following, is_known])
        episodes, states = (own[stays & (following != ex.END)] for own in (episodes, following))
    episode, state, action, following, is_known = np.vstack(rows)[
        np.vstack(rows)[:, 0].argsort(kind="stable")
    ].T
    return nq.Transitions.from_arrays(
        states=state,
        actions=action,
        rewards=ex.REWARDS[state, action],
        next_states=np.where(is_known, following, np.nan),
        terminals=following == ex.END,
        episodes=episode,
    )


def drl(data, behavior=None, **options):
    options = {"estimators": "drl", "extrapolate": True, "level": 0.99} | options
    (line,) = evaluate(data, POLICY, behavior, **options).itertuples()
    return line


def assert_covers(line, widest):
    value, usual = (exact_value(own, line.horizon, line.gamma) for own in (ex.POLICY, ex.BEHAVIOR))
    assert line.lower < value < line.upper
    assert line.difference_lower < value - usual < line.difference_upper
    assert line.difference_upper - line.difference_lower < widest


@pytest.mark.parametrize("gamma", [0, 0.9, 1])
@pytest.mark.parametrize("behavior", [BEHAVIOR, None], ids=["known", "estimated"])
def test_it_finds_the_value_over_many_steps(gamma, behavior):
    assert_covers(drl(logged(4000, 12), behavior, gamma=gamma), widest=0.4)


@pytest.mark.parametrize("has_last_state", [True, False])
def test_dropout_that_follows_the_state_biases_neither_side(has_last_state):
    data = logged(8000, 8, dropout=(0.05, 0.6), has_last_state=has_last_state)
    line, usual = drl(data, gamma=1), exact_value(ex.BEHAVIOR, 8, 1)
    assert_covers(line, widest=0.4)
    assert line.logged == pytest.approx(usual, abs=0.1)


class Spoiled(RegressorMixin, BaseEstimator):
    """It ignores its targets, and swings with every input."""

    def fit(self, inputs, targets):
        return self

    def predict(self, inputs):
        return np.sin(inputs @ np.arange(1, inputs.shape[1] + 1))


@pytest.mark.parametrize(
    "wrong",
    [
        {"learners": [Spoiled()], "behavior": BEHAVIOR},
        {"learners": [DummyRegressor()]},
        {"behavior": DummyClassifier(strategy="uniform")},
    ],
    ids=["spoiled Q", "flat Q", "propensities"],
)
def test_either_leg_is_enough(wrong):
    (line,) = nq.ope.assess(logged(8000, 6), POLICY, gamma=0.9, level=0.99, **wrong).verdict.itertuples()
    value, usual = (exact_value(own, 6, 0.9) for own in (ex.POLICY, ex.BEHAVIOR))
    assert line.lower < value - usual < line.upper < line.lower + 0.5
    assert line.value_lower < value < line.value_upper
    assert line.baseline_lower < usual < line.baseline_upper


def test_one_step_with_a_flat_q_is_the_normalized_weighted_mean():
    data = logged(20_000, 1)
    line = nq.ope.assess(data, POLICY, behavior=BEHAVIOR, learners=[DummyRegressor()]).verdict.iloc[0]
    states = data.states[:, 0].astype(int)
    ratios = (ex.POLICY / ex.BEHAVIOR)[states, data.actions]
    means = [np.average(data.rewards[states == own], weights=ratios[states == own]) for own in (0, 1)]
    assert line["value"] == pytest.approx(np.bincount(states) @ means / len(data), abs=1e-3)
    assert line["ess"] == pytest.approx(ratios.sum() ** 2 / (ratios @ ratios))
    assert line["baseline"] == pytest.approx(data.rewards.mean())


def test_twenty_steps_on_the_ward_under_a_habit_that_avoids_the_best_actions():
    ward = PROBLEMS["ward, blind spot"]

    def best(states, groups):
        q = [ward.envs[group].optimal_q(states) for group in ("background", "foreground")]
        return np.eye(8)[np.where(np.reshape(groups == "foreground", (-1, 1)), q[1], q[0]).argmax(1)]

    data = ward.transitions(ward.log(1000, seed=1), structured=True)
    table = evaluate(data, best, gamma=ward.gamma, estimators="drl", level=0.95).set_index("group")
    gains = ward.value(best, 20) - ward.value(ward.envs["background"].habit(ward.habit), 20)
    assert gains.between(table["difference_lower"], table["difference_upper"]).all()
    # Only about 60 of the foreground's rows take the best action.
    assert (table["difference_lower"] > [0.5, 0]).all()


@pytest.mark.filterwarnings("ignore:The state gives the action away")
def test_a_policy_that_usual_care_never_follows_is_marked():
    data = ex.transitions([((n % 2, 0, 1, 2), (n % 2, 0, 1)) for n in range(200)])
    with pytest.warns(nq.OverlapWarning, match="cannot support drl"):
        table = evaluate(data, ex.lookup(np.array([[0, 1.0], [1, 0]])), estimators="drl")
    assert not table["supported"].any()


@pytest.mark.parametrize("folds", [2, 3, 5])
def test_the_folds_covariance_is_that_of_a_simulation(folds):
    """Two tied actions; each fold takes the one that did better in the others."""
    noise = np.random.default_rng(0).standard_normal((folds, 100_000))
    signs = np.sign(noise.sum(0) - noise)
    policies = np.stack([signs > 0, signs < 0], axis=-1) * 1.0
    inflation = (signs * noise).sum(0).var() / folds - 1
    assert instability(policies, np.full(policies.shape[1:], 0.5)) == pytest.approx(inflation, abs=0.03)
    assert instability(policies[[0] * folds], np.full(policies.shape[1:], 0.5)) == 0


@pytest.mark.parametrize("odds_ratio", [1, 1.5, 4])
def test_the_bound_is_that_of_a_linear_program(odds_ratio):
    outcomes, propensity, n = np.random.default_rng(0).exponential(size=200), 0.3, 200
    side = Side(None, np.ones(n), outcomes, None, np.full(n, propensity))
    for sign in (1, -1):
        others = linprog(
            sign * outcomes / n, A_eq=np.ones((1, n)), b_eq=[n], bounds=(1 / odds_ratio, odds_ratio)
        )
        expected = propensity * outcomes.mean() + (1 - propensity) * sign * others.fun
        assert_allclose(outcomes.mean() - sign * side.shortfalls(odds_ratio, sign).mean(), expected)


@pytest.mark.parametrize(("weight", "propensity"), [(1, 1 + 1e-15), (1, 1 + 1e-9), (-1e-16, 0.3)])
def test_a_probability_that_rounds_out_of_range_is_not_exposed_to_confounding(weight, propensity):
    outcomes, weights, propensities = np.arange(9.0), np.ones(9), np.full(9, 0.3)
    without = Side(None, weights[1:], outcomes[1:], None, propensities[1:]).shortfalls(2, 1)
    weights[0], propensities[0] = weight, propensity
    side = Side(None, weights, outcomes, None, propensities)
    assert_allclose(side.shortfalls(2, 1), np.r_[0, without])
