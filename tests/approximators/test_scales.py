"""The Pyro model of the scales, and the routes to its posterior."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.base import clone
from support import QUICK, cells, regress, regression_design, trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.approximators._gaussian import inference, priors
from nested_q.approximators._gaussian.likelihood import MarginalLikelihood
from nested_q.approximators._gaussian.priors import ScalePrior
from nested_q.approximators._gaussian.regression import Regression, with_intercept
from nested_q.approximators._pyro import seeded

GAUSSIAN = pytest.mark.parametrize("name", ["linear", "gp", "neural"])


def small_problem(difference, n_actions=1, **options):
    rng = np.random.default_rng(0)
    groups, actions = cells([40 // n_actions, 20 // n_actions], n_actions)
    x = rng.standard_normal(len(groups))
    y = 0.6 * x + difference * groups * (1 - x) + rng.normal(0, 0.7, len(x))
    design = regression_design(x[:, None], actions, groups, 2)
    likelihood = MarginalLikelihood(Regression(design, with_intercept(design.inputs)), torch.tensor(y))
    return ScalePrior(design, **options), likelihood, (x, y, groups)


@pytest.mark.parametrize(
    "stated", [{}, {"group_scale": dist.Exponential(2.0), "noise": dist.Gamma(2.0, 1.0)}]
)
def test_the_models_density_is_the_documented_one(stated):
    prior, likelihood, (x, y, groups) = small_problem(0.5, stated=stated, unit=3.0)
    # With one action its terms are empty, and their scales keep their priors.
    noise, ratio, shared, _, _, level, slope, _, _ = values = np.array(
        [0.7, 1.3, 0.5, 1, 1, 0.2, 0.04, 0.1, 0.1]
    )
    own = np.array([noise, noise * ratio]) ** 2
    weights = np.array([0, 4 / (4 + 20)])  # The background has twice the rows, and so borrows nothing.
    variances = (np.sqrt((1 - weights) * own + weights * np.average(own, weights=[40, 20])) + 1e-3) ** 2
    covariance = 100 + shared**2 * np.outer(x, x) + np.diag(variances[groups])
    covariance += np.outer(groups, groups) * (level**2 + slope**2 * np.outer(x, x))
    spike = stats.halfcauchy.pdf(values[-4:], scale=[priors.SPIKE_LEVEL, *[priors.SPIKE] * 3]).prod()
    densities = [
        stats.multivariate_normal.pdf(y, cov=covariance) * (2 * np.pi) ** (len(y) / 2),
        stats.lognorm.pdf(ratio, 0.5) * stats.halfnorm.pdf(values[2:5], scale=3).prod() * values.prod(),
        stats.gamma.pdf(noise, 2, scale=1 / 3) if stated else stats.halfnorm.pdf(noise),
        stats.expon.pdf(values[-4:], scale=1 / 6).prod()
        if stated
        else spike / 9 + stats.halfnorm.pdf(values[-4:]).prod() * 8 / 9,
    ]
    found = prior.log_density(torch.tensor(values).log(), likelihood)
    assert found.item() == pytest.approx(np.log(densities).sum(), abs=1e-5)


def fast_points(prior, likelihood):
    mode, _ = inference.find_mode(prior, likelihood, None, final=True)
    return inference.sample_scales(prior, likelihood, mode, 2000, np.random.default_rng(0))


def ranks(points, reference):
    """Where the points' quartiles lie in the reference distribution."""
    below = reference.numpy()[:, None] < np.quantile(points, [0.25, 0.5, 0.75], axis=0)
    return below.mean(0).T


def metropolis(prior, likelihood, start):
    """Many short chains at once. Every other step redraws a foreground group's scales from their prior."""
    rng, mixture = np.random.default_rng(1), prior.spike_and_slab
    steps = torch.tensor([0.07, 0.1, *[0.5] * 7])

    def log_density(points, with_own):
        own = mixture.log_prob(points[:, 5:].exp()) + points[:, 5:].sum(1)
        return likelihood(prior.scales(points)) + prior.log_priors(points)[:, :5].sum(1) + with_own * own

    points = start.expand(500, -1)
    for step in range(150):
        walks, proposed = step % 2, points + steps * torch.tensor(rng.normal(size=points.shape))
        if not walks:
            with seeded(rng):
                proposed = torch.cat([points[:, :5], mixture.sample((len(points),)).log()], dim=1)
        gain = log_density(proposed, walks) - log_density(points, walks)
        points = proposed.where((gain > torch.tensor(rng.random(len(gain))).log())[:, None], points)
    return points


@pytest.mark.parametrize("difference", [0, 0.6])
def test_the_fast_route_matches_a_long_run_of_metropolis(difference, monkeypatch):
    monkeypatch.setattr(priors, "ALIKE_PER_TERM", 0.7)  # So that both parts of the prior have weight.
    prior, likelihood, _ = small_problem(difference, n_actions=2)
    found = ranks(fast_points(prior, likelihood), metropolis(prior, likelihood, prior.start()))
    assert_allclose(found[2:] - [0.25, 0.5, 0.75], 0, atol=0.1)
    assert_allclose(found[:2] - [0.25, 0.5, 0.75], 0, atol=0.2)  # The noise's is a normal approximation.


def test_divergences_are_counted_and_reported(monkeypatch):
    monkeypatch.setattr(inference, "NUTS", partial(inference.NUTS, step_size=30, adapt_step_size=False))
    model = nq.NFQI(HierarchicalLinear(inference="nuts", samples=4, chains=2), gamma=0, draws=8)
    with pytest.warns(nq.FitWarning, match="8 of 8 NUTS transitions diverged"):
        model.fit(trial())
    assert model.to_arviz().regression_stats["diverging"].values.all()


def test_groups_that_are_alike_get_a_posterior_and_not_zeros():
    frame = trial_table(120).assign(outcome=lambda f: np.random.default_rng(0).normal(size=len(f)))
    model = nq.NFQI(HierarchicalLinear(), gamma=0).fit(trial(frame))
    scales = model.to_arviz().posterior["scale"].sel(component="renal", term="intercept").values
    lower, upper = model.group_difference(frame[:5]).interval(0.5)
    assert (scales.min() > 0, len(np.unique(scales)) > 20, (lower < upper).all()) == (True, True, True)


@GAUSSIAN
def test_a_narrow_prior_on_the_groups_scales_pools_them(name):
    def difference(**settings):
        model = nq.NFQI(clone(QUICK[name]).set_params(**settings), gamma=0, draws=16)
        return np.abs(model.fit(trial()).group_difference(trial_table()).mean).max()

    assert difference(priors={"group_scale": dist.HalfNormal(1e-3)}) < 0.01 < 0.5 < difference()


def test_priors_are_in_the_rewards_units():
    """With scales all but fixed, the posterior of a difference in level has a closed form."""
    groups, actions = cells([2000, 8], 1)
    y = 300.0 * groups + np.random.default_rng(0).normal(0, 100, len(groups))
    stated = {
        name: dist.LogNormal(np.log(value), 0.002)
        for name, value in {"group_scale": 20, "noise": 100, "noise_ratio": 1}.items()
    }
    design = regression_design(np.zeros((len(y), 1)), actions, groups, 4000)
    model = regress(HierarchicalLinear(priors=stated, robust=False), design, y)
    draws, precision = model.predict(torch.zeros(1, 1).double(), 1), 1 / (100**2 / 8 + 100**2 / 2000)
    variance = 1 / (precision + 20**-2)
    assert draws.std() == pytest.approx(variance**0.5, rel=0.04)
    assert draws.mean() == pytest.approx(variance * precision * (y[2000:].mean() - y[:2000].mean()), abs=1.5)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"group_scales": dist.HalfNormal(1.0)}, "'group_scale', 'shared_scale', 'noise', 'noise_ratio'"),
        ({"noise": dist.Normal(0.0, 1.0)}, "all positive numbers"),
        ({"noise": dist.Uniform(0.0, 1.0)}, "all positive numbers"),
        ({"noise": dist.Poisson(1.0)}, "all positive numbers"),
        ({"noise": 0.1}, "a distribution of one number"),
        ({"noise": dist.HalfNormal(torch.ones(2))}, "a distribution of one number"),
        (dist.HalfNormal(1.0), "must map names"),
    ],
)
@GAUSSIAN
def test_a_prior_that_cannot_apply_is_refused(name, stated, message):
    with pytest.raises(ValueError, match=message):
        nq.NFQI(type(QUICK[name])(priors=stated)).fit(trial())


@pytest.mark.parametrize(
    "prior",
    [
        dist.HalfCauchy(0.5),
        dist.Gamma(2.0, 4.0),
        dist.InverseGamma(3.0, 1.0),
        dist.Weibull(0.5, 2.0),
        dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 0.5)),
        torch.distributions.Exponential(2.0),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_any_positive_distribution_is_a_prior(prior):
    model = nq.NFQI(HierarchicalLinear(priors=dict.fromkeys(priors.NAMES, prior)), gamma=0, draws=16)
    noise = model.fit(trial()).to_arviz().posterior["noise"].sel(group="typical")
    assert noise.mean() == pytest.approx(0.3, rel=0.2)


def test_stated_priors_are_saved(tmp_path):
    stated = {"group_scale": dist.HalfNormal(0.1)}
    nq.NFQI(HierarchicalLinear(priors=stated), gamma=0, draws=8).fit(trial()).save(tmp_path / "m.nq")
    assert repr(nq.load(tmp_path / "m.nq").approximator.priors) == repr(stated)


@GAUSSIAN
def test_a_small_group_without_events_is_no_surer_than_the_background(name):
    rng = np.random.default_rng(0)
    groups, actions = cells([450, 30], 2)
    y = -1.0 * (rng.random(len(groups)) < 0.03) * (groups == 0)
    design = regression_design(rng.normal(size=(len(y), 1)), actions, groups, 200)
    model = regress(clone(QUICK[name]), design, y)
    shared, own = (model.predict(torch.zeros(1, 1).double(), component) for component in (0, 1))
    assert ((shared + own).std(0) > shared.std(0)).all()
    assert ((shared + own).quantile(0.05, dim=0) < -0.03).all()


@pytest.mark.parametrize("correlation", [0, 0.5])
def test_gaussian_noise_allows_for_clusters(correlation):
    rng = np.random.default_rng(0)
    y = correlation**0.5 * rng.normal(size=(60, 1)) + (1 - correlation) ** 0.5 * rng.normal(size=(60, 20))
    design = regression_design(np.zeros((1200, 1)), *cells([1200], 1), 1000)
    design = replace(design, clusters=np.arange(1200) // 20)
    draws = regress(HierarchicalLinear(robust=False), design, y.ravel()).predict(design.inputs[:1], 0)
    assert draws.std() == pytest.approx(stats.sem(y.mean(1)), rel=0.12)


def test_fits_in_threads_do_not_share_pyros_handlers():
    groups, actions = cells([20, 10], 2)
    x, y = np.random.default_rng(0).normal(size=(2, len(groups)))
    design = regression_design(x[:, None], actions, groups, 8)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: regress(HierarchicalLinear(), design, y), range(3))
    assert all(other.predict(design.inputs, 1).equal(first.predict(design.inputs, 1)) for other in others)
