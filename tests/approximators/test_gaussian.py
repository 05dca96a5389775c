"""The nested block factor, against the same model written out as one dense covariance."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from support import cells, regression_design, trial

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.approximators._actions import ActionBasis, ActionColumn
from nested_q.approximators._gaussian import inference
from nested_q.approximators._gaussian.cholesky import Scales
from nested_q.approximators._gaussian.layout import Shape
from nested_q.approximators._gaussian.likelihood import MarginalLikelihood
from nested_q.approximators._gaussian.regression import Regression, with_intercept
from nested_q.approximators._gaussian.sampler import RandomizeThenOptimize


def grid(*sizes, ordered=False):
    levels = np.array(list(itertools.product(*map(range, sizes))))
    return tuple(ActionColumn(column, ordered) for column in levels.T)


LAYOUTS = {
    "one group": (1, 3, ()),
    "few actions": (3, 2, ()),
    "actions first": (2, 7, ()),
    "groups first": (12, 5, ()),
    "two columns": (2, 6, grid(2, 3)),
    "two doses": (2, 25, grid(5, 5, ordered=True)),
}
FEATURES = 5


class Case:
    def __init__(self, n_groups, n_actions, columns, width, draws=2):
        rng = np.random.default_rng(0)
        self.groups, self.actions = cells([3] * n_groups, n_actions)
        self.x, self.y = rng.normal(size=(len(self.groups), FEATURES - 1)), rng.normal(size=len(self.groups))
        self.y -= self.y.mean()
        self.design = replace(
            regression_design(self.x, self.actions, self.groups, draws), action_columns=columns
        )
        self.width = width
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Shape, "affordable_width", lambda *_: width)
            self.regression = Regression(self.design, with_intercept(self.design.inputs), is_sorted=True)
        self.prior = rng.uniform(0.2, 1.5, (n_groups, 2 * self.design.action_basis.n_parts))
        self.noise = rng.uniform(0.5, 1, n_groups)
        self.likelihood = MarginalLikelihood(self.regression, torch.tensor(self.y))

    def scales(self):
        return Scales(torch.tensor(self.prior)[None], torch.tensor(self.noise)[None])

    def kernel(self, prior):
        basis, total = self.design.action_basis, 0
        for (component, term), scale in np.ndenumerate(prior):
            part, has_state = divmod(term, 2)
            by_action = basis.whole[self.actions][:, basis.whole_parts == part]
            x = self.x if (component, term) == (0, 1) else self.x[:, : self.width - 1]
            applies = (self.groups == component) | (component == 0)
            total += (
                scale**2
                * np.outer(applies, applies)
                * (by_action @ by_action.T)
                * (x @ x.T if has_state else 1)
            )
        return total

    def covariance(self, prior):
        return self.kernel(prior) + np.diag(self.noise[self.groups] ** 2)

    def log_likelihood(self, prior):
        return multivariate_normal.logpdf(self.y, cov=self.covariance(prior)) + len(self.y) / 2 * np.log(
            2 * np.pi
        )


every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
every_width = pytest.mark.parametrize("width", [FEATURES, 3])


def test_the_larger_partition_is_eliminated_first():
    shapes = {
        name: Shape.cheapest(groups, ActionBasis.of(*actions)) for name, (groups, *actions) in LAYOUTS.items()
    }
    assert [name for name, shape in shapes.items() if shape.by_action] == ["actions first", "two doses"]
    assert [name for name, shape in shapes.items() if shape.cells] == [
        "actions first",
        "groups first",
        "two doses",
    ]


@every_layout
@every_width
def test_the_marginal_likelihood_is_the_dense_one(layout, width):
    case = Case(*layout, width)
    assert case.likelihood(case.scales()).item() == pytest.approx(case.log_likelihood(case.prior), abs=1e-7)


@every_layout
@every_width
def test_draws_have_the_dense_posteriors_mean_and_spread(layout, width):
    case, draws = Case(*layout, width, draws=4000), 4000
    y = torch.tensor(case.y)
    sampler = RandomizeThenOptimize(case.regression, case.scales(), y, np.random.default_rng(0), robust=False)
    fitted = case.regression.fitted(sampler.solve(y.expand(draws, -1)))
    kernel = case.kernel(case.prior)
    smoother = np.linalg.solve(case.covariance(case.prior), kernel).T
    sd = np.sqrt(np.diag(kernel - smoother @ kernel))
    assert_allclose((fitted.mean(0).numpy() - smoother @ case.y) / sd, 0, atol=4.5 / np.sqrt(draws))
    assert_allclose(fitted.std(0), sd, rtol=0.05)


@pytest.mark.parametrize("name", ["few actions", "two columns"])
def test_conditionals_match_refitting_with_other_scales(name):
    case = Case(*LAYOUTS[name], FEATURES)
    conditionals, base = case.likelihood.around(case.scales()), case.log_likelihood(case.prior)
    found = conditionals.by_scale(torch.tensor([0.1, 3.0]).double())
    for (component, term, column), change in np.ndenumerate(found):
        prior = case.prior.copy()
        prior[component, term] *= (0.1, 3.0)[column]
        assert change == pytest.approx(case.log_likelihood(prior) - base, abs=1e-6)
    for group, change in enumerate(conditionals.without_own_terms(), 1):
        prior = case.prior * (np.arange(len(case.prior)) != group)[:, None]
        assert change.item() == pytest.approx(case.log_likelihood(prior) - base, abs=1e-6)


def test_a_search_that_runs_out_of_steps_warns(monkeypatch):
    monkeypatch.setattr(inference, "_EARLY_EVALUATIONS", 1)
    monkeypatch.setattr(inference, "_FINAL_EVALUATIONS", 1)
    with pytest.warns(nq.FitWarning, match="search for the prior's scales stopped unconverged"):
        nq.NFQI(HierarchicalLinear(), gamma=0.5, draws=8).fit(trial())
