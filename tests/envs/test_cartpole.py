import math

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal

from nested_q.envs import NestedCartPole, collect

NAME = "nested_q/NestedCartPole-v0"
STATE, NEXT_STATE = ([f"{prefix}{column}" for column in range(4)] for prefix in ("x", "next_x"))


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_it_passes_gymnasiums_checker():
    check_env(gymnasium.make(NAME, force=5).unwrapped, skip_render_check=True)


def test_without_a_force_it_steps_exactly_as_gymnasiums():
    ours = NestedCartPole(failure_angle=math.radians(12), start_angle=0.05)
    theirs = gymnasium.make("CartPole-v1", sutton_barto_reward=True).unwrapped
    ours.reset(seed=0)
    theirs.state, ended, rng = ours.state.copy(), False, np.random.default_rng(0)
    while not ended:
        action = int(rng.integers(2))
        (state, *outcome), (expected, *expected_outcome) = ours.step(action), theirs.step(action)
        assert_array_equal(state, expected)
        assert outcome == expected_outcome
        ended = outcome[1]


@pytest.mark.parametrize(("force", "action", "newtons"), [(5, 0, -15), (5, 1, 5), (12, 1, -2)])
def test_the_force_changes_momentum_as_newton_says(force, action, newtons):
    env = NestedCartPole(force, start_angle=0)
    env.reset(seed=0)
    _, speed, _, spin = env.step(action)[0]
    assert 1.1 * speed + 0.1 * 0.5 * spin == pytest.approx(newtons * 0.02)


def test_the_vector_version_agrees_with_the_single_one():
    envs = gymnasium.make_vec(NAME, 16, force=5, start_position=2.3)
    log, single = collect({"pushed": envs}, 40), NestedCartPole(5)
    for row in log[::7].to_dict("records"):
        single.reset()
        single.state = np.array([row[name] for name in STATE])
        following, reward, terminal, *_ = single.step(row["action"])
        assert_allclose(following, [row[name] for name in NEXT_STATE], atol=1e-5)
        assert (reward, terminal) == (row["reward"], row["terminal"])
    failed = (log["next_x0"].abs() > 2.4) | (log["next_x2"].abs() > math.pi / 2)
    assert_array_equal(-log["reward"], failed)
    assert_allclose(log.query("time == 0")[STATE].abs().max(), [2.3, 0, 0.3, 0], rtol=0.15)


def test_a_vector_restarts_at_rest():
    envs = gymnasium.make_vec(NAME, 4, max_episode_steps=1)
    envs.reset(seed=0)
    assert envs.step(np.ones(4, int))[3].all()
    restarted = envs.step(np.ones(4, int))[0]
    assert not restarted[:, [1, 3]].any()
    assert np.abs(restarted[:, 0]).max() > 0.05


@pytest.mark.parametrize("setting", [{"force": math.nan}, {"failure_angle": 90}, {"start_position": 3}])
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        NestedCartPole(**setting)
