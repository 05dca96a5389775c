"""The guard on next values lets sound extrapolation through, and stops what feeds on itself."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import QUICK

import nested_q as nq
from benchmarks.problems import HeavyTails
from nested_q.approximators import GaussianProcess, HierarchicalLinear
from nested_q.envs import NestedDosing


def walk(drifts, gamma, chained=True):
    """Each column moves by its drift at every step, and the reward is their sum. So Q is exactly linear."""
    rng, shape = np.random.default_rng(0), (200, 7, len(drifts))
    x = rng.normal(size=shape)[:, :1] + np.outer(np.arange(7), drifts) + rng.normal(0, 0.1, shape).cumsum(1)
    states, following = (part.reshape(-1, len(drifts)) for part in (x[:, :-1], x[:, 1:]))
    data = nq.Transitions.from_arrays(
        states=states + (not chained) * 1e-6,
        actions=np.zeros(len(states)),
        rewards=rng.normal(states.sum(1), 0.1),
        next_states=following,
        episodes=np.arange(len(states)) // 6,
    )
    return data, (len(drifts) + sum(drifts) * gamma / (1 - gamma)) / (1 - gamma)


@pytest.mark.parametrize(
    ("drifts", "gamma", "chained"),
    [([0.5], 0.9, True), ([-0.5], 0.9, True), ([0.4, 0.3], 0.8, True), ([0.5], 0.95, False)],
)
def test_a_state_that_drifts_out_of_the_log_keeps_its_exact_value(drifts, gamma, chained):
    data, exact = walk(drifts, gamma, chained)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Q reaches")  # It does, rightly.
        model = nq.NFQI(HierarchicalLinear(), gamma=gamma).fit(data)
    q = model.posterior([[1.0] * len(drifts)])
    assert abs(q.mean.item() - exact) < 3 * q.sd.item() < 0.2 * abs(exact)


@pytest.mark.filterwarnings("ignore:Q reaches")
def test_a_recursion_that_diverges_is_held_and_the_user_is_told():
    """Tsitsiklis and Van Roy's example: x′ = 2x, so a line's slope grows by 2γ at every iteration."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 400)
    data = nq.Transitions.from_arrays(states=x, actions=0 * x, rewards=rng.normal(x, 0.1), next_states=2 * x)
    with pytest.warns(nq.FitWarning, match="held within that range"):
        model = nq.NFQI(HierarchicalLinear(), gamma=0.8).fit(data)
    assert np.abs(model.posterior(x).mean).max() < 10


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_an_outlying_reward_at_the_edge_of_a_small_group_does_not_run_away():
    problem = HeavyTails()
    model = nq.NFQI(GaussianProcess(), draws=48).fit(problem.sample(1013))
    error = model.posterior(problem.queries(), 1).mean - problem.optimal_q(problem.queries(), 1)
    assert np.sqrt(np.mean(error**2)) < 3


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
@pytest.mark.parametrize("name", ["linear", "forest"])
def test_a_wild_reward_in_a_small_group_leaves_the_background_alone(name):
    logs = [NestedDosing(0).log(200).assign(group=0), NestedDosing(1).log(20, 1).assign(group=1)]
    clean = pd.concat(logs, ignore_index=True).eval("episode = episode + 200 * group")
    roles = {role: role for role in ("episode", "time", "action", "reward", "group")}
    before, after = (
        nq.NFQI(QUICK[name], draws=32)
        .fit(nq.Transitions.from_frame(frame, state="k", background=0, **roles))
        .posterior([3.5, 4.0, 4.5], 0)
        for frame in (clean, clean.assign(reward=clean["reward"].mask(clean.index == 2407, 100)))
    )
    assert_allclose(after.mean, before.mean, atol=0.6)
    assert after.sd.mean() < 1.5 * before.sd.mean()
