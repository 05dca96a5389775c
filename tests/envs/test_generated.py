"""Generated problems: their logs agree with their true values, and every family can be read."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nested_q as nq
from nested_q.envs import GeneratedProblem

FAMILIES = [(axis, level) for axis, levels in GeneratedProblem.AXES.items() for level in levels]
PLAIN = {"endings": "planned", "steps": "2 to 4", "outcome": "each step", "effect": "large"}


@pytest.mark.parametrize(("seed", "family"), enumerate(FAMILIES), ids=[f"{a}: {b}" for a, b in FAMILIES])
def test_every_family_is_read_quietly_and_gets_a_finite_interval(seed, family):
    problem = GeneratedProblem(seed, **{"episodes": 150, "steps": "2 to 4"} | dict([family]))
    data = nq.Transitions.from_frame(problem.log(), **problem.roles)
    verdict = nq.ope.assess(data, problem.fixed_policies["nudge"], repeats=1).verdict
    assert (verdict["lower"] < verdict["upper"]).all()
    assert dict(zip(verdict["group"], verdict["episodes"], strict=True)) == problem.episodes


def test_a_seed_gives_one_problem_and_fixing_an_axis_changes_no_other():
    pd.testing.assert_frame_equal(GeneratedProblem(3).log(), GeneratedProblem(3).log())
    assert not GeneratedProblem(3).log().equals(GeneratedProblem(3).log(1))
    assert GeneratedProblem(3, steps="1").levels == GeneratedProblem(3).levels | {"steps": "1"}
    with pytest.raises(ValueError, match="steps must be one of"):
        GeneratedProblem(3, steps=40)


@pytest.mark.parametrize("seed", range(4))
def test_the_logs_returns_and_propensities_are_the_true_ones(seed):
    problem = GeneratedProblem(seed, **PLAIN, episodes=2000, actions="2", habit="nonlinear")
    log, policy = problem.log().query("group == 'background'"), problem.fixed_policies["nudge"]
    chances = policy(log[problem.state].to_numpy(), "background")[range(len(log)), log["action"]]
    weights = (chances / log["propensity"]).groupby(log["episode"]).cumprod()
    for own, scale in ((None, 1), (policy, weights)):
        returns = (scale * log["reward"]).groupby(log["episode"]).sum()
        assert returns.mean() == pytest.approx(problem.value(own)["background"], abs=3.5 * returns.sem())


def test_without_an_effect_every_policy_gains_exactly_nothing():
    problem = GeneratedProblem(0, effect="none", steps="5 to 10")
    assert_allclose(
        [problem.gain(one, episodes=200) for one in problem.fixed_policies.values()], 0, atol=1e-12
    )


def test_q_of_the_first_states_averages_to_the_value():
    problem = GeneratedProblem(1, **PLAIN, episodes=2000, actions="2", habit="linear", extras="none")
    states = problem.log().query("time == 0 and group == 'background'")[problem.state].to_numpy()
    q = problem.q(states, "background", policy := problem.fixed_policies["myopic"], episodes=10)
    values = (q * policy(states, "background")).sum(1)
    assert values.mean() == pytest.approx(problem.value(policy)["background"], abs=0.1 * values.std())


@pytest.mark.parametrize("seed", range(5))
def test_no_fixed_policy_beats_the_near_best(seed):
    problem = GeneratedProblem(seed, effect="large", steps="5 to 10")
    best, *others = (
        problem.gain(one, episodes=2000).mean()
        for one in (problem.near_best, *problem.fixed_policies.values())
    )
    assert best > max(0, 0.97 * max(others))
