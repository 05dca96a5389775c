from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import EfficiencyWarning
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from support import cells, regression_design

from nested_q.approximators._backfitting import as_approximator
from nested_q.approximators._resampling import tune_and_refit
from nested_q.approximators.base import Factor

POINTS = torch.tensor([[-1.0], [1.0]]).double()


def fitted(regressor, design, y):
    model = as_approximator(regressor)
    with pytest.warns(EfficiencyWarning, match="far slower"):
        model.prepare(design, np.random.default_rng(0))
    tune_and_refit(model, torch.tensor(y).expand(design.n_draws, -1), 1, 1)
    return model


def lines(sizes, draws, n_actions=1, noise=1.0):
    """The slope is the group's number, plus the action's."""
    groups, actions = cells(sizes, n_actions)
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (len(groups), 1))
    return regression_design(x, actions, groups, draws), rng.normal((groups + actions) * x[:, 0], noise)


@pytest.mark.parametrize("regressor", [LinearRegression(), make_pipeline(LinearRegression())], ids=repr)
def test_a_linear_regressor_gives_least_squares_and_its_standard_errors(regressor):
    design, y = lines([200, 100], draws=80)
    model, at = fitted(regressor, design, y), np.c_[[1, 1], POINTS]
    shared, own = (model.predict(POINTS, k)[:, :, 0].numpy() for k in (0, 1))
    for group, draws in enumerate([shared, shared + own]):
        rows = design.group_rows(group)
        x = np.c_[np.ones(len(y)), design.inputs][rows]
        errors = np.sqrt(np.diag(at @ np.linalg.inv(x.T @ x) @ at.T))
        assert_allclose(draws.mean(0), at @ np.linalg.lstsq(x, y[rows])[0], atol=0.35 * errors.max())
        assert_allclose(draws.std(0), errors, rtol=0.3)


@pytest.mark.parametrize("sizes", [[100, 100], [0, 100, 100]], ids=["background", "exchangeable"])
def test_a_regressor_that_interpolates_still_tells_the_groups_apart(sizes):
    design, y = lines(sizes, draws=4, n_actions=2, noise=0.01)
    design = replace(design, factors=(Factor(np.arange(len(sizes)), not sizes[0]),))
    model = fitted(DecisionTreeRegressor(), design, y)
    for group in np.flatnonzero(sizes).tolist():
        draws = sum(model.predict(POINTS, k) for k in {0, group})
        assert_allclose(draws.mean(0), POINTS.numpy() * (group + np.arange(2)), atol=0.25)


@pytest.mark.parametrize("regressor", [make_pipeline(StandardScaler(), ExtraTreesRegressor(2)), SVR()])
def test_an_unseeded_regressor_is_seeded_and_leaves_global_state_alone(regressor):
    design, y = lines([20, 10], draws=2)
    settings, before = repr(regressor), np.random.get_state()  # noqa: NPY002
    model = fitted(regressor, design, y)
    first = model.predict(POINTS, 1)
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002
    model.refit(torch.tensor(y).expand(2, -1))
    assert_array_equal(model.predict(POINTS, 1), first)
    assert_array_equal(fitted(regressor, design, y).predict(POINTS, 1), first)
    assert repr(regressor) == settings


def test_an_action_that_a_group_never_took_is_the_shared_one():
    groups, actions = np.repeat([0, 0, 1], 20), np.repeat([0, 1, 0], 20)
    design = regression_design(np.zeros((60, 1)), actions, groups, 2)
    model = fitted(Ridge(), design, 1.0 * groups + 2 * actions)
    assert_allclose(model.predict(POINTS, 0).mean((0, 1)), [0, 2], atol=1e-6)
    assert_allclose(model.predict(POINTS, 1).mean((0, 1)), [1, 0], atol=1e-6)


def test_a_regressor_that_fails_is_told_how_few_rows_it_had():
    with pytest.raises(ValueError, match=r"KNeighborsRegressor failed: .* the fewest are 3\."):
        fitted(KNeighborsRegressor(10), *lines([40, 3], draws=2))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (LogisticRegression(), "is a classifier"),
        (make_pipeline(StandardScaler(), LogisticRegression()), "is a classifier"),
        (StandardScaler(), r"not StandardScaler\(\)\.$"),
        (Ridge, "must be an instance"),
        ("ridge", "not 'ridge'"),
    ],
)
def test_what_is_no_regressor_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        as_approximator(given)
