from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import cells, regress, regression_design, trial
from torch import nn

import nested_q as nq
from nested_q.approximators import BayesianNeural
from nested_q.approximators._given_network import GivenNetwork
from nested_q.approximators._networks import Network

CPU = torch.device("cpu")
POINTS = torch.linspace(-1.8, 1.8, 9).double()[:, None]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def fit(network, truth, sizes=(400, 150), shared=True, **settings):
    groups, actions = cells(sizes, 1)
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (len(groups), 1))
    y = truth(x[:, 0], groups) + rng.normal(0, 0.1, len(x))
    design = replace(regression_design(x, actions, groups, 32), shared=shared)
    return regress(BayesianNeural(network=network, bodies=2, **settings), design, y)


def test_curves_are_learned_with_the_module_and_torchs_generator_left_alone():
    network = nn.Sequential(
        nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.Tanh(), nn.Dropout(0.5), nn.Linear(16, 16), nn.Tanh()
    )
    weight, generator = network[4].weight.clone(), torch.get_rng_state()
    model = fit(network, lambda x, group: np.sin(2 * x) + group * 0.5 * x**2, steps=100)
    assert_allclose(model.predict(POINTS, 0).mean(0), np.sin(2 * POINTS.numpy()), atol=0.1)
    assert_allclose(model.predict(POINTS, 1).mean(0), 0.5 * POINTS**2, atol=0.12)
    assert model.predict(POINTS + 6, 0).std(0).mean() > 4 * model.predict(POINTS, 0).std(0).mean()
    assert_allclose(model.predict(POINTS[:1], 0), model.predict(POINTS, 0)[:, :1], atol=1e-5)
    assert torch.get_rng_state().equal(generator)
    assert network[4].weight.equal(weight)
    assert (network.training, network[0].has_uninitialized_params()) == (True, True)


@pytest.mark.parametrize("shared", [True, False])
def test_a_frozen_body_keeps_its_features_and_so_extrapolates(shared):
    body = nn.Sequential(nn.Linear(1, 1), Apply(torch.sin)).requires_grad_(False)
    body[0].weight.fill_(9), body[0].bias.fill_(1)
    sizes = (200,) if shared else (0, 200)
    model = fit(body, lambda x, _: np.sin(9 * x + 1), sizes, shared, steps=10)
    assert_allclose(
        model.predict(2 * POINTS, int(not shared)).mean(0), np.sin(18 * POINTS.numpy() + 1), atol=0.2
    )


def test_a_perceptron_has_the_default_networks_prior_and_its_members_differ():
    given = GivenNetwork(nn.Sequential(nn.Linear(3, 8), nn.ReLU()), 3, 2, CPU)
    default, rng = Network(3, (8,), 2, "relu"), np.random.default_rng(0)
    x = torch.tensor([[0.0, 0.0, 0.0], [1.0, -2.0, 2.0]])
    spreads = [
        net(torch.tensor(rng.normal(size=(3000, sum(net.sizes)))).float(), x).std(0)
        for net in (given, default)
    ]
    assert_allclose(*spreads, rtol=0.1)
    first, second = given.hidden(given.layers(torch.tensor(given.initial_weights(2, rng))), x)
    assert not first.allclose(second, atol=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": nn.Linear}, "an instance of torch.nn.Module"),
        ({"network": nn.Tanh(), "hidden": (8,)}, "only one of them"),
        ({"network": nn.Linear(2, 8)}, r"cannot take the states as \(row, 4\)"),
        ({"network": nn.Flatten(0)}, r"for 7 rows it gave \(28,\)"),
        ({"network": nn.GRU(4, 3)}, "it gave a tuple"),
        ({"network": Apply(torch.log)}, "finite features"),
        ({"network": Apply(nn.functional.dropout)}, "the same features every time"),
        ({"network": nn.BatchNorm1d(4, track_running_stats=False)}, "whatever the other rows"),
    ],
)
def test_a_module_that_cannot_work_is_explained(settings, message):
    with pytest.raises(ValueError, match=message):
        nq.NFQI(BayesianNeural(**settings), draws=4).fit(trial())
