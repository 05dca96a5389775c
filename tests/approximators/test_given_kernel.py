import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from gpytorch.constraints import Interval
from gpytorch.priors import LogNormalPrior, UniformPrior
from linear_operator import to_linear_operator
from numpy.testing import assert_allclose
from support import cells, regress, regression_design, trial

import nested_q as nq
from nested_q.approximators import GaussianProcess, gp
from nested_q.model._estimator import fitted


class Laplace(kernels.Kernel):
    """As users write them: it ignores `diag`."""

    has_lengthscale = True

    def forward(self, left, right, **_):
        return (-((left[:, None] - right) / self.lengthscale).abs().sum(2)).exp()


class Sigmoid(kernels.Kernel):
    def forward(self, left, right, **_):
        return torch.tanh(3 * left @ right.T + 1)


class Exact(gpytorch.models.ExactGP):
    """One group and one action leave an intercept, and the kernel times an amplitude."""

    def __init__(self, inputs, targets, kernel, scales, noise):
        super().__init__(inputs, targets, gpytorch.likelihoods.GaussianLikelihood().double())
        self.likelihood.noise = noise**2
        self.kernel, self.intercept = kernel, scales[0] ** 2
        self.amplitude = scales[1] ** 2 / kernel(inputs, diag=True).mean().item()

    def forward(self, inputs):
        covariance = to_linear_operator(self.intercept + self.amplitude * self.kernel(inputs).to_dense())
        mean = self.train_targets.mean().expand(len(inputs))
        return gpytorch.distributions.MultivariateNormal(mean, covariance)


def curve(n, copies=1):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (n, 2)).repeat(copies, axis=0)
    return x, 5 + np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + rng.normal(0, 0.2, len(x))


def fit(kernel, n=60, **settings):
    x, y = curve(n)
    groups, actions = cells([n], 1)
    return regress(GaussianProcess(kernel, **settings), regression_design(x, actions, groups, 8), y)


KERNELS = {
    "named": ("matern32", 40, 128),
    "sum": (kernels.ScaleKernel(kernels.RQKernel(active_dims=[0])) + kernels.LinearKernel(), 40, 128),
    "product": (kernels.PeriodicKernel(active_dims=[0]) * kernels.MaternKernel(1.5), 40, 128),
    "low rank": (kernels.PolynomialKernel(3), 100, 128),
    "subclass": (Laplace(ard_num_dims=2), 40, 128),
    "inducing": (kernels.MaternKernel(ard_num_dims=2), 150, 40),
}


@pytest.mark.parametrize(("kernel", "n", "inducing_points"), KERNELS.values(), ids=KERNELS)
def test_at_gamma_zero_a_fit_is_gpytorchs_exact_process(kernel, n, inducing_points, monkeypatch):
    monkeypatch.setattr(gp, "affordable_samples", lambda _: 2)
    # Only a state that five subjects share can be an inducing point.
    x, y = curve(n, copies := 5 if n < inducing_points else 1)
    states = 10 + 3 * x
    data = nq.Transitions.from_arrays(
        states=states, actions=np.zeros(len(y), int), rewards=y, next_states=states, terminals=np.isfinite(y)
    )
    approximator = GaussianProcess(kernel, inducing_points=inducing_points, robust=False)
    model = nq.NFQI(approximator, gamma=0, draws=2000, device="cpu").fit(data)
    process = fitted(model).q.phases[0][1]
    state, targets = process.get_state(), torch.tensor(y)
    queries = 10 + 3 * np.array([[-1.5, 0], [-1.4, 0], [0, 1], [2.4, -1], [3, 3], [3.1, 3], [30, -30]])
    inputs, points = (torch.tensor((s - states.mean(0)) / states.std(0)) for s in (states, queries))

    exact = Exact(inputs, targets, process.kernel_, state["modal_prior"][0], state["modal_noise"][0])
    evidence = (
        n
        * copies
        * gpytorch.ExactMarginalLogLikelihood(exact.likelihood, exact)(exact(inputs), targets).item()
    )
    assert -1e-3 < evidence - process.log_marginal_likelihood_ < (0.02 if n < inducing_points else 2)

    draws = torch.tensor(model.posterior(queries).draws[:1000, :, 0])  # Those of one sample of the scales.
    exact = Exact(inputs, targets, process.kernel_, state["prior"][0, 0], state["noise"][0, 0]).eval()
    with torch.no_grad():
        posterior = exact(points)
        mean, sd, covariance = posterior.mean, posterior.stddev, posterior.covariance_matrix
    assert_allclose((draws.mean(0) - mean) / sd, 0, atol=0.15)
    assert_allclose(draws.std(0), sd, rtol=0.1)
    assert_allclose(
        draws.T.corrcoef(), covariance / sd / sd[:, None], atol=0.3 if isinstance(kernel, str) else 0.2
    )


def test_the_kernel_found_is_as_likely_as_gpytorchs_own_optimum():
    process, (x, y) = fit(kernels.RBFKernel(ard_num_dims=2), 100), map(torch.tensor, curve(100))
    state = process.get_state()
    exact = Exact(x, y, process.kernel_, state["modal_prior"][0], state["modal_noise"][0])
    evidence = gpytorch.ExactMarginalLogLikelihood(exact.likelihood, exact)
    optimizer = torch.optim.LBFGS(exact.kernel.parameters(), line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := -100 * evidence(exact(x), y)).backward()
        return value

    optimizer.step(loss)
    assert -loss().item() == pytest.approx(process.log_marginal_likelihood_, abs=0.5)


def test_priors_constraints_and_fixed_parameters_hold_and_the_given_kernel_is_unchanged():
    kernel = (
        kernels.RBFKernel(active_dims=[0], lengthscale_constraint=Interval(0.2, 0.4))
        + kernels.RBFKernel(active_dims=[1], lengthscale_prior=LogNormalPrior(np.log(20), 0.01))
        + kernels.LinearKernel().requires_grad_(False)
    )
    before = {name: value.clone() for name, value in kernel.state_dict().items()}
    bounded, informed, fixed = fit(kernel).kernel_.kernels
    assert 0.32 < bounded.lengthscale < 0.4  # From 0.3. Other samples stop between 0.33 and 0.37.
    assert informed.lengthscale.item() == pytest.approx(20, rel=0.02)
    assert fixed.raw_variance == 0
    torch.testing.assert_close(dict(kernel.state_dict()), before, rtol=0, atol=0)
    assert kernel.training


def test_a_kernel_with_nothing_to_learn_and_its_scale_does_not_matter():
    small, large = (kernels.ScaleKernel(kernels.RBFKernel()).requires_grad_(False) for _ in range(2))
    large.outputscale = 1e4
    first, second = fit(small, 30), fit(large, 30)
    assert first.log_marginal_likelihood_ == pytest.approx(second.log_marginal_likelihood_, abs=1e-3)
    assert second.kernel_.base_kernel.lengthscale.item() == pytest.approx(np.log(2))


def test_no_draw_varies_with_an_input_that_the_kernel_ignores():
    process = fit(kernels.MaternKernel(0.5, active_dims=[0]), inducing_points=10)
    draws = process.predict(torch.tensor([[0.3, 0], [0.3, 5], [9, 0], [9, 5]]).double(), 0)
    assert_allclose(draws[:, ::2], draws[:, 1::2], atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (kernels.MaternKernel, "an instance of a GPyTorch kernel"),
        (kernels.MaternKernel(ard_num_dims=2), r"cannot take the states as \(row, 4\)"),
        (kernels.MaternKernel(active_dims=[7]), r"cannot take the states as \(row, 4\)"),
        (kernels.RBFKernel(batch_shape=torch.Size([2])), "one number for a pair"),
        (kernels.RBFKernel(lengthscale_prior=UniformPrior(0.01, 0.02)), "Interval constraint"),
        (Sigmoid(), "not positive semi-definite"),
    ],
)
def test_a_kernel_that_cannot_work_is_explained(kernel, message):
    with pytest.raises(ValueError, match=message):
        nq.NFQI(GaussianProcess(kernel), draws=4).fit(trial())


@pytest.mark.parametrize("name", ["kernel_", "log_marginal_likelihood_"])
def test_what_is_learned_needs_a_fit(name):
    with pytest.raises(AttributeError, match="fit"):
        getattr(GaussianProcess(), name)
