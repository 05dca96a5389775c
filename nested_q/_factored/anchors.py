"""The finite set of states on which the model is solved."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from .._tables.schema import Scaler
from .._utils.arrays import Array, Codes
from .._utils.clustering import MOST_CLUSTERS, k_means, nearest
from ..approximators._sharing import centres as shared_centres
from ..approximators._sharing import means, pooled, stand_ins
from .representation import Coded, Representation, Steps, indicators, least_squares
from .warping import warped

_SMOOTH_ANCHORS = 300
"""For states that do not repeat. Set on "two doses"."""
_BACKFITS = 5


class Anchors(NamedTuple):
    states: Array
    warps: Array
    metric: Array
    """From warped inputs to the space in which a state belongs to its nearest anchor."""
    of_state: Codes
    of_next: Codes
    """Both (row,)."""
    coded: Coded
    kind: str
    """One of "repeated" states, "clusters" of them, or a "grid" between whose points Q is smooth."""
    steps: Steps

    def kept_positions(self, scaler: Scaler) -> Array:
        """Where a fitted model keeps its table, since an anchor may be one patient's state."""
        steps, goes_on = self.steps, self.steps.goes_on
        seen, subjects, cells = (
            np.r_[now, following[goes_on]]
            for now, following in (
                (steps.states, steps.next_states),
                (steps.owners,) * 2,
                (self.of_state, self.of_next),
            )
        )
        positions = warped(scaler(seen), self.warps) @ self.metric
        if self.kind == "repeated":
            return stand_ins(positions, subjects, len(self.states), MOST_CLUSTERS, np.random.default_rng(0))
        return shared_centres(positions, pooled(positions, cells, subjects), subjects)

    def of_steps(self, steps: Steps, representation: Representation) -> tuple[Coded, Coded]:
        """The rows' states and next states, as the model is to see them."""
        if self.kind == "grid":
            return representation(steps.states), representation(steps.next_states)
        return self.coded.at(self.of_state), self.coded.at(self.of_next)


def _cells_predict_better(steps: Steps, representation: Representation, cells: Codes) -> bool:
    """Whether the other subjects in a state's cell tell more of its next factors than its own factors do."""
    rows = steps.goes_on
    now, following = (representation(states[rows]) for states in (steps.states, steps.next_states))
    terms = representation.linear(now)
    actions = indicators(steps.actions[rows], steps.actions.max() + 1)
    weights = least_squares(np.c_[terms, actions], following.factors)
    by_state, targets = (
        terms @ weights[: terms.shape[1]],
        following.factors - actions @ weights[terms.shape[1] :],
    )
    cells = np.unique(cells[rows], return_inverse=True)[1]
    by_cell = means(by_state, cells)[cells]
    left = pd.DataFrame(np.c_[targets - by_cell, np.ones(len(cells))])
    others = (
        left.groupby(cells).transform("sum") - left.groupby([cells, steps.clusters[rows]]).transform("sum")
    ).to_numpy()

    def error(predicted: Array) -> float:
        return ((targets - predicted) ** 2).mean(0) @ representation.factor_weights**2

    shrunken = (others[:, :-1] / (others[:, -1:] + rows_borrowed) for rows_borrowed in (2, 8, 32))
    return min(error(by_cell + effects) for effects in shrunken) < error(by_state)


def _sharpened(steps: Steps, representation: Representation, anchors: Anchors) -> Array:
    """(anchor, factor): the factors, corrected by where each anchor's patients go next.

    Measured factors are noisy, and clinicians who know a state better than they show would confound the
    actions' effects. Corrected, they leave those to be estimated within anchors.
    """
    own = anchors.coded
    rows, n_factors = steps.goes_on, own.factors.shape[1]
    cells, targets = anchors.of_state[rows], own.factors[anchors.of_next[rows]]
    terms = np.column_stack(
        [
            representation.linear(own)[cells],
            *(indicators(c[rows], c.max() + 1) for c in (steps.actions, steps.groups)),
        ]
    )
    sizes = np.bincount(cells, minlength=len(anchors.states))[:, None]
    add_up, effects = (
        csr_array((np.ones(len(cells)), (cells, np.arange(len(cells)))), (len(sizes), len(cells))),
        np.zeros_like(own.factors),
    )
    for _ in range(_BACKFITS):
        weights = least_squares(terms, targets - effects[cells])
        residuals = targets - terms @ weights
        sums, squares = add_up @ residuals, (residuals**2).sum(0)
        between = ((sums**2).sum(0) - squares).clip(0) / max(1, (sizes * (sizes - 1)).sum())
        effects = sums * between / (sizes * between + squares / len(cells) + 1e-300)
    slopes = weights[representation.linear(own).shape[1] - n_factors :][:n_factors]
    return own.factors + effects @ slopes.T @ np.linalg.inv(slopes @ slopes.T + 0.05 * np.eye(n_factors))


def choose(steps: Steps, representation: Representation, centres: Array, rng: np.random.Generator) -> Anchors:
    """`centres` are those of the inputs' clusters, if there are any."""
    seen, n_rows = np.r_[steps.states, steps.next_states], len(steps.states)
    inputs = representation.inputs(seen)
    whole = np.eye(inputs.shape[1]) if representation.is_reduced else representation.metric
    cells = pd.DataFrame(seen).groupby(list(range(seen.shape[1]))).ngroup().to_numpy()
    has_factors = bool(representation.projection.shape[1])

    def anchored(states: Array, metric: Array, cells: Codes, kind: str) -> Anchors:
        of_rows, coded = (cells[:n_rows], cells[n_rows:]), representation(states)
        anchors = Anchors(states, representation.warps, metric, *of_rows, coded, kind, steps)
        if kind == "grid" or not representation.is_reduced:
            return anchors
        return anchors._replace(coded=Coded(anchors.coded.codes, _sharpened(steps, representation, anchors)))

    if cells.max() < min(MOST_CLUSTERS, n_rows / 2 if has_factors else np.inf):
        return anchored(seen[np.unique(cells, return_index=True)[1]], whole, cells, "repeated")

    kind, metric = "grid", representation.metric
    if representation.is_reduced:
        cells = nearest(inputs, warped(centres, representation.warps))
        if _cells_predict_better(steps, representation, cells[:n_rows]):
            kind, metric = "clusters", whole
    positions = inputs @ metric
    if kind == "grid":
        most = _SMOOTH_ANCHORS if has_factors else MOST_CLUSTERS
        cells = nearest(positions, k_means(positions, most, rng))
    cells = np.unique(cells, return_inverse=True)[1]
    # An anchor has its cell's mean in a continuous column, or its median, and a central member's levels.
    order = np.lexsort((((positions - means(positions, cells)[cells]) ** 2).sum(1), cells))
    central = seen[order[np.unique(cells[order], return_index=True)[1]]]
    is_continuous = np.ptp(seen, axis=0) > 0
    is_continuous[representation.discrete] = False
    states = np.where(is_continuous, means(seen, cells), central)
    states[:, representation.skewed] = pd.DataFrame(seen[:, representation.skewed]).groupby(cells).median()
    return anchored(states, metric, cells, kind)
