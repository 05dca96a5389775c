"""The model of the transitions, against dynamic programming."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import GAMMA, STATES, tabular, trial, trial_table, value_iteration

import nested_q as nq
from benchmarks.clinical_problems import GROUPS, PROBLEMS
from benchmarks.policies import coverage
from nested_q._dynamics.representation import Steps, learn
from nested_q._tables.schema import Scaler
from nested_q._tables.state import StateColumn
from nested_q.approximators import HierarchicalLinear, RandomForest

FRAME = trial_table(120)


def factored(**settings):
    return nq.NFQI(nq.FactoredModel(), **{"gamma": 0.5} | settings)


def learned(name, episodes, **settings):
    problem, log = PROBLEMS[name], PROBLEMS[name].log(episodes, seed=1)
    model = factored(gamma=problem.gamma, support=True, **settings)
    return problem, log, model.fit(problem.transitions(log, structured=True))


@pytest.mark.parametrize("scheme", ["joint", "separate", "pooled"])
def test_q_is_that_of_value_iteration(scheme):
    data = tabular(repeats=(200, 100))
    model = factored(gamma=GAMMA, scheme=scheme, tol=1e-3).fit(data)
    for group in (0, 1):
        expected = value_iteration(data, [0, 1] if scheme == "pooled" else [group])
        assert_allclose(model.posterior(range(STATES), group).mean, expected, atol=0.06)


def test_on_the_ward_both_groups_come_near_the_optimum_and_the_intervals_cover():
    ward, log, model = learned("ward, blind spot", 1000)
    assert (ward.value(model) > ward.optimal_value - [0.03, 0.08]).all()
    assert all(coverage(ward, model, log, group) > 0.85 for group in GROUPS)
    assert "recommended policy" in str(model.summary(ward.transitions(log, structured=True)).attrs)


def test_two_variables_behind_forty_columns_are_found():
    problem, _, model = learned("two doses", 1000)
    closed = (problem.value(model) - problem.habit_value) / (problem.optimal_value - problem.habit_value)
    assert (closed > 0.6).all()


def test_effects_that_are_particular_to_a_cluster_are_found():
    problem, _, model = learned("clusters", 3000)
    assert (problem.value(model) - problem.habit_value > 0.02).all()


@pytest.mark.filterwarnings("ignore:Action .* is never seen")
def test_without_a_clear_gain_it_stays_near_usual_care_and_says_so():
    with pytest.warns(nq.SupportWarning, match="no clear gain over usual care"):
        problem, _, model = learned("two doses", 100)
    assert (problem.value(model) > problem.habit_value).all()


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_policies_that_are_held_to_usual_care_are_no_evidence_for_one_rule():
    """The groups' best actions are opposite, but the habit takes action 0 nineteen times in twenty."""
    rng, n = np.random.default_rng(0), 120
    actions, groups = (rng.random(n) < 0.05).astype(int), np.arange(n) % 2
    rewards = 0.1 * actions * (2 * groups - 1) + rng.normal(size=n)
    states, following = rng.integers(2, size=(2, n, 1))
    data = nq.Transitions.from_arrays(
        states=states, next_states=following, actions=actions, rewards=rewards, groups=groups, background=0
    )
    result = nq.different_rules(factored(support=True).fit(data), data)
    assert result.table.loc[1, ["upper", "verdict"]].tolist() == [0, "undecided"]
    assert "no evidence" in str(result)


def test_a_measured_outcome_at_the_end_and_a_carried_over_treatment():
    """Two steps. The outcome is the level, plus 1 if the first step's treatment is repeated."""
    rng, n = np.random.default_rng(0), 1500
    level, doses = rng.normal(size=n), rng.integers(2, size=(2, n))
    outcome = level + (doses[0] == doses[1]) * (1 + doses[0]) + rng.normal(0, 0.2, n)
    data = nq.Transitions.from_arrays(
        states=np.r_[np.c_[level, np.full(n, 2)], np.c_[level, doses[0]]],
        next_states=np.tile(np.c_[level, doses[0]], (2, 1)),
        actions=doses.ravel(),
        rewards=np.r_[np.zeros(n), outcome],
        terminals=np.arange(2 * n) >= n,
    )
    q = factored(gamma=1).fit(data).posterior([[-1, 2], [1, 2]])
    assert_allclose(q.mean, [[0, 1], [2, 3]], atol=0.2)


def test_a_fit_is_seeded_and_leaves_global_state_alone():
    before = np.random.get_state()[1].copy(), torch.get_rng_state()  # noqa: NPY002
    first, second, other = (factored(seed=s).fit(trial(FRAME)).posterior(FRAME).draws for s in (0, 0, 1))
    assert_array_equal(first, second)
    assert not np.allclose(first, other)
    assert_array_equal(np.random.get_state()[1], before[0])  # noqa: NPY002
    assert torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.parametrize("scheme", ["joint", "separate"])
def test_it_is_saved_whole(scheme, tmp_path):
    model = factored(scheme=scheme, support=0.05).fit(trial(FRAME))
    model.save(tmp_path / "model.nq")
    loaded = nq.load(tmp_path / "model.nq")
    assert_allclose(loaded.posterior(FRAME).draws, model.posterior(FRAME).draws, atol=1e-6)
    assert loaded.predict(FRAME, marks=True).equals(model.predict(FRAME, marks=True))
    assert "FactoredModel" in str(loaded)


@pytest.mark.filterwarnings("ignore:.*clear gain")
def test_a_checkpoint_resumes_to_the_same_draws(tmp_path):
    def interrupt(step):
        if (tmp_path / "work").exists():
            raise KeyboardInterrupt

    whole = factored(support=True).fit(trial(FRAME))
    with pytest.raises(KeyboardInterrupt):
        factored(support=True).fit(trial(FRAME), checkpoint=tmp_path / "work", callbacks=[interrupt])
    resumed = factored(support=True).fit(trial(FRAME), checkpoint=tmp_path / "work")
    assert_allclose(resumed.posterior(FRAME).draws, whole.posterior(FRAME).draws)


def test_forbidden_actions_are_not_counted_on():
    data = tabular(repeats=(200, 100))
    allowed = np.ones((STATES, 2), bool)
    allowed[2, best := value_iteration(data, [0]).argmax(1)[2]] = False
    model = factored(gamma=GAMMA, tol=1e-3, forbid=[(best, ("x0", "==", 2))]).fit(data)
    assert_allclose(model.posterior(range(STATES), 0).mean, value_iteration(data, [0], allowed), atol=0.06)


def test_sites_without_a_background_and_a_new_one():
    frame = FRAME.assign(outcome=FRAME["outcome"] + FRAME["site"].map({"north": 0, "south": 1, "west": 2}))
    model = factored().fit(trial(frame, state=["level"], group="site", background=None))
    north, south, west, east = (
        model.posterior([0.0], site, new_groups=True, stage=1) for site in ("north", "south", "west", "east")
    )
    assert (north.mean + 1 < south.mean).all()
    assert (south.mean + 1 < west.mean).all()
    assert (east.sd > 5 * south.sd).all()


@pytest.mark.filterwarnings("ignore::nested_q.EvaluationWarning")
def test_it_serves_the_other_tools():
    train, test = trial(trial_table(400)).split(0.5)
    model = factored().fit(train)
    assert (nq.ope.evaluate(test, model, estimators="wdr")["difference"] > 0).all()
    assert nq.different_rules(model, train).table["loss"].between(0, 1).all()
    scores = nq.compare(
        {"factored": model, "linear": nq.NFQI(HierarchicalLinear(), gamma=0.5)}, train, folds=2
    )
    assert "factored" in str(scores)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: factored(dynamics=HierarchicalLinear()).fit(trial()), "learns the dynamics itself"),
        (lambda: nq.NFQI(nq.FactoredModel("linear")).fit(trial()), "regression must be"),
        (
            lambda: nq.NFQI(nq.FactoredModel(RandomForest())).fit(
                trial(FRAME, state=["level"], group=["kidney", "site"], background=None)
            ),
            "one group column",
        ),
    ],
)
def test_what_it_cannot_do_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning", "ignore::nested_q.DataWarning")
@pytest.mark.parametrize(
    "frame",
    [
        FRAME.assign(outcome=0.0),
        FRAME.assign(level=1.0, site="north"),
        FRAME.assign(dose="low"),
        FRAME.assign(left=False),
        FRAME[FRAME["patient"].isin(["p0", "p1"])],
        FRAME.assign(level=FRAME["level"] * 1e6 + 1e9),
        FRAME.assign(site=pd.factorize(FRAME["patient"])[0].astype(str)),
    ],
    ids=["no reward", "one state", "one action", "no ending", "two patients", "large units", "many levels"],
)
def test_degenerate_tables_give_finite_draws(frame):
    assert np.isfinite(factored(support=True).fit(trial(frame)).posterior(frame).draws).all()


def test_a_small_tables_measurements_are_not_taken_for_counters():
    rng, rows = np.random.default_rng(0), np.arange(60)
    states, following = (np.c_[rng.standard_normal((60, 2)), rows % 3 + ahead] for ahead in (0, 1))
    steps = Steps(states, rows % 2, 0 * rows, following, rng.random(60), rows >= 0, rows, rows, np.ones(60))
    seen = learn(steps, Scaler.learn(tuple(map(StateColumn, ["x", "y", "visit"])), states))
    assert seen.discrete.tolist() == [2]
