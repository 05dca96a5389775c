"""What the regressions leave open about the next factors."""

from __future__ import annotations

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from .._utils.arrays import Array, Codes

_POOL, _MOST_POOLS, _MOST_ROWS = 100, 16, 4000
"""The fewest residuals that a row's noise is drawn from; and limits that bound the tree's time."""
_LEAST_SPREAD = 0.1
"""Of a factor's noise beside the largest, and of any direction's beside the factors'. A few scenarios say
nothing of a slope along which they barely move, and such slopes can make intervals ten times too wide."""


class Noise:
    """Logged residuals, drawn whole from a pool of rows that a tree finds to be alike in their spread."""

    def __init__(self, features: Array, residuals: Array) -> None:
        standard = residuals / (residuals.std(0) + 1e-300)
        some = slice(None, None, 1 + len(features) // _MOST_ROWS)
        tree = DecisionTreeRegressor(min_samples_leaf=_POOL, max_leaf_nodes=_MOST_POOLS, random_state=0)
        self._nodes = tree.fit(features[some], np.c_[np.abs(standard), 0 * features[:, 0]][some]).tree_
        pools = self.pools(features)
        self._counts = np.bincount(pools, minlength=self._nodes.node_count)
        centred = residuals - pd.DataFrame(residuals).groupby(pools).transform("mean").to_numpy()
        # Sorted, so that one uniform number gives like noise in every pool.
        self._residuals = centred[np.lexsort((standard.sum(1), pools))]
        self._first, self.spreads = np.cumsum(self._counts) - self._counts, residuals.std(0)
        scales = self.spreads.clip(_LEAST_SPREAD * self.spreads.max(initial=0))
        units = np.outer(scales, scales) + 1e-300
        products = [own.T @ own / max(1, len(own)) for own in np.split(self._residuals, self._first[1:])]
        variances, axes = np.linalg.eigh(np.array(products) / units)
        self._precisions = axes / variances.clip(_LEAST_SPREAD**2)[:, None] @ axes.mT / units

    def pools(self, features: Array) -> Codes:
        return self._nodes.apply(features.astype(np.float32))

    def __call__(self, pools: Codes, uniform: Array) -> Array:
        """(row, scenario, factor). A row's scenarios average 0, so a linear value has no sampling error."""
        shocks = self._residuals[self._first[pools, None] + (uniform * self._counts[pools, None]).astype(int)]
        count = uniform.shape[1]
        return (
            (shocks - shocks.mean(1, keepdims=True)) * (count / (count - 1)) ** 0.5 if count > 1 else shocks
        )

    def slopes(self, pools: Codes, shocks: Array, gains: Array) -> Array:
        """(row, factor) those of the (row, scenario) gains, by regression on the shocks."""
        slopes = np.einsum("rs,rsf->rf", gains, shocks) / gains.shape[1]
        for pool in np.unique(pools):
            slopes[pools == pool] @= self._precisions[pool]
        return slopes
