from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.tree import DecisionTreeRegressor
from support import cells, regress, regression_design

from nested_q.approximators import RandomForest
from nested_q.approximators._trees import Hierarchy, Trees


def test_frozen_trees_partition_and_sum_as_scikit_learns_do():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((200, 3)).astype(np.float32), rng.standard_normal(200)
    fitted = [DecisionTreeRegressor(min_samples_leaf=size, random_state=0).fit(x, y) for size in (3, 20, 200)]
    trees = Trees.freeze(fitted, torch.device("cpu"))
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
