import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import cells, regress, regression_design, trial

import nested_q as nq
from nested_q.approximators import BayesianNeural, GaussianProcess, HierarchicalLinear, RandomForest
from nested_q.approximators._networks import Network


def test_a_member_depends_on_its_own_weights_alone_and_a_closed_gate_hides_an_input():
    network, rng = Network(2, (3,), 2, "tanh"), np.random.default_rng(0)
    weights, x = (
        torch.tensor(rng.standard_normal((4, sum(network.sizes)))),
        torch.tensor(rng.normal(size=(5, 2))),
    )
    assert_allclose(network(weights, x)[1], network(weights[1:2], x)[0])
    weights[0, 1] = 0
    moved = (network(weights, x + torch.tensor([0, 1])) - network(weights, x)).abs().amax((1, 2))
    assert moved[0] == 0 < moved[1:].min()


@pytest.mark.parametrize("width", [8, 128])
def test_the_prior_variance_is_that_of_the_relu_kernel_at_any_width(width):
    """E relu(z)² = Var z / 2 (Cho and Saul, 2009)."""
    network, x = Network(3, (width,), 2, "relu"), torch.tensor([[0.0, 0.0, 0.0], [1.0, -2.0, 2.0]]).double()
    weights = torch.tensor(np.random.default_rng(0).standard_normal((8000, sum(network.sizes))))
    assert_allclose(network(weights, x).var(0).mean(1), 1 + (1 + x.square().mean(1)) / 2, rtol=0.07)


@pytest.mark.parametrize(
    "settings", [{}, {"hidden": (16, 16, 16), "group_hidden": (8, 8), "activation": "silu"}]
)
def test_curves_are_learned_and_doubt_grows_beyond_the_data(settings):
    groups, actions = cells([400, 150], 1)
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (550, 1))
    y = np.sin(2 * x[:, 0]) + groups * 0.5 * x[:, 0] ** 2 + rng.normal(0, 0.1, 550)
    model = regress(BayesianNeural(**settings), regression_design(x, actions, groups, 64), y)
    points = torch.linspace(-1.8, 1.8, 9).double()[:, None]
    assert_allclose(model.predict(points, 0).mean(0), np.sin(2 * points.numpy()), atol=0.1)
    assert_allclose(model.predict(points, 1).mean(0), 0.5 * points**2, atol=0.12)
    assert model.predict(points + 6, 0).std(0).mean() > 4 * model.predict(points, 0).std(0).mean()


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (BayesianNeural, {"hidden": 32}),
        (BayesianNeural, {"group_hidden": (0,)}),
        (BayesianNeural, {"activation": "sine"}),
        (BayesianNeural, {"learning_rate": 0}),
        (GaussianProcess, {"kernel": "linear"}),
        (GaussianProcess, {"inducing_points": 0}),
        (HierarchicalLinear, {"inference": "gibbs"}),
        (RandomForest, {"max_features": 2}),
    ],
)
def test_bad_settings_are_named(kind, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        nq.NFQI(kind(**setting)).fit(trial())
