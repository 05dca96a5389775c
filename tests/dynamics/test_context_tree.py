import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import dirichlet_multinomial

from nested_q._dynamics.context_tree import ContextTree, Observed, Parents, grow

ROWS = 3000


def logged(chance):
    """Parents are the level, a treatment, the group and two columns of noise."""
    rng = np.random.default_rng(0)
    codes = (rng.random((ROWS, 5)) < [0.5, 0.5, 0.1, 0.5, 0.5]).astype(int)
    following = (rng.random(ROWS) < chance(*codes.T[:3])).astype(int)
    return Parents(codes, [2] * 5), Observed(np.arange(ROWS), following, np.ones(ROWS))


def test_groups_share_the_rules_in_which_they_do_not_differ():
    def chance(level, treated, group):
        return np.where(level & treated & group, 0.9, 0.2 + 0.2 * treated)

    parents, observed = logged(chance)
    tree = grow(parents, 0, observed, always=[2])
    assert sorted(tree.chosen) == [0, 1, 2]
    cells = parents.cells(tree.chosen)
    truth, is_small = chance(*parents.codes.T[:3]), parents.codes[:, 2] == 1
    assert_allclose(tree.mean[cells, 1], truth, atol=0.08)
    by_own_rows = (np.bincount(cells, observed.levels) / np.bincount(cells))[cells]
    shared, own = (np.abs(found - truth)[is_small].mean() for found in (tree.mean[cells, 1], by_own_rows))
    assert shared < 0.8 * own
    assert_allclose(tree.draws(2000, np.random.default_rng(0)).mean(2), tree.mean, atol=0.01)


def test_without_parents_the_evidence_is_dirichlet_multinomial():
    parents, observed = logged(lambda level, *_: 0.2 + 0.5 * level)
    expected = 0
    for level in range(2):
        counts = np.bincount(observed.levels[parents.codes[:, 0] == level])
        prior, total = 2 * (counts + 0.5) / (counts.sum() + 1), counts.sum()
        orders = np.log(np.arange(counts[0] + 1, total + 1) / np.arange(1, counts[1] + 1)).sum()
        expected += dirichlet_multinomial.logpmf(counts, prior, total) - orders
    assert_allclose(ContextTree(parents, [0], observed).evidence, expected)
