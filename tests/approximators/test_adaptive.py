"""The factored model's default regression."""

import numpy as np
import pytest

import nested_q as nq

EFFECTS = {
    "cut point": lambda x: np.where(x[:, 3] > 0.4, 1.0, -1.0),
    "product": lambda x: x[:, 3] * x[:, 7],
    "bend": lambda x: np.cos(1.8 * x[:, 3]) - 0.2,
}


def fitted(effect, rows=1500):
    rng = np.random.default_rng(0)
    x, a = rng.normal(size=(rows, 20)), rng.integers(2, size=rows)
    rewards = x[:, 0] + np.abs(x[:, 1]) + a * effect(x) + rng.normal(size=rows)
    data = nq.Transitions.from_arrays(states=x, next_states=x, actions=a, rewards=rewards)
    return nq.NFQI(nq.FactoredModel(), gamma=0, draws=32).fit(data), rng.normal(size=(2000, 20))


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_it_finds_what_decides_the_action_among_twenty_columns(effect):
    model, x = fitted(effect)
    assert (model.predict(x) * effect(x)).mean() > 0.88 * effect(x).clip(0).mean()


def test_it_finds_no_effect_where_there_is_none():
    model, x = fitted(lambda x: 0)
    contrasts = np.diff(model.posterior(x).draws)[..., 0]
    lower, upper = np.quantile(contrasts, [0.05, 0.95], axis=0)
    assert np.abs(contrasts.mean(0)).mean() < 0.1
    assert np.mean((lower < 0) & (upper > 0)) > 0.85
