import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from numpy.testing import assert_allclose
from sklearn.preprocessing import SplineTransformer
from support import cells, regress, regression_design, trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.approximators._stand_ins import stand_in_rows, summarize


def test_exchangeable_groups_give_the_same_answer_whichever_is_the_background():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), [100] + [6] * 11)
    y, zero = np.r_[0.9, rng.normal(0, 0.5, 11)][groups] + rng.normal(size=len(groups)), 0.0 * groups
    reference = smf.mixedlm("y ~ 1", pd.DataFrame({"y": y, "group": groups}), groups="group").fit()
    expected = reference.fe_params.item() + pd.DataFrame(reference.random_effects).iloc[0]
    for background in (0, 5):
        data = nq.Transitions.from_arrays(
            states=zero, actions=zero, rewards=y, next_states=zero, groups=groups, background=background
        )
        model = nq.NFQI(HierarchicalLinear(exchangeable=True, robust=False), gamma=0, draws=1000).fit(data)
        assert_allclose(model.posterior(np.zeros(12), np.arange(12)).mean[:, 0], expected, atol=0.08)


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
    assert diagnostics["divergences"].max() <= 2
    assert model.to_arviz().regression["scale"].shape == (2, 60, 2, 4)
    fast = nq.NFQI(HierarchicalLinear(), gamma=0.5).fit(trial(frame))
    assert_allclose(model.posterior(frame).mean, fast.posterior(frame).mean, atol=0.12)
    chains, quick = model.to_arviz().regression["scale"].values, fast.to_arviz().posterior["scale"].values
    ranks = (chains < np.median(quick, axis=(0, 1))).mean((0, 1)).ravel()[1:]
    assert_allclose(ranks, 0.5, atol=0.2)  # The chains are short.
    with pytest.raises(ValueError, match="no chains"):
        fast.regression_diagnostics()


def test_exported_coefficients_are_per_standard_deviation_and_rebuild_q():
    frame = trial_table(200).assign(left=False)  # Or the week would predict the ending, and join the state.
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


@pytest.mark.parametrize(
    "settings",
    [{"basis": SplineTransformer(knots="quantile")}, {"formula": "bs(x0, df=5)"}, {"by_group": "1"}],
)
def test_the_fitted_state_holds_no_subjects_value(settings):
    groups, actions = cells([300], 1)
    x, subjects = np.random.default_rng(0).normal(size=(30, 2)), np.arange(30).repeat(10)
    design = replace(regression_design(x[subjects], actions, groups, 4), subjects=subjects)
    state = regress(HierarchicalLinear(**settings), design, x[subjects, 0]).get_state()
    text = bytes(state["formula"].tolist()).decode() if "formula" in state else ""
    kept = np.concatenate(
        [*(one.ravel() for one in state.values()), np.array(re.findall(r"-?\d+\.\d+", text), float)]
    )
    assert np.abs(kept[:, None] - x.ravel()).min() > 1e-7


def test_a_basis_learns_from_rows_with_the_logs_range_quantiles_and_correlations():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1000, 1)) * [1, -1, 0] + rng.normal(0, 0.5, (1000, 3))
    found = stand_in_rows(**summarize(rows, np.arange(1000) // 2, rng))
    assert (found.min(0) < rows.min(0)).all()
    assert (found.max(0) > rows.max(0)).all()
    assert_allclose(*(np.quantile(one, [0.1, 0.5, 0.9], axis=0) for one in (found, rows)), atol=0.03)
    assert_allclose(np.corrcoef(found.T), np.corrcoef(rows.T), atol=0.08)
