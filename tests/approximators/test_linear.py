import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.formula.api as smf
import torch
from numpy.testing import assert_allclose
from pyro.infer import MCMC, NUTS
from sklearn.preprocessing import SplineTransformer
from support import cells, regress, regression_design, trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear


def test_many_groups_match_statsmodels_mixed_model():
    """Through `NFQI`, at γ = 0. The background has no effects of its own, in the reference too."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(41), 12)
    x = rng.standard_normal(len(groups))
    x = (x - x.mean()) / x.std()
    effects = rng.normal(0, [0.8, 0.4], (41, 2)) * (np.arange(41) > 0)[:, None]
    y = 2 + effects[groups, 0] + (1 + effects[groups, 1]) * x + rng.normal(0, 0.7, len(x))
    frame = pd.DataFrame({"x": x, "y": y, "group": groups, "own": 1.0 * (groups > 0)})
    random = {"re_formula": "0 + own", "vc_formula": {"x": "0 + own:x"}}
    reference = smf.mixedlm("y ~ x", frame, groups="group", **random).fit()

    data = nq.Transitions.from_arrays(
        states=x, actions=0 * groups, rewards=y, next_states=x, groups=groups, background=0
    )
    model = nq.NFQI(HierarchicalLinear(exchangeable=True, robust=False), gamma=0, draws=2000).fit(data)
    posterior = model.to_arviz().posterior
    ours = {name: posterior[name].values[0] for name in ("shared", "deviation", "scale", "noise")}
    assert_allclose(ours["shared"].mean(0)[0], reference.fe_params, atol=0.02)
    assert_allclose(ours["shared"].std(0)[0], reference.bse_fe, rtol=0.12)
    assert_allclose(ours["deviation"].mean(0)[:, 0], pd.DataFrame(reference.random_effects).T[1:], atol=0.1)
    scales = np.sqrt([reference.cov_re.iloc[0, 0], reference.vcomp[0]])
    assert_allclose(ours["scale"].mean(0)[1, :2], scales, rtol=0.08)
    assert ours["noise"].mean() == pytest.approx(np.sqrt(reference.scale), rel=0.1)


def test_the_fast_route_matches_nuts_on_the_full_model():
    """The reference samples coefficients and scales together, with nothing integrated out."""
    rng = np.random.default_rng(0)
    groups, actions = cells([25, 10], 2)
    x = rng.standard_normal(len(groups))
    x = (x - x.mean()) / x.std()
    y = x + 0.8 * actions * x + groups * (1.5 - 0.4 * x) + rng.normal(0, 0.7, len(x))
    y = (y - y.mean()) / y.std()

    def terms(x, actions):
        contrast = (1 - 2 * actions) / np.sqrt(2)
        return torch.tensor(np.c_[np.ones(len(x)), x, contrast, contrast * x])

    features, foreground = terms(x, actions), torch.tensor(groups)
    one = torch.ones((), dtype=torch.float64)

    def potential(point):
        log_scales, shared, unit = point["all"].split([9, 4, 4])
        noise, ratio, shared_scale, group_scale = log_scales.exp().split([1, 1, 3, 4])
        mean = features @ shared + foreground * (features @ (unit * group_scale))
        densities = [
            dist.HalfNormal(one).log_prob(torch.cat([noise, group_scale])),
            dist.LogNormal(0 * one, 0.5).log_prob(ratio),
            dist.HalfNormal(3 * one).log_prob(shared_scale),
            dist.Normal(0, torch.cat([10 * one[None], shared_scale])).log_prob(shared),
            -0.5 * unit**2,
            dist.Normal(mean, noise * ratio**foreground).log_prob(torch.tensor(y)),
            log_scales,
        ]
        return -torch.cat(densities).sum()

    pyro.set_rng_seed(0)
    start = {"all": torch.zeros(17).double()}
    sampler = MCMC(
        NUTS(potential_fn=potential, max_tree_depth=5), 700, 300, initial_params=start, disable_progbar=True
    )
    with pyro.validation_enabled(False):
        sampler.run()
    log_scales, shared, unit = sampler.get_samples()["all"].split([9, 4, 4], dim=1)

    fast = regress(HierarchicalLinear(robust=False), regression_design(x[:, None], actions, groups, 4000), y)
    queries = np.array([-1.5, 0.0, 1.5])
    for component, coefficients in enumerate([shared, unit * log_scales[:, 5:].exp()]):
        reference = torch.stack([coefficients @ terms(queries, np.full(3, a)).T for a in (0, 1)], dim=2)
        draws = fast.predict(torch.tensor(queries[:, None]), component)
        assert ((draws.mean(0) - reference.mean(0)).abs() < 0.25 * reference.std(0)).all()
        assert_allclose(draws.std(0), reference.std(0), rtol=0.2)  # The chain is short, and errs too.


def test_the_robust_spread_is_the_sandwich():
    rng = np.random.default_rng(0)
    groups, actions = cells([1500], 1)
    x = rng.standard_normal(1500)
    y = 2 * x + rng.normal(0, 0.1 + x**2)
    reference = smf.ols("y ~ x", pd.DataFrame({"x": x, "y": y})).fit()
    model = regress(HierarchicalLinear(), regression_design(x[:, None], actions, groups, 2000), y)
    slopes = model.parameters(["x"], [0], [0])["posterior"]["shared"].draws[0, :, 0, 1]
    assert slopes.std() == pytest.approx(reference.HC2_se["x"], rel=0.06)
    assert slopes.std() > 1.5 * reference.bse["x"]


def test_nuts_reports_diagnostics_of_the_regression_and_agrees():
    frame = trial_table(120)
    state = torch.get_rng_state()
    model = nq.NFQI(HierarchicalLinear(inference="nuts", samples=60), gamma=0.5).fit(trial(frame))
    assert torch.equal(torch.get_rng_state(), state)
    diagnostics = model.regression_diagnostics()
    assert "not Q" in diagnostics.index.name
    assert len(diagnostics) == 9
    assert diagnostics["r_hat"].between(0.95, 1.25).all()
    assert (diagnostics["ess_bulk"] > 10).all()
    assert model.to_arviz().regression["scale"].shape == (2, 60, 2, 4)
    fast = nq.NFQI(HierarchicalLinear(), gamma=0.5).fit(trial(frame))
    assert_allclose(model.posterior(frame).mean, fast.posterior(frame).mean, atol=0.12)
    with pytest.raises(ValueError, match="no chains"):
        fast.regression_diagnostics()


def test_exported_coefficients_are_per_standard_deviation_and_rebuild_q():
    frame = trial_table(200)
    frame["level"] *= 50
    model = nq.NFQI(HierarchicalLinear(), gamma=0.5).fit(trial(frame, state="level"))
    posterior = model.to_arviz().posterior
    assert posterior["shared"].sel(action="high", feature="level").mean() == pytest.approx(-1, abs=0.1)
    total = (posterior["shared"] + posterior["deviation"].sel(foreground="renal")).sel(chain=0)
    rebuilt = total.sel(feature="intercept") + 2 * total.sel(feature="level")
    state = frame["level"].mean() + 2 * frame["level"].std(ddof=0)
    assert_allclose(rebuilt, model.posterior([state], "renal").draws[:, 0], atol=0.01)


def test_each_phase_is_exported_under_its_name():
    posterior = nq.NFQI(HierarchicalLinear(), gamma=0, scheme="separate").fit(trial()).to_arviz().posterior
    assert posterior["group_1_noise"].coords["group_1_group"].values.tolist() == ["renal"]


def test_without_interactions_one_action_is_best_everywhere():
    frame = trial_table()
    q = nq.NFQI(HierarchicalLinear(interactions=False), gamma=0).fit(trial()).posterior(frame, "renal")
    assert np.ptp(q.contrast("high", "none").draws, axis=1).max() < 1e-10


def test_a_basis_fits_a_curve():
    groups, actions = cells([300], 1)
    x = np.linspace(-2, 2, 300)[:, None]
    y = np.sin(2 * x[:, 0]) + np.random.default_rng(0).normal(0, 0.1, 300)
    model = regress(HierarchicalLinear(SplineTransformer(8)), regression_design(x, actions, groups, 16), y)
    assert_allclose(model.predict(torch.tensor(x), 0).mean(0), np.sin(2 * x), atol=0.1)
