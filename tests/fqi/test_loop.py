"""The loop against exact dynamic programming."""

import random

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from support import GAMMA, QUICK, STATES, tabular, trial, trial_table, value_iteration

import nested_q as nq
from nested_q.approximators import GaussianProcess, HierarchicalLinear

every_class = pytest.mark.parametrize("approximator", QUICK.values(), ids=QUICK)


def means(model):
    return np.array([model.posterior(np.arange(STATES), group).mean for group in model.groups_])


@pytest.mark.parametrize(
    ("scheme", "rows_behind"),
    [
        ("joint", [[0], [1], [2]]),
        ("separate", [[0], [1], [2]]),
        ("pooled", [[0, 1, 2]] * 3),
        ("two-stage", [[0, 1, 2], [1], [2]]),
        ("background-first", [[0], [1], [2]]),
        ("transfer", [[1, 2]] * 3),
    ],
)
def test_each_scheme_matches_value_iteration_on_its_rows(scheme, rows_behind):
    data = tabular(3, (150, 50, 50))
    model = nq.NFQI(HierarchicalLinear(), gamma=GAMMA, scheme=scheme).fit(data)
    assert model.converged_
    assert_allclose(means(model), [value_iteration(data, groups) for groups in rows_behind], atol=0.03)


@every_class
def test_each_class_matches_value_iteration(approximator):
    data = tabular(2, (100, 40))
    model = nq.NFQI(approximator, gamma=GAMMA, draws=32).fit(data)
    assert_allclose(means(model), [value_iteration(data, [group]) for group in (0, 1)], atol=0.08)


def test_noise_is_carried_through_the_recursion():
    """One state that leads to itself: Q and its error are the mean reward's, over 1 − γ."""
    rewards, zeros = np.random.default_rng(0).normal(1, 1, 400), np.zeros(400)
    data = nq.Transitions.from_arrays(states=zeros, actions=zeros, rewards=rewards, next_states=zeros)
    q = nq.NFQI(HierarchicalLinear(), gamma=0.9, draws=1000).fit(data).posterior([0])
    assert q.mean.item() == pytest.approx(10 * rewards.mean(), abs=0.06)
    assert q.sd.item() == pytest.approx(10 * rewards.std() / 20, rel=0.1)


@every_class
def test_a_reward_without_noise_does_not_mislead_later_tuning(approximator):
    """The first targets are exact and the later ones are not. Q = x / (1 − γ·0.8)."""
    x, noise = np.random.default_rng(0).normal(size=(2, 600))
    data = nq.Transitions.from_arrays(states=x, actions=0 * x, rewards=x, next_states=0.8 * x + 0.1 * noise)
    seen = []
    model = nq.NFQI(approximator, gamma=0.5, draws=16).fit(
        data, callbacks=[lambda step: seen.append(step.model.posterior([1.0]).mean.item())]
    )
    assert min(seen) > 0.8
    assert model.posterior([1.0]).mean.item() == pytest.approx(1 / 0.6, abs=0.1)


@every_class
def test_two_stage_trial_without_discount(approximator):
    """Starting with +1 pays less at once, but leads to the state where +1 pays 2."""
    rng = np.random.default_rng(0)
    first, second = rng.choice([-1, 1], (2, 400))
    middle = np.where(first > 0, "responder", "other")
    data = nq.Transitions.from_arrays(
        states=np.r_[["start"] * 400, middle],
        actions=np.r_[first, second],
        rewards=np.r_[0.5 * (first < 0), np.where(first > 0, 2 * (second > 0), 0.5 * (second < 0))],
        next_states=np.r_[middle, middle],
        terminals=np.repeat([False, True], 400),
        episodes=np.tile(np.arange(400), 2),
    )
    model = nq.NFQI(approximator, gamma=1, draws=16).fit(data)
    assert_allclose(
        model.posterior(["start", "responder", "other"]).mean, [[1, 2], [0, 2], [0.5, 0]], atol=0.05
    )
    assert model.predict(["start", "responder", "other"]).tolist() == [1, 1, -1]


@every_class
def test_a_fit_is_seeded_and_leaves_no_trace(approximator, tmp_path, monkeypatch):
    def global_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        defaults = (torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads())
        return (
            random.getstate(),
            numpy_state,
            torch.get_rng_state().numpy(),
            list(pyro.get_param_store()),
            defaults,
        )

    monkeypatch.chdir(tmp_path)
    before, frame = global_state(), trial_table()
    model = nq.NFQI(approximator, gamma=0.5, draws=10)
    draws = model.fit(trial()).posterior(frame).draws
    assert_equal(global_state(), before)
    assert not list(tmp_path.iterdir())
    assert vars(approximator).keys() == approximator.get_params(deep=False).keys()
    assert_array_equal(model.fit(trial(frame[::-1])).posterior(frame).draws, draws)
    assert not np.array_equal(model.set_params(seed=1).fit(trial()).posterior(frame).draws, draws)


@pytest.mark.parametrize("name", ["linear", "gp"])
def test_results_follow_the_units_of_the_data(name):
    frame = trial_table(80).assign(left=False)
    rescaled = frame.assign(level=1e6 * frame["level"] + 1e8, outcome=1e-4 * frame["outcome"] + 0.01)
    model = nq.NFQI(QUICK[name], gamma=0.5)
    plain, other = (model.fit(trial(table)).posterior(table).mean for table in (frame, rescaled))
    assert_allclose((other - 0.02) / 1e-4, plain, atol=0.03)


@every_class
@pytest.mark.parametrize("reward", [0.0, 3.0])
def test_constant_states_and_rewards(approximator, reward):
    frame = trial_table().assign(level=0.1, site="only", outcome=reward, left=False)
    q = nq.NFQI(approximator, gamma=0.5, draws=8).fit(trial(frame)).posterior(frame.assign(level=5.0))
    assert_allclose(q.draws, 2 * reward, atol=1e-3)


@every_class
def test_q_range_bounds_every_draw(approximator):
    frame = trial_table(80)
    model = nq.NFQI(approximator, gamma=0.5, draws=16, q_range=(0, 1.5)).fit(trial(frame))
    q = model.posterior(frame)
    assert q.draws.min() >= 0
    assert q.draws.max() <= 1.5
    assert np.corrcoef(q.mean[:, 0], frame["level"])[0, 1] < -0.5


def test_history_callbacks_and_progress(capsys):
    seen = []
    model = nq.NFQI(HierarchicalLinear(), scheme="two-stage")
    model.fit(trial(), callbacks=[lambda step: seen.append((step.phase, step.iteration))], progress=True)
    assert seen == list(zip(model.history_["phase"], model.history_["iteration"], strict=True))
    assert (model.history_.groupby("phase")["error"].last() < model.tol).all()
    output = capsys.readouterr()
    assert "foreground" in output.err
    assert not output.out


def test_a_callback_can_use_the_fit_so_far_and_stop_it():
    frame, snapshots = trial_table(), []

    def stop_at_three(step):
        snapshots.append(step.model.posterior(frame).mean)
        return step.iteration == 3

    model = nq.NFQI(HierarchicalLinear()).fit(trial(), callbacks=[stop_at_three])
    assert (len(model.history_), model.converged_) == (3, False)
    assert_array_equal(model.posterior(frame).mean, snapshots[-1])


def test_an_interrupted_fit_leaves_the_old_one():
    def interrupt(_):
        raise KeyboardInterrupt

    frame, model = trial_table(), nq.NFQI(HierarchicalLinear()).fit(trial())
    before = model.posterior(frame).draws
    with pytest.raises(KeyboardInterrupt):
        model.fit(tabular(), callbacks=[interrupt])
    assert_array_equal(model.posterior(frame).draws, before)


def test_too_few_iterations_warn():
    with pytest.warns(nq.FitWarning, match="not converged after 3 iterations"):
        model = nq.NFQI(HierarchicalLinear(), max_iter=3).fit(trial())
    assert not model.converged_


@pytest.mark.filterwarnings("ignore:The fit gave some next states")
def test_q_beyond_the_rewards_warns():
    """Action 1 is logged near 0 only, where its reward climbs steeply: a line through it overshoots."""
    rng = np.random.default_rng(0)
    actions = np.arange(200) % 2
    states = rng.uniform(0, 1, 200) * np.where(actions, 1, 10)
    data = nq.Transitions.from_arrays(
        states=states, actions=actions, rewards=states * actions, next_states=states
    )
    with pytest.warns(nq.FitWarning, match="rewards allow only"):
        nq.NFQI(HierarchicalLinear(), gamma=0.1).fit(data)


@pytest.mark.parametrize(("scheme", "message"), [("joint", "borrowed"), ("separate", "never recommended")])
def test_an_action_unseen_in_a_group_is_flagged(scheme, message):
    frame = trial_table(80)
    frame.loc[(frame["kidney"] == "renal") & (frame["dose"] == "high"), "dose"] = "low"
    with pytest.warns(nq.FitWarning, match=f"'high' is never seen in group 'renal'.*{message}"):
        model = nq.NFQI(HierarchicalLinear(), gamma=0.5, scheme=scheme).fit(trial(frame))
    assert ("high" in model.predict(frame, "renal")) == (scheme == "joint")
    assert "high" in model.predict(frame, "typical")
    assert np.isfinite(model.summary(trial(frame)).to_numpy()).all()


def test_data_that_cannot_be_fitted():
    frame = trial_table()
    with pytest.raises(nq.DataError, match="gamma = 1 needs episodes that end"):
        nq.NFQI(HierarchicalLinear(), gamma=1).fit(trial(terminal=None))
    with pytest.raises(nq.DataError, match="no row that is terminal or has a next state"):
        nq.NFQI(HierarchicalLinear()).fit(
            trial(frame[frame["week"] == 0], terminal=None, last_rows="truncated")
        )
    with pytest.raises(nq.DataError, match="Expected Transitions"):
        nq.NFQI(HierarchicalLinear()).fit(frame)


@pytest.mark.parametrize(
    "setting",
    [
        {"gamma": 1.1},
        {"gamma": "0.9"},
        {"scheme": "nested"},
        {"draws": 1},
        {"draws": 2.5},
        {"q_range": (1, 0)},
        {"tol": 0},
        {"max_iter": 0},
        {"seed": -1},
        {"perturbation": "patient"},
        {"backup": "min"},
        {"pessimism": -1},
        {"dynamics": GaussianProcess},
        {"device": "gpu"},
        {"device": "cuda:99"},
        {"approximator": GaussianProcess},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        nq.NFQI(HierarchicalLinear()).set_params(**setting).fit(trial())


def test_scikit_learn_conventions():
    model = nq.NFQI(HierarchicalLinear(), gamma=0.5).set_params(approximator__interactions=False).fit(trial())
    before = model.posterior(trial_table()).draws
    fresh = clone(model)
    assert fresh.get_params()["approximator__interactions"] is False
    with pytest.raises(NotFittedError):
        fresh.predict(trial_table())
    model.set_params(q_range=(0, 0.1), scheme="pooled")
    assert_array_equal(model.posterior(trial_table()).draws, before)


def test_the_backup_changes_nothing_where_no_maximum_is_taken():
    frame = trial_table()
    plain, debiased = (
        nq.NFQI(HierarchicalLinear(), gamma=0, backup=backup).fit(trial()).posterior(frame).draws
        for backup in ("max", "debiased")
    )
    assert_array_equal(plain, debiased)
