"""Predictive checks, against closed forms and logs whose law is known."""

import arviz
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from support import QUICK

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROLES = {"episode": "id", "time": "t", "state": "x", "action": "a", "reward": "y", "terminal": "end"}
CLASSES = QUICK | {"factored": nq.FactoredModel()}
CLASSES["stack"] = nq.Stack({name: QUICK[name] for name in ("gp", "forest")}, {"gp": 1, "forest": 1})
SCALES = {"linear": "scale", "gp": "scale", "neural": "scale", "forest": "shrinkage", "stack": "member"}


def log(visits=4, n=400, hazard=0.0, outcome=lambda x, rng: x + rng.normal(0, 0.5, len(x))):
    """x′ = x / 2 + a + noise, from a mean of 3. The action is a coin flip."""
    rng, tables = np.random.default_rng(0), []
    x, present = rng.normal(3, 1, n), np.ones(n, bool)
    for t in range(visits):
        a, end = rng.integers(2, size=n), (t == visits - 1) | (rng.random(n) < hazard)
        table = pd.DataFrame({"id": range(n), "t": t, "x": x, "a": a, "y": outcome(x, rng), "end": end})
        tables.append(table[present].assign(unit=np.where(table.id[present] % 4, "ward", "renal")))
        x, present = x / 2 + a + rng.normal(0, 0.3, n), present & ~end
    return pd.concat(tables, ignore_index=True)


def read(frame, **roles):
    return nq.Transitions.from_frame(frame, **ROLES, **roles)


def elpd(exported, name):
    result = arviz.loo(exported, var_name=name)
    return result.elpd if hasattr(result, "elpd") else result.elpd_loo


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_has_a_likelihood_near_the_true_one(name, tmp_path):
    data = read(frame := log(1))
    nq.NFQI(CLASSES[name], draws=64).fit(data).save(tmp_path / "model.nq")
    exported = nq.load(tmp_path / "model.nq").to_arviz(data)
    # A quick forest's steps fit a line worst. A model that ignored x would lose 320.
    loss = norm.logpdf(frame.y, frame.x, 0.5).sum() - elpd(exported, "y")
    assert -10 < loss < (100 if name in ("forest", "stack") else 25)
    assert_array_equal(exported.observed_data["y"], frame.y)
    assert exported.posterior_predictive["y"].std() == pytest.approx(frame.y.std(), rel=0.1)
    assert SCALES.get(name, "y_sigma") in exported.posterior


def test_loo_is_the_exact_one_of_least_squares():
    data, terms = read(frame := log(1)), np.c_[np.ones(400), log(1).x]
    terms = np.c_[terms, terms * frame[["a"]].to_numpy()]
    hat = terms @ np.linalg.pinv(terms)
    residuals, leverages = frame.y - hat @ frame.y, np.diag(hat)
    exact = norm.logpdf(residuals / (1 - leverages), 0, residuals.std() / np.sqrt(1 - leverages)).sum()
    exported = nq.NFQI(HierarchicalLinear(), draws=1000).fit(data).to_arviz(data)
    assert elpd(exported, "y") == pytest.approx(exact, abs=2)


def test_a_yes_or_no_outcome_of_the_last_stage_is_bernoulli():
    frame = log(2, outcome=lambda x, rng: 1.0 * (rng.random(len(x)) < 0.25))
    data = read(frame.assign(y=frame.y * frame.end))
    exported = nq.NFQI(HierarchicalLinear(), horizon=2).fit(data).to_arviz(data)
    assert set(np.unique(exported.posterior_predictive["y"])) == {0, 1}
    assert_array_equal(exported.observed_data["row"], frame.index[frame.end])
    assert exported.log_likelihood["y"].mean() == pytest.approx(
        0.25 * np.log(0.25) + 0.75 * np.log(0.75), abs=0.04
    )


@pytest.mark.parametrize("name", ["linear", "factored"])
def test_the_model_of_a_step_has_the_true_noise(name):
    data = read(log(8, hazard=0.3))
    exported = nq.NFQI(CLASSES[name]).fit(data).to_arviz(data)
    sigmas = [exported.posterior[f"{one}_sigma"].mean() for one in ("y", "next_x")]
    assert_allclose(sigmas, [0.5, 0.3], rtol=0.1)
    assert exported.posterior_predictive["terminal"].mean() == pytest.approx(data.terminals.mean(), abs=0.02)


def test_arviz_draws_the_predictive_check():
    data = read(log(1, 100))
    exported = nq.NFQI(HierarchicalLinear(), draws=32).fit(data).to_arviz(data)
    assert (arviz.plot_ppc if hasattr(arviz, "plot_ppc") else arviz.plot_ppc_dist)(exported) is not None


@pytest.mark.parametrize("horizon", [None, 4])
@pytest.mark.parametrize("name", ["linear", "factored", "stack"])
def test_usual_care_follows_the_closed_form(name, horizon):
    data = read(log(), group="unit", background="ward")
    table = nq.NFQI(CLASSES[name], horizon=horizon, draws=16).fit(data).check_usual_care(data)
    own = table[(table["group"] == "ward") & (table["quantity"] == "x")]
    assert_allclose(own["simulated"], 1 + 2 / 2 ** np.arange(4), atol=0.12)
    assert table["logged"].between(table["lower"] - 0.01, table["upper"] + 0.01).mean() > 0.75


def test_a_wrong_model_misses_the_log_and_the_plot_shows_where():
    frame = log(5, 1500, outcome=lambda x, rng: (x - 2) ** 2 + rng.normal(0, 0.1, len(x)))
    data, straight = read(frame), HierarchicalLinear(formula="x")
    missed = []
    for kind in (straight, nq.FactoredModel()):
        model = nq.NFQI(kind, draws=16).fit(data)
        rewards = model.check_usual_care(data, 0.99).query("quantity == 'y'")
        missed.append((~rewards["logged"].between(rewards["lower"], rewards["upper"])).sum())
    assert missed[0] >= 3
    assert missed[1] <= 1
    first, *_ = nq.plots.usual_care(model, data)
    assert_allclose(first.lines[1].get_ydata(), frame.groupby("t")["y"].mean())
    with pytest.raises(nq.DataError, match="columns must be some of"):
        nq.plots.usual_care(model, data, ["age"])
