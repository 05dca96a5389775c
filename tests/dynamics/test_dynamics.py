"""`dynamics=` against closed forms and exact dynamic programming."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from support import GAMMA, QUICK, STATES, tabular, trial, trial_table, value_iteration

import nested_q as nq
from nested_q._dynamics.sources import choose, source_of
from nested_q.approximators import HierarchicalLinear
from nested_q.model._fitting import set_up
from nested_q.model._settings import with_discount

LINEAR = HierarchicalLinear()
SLOPES = (0.5, 0.8)
unconverged = pytest.mark.filterwarnings("ignore:.*not converged")


def model_based(approximator=LINEAR, dynamics=LINEAR, **settings):
    return nq.NFQI(approximator, dynamics=dynamics, **{"gamma": GAMMA, "draws": 16} | settings)


def steps(states, following, rewards, actions=0, groups=0, **more):
    return nq.Transitions.from_arrays(
        states=states,
        actions=np.broadcast_to(actions, len(states)),
        rewards=rewards,
        next_states=following,
        groups=np.broadcast_to(groups, len(states)),
        background=0,
        **more,
    )


def autoregression(rows, noise=0.3):
    """x′ = slope·x + noise, with a slope for each group, and the reward x. So Q = x / (1 − γ·slope)."""
    rng, groups = np.random.default_rng(0), np.arange(rows) % 2
    x = rng.normal(size=rows)
    return steps(x, np.take(SLOPES, groups) * x + noise * rng.normal(size=rows), x, groups=groups)


def learned(data):
    model = model_based()
    setup, rngs = set_up(data, None, with_discount(model.get_params(deep=False), data))
    return source_of(model.get_params(deep=False), setup, setup.phases[0], rngs[0])._simulator


def stepped(simulator, states, rng):
    zeros = np.zeros(len(states), dtype=int)
    return simulator(states, zeros, zeros, rng.random((len(states), 1, 1 + states.shape[1])))


@pytest.mark.parametrize("gamma", [0.8, 0.95], ids=["one step a row", "three steps a row"])
def test_noisy_linear_dynamics_give_the_closed_form(gamma):
    model = model_based(gamma=gamma).fit(autoregression(3000))
    for group, slope in enumerate(SLOPES):
        q = model.posterior([0.0, 1.0], group).mean
        assert (q[1] - q[0]).item() == pytest.approx(1 / (1 - gamma * slope), rel=0.05)
    errors = model.dynamics_error_.set_index("quantity")["rmse"]
    assert_allclose(errors["change in x0"], [0.3, 0.3], rtol=0.12)
    assert errors["reward"].max() < 0.01


@unconverged
@pytest.mark.parametrize("gamma", [0.8, 0.95])
def test_imagined_rows_are_not_evidence(gamma):
    """6,000 rows are imagined from 200, and Q must stay as uncertain as the 200 leave it."""
    model = model_based(gamma=gamma, draws=200, max_iter=60).fit(autoregression(200))
    assert model.history_["chosen"].argmax() > 20
    # Q(0) = γ·c / (1 − γ)(1 − γ·slope), where the intercept c has an error of 0.3 / √100.
    expected = gamma * 0.03 / (1 - gamma) / (1 - gamma * SLOPES[1])
    assert 0.7 < model.posterior([0.0], 1).sd.item() / expected < 1.5


@pytest.mark.parametrize(
    ("scheme", "rows_behind"),
    [
        ("joint", [[0], [1]]),
        ("separate", [[0], [1]]),
        ("pooled", [[0, 1]] * 2),
        ("two-stage", [[0, 1], [1]]),
        ("transfer", [[1]] * 2),
    ],
)
def test_categories_and_endings_match_value_iteration_in_each_scheme(scheme, rows_behind):
    data = tabular(2, (150, 100))
    model = model_based(scheme=scheme).fit(data)
    means = [model.posterior(np.arange(STATES), group).mean for group in (0, 1)]
    assert_allclose(means, [value_iteration(data, groups) for groups in rows_behind], atol=0.1)


@unconverged
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("approximator", QUICK.values(), ids=QUICK)
def test_each_class_serves_for_both_models(approximator, device):
    model = model_based(approximator, approximator, gamma=0.5, max_iter=30, device=device)
    model.fit(autoregression(600, 0.1))
    assert model.history_["score"].count() > 1
    assert_allclose(model.posterior([-1.0, 1.0], 1).mean.ravel(), np.array([-1, 1]) / 0.6, atol=0.25)


def test_noise_keeps_its_size_and_correlation_where_it_was_seen():
    rng = np.random.default_rng(0)
    x, shock = rng.uniform(-1, 1, (4000, 2)), rng.normal(size=(4000, 1))
    dynamics = learned(steps(x, x + np.where(x[:, :1] > 0, 1.0, 0.1) * shock * [1, -2], x[:, 0]))
    for place, size in ((-0.5, 0.1), (0.5, 1.0)):
        states = np.c_[place + rng.uniform(-0.4, 0.4, 2000), x[:2000, 1]]
        noise = stepped(dynamics, states, rng).next_states[:, 0] - states
        assert_allclose(noise.std(0), [size, 2 * size], rtol=0.15)
        assert np.corrcoef(noise.T)[0, 1] < -0.95


def test_noise_does_not_carry_a_bounded_column_out_of_its_range():
    rng = np.random.default_rng(0)
    days = rng.integers(8, size=500).astype(float)
    dynamics = learned(steps(days, (days + rng.integers(-2, 3, 500)).clip(0, 7), days))
    following = stepped(dynamics, days[:, None], rng).next_states
    assert (following.min(), following.max()) == (0, 7)


def test_an_ending_and_its_reward_stay_sharp():
    x = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    following = x + 0.2 * x[:, ::-1]
    ends = following[:, 0] > 0.8
    dynamics = learned(steps(x, following, -1.0 * ends, terminals=ends))
    rewards = stepped(dynamics, np.array([[0.8, -0.2], [0.8, 0.2]]), np.random.default_rng(0)).rewards
    assert_array_equal(rewards.round(2), [0, -1])


@unconverged
def test_a_rollout_is_cut_where_it_leaves_the_data_and_charged_the_worst():
    x = np.random.default_rng(0).uniform(0, 1, 300)
    rewards = np.r_[-2.0, np.zeros(299)]
    with pytest.warns(nq.FitWarning, match="100% .* cut short"):
        last = model_based(max_iter=1).fit(steps(x, x + 0.5, rewards)).history_.iloc[-1]
    # Of 20 or 21 steps, two or three lie within the logged range of 0 to 1.5.
    assert last["cut"] == 1
    assert -2 * 19 <= last["score"] <= -2 * 17


def test_the_model_is_uncertain_far_from_the_data():
    dynamics, zeros = learned(autoregression(200)), np.zeros(2, dtype=int)
    assert_array_equal(dynamics.is_uncertain(np.array([[0.0], [40.0]]), zeros, zeros), [0, 1])


def test_the_last_round_is_kept_unless_it_is_clearly_worse():
    noise = np.tile([-1.0, 1.0], 50)  # Its standard error is 0.1.
    totals = np.array([0 * noise, noise - 0.05, noise - 0.2, noise - 0.5])
    assert choose(totals, [False] * 4) == 1
    assert choose(totals, [True] * 4) == 2
    assert choose(np.zeros((3, 10)), [False] * 3) == 2


@unconverged
def test_the_model_is_the_chosen_iterate(monkeypatch):
    monkeypatch.setattr("nested_q._dynamics.sources.choose", lambda *_: 0)
    seen = []
    model = model_based(QUICK["neural"], max_iter=30).fit(
        autoregression(200), callbacks=[lambda step: seen.append(step.model.posterior([1.0], 1).draws)]
    )
    chosen = model.history_["chosen"].argmax()
    assert chosen < len(seen) - 1
    assert_array_equal(model.posterior([1.0], 1).draws, seen[chosen])


def test_a_callback_keeps_the_iterate_that_it_stops_at():
    model = model_based().fit(autoregression(200), callbacks=[lambda step: step.iteration == 23])
    assert model.history_["chosen"].tolist() == [False] * 22 + [True]


@unconverged
def test_a_real_table_with_forbidden_actions_is_seeded_and_saved(tmp_path):
    model = model_based(forbid=[("high", ("level", "<", 0))], max_iter=30).fit(trial())
    table = trial_table()
    assert "high" not in model.predict(table[table["level"] < 0])
    # A category that never changes is known exactly.
    assert not model.dynamics_error_.query("quantity == 'change in site=west'")["rmse"].fillna(0).any()
    model.save(tmp_path / "model.nq")
    for other in (clone(model).fit(trial()), nq.load(tmp_path / "model.nq")):
        assert_array_equal(other.posterior(table).draws, model.posterior(table).draws)
        pd.testing.assert_frame_equal(other.dynamics_error_, model.dynamics_error_)
        pd.testing.assert_frame_equal(other.history_, model.history_)


def test_one_step_episodes_are_refused():
    x = np.arange(20.0)
    with pytest.raises(nq.DataError, match="too few rows with a next state"):
        model_based().fit(steps(x, x, x, terminals=np.ones(20, dtype=bool)))
