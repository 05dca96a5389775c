"""Labs are often log-normal, and the scale on which they are recorded must not decide the policy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import kurtosis, skew

import nested_q as nq
from nested_q._dynamics import tuning, warping

GAMMA = 0.95
SCALES = {
    "log-normal": lambda x: np.exp(1.5 * x),
    "capped above": lambda x: 100 - np.exp(x),
    "heavy-tailed": lambda x: np.sinh(1.5 * x),
}
pytestmark = pytest.mark.filterwarnings("ignore::nested_q.NearTieWarning")


def advance(x, actions, rng):
    """Action 1 raises both variables. The first costs up to 1 a step, the further it is from 0."""
    return 0.95 * x + 0.3 * rng.normal(size=x.shape) + 0.2 * (actions[:, None] - 0.5)


def log(recorded, episodes, seed, steps=40):
    rng = np.random.default_rng(seed)
    path, actions = [rng.normal(size=(episodes, 2))], rng.integers(2, size=(steps, episodes))
    for taken in actions:
        path.append(advance(path[-1], taken, rng))
    now, following = (np.stack(part, axis=1).reshape(-1, 2) for part in (path[:-1], path[1:]))
    return nq.Transitions.from_arrays(
        states=recorded(now),
        next_states=recorded(following),
        actions=actions.T.ravel(),
        rewards=-np.tanh(np.abs(now[:, 0])),
        episodes=np.arange(episodes).repeat(steps),
    )


def simulated_value(policy):
    rng = np.random.default_rng(0)
    x, total = rng.normal(size=(200, 2)), 0
    for step in range(30):
        total -= GAMMA**step * np.tanh(np.abs(x[:, 0])).mean()
        x = advance(x, np.asarray(policy(x)), rng)
    return total


def factored():
    return nq.NFQI(nq.FactoredModel(), gamma=GAMMA, draws=8)


@pytest.mark.parametrize("recorded", SCALES.values(), ids=SCALES)
def test_a_warp_makes_a_column_nearly_normal_and_leaves_other_shapes_alone(recorded):
    x = np.random.default_rng(0).normal(size=5000)
    inputs = np.c_[recorded(x), x, np.sign(x) + 0.1 * x]
    inputs = (inputs - inputs.mean(0)) / inputs.std(0)
    found = warping.warped(inputs, warping.learn_warps(inputs, np.ones(3, bool)))
    assert abs(skew(found[:, 0])) < 0.3
    assert abs(kurtosis(found[:, 0])) < 0.5
    assert_allclose(found[:, 1:], inputs[:, 1:])


@pytest.mark.parametrize("recorded", SCALES.values(), ids=SCALES)
def test_the_policy_gets_most_of_the_best_gain(recorded):
    model, rng = factored().fit(log(recorded, 60, seed=0)), np.random.default_rng(0)
    best, coin = map(simulated_value, (lambda x: x[:, 0] < 0, lambda x: rng.integers(2, size=len(x))))
    assert simulated_value(lambda x: model.predict(recorded(x))) - coin > 0.85 * (best - coin)


@pytest.mark.filterwarnings("ignore::nested_q.EvaluationWarning")
def test_a_slope_at_an_outlier_cannot_feed_its_own_value(monkeypatch):
    """Without their warp, these states have outliers with no neighbour beyond them."""
    monkeypatch.setattr(tuning, "IN_USE", tuning.Tuning(least_misfit=np.inf))
    data = log(SCALES["log-normal"], 12, seed=7)
    q = factored().fit(data).posterior(data.states).mean
    assert -1 / (1 - GAMMA) < q.min() < q.max() < 0
    always = nq.ope.assess(data, lambda states, _: np.tile([0, 1], (len(states), 1)), gamma=GAMMA)
    assert -1 / (1 - GAMMA) < always.verdict["value"].item() < 0
