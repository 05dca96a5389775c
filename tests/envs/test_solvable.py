import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from scipy.stats import norm

import nested_q as nq
from benchmarks.clinical_problems import PROBLEMS
from nested_q.approximators import HierarchicalLinear
from nested_q.envs import NestedClusters, NestedTwoDoses, NestedWard, clusters

KINDS = ["ward, blind spot", "two doses", "clusters"]


def simulated_returns(env, policy, episodes):
    rng, running, returns = np.random.default_rng(0), np.arange(episodes), np.zeros(episodes)
    states = env._start(episodes, rng)
    for time in range(500):
        actions = (rng.random((len(states), 1)) > policy(states).cumsum(1)[:, :-1]).sum(1)
        states, rewards, ended = env._advance(states, actions, rng)
        returns[running] += env.GAMMA**time * rewards
        states, running = states[~ended], running[~ended]
        if ended.all():
            break
    return returns


@pytest.mark.parametrize(
    ("habit", "values"),
    [("random", [-0.740, -0.882]), ("mostly right", [-0.159, -0.549]), ("blind spot", [-0.587, -0.897])],
)
def test_the_wards_habits_have_their_known_values(habit, values):
    assert_allclose(PROBLEMS[f"ward, {habit}"].habit_value, values, atol=5e-4)


def test_the_wards_optimum_has_its_known_values():
    ward, non_diabetic = PROBLEMS["ward, random"], NestedWard()
    assert len(non_diabetic.nodes) == 303
    assert_allclose(ward.optimal_value, [0.7795, 0.5910], atol=5e-5)
    for_everyone = ward.value(lambda states, _: non_diabetic.optimal_q(states).argmax(1))
    assert_allclose(for_everyone, [0.7795, 0.4248], atol=5e-5)


def test_policies_that_linger_are_valued_as_plain_iteration_values_them():
    env, rng = NestedWard(), np.random.default_rng(0)
    backup = env._backup(env.nodes)
    for actions in [np.full(303, 7), np.full(303, 2), *rng.integers(8, size=(3, 303))]:
        values = np.zeros(303)
        for _ in range(1500):
            values = backup(values)[np.arange(303), actions]
        assert env.value(actions) == pytest.approx(env._start_probabilities @ values, abs=1e-6)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("group", ["background", "foreground"])
def test_values_match_simulation_also_for_a_policy_that_reads_the_noise(name, group):
    problem = PROBLEMS[name]
    env, size = problem.envs[group], len(problem.actions)

    def erratic(states):
        return np.eye(size)[np.where(states[:, 1] > states[:, 2], size - 2, 0)]

    for policy in (env.habit(problem.habit), erratic):
        returns = simulated_returns(env, policy, 10_000)
        error = returns.std() / np.sqrt(len(returns))
        assert returns.mean() == pytest.approx(env.value(policy(env.nodes)), abs=3.5 * error)


@pytest.mark.parametrize("name", KINDS)
def test_optimal_q_solves_the_bellman_equation_of_the_logged_steps(name):
    problem = PROBLEMS[name]
    log = problem.log(500, seed=1)
    following = log[["group"]].join(log.filter(like="next_").set_axis(problem.state, axis=1))
    q = problem.optimal_q(log)
    taken = q[np.arange(len(log)), log["action"]]
    errors = log["reward"] + problem.gamma * ~log["terminal"] * problem.optimal_q(following).max(1) - taken
    # An error in the level, between states or between actions would each show in one of these.
    for weights in (1, taken - taken.mean(), taken - q.mean(1)):
        by_group = (weights * errors).groupby(log["group"])
        assert (by_group.mean().abs() < 3.5 * by_group.sem()).all()
    at_start = log.assign(best=q.max(1))[log["time"] == 0].groupby("group")["best"]
    assert ((at_start.mean() - problem.optimal_value).abs() < 3.5 * at_start.sem()).all()


def test_clusters_can_be_told_apart_and_resemble_intensive_care():
    assert norm.sf(pdist(clusters._world().centres) / 2 / 0.25).sum() < 1e-12
    problem = PROBLEMS["clusters"]
    assert problem.habit_value["background"] == pytest.approx(0.80, abs=0.01)
    assert problem.optimal_value["background"] == pytest.approx(0.88, abs=0.01)
    assert len(np.unique(NestedClusters(noise=0).nodes, axis=0)) == 500


@pytest.mark.parametrize("name", KINDS)
def test_a_log_is_seeded_and_states_its_treatments_and_propensities(name):
    problem = PROBLEMS[name]
    log = problem.log(500, seed=0)
    assert log.equals(problem.log(500, seed=0))
    assert log.groupby("group")["episode"].nunique().to_dict() == {"background": 400, "foreground": 100}
    assert_array_equal(problem.codes(log[problem.treatments].itertuples(index=False)), log["action"])
    assert problem.transitions(log).usable.all()
    # The expected propensity of the action taken is the sum of the squares of all.
    habit = problem.envs["background"].habit(problem.habit)(log[problem.state])
    assert log["propensity"].mean() == pytest.approx(
        (habit**2).sum(1).mean(), abs=3.5 * log["propensity"].sem()
    )


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
@pytest.mark.parametrize("structured", [False, True])
def test_a_fitted_model_is_valued_by_its_labels_even_if_the_log_lacks_an_action(structured):
    ward = PROBLEMS["ward, random"]
    log = ward.log(100, seed=0).query("action != 0")
    data = ward.transitions(log.assign(episode=log.index), structured=structured)
    model = nq.NFQI(HierarchicalLinear(), gamma=0).fit(data)
    labels = {group: model.predict(env.nodes, group).tolist() for group, env in ward.envs.items()}
    by_hand = [ward.envs[g].value(np.dot(own, [4, 2, 1] if structured else 1)) for g, own in labels.items()]
    assert_allclose(ward.value(model), by_hand)


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("kind", [NestedWard, NestedTwoDoses, NestedClusters])
def test_the_checker_passes_and_wrong_input_is_named(kind):
    check_env(env := kind(), skip_render_check=True)
    for call, message in [
        (lambda: kind(75), "75"),
        (lambda: env.habit("other"), "habit must be one of"),
        (lambda: env.optimal_q(env.nodes[:, 1:]), "finite numbers"),
        (lambda: env.value(np.full(len(env.nodes), 25)), "give an action"),
        (lambda: env.value([0]), "give an action"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_value_over_the_logged_steps_is_the_logs_mean_return():
    ward = PROBLEMS["ward, mostly right"]
    log = ward.log(4000, seed=0).query("time < 5")
    returns = (log["reward"] * ward.gamma ** log["time"]).groupby([log["group"], log["episode"]]).sum()
    exact, by_group = ward.value(ward.envs["background"].habit(ward.habit), 5), returns.groupby("group")
    assert ((by_group.mean() - exact).abs() < 3.5 * by_group.sem()).all()


@pytest.mark.parametrize("name", KINDS)
def test_a_policys_q_is_the_mean_return_after_each_logged_action(name):
    problem = PROBLEMS[name]
    env, log = problem.envs["background"], problem.log(500, seed=1).query("group == 'background'")
    habit = env.habit(problem.habit)
    now, following = log[problem.state], log[[f"next_{column}" for column in problem.state]][~log["terminal"]]
    values = np.zeros(len(log))
    values[~log["terminal"]] = (env.policy_q(habit(env.nodes), following) * habit(following)).sum(1)
    taken = env.policy_q(habit(env.nodes), now)[np.arange(len(log)), log["action"]]
    errors = log["reward"] + problem.gamma * values - taken
    assert abs(errors.mean()) < 3.5 * errors.sem()
    assert taken.mean() < env.optimal_q(now)[np.arange(len(log)), log["action"]].mean() - 0.03
