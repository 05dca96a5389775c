import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose

from nested_q.envs import NestedDosing


def test_it_is_a_gymnasium_environment_cut_off_after_twelve_steps():
    env = gymnasium.make("nested_q/NestedDosing-v0", difference=1.0)
    check_env(env.unwrapped)
    env.reset(seed=0)
    assert [env.step(0)[2:4] for _ in range(12)] == [(False, False)] * 11 + [(False, True)]


@pytest.mark.parametrize(("difference", "rate", "rest", "response"), [(0, 0.25, 3.1, 1), (1, 0.12, 3.7, 1.5)])
def test_the_log_follows_the_stated_model(difference, rate, rest, response):
    log = NestedDosing(difference).log(3000)
    k, action, following = log["k"], log["action"], log["next_k"]
    noise = following - k - rate * (rest - k) - response * np.array([0, 0.25, 0.6])[action]
    assert_allclose([noise.mean(), noise.std(), np.corrcoef(noise, k)[0, 1]], [0, 0.25, 0], atol=0.012)
    assert_allclose(
        log["reward"],
        -0.5 * (action > 0) - 0.2 * (action == 2) - 3 * (1 - np.exp(-((following - 4) ** 2) / 0.8)),
    )
    assert_allclose(np.bincount(action) / len(log), [0.6, 0.25, 0.15], atol=0.01)


@pytest.mark.parametrize("difference", [0, 1])
def test_optimal_q_is_the_return_of_its_own_greedy_policy(difference):
    env, rng, grid = NestedDosing(difference), np.random.default_rng(0), np.linspace(1, 8, 701)
    policy = env.optimal_q(grid).argmax(1)
    for first_action in range(3):
        level, action, total = np.full(20_000, 3.5), np.full(20_000, first_action), 0
        for step in range(80):
            level, reward = env.advance(level, action, rng)
            total, action = total + 0.9**step * reward, policy[np.searchsorted(grid, level)]
        assert total.mean() == pytest.approx(env.optimal_q([3.5])[0, first_action], abs=0.05)


@pytest.mark.parametrize("name", [name for name in gymnasium.registry if name.startswith("nested_q/")])
def test_every_environment_takes_a_render_mode_of_none(name):
    for env in (gymnasium.make(name, render_mode=None), gymnasium.make_vec(name, 2, render_mode=None)):
        assert env.render_mode is None
        assert env.reset(seed=0)[0] in env.observation_space


def test_one_that_draws_nothing_refuses_another_mode():
    with pytest.raises(ValueError, match="draws nothing"):
        NestedDosing(render_mode="human")
