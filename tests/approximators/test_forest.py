from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.tree import DecisionTreeRegressor
from support import cells, regress, regression_design

import nested_q as nq
from benchmarks.problems import RareEvent
from nested_q.approximators import RandomForest
from nested_q.approximators._cell_noise import CellNoise
from nested_q.approximators._trees import Hierarchy, Trees, find_scores, threshold_grids
from nested_q.approximators.base import Factor


def test_frozen_trees_partition_and_sum_as_scikit_learns_do():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((200, 3)).astype(np.float32), rng.standard_normal(200)
    fitted = [DecisionTreeRegressor(min_samples_leaf=size, random_state=0).fit(x, y) for size in (3, 20, 200)]
    trees = Trees.freeze(fitted, np.sort(x.T).astype(float), torch.device("cpu"))
    leaves, hierarchy = trees.leaves(torch.tensor(x).double()).T, Hierarchy(trees)
    assert replace(trees, grown=()).leaves(torch.tensor(x).double()).T.equal(leaves)
    sums, counts = (
        hierarchy.add_up(torch.bincount(leaves.ravel(), torch.tensor(values).repeat_interleave(3)))
        for values in (y, np.ones(200))
    )
    assert_allclose((sums / counts)[leaves].T, [tree.predict(x) for tree in fitted])
    assert counts[:3].tolist() == [200] * 3
    depths = hierarchy.pass_down(torch.ones(hierarchy.n_nodes), torch.ones(hierarchy.n_nodes))
    assert_allclose(depths[leaves].T, [tree.decision_path(x).toarray().sum(1) for tree in fitted])


def test_an_effect_with_no_main_effect_is_found():
    groups, actions = cells([400], 2)
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (800, 3))
    y = np.sign(x[:, 1]) * (2 * actions - 1) + rng.normal(0, 0.3, 800)
    model = regress(RandomForest(), regression_design(x, actions, groups, 32), y, refits=10)
    points = torch.tensor([[0, -0.5, 0], [0, 0.5, 0]]).double()
    assert_allclose(model.predict(points, 0).mean(0), [[1, -1], [-1, 1]], atol=0.15)


def test_the_bootstrap_of_a_mean_has_its_standard_error():
    groups, actions = cells([400], 1)
    y = np.random.default_rng(0).normal(5, 2, 400)
    model = regress(RandomForest(), regression_design(np.zeros((400, 1)), actions, groups, 1000), y)
    draws = model.predict(torch.zeros(1, 1).double(), 0)
    assert draws.mean().item() == pytest.approx(y.mean(), abs=0.03)
    # Filling each tree from half of the rows adds a little.
    assert 0.95 < draws.std().item() / (y.std() / 20) < 1.25
    assert "bootstrap" in model.method


def spread_of_contrast(n, seed):
    """Of two actions that do not differ, over the standard error of a difference of two means."""
    groups, actions = cells([n], 2)
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (2 * n, 2))
    y = 2 * x[:, 0] + rng.standard_normal(2 * n)
    model = regress(RandomForest(4), regression_design(x, actions, groups, 64), y, refits=3)
    return model.predict(torch.tensor(x[:50]), 0).diff().std(0).mean().item() / np.sqrt(2 / n)


def test_actions_that_seem_alike_are_not_known_to_be():
    assert all(0.7 < spread_of_contrast(300, seed) < 6 for seed in range(4))


def test_no_draw_makes_two_groups_exactly_alike():
    groups, actions = cells([150, 30], 2)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((360, 1))
    model = regress(RandomForest(4), regression_design(x, actions, groups, 64), rng.normal(x[:, 0]), refits=3)
    draws = model.predict(torch.zeros(1, 1).double(), 1)
    assert len(draws.unique()) == draws.numel()
    lower, upper = np.quantile(draws, [0.25, 0.75])
    assert -0.3 < lower < 0 < upper < 0.3


def test_a_small_group_with_no_event_is_no_surer_than_the_background():
    problem = RareEvent()
    samples = map(problem.sample, count(1000))
    data = next(data for data in samples if not data.rewards[data.groups == 1].any())
    model, states = nq.NFQI(RandomForest(4)).fit(data), problem.queries()
    assert model.posterior(states, 1).sd.mean() > model.posterior(states, 0).sd.mean()
    lower, upper = model.posterior(states, 1).interval(0.9)
    assert np.all((lower < problem.optimal_q(states, 1)) & (problem.optimal_q(states, 1) < upper))
    lower, upper = model.group_difference(states).interval(0.9)
    assert np.all((lower < 0) & (upper > 0))


def test_exchangeable_groups_shrink_as_in_a_mixed_model():
    groups, actions = cells([0] + [8] * 16, 1)
    rng = np.random.default_rng(0)
    y = rng.normal(5 + rng.normal(0, 0.5, 17)[groups])
    design = regression_design(np.zeros((len(y), 1)), actions, groups, 128)
    model = regress(RandomForest(4), replace(design, factors=(Factor(np.arange(17), True),)), y, refits=3)
    shared, *own = (model.predict(torch.zeros(1, 1).double(), k).mean().item() for k in range(17))
    by_group = y.reshape(16, 8)
    means = by_group.mean(1)
    kept = 1 - by_group.var(1, ddof=1).mean() / 8 / means.var(ddof=1)
    assert shared == pytest.approx(y.mean(), abs=0.1)
    assert_allclose(shared + np.array(own), y.mean() + kept * (means - y.mean()), atol=0.25)
    assert np.polyfit(means, own, 1)[0] == pytest.approx(kept, abs=0.15)


def test_a_cells_noise_is_its_own_where_it_has_many_rows_and_pooled_where_it_has_few():
    groups, actions = cells([4000, 2000, 2], 1)
    residuals = np.random.default_rng(0).normal(0, np.array([2, 1, 0])[groups])
    design = regression_design(np.zeros((len(groups), 1)), actions, groups, 2)
    noise = CellNoise.of(design, torch.tensor(residuals))
    # The rows' variance is 3, and the two equal rows have one degree of freedom against 20, twice over.
    borrowed = 3 * (20 / 21) ** 2
    assert_allclose(noise.pooled[:, 0], [4, 1, borrowed], rtol=0.05)
    assert_allclose(noise.unseen[:, 0], [0, 0, borrowed], atol=0.02, rtol=0.05)


@pytest.mark.parametrize(
    "effect",
    [lambda x: x[:, 3] * x[:, 7], lambda x: np.sign(x[:, :5] - [-0.6, -0.3, 0, 0.3, 0.6]).sum(1) / 2],
    ids=["a product", "five cut points"],
)
def test_the_policy_finds_an_effect_that_no_single_split_shows(effect):
    groups, actions = cells([750], 2)
    rng = np.random.default_rng(0)
    x, states = rng.standard_normal((2, 1500, 20))
    y = rng.normal(x[:, 10] + actions * effect(x))
    model = regress(RandomForest(4), regression_design(x, actions, groups, 16), y, refits=3).snapshot()
    treats = model.predict(torch.tensor(states), 0).mean(0).argmax(1).numpy()
    assert effect(states) @ (2 * treats - 1) > 0.85 * abs(effect(states)).sum()


@pytest.mark.parametrize(("n_subjects", "is_found"), [(4, False), (400, True)])
def test_a_score_rests_on_at_least_five_subjects(n_subjects, is_found):
    x, subjects = np.random.default_rng(0).standard_normal((400, 2)), np.arange(400) % n_subjects
    _, slopes = find_scores(x, x.prod(1, keepdims=True), subjects, threshold_grids(x, subjects))
    assert slopes.shape[1] == is_found


def test_noise_that_a_subjects_rows_share_seldom_makes_a_score():
    rng, subjects, found = np.random.default_rng(0), np.arange(60).repeat(10), []
    for _ in range(100):
        x, y = rng.standard_normal((60, 4))[subjects], rng.standard_normal((60, 1))[subjects]
        found.append(find_scores(x, y, subjects, threshold_grids(x, subjects))[1].size > 0)
    assert np.mean(found) < 3 * 0.03
