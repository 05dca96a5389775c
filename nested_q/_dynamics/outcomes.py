"""What a regression's mean leaves open about a step: categories, noise, and whether the episode ends."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from .._tables.state import StateColumn
from .._utils.arrays import Array, Flags
from ..approximators._resampling import bootstrap_weights

Features = NDArray[np.float32]

_ENDING_TREES = 8
"""Few, since each is run at every step of a rollout. Set by hand."""
_NOISE_POOL = 100
"""The fewest residuals that a row's noise is drawn from. Set by hand."""


class StateCode:
    """States as numbers to regress on: a number as it is, and an indicator for each level of a category."""

    def __init__(self, columns: Sequence[StateColumn]) -> None:
        self.names, self.column = [], []
        levels: list[float] = []
        for position, column in enumerate(columns):
            suffixes = [""] if column.levels is None else [f"={level}" for level in column.levels]
            self.names += [f"{column.name}{suffix}" for suffix in suffixes]
            self.column += [position] * len(suffixes)
            levels += [np.nan] if column.levels is None else list(range(len(suffixes)))
        self.level = np.array(levels)
        self.is_number = np.isnan(self.level)
        self._parts = [np.flatnonzero(np.equal(self.column, position)) for position in range(len(columns))]

    def __call__(self, states: Array) -> Array:
        values = states[:, self.column]
        return np.where(self.is_number, values, values == self.level)

    def sample(self, coded: Array, uniform: Array) -> Array:
        """States, where a category's indicators are read as its probabilities. `uniform` is (row, column)."""
        states = coded[:, [part[0] for part in self._parts]]
        for position, part in enumerate(self._parts):
            if not self.is_number[part[0]]:
                sums = coded[:, part].clip(1e-12).cumsum(1)
                states[:, position] = (uniform[:, [position]] * sums[:, -1:] > sums).sum(1)
        return states


def tree_features(coded: Array, changes: Array, *indicators: Flags) -> Features:
    """The expected next state, since a threshold on it is what often ends an episode, and indicators."""
    return np.concatenate([coded + changes, *indicators], axis=1, dtype=np.float32)


class TerminationModel:
    """Pruned trees for the probability that an episode ends, each on its own Bayesian bootstrap."""

    def __init__(self, features: Features, ends: Flags, noise: Array) -> None:
        leaf_cost = math.log2(len(ends) + 1) / len(ends)
        self._trees = []
        for weights in bootstrap_weights(noise[:, :_ENDING_TREES].T):
            tree = DecisionTreeClassifier(criterion="entropy", ccp_alpha=leaf_cost, random_state=0)
            nodes = tree.fit(features, ends, weights).tree_
            self._trees.append((nodes, nodes.value[:, 0] @ tree.classes_))

    def __call__(self, features: Features) -> Array:
        return np.column_stack([probability[nodes.apply(features)] for nodes, probability in self._trees])


class Noise:
    """Logged residuals, drawn whole from the rows that a tree finds to be alike in their spread."""

    def __init__(self, features: Features, residuals: Array) -> None:
        standard = residuals / (residuals.std(0) + 1e-300)
        tree = DecisionTreeRegressor(min_samples_leaf=_NOISE_POOL, random_state=0)
        self._nodes = tree.fit(features, np.abs(standard)).tree_
        leaves = self._nodes.apply(features)
        self._counts = np.bincount(leaves, minlength=self._nodes.node_count)
        self._first = np.cumsum(self._counts) - self._counts
        centred = residuals - pd.DataFrame(residuals).groupby(leaves).transform("mean").to_numpy()
        # Sorted, so that one uniform number gives like noise in every leaf.
        self._residuals = centred[np.lexsort((standard.sum(1), leaves))]

    def __call__(self, features: Features, uniform: Array) -> Array:
        leaves = self._nodes.apply(features)
        return self._residuals[self._first[leaves] + (uniform * self._counts[leaves]).astype(int)]
