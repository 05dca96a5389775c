import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.optimize import approx_fprime, root

from nested_q._studies import ope as study
from nested_q.envs import NestedGlioma, NestedHIV, SparseReward, SparseVectorReward, collect, hiv, score

FOREGROUNDS = {"HIV": {"resistance": 0.75}, "Glioma": {"resistance": 0.75}, "Gridworld": {"wind": 0.2}}


def make(name, **settings):
    return gymnasium.make(f"nested_q/Nested{name}-v0", **settings)


@pytest.mark.parametrize("name", FOREGROUNDS)
def test_the_checker_passes_and_a_wrong_setting_is_named(name):
    check_env(make(name, **FOREGROUNDS[name]).unwrapped)
    (setting,) = FOREGROUNDS[name]
    with pytest.raises(ValueError, match=setting):
        make(name, **{setting: 75})


@pytest.mark.parametrize(("name", "steps"), [("HIV", 3), ("Glioma", 5), ("Gridworld", 30)])
def test_the_vector_version_steps_and_restarts_as_gymnasiums_own_would(name, steps):
    ours, theirs = (
        gymnasium.make_vec(f"nested_q/Nested{name}-v0", 3, mode, max_episode_steps=steps)
        for mode in ("vector_entry_point", "sync")
    )
    assert_allclose(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    rng = np.random.default_rng(0)
    for _ in range(2 * steps):
        actions = rng.integers(2, size=3) + (name != "Glioma")
        for found, expected in zip(ours.step(actions)[:4], theirs.step(actions)[:4], strict=True):
            assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("rounded", "growth"),
    [
        ((1e6, 3198, 0, 0, 0, 10), 3.699),
        ((967839, 621, 76, 6, 415, 353108), -0.00262),
        ((163573, 5, 11945, 46, 63919, 24), -0.0304),
    ],
)
def test_the_hiv_equilibria_and_their_stability(rounded, growth):
    def slopes(state):
        return np.array(hiv._slopes(*state, 0, 0))

    exact = root(slopes, rounded).x
    assert_array_equal(exact.round(), rounded)
    assert_allclose(slopes(exact), 0, atol=1e-3)
    jacobian = approx_fprime(exact, slopes, 1e-6 * (1 + exact))
    assert np.linalg.eigvals(jacobian).real.max() == pytest.approx(growth, rel=3e-3)


def test_the_check_steps():
    (env := NestedHIV()).reset()
    observed, reward, *_ = env.step(3)
    assert_allclose(
        [*10**observed, reward], [200992.28, 56.1284, 859.797, 27.0339, 3460.876, 26.3453, 16019.23], 3e-6
    )
    (env := NestedGlioma()).reset()
    observed, reward, *_ = env.step(1)
    assert_allclose([*observed, reward + 0.5], [0.786628, 6.319849, 35.448125, 5.912209, 0.649817], 2e-6)


def test_a_viral_rebound_matches_a_stiff_solver():
    (env := NestedHIV()).reset()
    for _ in range(39):
        state = 10 ** env.step(3)[0]
    exact = solve_ivp(lambda _, y: hiv._slopes(*y, 0, 0), (0, 5), state, "Radau", rtol=1e-9, atol=1e-9).y[
        :, -1
    ]
    assert_allclose(10 ** env.step(0)[0], exact, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "action", "returns"),
    [("HIV", 1, [237485, 87759]), ("HIV", 3, [190978, 203520]), ("Glioma", 1, [2.960, -1.202])],
)
def test_constant_treatment(name, action, returns):
    envs = {"background": make(name), "foreground": make(name, **FOREGROUNDS[name])}
    always = np.eye(envs["background"].action_space.n)[[action]]
    assert_allclose(score(envs, 1, lambda *_: always, gamma=0.9)["value"], returns, rtol=1e-5, atol=5e-4)


def test_the_gridworlds_exact_values():
    sparse, dense = study.TASKS["sparse gridworld"], study.TASKS["dense gridworld"]
    assert_allclose([study.exact_value(sparse), study.exact_value(dense)], [0.219714188, -0.137061565])
    windy = dense._replace(settings={"dense": True, "wind": 0.2})
    values = score({0: windy.vector(20_000)}, 20_000, windy.policy, gamma=0.9)["value"]
    assert values.mean() == pytest.approx(study.exact_value(windy), abs=3 * values.sem())


@pytest.mark.parametrize("is_vector", [False, True])
def test_sparse_rewards_leave_the_episodes_alone(is_vector):
    env = gymnasium.make_vec("nested_q/NestedGlioma-v0", 30) if is_vector else make("Glioma")
    wrapped = (SparseVectorReward if is_vector else SparseReward)(env, 0.3)
    bare, sparse, again = (collect({0: e}, 30) for e in (env, wrapped, wrapped))
    is_kept = sparse["reward"] != 0
    assert is_kept.mean() == pytest.approx(0.7, abs=0.04)
    assert bare[is_kept].equals(sparse[is_kept])
    assert sparse.equals(again)
