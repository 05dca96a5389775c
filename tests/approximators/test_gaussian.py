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
from nested_q.approximators._actions import ActionColumn
from nested_q.approximators._gaussian import inference
from nested_q.approximators._gaussian.cholesky import Scales
from nested_q.approximators._gaussian.layout import Shape
from nested_q.approximators._gaussian.likelihood import MarginalLikelihood
from nested_q.approximators._gaussian.regression import Regression, with_intercept
from nested_q.approximators._gaussian.sampler import RandomizeThenOptimize
from nested_q.approximators.base import Factor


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
    "crossed factors": (7, 2, (), [[0, 0, 1, 1, 1, 0, 1], [0, 2, 0, 2, 3, 4, 4]]),
    "nested factors": (5, 7, (), [[0, 1, 2, 3, 4], [0, 5, 5, 5, 6]]),
}
FEATURES = 5


class Case:
    def __init__(self, n_groups, n_actions, columns, levels=None, *, width, draws=2):
        rng = np.random.default_rng(0)
        self.groups, self.actions = cells([3] * n_groups, n_actions)
        self.x, self.y = rng.normal(size=(len(self.groups), FEATURES - 1)), rng.normal(size=len(self.groups))
        self.y -= self.y.mean()
        self.levels = np.array(levels or [range(n_groups)])
        factors = tuple(Factor(own, False) for own in self.levels)
        self.design = replace(
            regression_design(self.x, self.actions, self.groups, draws),
            action_columns=columns,
            factors=factors,
        )
        self.width = width
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Shape, "affordable_width", lambda *_: width)
            self.regression = Regression(self.design, with_intercept(self.design.inputs), is_sorted=True)
        self.prior = rng.uniform(0.2, 1.5, (self.levels.max() + 1, 2 * self.design.action_basis.n_parts))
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
            applies = (self.levels[:, self.groups] == component).any(0) | (component == 0)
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
    shapes = {name: Shape.of(Case(*layout, width=FEATURES).design) for name, layout in LAYOUTS.items()}
    assert [name for name, shape in shapes.items() if shape.by_action] == ["actions first", "two doses"]
    assert [name for name, shape in shapes.items() if shape.cells] == [
        "actions first",
        "groups first",
        "two doses",
    ]


@every_layout
@every_width
def test_the_marginal_likelihood_is_the_dense_one(layout, width):
    case = Case(*layout, width=width)
    assert case.likelihood(case.scales()).item() == pytest.approx(case.log_likelihood(case.prior), abs=1e-7)


@every_layout
@every_width
def test_draws_have_the_dense_posteriors_mean_and_spread(layout, width):
    case, draws = Case(*layout, width=width, draws=4000), 4000
    y = torch.tensor(case.y)
    sampler = RandomizeThenOptimize(case.regression, case.scales(), y, np.random.default_rng(0), robust=False)
    fitted = case.regression.fitted(sampler.solve(y.expand(draws, -1)))
    kernel = case.kernel(case.prior)
    smoother = np.linalg.solve(case.covariance(case.prior), kernel).T
    sd = np.sqrt(np.diag(kernel - smoother @ kernel))
    assert_allclose((fitted.mean(0).numpy() - smoother @ case.y) / sd, 0, atol=4.5 / np.sqrt(draws))
    assert_allclose(fitted.std(0), sd, rtol=0.05)


@pytest.mark.parametrize("name", ["few actions", "two columns", "crossed factors"])
def test_conditionals_match_refitting_with_other_scales(name):
    case = Case(*LAYOUTS[name], width=FEATURES)
    conditionals, multiples = case.likelihood.around(case.scales()), np.array([0.1, 3.0])
    each = np.arange(case.prior.size).reshape(case.prior.shape)

    def check(conditionals, prior, scales):
        found = conditionals.by_set(torch.tensor(each), each.size, torch.tensor(multiples))
        for (line, multiple), scale in itertools.product(enumerate(multiples), scales):
            changed = prior * np.where(each == scale, multiple, 1)
            assert found[line, scale] == pytest.approx(
                case.log_likelihood(changed) - case.log_likelihood(prior), abs=1e-6
            )

    check(conditionals, case.prior, each.ravel())
    moves, components = np.random.default_rng(0).uniform(0.05, 2, each.shape), each // each.shape[1]
    changes, nearer = conditionals.rescaled(torch.tensor(components - 1), torch.tensor(moves))
    for component, change in enumerate(changes.tolist(), 1):
        moved = case.prior * np.where(components == component, moves, 1)
        assert change == pytest.approx(case.log_likelihood(moved) - case.log_likelihood(case.prior), abs=1e-6)
        check(nearer, moved, each[component])


def test_a_search_that_runs_out_of_steps_warns(monkeypatch):
    monkeypatch.setattr(inference, "_EARLY_EVALUATIONS", 1)
    monkeypatch.setattr(inference, "_FINAL_EVALUATIONS", 1)
    with pytest.warns(nq.FitWarning, match="search for the prior's scales stopped unconverged"):
        nq.NFQI(HierarchicalLinear(), gamma=0.5, draws=8).fit(trial())
