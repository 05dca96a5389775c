import json
from copy import deepcopy

import gpytorch
import pyro.distributions as dist
import pytest
import torch
from gpytorch import constraints, kernels, priors
from numpy.testing import assert_allclose
from sklearn.base import clone
from support import trial, trial_table
from torch import nn

import nested_q as nq
from nested_q.approximators import BayesianNeural, GaussianProcess
from nested_q.model._estimator import fitted
from nested_q.model._settings_json import decode, encode, fingerprint

X = torch.linspace(-1, 2, 24).view(6, 4).sin()


class Residual(nn.Module):
    """It keeps none of its constructor's arguments as they are."""

    def __init__(self, n_inputs, share):
        super().__init__()
        self.inner, self.activation, self.gain = nn.Linear(n_inputs, n_inputs), torch.tanh, 1 / share

    def forward(self, inputs):
        return inputs + self.gain * self.activation(self.inner(inputs))


class Warped(kernels.RBFKernel):
    def __init__(self, bend):
        super().__init__(ard_num_dims=4)
        self.register_parameter("bend", nn.Parameter(torch.tensor(bend)))
        self.register_prior("bend_prior", priors.NormalPrior(1, 0.3), "bend")

    def forward(self, left, right, **options):
        return super().forward((self.bend * left).asinh(), (self.bend * right).asinh(), **options)


def through_json(value, classes=()):
    return decode(json.loads(json.dumps(encode(value))), classes)


def log_priors(kernel):
    return {
        name: prior.log_prob(at(owner)).sum().item() for name, owner, prior, at, _ in kernel.named_priors()
    }


def free(module):
    return [(name, parameter.requires_grad) for name, parameter in module.named_parameters()]


TWICE = kernels.RBFKernel()
KERNELS = [
    kernels.ScaleKernel(
        kernels.MaternKernel(
            0.5, ard_num_dims=2, active_dims=[1, 3], lengthscale_prior=priors.GammaPrior(3, 6)
        ),
        outputscale_prior=priors.LogNormalPrior(0, 2, transform=torch.exp),
    ),
    kernels.PeriodicKernel(period_length_prior=priors.UniformPrior(0, 9)).initialize(period_length=3.0)
    * kernels.RQKernel(alpha_constraint=constraints.Interval(1, 4, initial_value=2.0)).initialize(alpha=3.0)
    + kernels.LinearKernel(variance_prior=priors.HalfCauchyPrior(2.0)).requires_grad_(False),
    kernels.PolynomialKernel(
        3, priors.SmoothedBoxPrior(0.1, 0.5), constraints.Positive(torch.exp, torch.log)
    ),
    kernels.CosineKernel(
        period_length_constraint=constraints.Interval(1, 2, nn.Softsign(), torch.log)
    ).double(),
    kernels.SpectralMixtureKernel(2, ard_num_dims=4) + kernels.ConstantKernel(),
    kernels.PiecewisePolynomialKernel(1, lengthscale_prior=priors.HalfNormalPrior(2.0)) + TWICE * TWICE,
    kernels.ArcKernel(kernels.MaternKernel(), ard_num_dims=4),
    Warped(0.7),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_a_kernel_comes_back_with_its_priors_and_constraints(kernel):
    loaded, x = through_json(kernel, [Warped]), X.to(kernel.dtype)
    assert loaded(x, x[:2]).to_dense().equal(kernel(x, x[:2]).to_dense())
    assert (log_priors(loaded), free(loaded)) == (log_priors(kernel), free(kernel))
    bounds = [[repr(c) for *_, c in one.named_parameters_and_constraints()] for one in (loaded, kernel)]
    assert bounds[0] == bounds[1]
    assert log_priors(through_json(deepcopy(kernel), [Warped])) == log_priors(kernel)


def test_a_network_comes_back_with_its_ties_and_statistics():
    twice = nn.Linear(4, 4, bias=False)
    network = nn.Sequential(
        *(twice, nn.LeakyReLU(0.3), twice, nn.BatchNorm1d(4).requires_grad_(False), Residual(4, 3)),
        *(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 3, padding="same", padding_mode="reflect")),
        *(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten(), nn.LayerNorm(8), nn.Dropout()),
    )
    network(X)
    generator = torch.get_rng_state()
    loaded = through_json(network, [Residual])
    assert torch.get_rng_state().equal(generator)
    assert loaded.eval()(X).equal(network.eval()(X))
    assert (repr(loaded), free(loaded)) == (repr(network), free(network))
    with pytest.raises(nq.ModelFileError, match=r"classes=\[Residual\]"):
        through_json(network)


def changed(module, change):
    change(module)
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (changed(Residual(4, 1), lambda m: setattr(m, "activation", lambda x: x)), "is not data"),
        (changed(nn.Tanh(), lambda m: m.register_forward_hook(lambda *_: X)), "has a hook"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "ParametrizedLinear is not among"),
        (nn.Linear(2, 2).bfloat16(), "NumPy has no"),
        (changed(nn.Tanh(), lambda m: setattr(m, "owners", [m])), "contains itself"),
        (nn.Sequential(Residual(4, 1), type("Residual", (nn.Module,), {})()), "Rename one"),
        (
            changed(Warped(1.0), lambda m: m.register_prior("bend_prior", m.bend_prior, lambda k: k.bend**2)),
            "applies through a function",
        ),
    ],
    ids=["lambda", "hook", "parametrized", "bfloat16", "cycle", "namesake", "prior"],
)
def test_what_is_code_is_refused_when_saving(module, message):
    with pytest.raises(nq.ModelFileError, match=message):
        encode(module)


def test_a_file_can_name_only_listed_classes():
    with pytest.raises(nq.ModelFileError, match="not installed"):
        decode({"torch": {"module": {"class": "torch.nn.DataParallel", "base": "torch.nn.Module"}}}, ())
    with pytest.raises(nq.ModelFileError, match="does not build"):
        decode({"distribution": ["enable_validation", [0], False]}, ())


@pytest.mark.parametrize(
    "prior",
    [
        dist.HalfNormal(0.1),
        dist.HalfCauchy(2.0),
        dist.Exponential(3.0),
        dist.Chi2(3.0),
        dist.LogNormal(-1.0, 0.3),
        dist.InverseGamma(2.0, 3.0),
        dist.Weibull(2.0, 3.0),
        dist.FisherSnedecor(2.0, 3.0),
        torch.distributions.Gamma(2.0, 3.0),
        dist.HalfNormal(torch.tensor(0.1, dtype=torch.float64)),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_a_distribution_comes_back(prior):
    at = torch.tensor([0.2, 0.7]).double()
    assert through_json({"group_scale": prior})["group_scale"].log_prob(at).equal(prior.log_prob(at))


@pytest.mark.parametrize("prior", [dist.Normal(0.0, 1.0), dist.HalfNormal(torch.ones(2))], ids=repr)
def test_other_distributions_are_refused(prior):
    with pytest.raises(nq.ModelFileError, match="HalfCauchy, HalfNormal"):
        encode(prior)


def test_a_fingerprint_ignores_only_the_weights_that_a_fit_draws_anew():
    def of(width=3, is_free=True):
        return fingerprint(
            {"approximator": BayesianNeural(network=nn.Linear(4, width).requires_grad_(is_free))}
        )

    assert of() == of() != of(width=2)
    assert of(is_free=False) != of(is_free=False)


@pytest.mark.parametrize(
    ("approximator", "classes"),
    [
        (GaussianProcess(Warped(1.0) + KERNELS[0], inducing_points=16), [Warped]),
        (
            BayesianNeural(network=nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.GELU()), steps=5),
            [],
        ),
    ],
    ids=["kernel", "network"],
)
def test_a_saved_model_gives_the_same_answers(approximator, classes, tmp_path):
    assert repr(clone(approximator)) == repr(approximator)
    model = nq.NFQI(approximator, gamma=0.3, draws=8, scheme="two-stage", device="cpu").fit(trial())
    model.save(tmp_path / "model.nq")
    loaded = nq.load(tmp_path / "model.nq", device="cpu", classes=classes)
    assert_allclose(loaded.posterior(trial_table()).draws, model.posterior(trial_table()).draws, atol=1e-9)
    before, after = (fitted(one).q.phases[0][1] for one in (model, loaded))
    if isinstance(approximator, GaussianProcess):
        assert isinstance(after.kernel_, gpytorch.kernels.AdditiveKernel)
        assert after.kernel_.kernels[0].bend == before.kernel_.kernels[0].bend != 1
        assert after.log_marginal_likelihood_ == before.log_marginal_likelihood_
