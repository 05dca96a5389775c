"""Which actions the log supports in a state: what usual care does there, and how many rows are near."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import pdist
from scipy.stats import chi2
from sklearn.metrics import euclidean_distances
from sklearn.tree import DecisionTreeClassifier

from .._utils.arrays import Array, Codes, Flags
from .._utils.clustering import clusters, k_means, nearest
from ..approximators import _sharing
from ..approximators._trees import Hierarchy, Trees, threshold_grids
from ..transitions import Transitions

_LEAST_PROPENSITY, _FEWEST_ROWS = 0.01, 5
"""Both set on the problems of benchmarks.policies."""
_TREES = 8
_MOST_NUMBERS, _MOST_COUNTED = 120_000, 100_000
"""In the rows and columns that a tree tries for its root, and the rows that fill its leaves."""
_MOST_FEATURES, _SMALLEST_LEAF = 16, 20
_SPLIT_LEVEL = 0.001
"""Of the likelihood-ratio test that a split must pass. A uniform habit then needs hardly any."""
_CENTRES, _FEW_MEASUREMENTS, _FEW_VALUES = 64, 6, 8
"""Trees can follow a habit in so few inputs with many values. With more, the centres are the clusters'."""
_TREE_ROWS = np.array([1, 3, 10, 30, 100, 1e9])
"""What the trees may count for, beside the rows of a cluster."""
_GROUPS_SPLIT_ON = 16
"""The largest ones. The others differ only by their overall rates."""
_RATE_PRIOR = 3.0
"""Rows' worth of belief that a group takes an action as often as is expected. Set by hand."""
_SPAN = 2**13


def is_automatic(setting: Any) -> bool:
    return isinstance(setting, bool | np.bool_) and bool(setting)


def least_propensity(setting: Any) -> float | None:
    if setting is None or isinstance(setting, bool | np.bool_):
        return _LEAST_PROPENSITY if setting else None
    return float(setting)


class UsualCare(NamedTuple):
    propensities: Array
    """(state, action)"""
    supported: Flags

    def narrow(self, permitted: Flags) -> Flags:
        """The permitted actions that are supported, or else the likeliest permitted one."""
        both = permitted & self.supported
        likeliest = np.where(permitted, self.propensities, -1).argmax(1)[:, None] == np.arange(both.shape[1])
        return np.where(both.any(1, keepdims=True), both, permitted & likeliest)


class _Sample(NamedTuple):
    features: Array
    actions: Codes
    subjects: Codes
    n_actions: int


@dataclass(frozen=True)
class Support:
    """Each tree is grown on half of the subjects, and its leaves count the actions of the other half.

    References:
        Fujimoto, Conti, Ghavamzadeh and Pineau (2019), Benchmarking batch deep reinforcement learning
        algorithms. Laroche, Trichelair and Tachet des Combes (2019), Safe policy improvement with baseline
        bootstrapping, ICML. Honest trees: Wager and Athey (2018), JASA 113(523).
    """

    trees: Trees
    shares: Array
    """(node, action)"""
    split_groups: Codes
    centres: Array
    """Of the inputs' clusters, for the fit to use. Some may be a single row's, so no file holds them."""
    cells: Array
    """The centres of those clusters, joined until each has enough subjects."""
    sizes: Array
    """The rows that each cell stands for."""
    own_shares: Array
    """(cell, action) what its own rows add to the propensities. The trees give the rest."""
    rates: Array
    """(group, action) beside what those expect."""
    least_ratios: Array
    """(group,) of a propensity to the likeliest action's. A fit that can weigh the evidence raises them."""
    radius: Array
    """The median distance between two different logged states. Rows within it are near."""

    @classmethod
    def learn(
        cls, data: Transitions, scaled: Callable[[Array, Codes], Array], rng: np.random.Generator
    ) -> Support:
        """`scaled` turns states and their groups into inputs."""
        group_sizes, n_actions = np.bincount(data.groups), len(data.action_labels)
        split_groups = np.argsort(-group_sizes, kind="stable")[:_GROUPS_SPLIT_ON]
        # Of a large table, a small group keeps all its rows.
        rows = rng.permutation((rng.random(len(data)) * group_sizes[data.groups]).argsort()[:_MOST_COUNTED])
        actions, groups = data.actions[rows], data.groups[rows]
        inputs = scaled(data.states[rows], groups)
        subjects = data.subjects[rows] if np.ptp(data.subjects) else rows
        sample = _Sample(_features(inputs, groups, split_groups), actions, subjects, n_actions)
        trees, shares, held_out = _honest_trees(sample, rng)

        is_wide = sum(len(np.unique(column)) > _FEW_VALUES for column in inputs[:2000].T) > _FEW_MEASUREMENTS
        centres = clusters(inputs, rng) if is_wide else k_means(inputs, _CENTRES, rng)
        cells = _sharing.pooled(inputs, nearest(inputs, centres), subjects)
        kept = _sharing.centres(inputs, cells, subjects)
        sizes = np.bincount(cells, (group_sizes / np.bincount(groups))[groups]).astype(float)
        own_shares = np.zeros((len(kept), n_actions))
        if is_wide:
            np.add.at(own_shares, (cells, actions), 1)
            total = own_shares.sum(1, keepdims=True) + _tree_rows(sample, cells, held_out)
            own_shares = (own_shares - 1).clip(0) / total  # No row vouches for its own action.
        distances = pdist(_sharing.blurred(inputs[:2000], subjects[:2000])[:200])
        radius = np.array(np.median(distances[distances > 0]) if distances.any() else 1.0)
        rates = np.ones((len(data.group_labels), n_actions))
        support = cls(
            trees, shares, split_groups, centres, kept, sizes, own_shares, rates, np.zeros(len(rates)), radius
        )

        seen, expected = _RATE_PRIOR * rates, _RATE_PRIOR * rates
        np.add.at(seen, (groups, actions), 1)
        np.add.at(expected, groups, support(inputs, groups, None).propensities)
        # Only the groups' ratios to each other, since all rows together have had their say.
        return replace(support, rates=seen / expected / (seen.sum(0) / expected.sum(0)))

    def __call__(self, inputs: Array, groups: Codes, least: float | None) -> UsualCare:
        propensities, near = np.empty((len(inputs), self.shares.shape[1])), np.empty((len(inputs), 1))
        for rows in (slice(start, start + _SPAN) for start in range(0, len(inputs), _SPAN)):
            features = torch.as_tensor(_features(inputs[rows], groups[rows], self.split_groups), device="cpu")
            by_trees = _trimmed_mean(self.shares[self.trees.leaves(features).cpu().numpy()])
            distances = euclidean_distances(inputs[rows], self.cells, squared=True)
            own = self.own_shares[distances.argmin(1)]
            propensities[rows] = own + (1 - own.sum(1, keepdims=True)) * by_trees
            near[rows, 0] = (distances <= 1.001 * self.radius**2) @ self.sizes
        # A group that was never logged has no rates of its own.
        propensities *= np.r_[self.rates, np.ones_like(self.rates[:1])].take(groups, axis=0, mode="clip")
        propensities /= propensities.sum(1, keepdims=True)
        ratios = np.r_[self.least_ratios, self.least_ratios.max()].take(groups, mode="clip")
        is_usual = propensities >= (ratios * propensities.max(1))[:, None]
        floor = _LEAST_PROPENSITY if least is None else least
        is_usual &= propensities >= np.where(ratios > 0, ratios.clip(max=floor), floor)[:, None]
        return UsualCare(propensities, is_usual & (propensities * near >= _FEWEST_ROWS))

    def arrays(self) -> dict[str, np.ndarray]:
        trees = {name: getattr(self.trees, name).cpu().numpy() for name in ("feature", "threshold", "left")}
        kept = {name: value for name, value in vars(self).items() if name != "centres"}
        return {**kept, **trees, "trees": np.array(self.trees.levels)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Support:
        own = dict(arrays)
        feature, threshold, left = (
            torch.as_tensor(own.pop(name), device="cpu") for name in ("feature", "threshold", "left")
        )
        return cls(Trees(feature, threshold, left, own.pop("trees").tolist()), centres=own["cells"], **own)


def _features(inputs: Array, groups: Codes, split_groups: Codes) -> Array:
    return np.concatenate([inputs, groups[:, None] == split_groups], axis=1, dtype=np.float32)


def _trimmed_mean(shares: Array) -> Array:
    """Over trees. One that misses a boundary of the habit would lend a rare action its neighbours' share."""
    totals = shares.sum(0) - shares.max(0) - shares.min(0)
    return totals / totals.sum(1, keepdims=True)


def _honest_trees(sample: _Sample, rng: np.random.Generator) -> tuple[Trees, Array, Array]:
    """With the nodes' shares, and each row's action's share in the trees whose leaves did not count it."""
    features, actions, subjects, n_actions = sample
    tried, numbers = min(features.shape[1], _MOST_FEATURES), np.unique(subjects, return_inverse=True)[1]
    halves = [rng.permutation(numbers.max() + 1)[numbers] % 2 == 0 for _ in range(_TREES // 2)]
    halves += [~half if len(actions) > 1 else half for half in halves]
    least_bits = chi2.isf(_SPLIT_LEVEL, max(1, n_actions - 1)) / np.log(4)
    grown = [
        DecisionTreeClassifier(
            criterion="entropy",  # Gini's index overlooks a rare action's becoming rarer still.
            min_samples_leaf=_SMALLEST_LEAF,
            min_impurity_decrease=least_bits / len(rows),
            max_features=tried,
            random_state=int(rng.integers(2**32)),
        ).fit(features[rows], actions[rows])
        for rows in (np.flatnonzero(half)[: _MOST_NUMBERS // tried] for half in halves)
    ]
    trees = Trees.freeze(grown, threshold_grids(features.astype(float), subjects), torch.device("cpu"))
    leaves = trees.leaves(torch.as_tensor(features, device="cpu")).cpu().numpy()
    hierarchy, (of_tree, rows) = Hierarchy(trees), np.nonzero(~np.array(halves))
    counts = np.zeros((hierarchy.n_nodes, n_actions))
    np.add.at(counts, (leaves[of_tree, rows], actions[rows]), 1)
    # A node that too few subjects reach takes its parent's counts.
    has_own = hierarchy.are_shared(leaves[of_tree, rows], numbers[rows], 1, numbers.max() + 1).double()
    summed = hierarchy.add_up(torch.as_tensor(counts, device="cpu"))
    counts = hierarchy.pass_down(summed * has_own, 1 - has_own).cpu().numpy()
    # A tenth of a row has the overall shares, so that no share is 0.
    counts += np.bincount(actions, minlength=n_actions) / len(actions) / 10
    shares = counts / counts.sum(1, keepdims=True)
    return replace(trees, grown=()), shares, shares[leaves, actions].mean(0, where=halves)


def _tree_rows(sample: _Sample, cells: Codes, by_trees: Array) -> float:
    """The one that best predicts each subject's actions from the other subjects in the same cluster."""
    rows = pd.DataFrame({"cell": cells, "action": sample.actions, "subject": sample.subjects})

    def others(*keys: str) -> Array:
        whole, own = (rows.groupby([*keys, *more]).cell.transform("size") for more in ([], ["subject"]))
        return (whole - own).to_numpy()[:, None]

    likelihoods = (others("cell", "action") + _TREE_ROWS * by_trees[:, None]) / (others("cell") + _TREE_ROWS)
    return _TREE_ROWS[np.log(likelihoods).sum(0).argmax()]
