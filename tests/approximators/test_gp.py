import gpytorch
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import cells, regress, regression_design

from nested_q.approximators import GaussianProcess, gp

SAMPLES = 2


class NestedKernel(gpytorch.kernels.Kernel):
    """The model's kernel written out, on rows of (state..., action, group) with two actions."""

    def __init__(self, state_kernel, scales):
        super().__init__()
        self.state_kernel, self.scales = state_kernel, scales

    def forward(self, left, right, **_):
        state = self.state_kernel(left[:, :-2], right[:, :-2]).to_dense()
        action = (left[:, -2, None] == right[:, -2]).double() - 0.5
        terms = torch.stack([torch.ones_like(state), state, action, state * action], dim=2)
        return terms @ self.scales[0] ** 2 + (left[:, -1, None] * right[:, -1]) * (
            terms @ self.scales[1] ** 2
        )


class Exact(gpytorch.models.ExactGP):
    def __init__(self, rows, targets, noise, kernel):
        super().__init__(rows, targets, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        self.kernel = kernel

    def forward(self, rows):
        mean = self.train_targets.mean().expand(len(rows))
        return gpytorch.distributions.MultivariateNormal(mean, self.kernel(rows))


@pytest.mark.parametrize(
    ("kernel", "sizes", "inducing_points"),
    [
        ("matern52", (25, 10), 128),
        ("matern32", (25, 10), 128),
        ("rbf", (25, 10), 128),
        ("matern52", (150, 40), 30),
    ],
    ids=["exact", "exact-matern32", "exact-rbf", "inducing"],
)
def test_draws_match_gpytorchs_exact_posterior(kernel, sizes, inducing_points, monkeypatch):
    monkeypatch.setattr(gp, "affordable_samples", lambda _: SAMPLES)
    rng = np.random.default_rng(0)
    groups, actions = cells(sizes, 2)
    x = rng.uniform(-2, 2, len(groups))
    y = np.sin(2 * x) + actions * np.cos(x) + groups * (1 + x) + rng.normal(0, 0.2, len(x))
    model = GaussianProcess(kernel, inducing_points=inducing_points, robust=False)
    state = regress(model, regression_design(x[:, None], actions, groups, 1500 * SAMPLES), y).get_state()
    assert len(state["inducing"]) <= inducing_points

    points = torch.tensor([-1.5, -1.4, 0.0, 1.0, 2.4, 30.0]).double()
    shared, own = (model.predict(points[:, None], component) for component in (0, 1))
    draws = torch.stack([shared, shared + own], dim=3).flatten(1).unflatten(0, (SAMPLES, -1))
    queries = torch.cartesian_prod(points, *[torch.tensor([0.0, 1.0]).double()] * 2)
    smoothness = {"matern52": 2.5, "matern32": 1.5}.get(kernel)
    base = (
        gpytorch.kernels.MaternKernel(smoothness) if smoothness else gpytorch.kernels.RBFKernel()
    ).double()
    base.lengthscale = state["lengthscale"]
    for block in (0, SAMPLES - 1):
        noise = state["noise"][block, groups] ** 2
        rows = torch.tensor(np.c_[x, actions, groups])
        exact = Exact(rows, torch.tensor(y), noise, NestedKernel(base, state["prior"][block])).eval()
        with torch.no_grad():
            posterior = exact(queries)
            mean, covariance = posterior.mean, posterior.covariance_matrix
        sd = covariance.diag().sqrt()
        assert_allclose((draws[block].mean(0) - mean) / sd, 0, atol=0.12)
        assert_allclose(draws[block].std(0), sd, rtol=0.15)
        assert_allclose(draws[block].T.corrcoef(), covariance / sd / sd[:, None], atol=0.15)


@pytest.mark.parametrize("kernel", ["matern52", "matern32", "rbf"])
def test_the_quick_mean_uses_gpytorchs_kernel(kernel):
    groups, actions = cells((15, 5), 2)
    x = np.random.default_rng(0).uniform(-2, 2, (len(groups), 2))
    model = regress(GaussianProcess(kernel), regression_design(x, actions, groups, 8), np.sin(x).sum(1))
    points = model.get_state()["inducing"]  # There no draw has a remainder.
    assert_allclose(model.quick_mean(0)(points), model.predict(points, 0).mean(0), atol=1e-3)


@torch.no_grad()
def test_a_tiny_lengthscale_can_be_factored():
    """The search for lengthscales can pass through one, where points differ only in other inputs."""
    rng, model = np.random.default_rng(0), GaussianProcess()
    points = torch.tensor(np.c_[rng.integers(2, size=100) * 2.3, rng.uniform(-1, 1, 100)])
    model.set_state(
        {"inducing": points, "lengthscale": points.new_tensor([[1e-5, 3]]), "frequencies": points[:2]}
    )
    assert_allclose(model._features(points, points, model._root)[:, 1:].square().sum(1), 1, atol=1e-2)


@pytest.mark.parametrize("jitter", [0, 1e-12])
def test_repeated_states_without_noise(jitter):
    groups, actions = cells((200, 50), 2)
    rng = np.random.default_rng(0)
    x = rng.integers(-1, 2, len(groups)).astype(float)
    inputs = (x + jitter * rng.standard_normal(len(x)))[:, None]
    model = regress(
        GaussianProcess(), regression_design(inputs, actions, groups, 16), x**2 + actions + groups
    )
    points = torch.tensor([[-1.0], [0.0], [1.0]]).double()
    assert_allclose(model.predict(points, 0).mean(0), [[1, 2], [0, 1], [1, 2]], atol=0.01)
    assert_allclose(model.predict(points, 1).mean(0), 1, atol=0.01)


def test_an_irrelevant_input_gets_a_long_lengthscale():
    groups, actions = cells([200], 1)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 2))
    y = np.sin(2 * x[:, 0]) + rng.normal(0, 0.1, 200)
    relevant, irrelevant = regress(
        GaussianProcess(), regression_design(x, actions, groups, 8), y
    ).get_state()["lengthscale"][0]
    assert irrelevant > 10 * relevant
