"""Honest trees for usual care: each is grown on half of the subjects, and its leaves count the other half.

References:
    Wager and Athey (2018), Estimation and inference of heterogeneous treatment effects using random
    forests, JASA 113(523).
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import chi2
from sklearn.tree import DecisionTreeClassifier

from .._utils.arrays import Array
from ..approximators._trees import Hierarchy, Trees, threshold_grids
from .sample import Sample

_TREES = 8
_MOST_NUMBERS = 120_000
"""In the rows and columns that a tree tries for its root."""
_MOST_FEATURES, _SMALLEST_LEAF = 16, 20
_SPLIT_LEVEL = 0.001
"""Of the likelihood-ratio test that a split must pass. A uniform habit then needs hardly any."""


def _shares(counts: Array) -> Array:
    return counts / counts.sum(1, keepdims=True)


class HonestTrees(NamedTuple):
    trees: Trees
    shares: Array
    """(node, action)"""

    @classmethod
    def learn(cls, sample: Sample, rng: np.random.Generator) -> tuple[HonestTrees, Array]:
        """With (row, action) shares among other subjects, in the trees grown without the row."""
        features, actions, n_actions = sample.features.astype(np.float32), sample.actions, sample.n_actions
        tried, subjects = min(features.shape[1], _MOST_FEATURES), sample.subjects
        halves = [sample.parts(2, rng) == 0 for _ in range(_TREES // 2)]
        halves += [~half if len(actions) > 1 else half for half in halves]
        least_bits = chi2.isf(_SPLIT_LEVEL, max(1, n_actions - 1)) / np.log(4)
        grown = [
            DecisionTreeClassifier(
                criterion="entropy",  # Gini's index overlooks a rare action's becoming rarer still.
                min_samples_leaf=_SMALLEST_LEAF,
                min_impurity_decrease=least_bits / len(rows),
                max_features=tried,
                random_state=int(rng.integers(2**32)),
            ).fit(features[rows], actions[rows], sample.weights[rows] + 1e-9)
            for rows in (rng.permutation(np.flatnonzero(half))[: _MOST_NUMBERS // tried] for half in halves)
        ]
        trees = Trees.freeze(grown, threshold_grids(features.astype(float), subjects), torch.device("cpu"))
        leaves = trees.leaves(torch.as_tensor(features, device="cpu")).cpu().numpy()
        hierarchy, (of_tree, rows) = Hierarchy(trees), np.nonzero(~np.array(halves))
        counts = np.zeros((hierarchy.n_nodes, n_actions))
        np.add.at(counts, (leaves[of_tree, rows], actions[rows]), sample.weights[rows])
        # A node that too few subjects reach takes its parent's counts.
        cells, owners = (
            torch.as_tensor(one, device="cpu") for one in (leaves[of_tree, rows], subjects[rows])
        )
        has_own = hierarchy.are_shared(cells, owners, 1, subjects.max() + 1).double()
        summed = hierarchy.add_up(torch.as_tensor(counts, device="cpu"))
        counts = hierarchy.pass_down(summed * has_own, 1 - has_own).cpu().numpy()
        nodes = torch.arange(hierarchy.n_nodes, device="cpu")[:, None]
        sources = (
            hierarchy.pass_down(nodes * has_own, 1 - has_own).long().cpu().numpy()[leaves[of_tree, rows], 0]
        )
        pairs = np.unique(sources * (subjects.max() + 1) + subjects[rows], return_inverse=True)[1]
        own = np.zeros((pairs.max(initial=0) + 1, n_actions))
        np.add.at(own, (pairs, actions[rows]), sample.weights[rows])
        # A tenth of a row has the overall shares, so that no logged action's is 0.
        prior = np.bincount(actions, minlength=n_actions) / len(actions) / 10
        held_out = np.zeros(sample.available.shape)
        np.add.at(held_out, rows, _shares((counts[sources] - own[pairs]).clip(0) + prior))
        return cls(replace(trees, grown=()), _shares(counts + prior)), _shares(held_out + 1e-9 * prior)

    def __call__(self, features: Array) -> Array:
        """A trimmed mean, since a tree that misses a boundary lends a rare action its neighbours' share."""
        leaves = self.trees.leaves(torch.as_tensor(features.astype(np.float32), device="cpu"))
        shares = self.shares[leaves.cpu().numpy()]
        return _shares(shares.sum(0) - shares.max(0) - shares.min(0))

    def arrays(self) -> dict[str, np.ndarray]:
        nodes = {name: getattr(self.trees, name).cpu().numpy() for name in ("feature", "threshold", "left")}
        return nodes | {"trees": np.array(self.trees.levels), "shares": self.shares}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> HonestTrees:
        feature, threshold, left = (
            torch.as_tensor(arrays[name], device="cpu") for name in ("feature", "threshold", "left")
        )
        return cls(Trees(feature, threshold, left, arrays["trees"].tolist()), arrays["shares"])
