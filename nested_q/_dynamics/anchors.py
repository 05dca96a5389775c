"""The finite set of states on which a table holds Q, where the log has one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from .._tables.schema import Scaler
from .._utils.arrays import Array, Codes
from .._utils.clustering import MOST_CLUSTERS, nearest
from ..approximators._sharing import centres as shared_centres
from ..approximators._sharing import means, pooled, stand_ins
from .representation import Coded, Representation, Steps, indicators, learn, least_squares
from .warping import warped

_BACKFITS = 5


class Anchors(NamedTuple):
    states: Array
    representation: Representation
    metric: Array
    """From warped inputs to the space in which a state belongs to its nearest anchor."""
    of_state: Codes
    of_next: Codes
    """Both (row,)."""
    coded: Coded
    are_clusters: bool
    """Or else they are the logged states themselves, which repeat."""
    steps: Steps

    def kept_positions(self) -> Array:
        """Where a fitted model keeps its table, since an anchor may be one patient's state."""
        steps, goes_on = self.steps, self.steps.goes_on
        seen, subjects, cells = (
            np.r_[now, following[goes_on]]
            for now, following in (
                (steps.states, steps.next_states),
                (steps.subjects,) * 2,
                (self.of_state, self.of_next),
            )
        )
        positions = self.representation.inputs(seen) @ self.metric
        if not self.are_clusters:
            return stand_ins(positions, subjects, len(self.states), MOST_CLUSTERS, np.random.default_rng(0))
        return shared_centres(positions, pooled(positions, cells, subjects), subjects)

    def of_steps(self) -> tuple[Coded, Coded]:
        """The rows' states and next states, as the model is to see them."""
        return self.coded.at(self.of_state), self.coded.at(self.of_next)


def _cells_predict_better(steps: Steps, representation: Representation, cells: Codes) -> bool:
    """Whether the other subjects in a state's cell tell more of its next factors than its own factors do."""
    rows = steps.goes_on
    now, following = (representation(states[rows]) for states in (steps.states, steps.next_states))
    terms = representation.linear(now)
    actions = indicators(steps.actions[rows], steps.actions.max() + 1)
    weights = least_squares(np.c_[terms, actions], following.factors)
    by_state = terms @ weights[: terms.shape[1]]
    targets = following.factors - actions @ weights[terms.shape[1] :]
    cells = np.unique(cells[rows], return_inverse=True)[1]
    by_cell = means(by_state, cells)[cells]
    left = pd.DataFrame(np.c_[targets - by_cell, np.ones(len(cells))])
    others = (
        left.groupby(cells).transform("sum") - left.groupby([cells, steps.clusters[rows]]).transform("sum")
    ).to_numpy()

    def error(predicted: Array) -> float:
        return ((targets - predicted) ** 2).mean(0) @ (
            (representation.lift @ representation.metric) ** 2
        ).sum(1)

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
    add_up = csr_array((np.ones(len(cells)), (cells, np.arange(len(cells)))), (len(sizes), len(cells)))
    effects = np.zeros_like(own.factors)
    for _ in range(_BACKFITS):
        weights = least_squares(terms, targets - effects[cells])
        residuals = targets - terms @ weights
        sums, squares = add_up @ residuals, (residuals**2).sum(0)
        between = ((sums**2).sum(0) - squares).clip(0) / max(1, (sizes * (sizes - 1)).sum())
        effects = sums * between / (sizes * between + squares / len(cells) + 1e-300)
    slopes = weights[representation.linear(own).shape[1] - n_factors :][:n_factors]
    return own.factors + effects @ slopes.T @ np.linalg.inv(slopes @ slopes.T + 0.05 * np.eye(n_factors))


def choose(steps: Steps, scaler: Scaler, centres: Array, is_plain: bool = False) -> Anchors | None:
    """None where no table can hold the state. `centres` are those of the inputs' clusters."""
    seen, n_rows = np.r_[steps.states, steps.next_states], len(steps.states)
    cells = pd.DataFrame(seen).groupby(list(range(seen.shape[1]))).ngroup().to_numpy()
    representation = learn(steps, scaler, is_plain, for_table=True)
    if are_clusters := cells.max() >= min(MOST_CLUSTERS, n_rows / 2):
        if not representation.is_reduced:
            return None
        cells = nearest(representation.inputs(seen), warped(centres, representation.warps))
        cells = np.unique(cells, return_inverse=True)[1]
        if not _cells_predict_better(steps, representation, cells[:n_rows]):
            return None
    states = seen[np.unique(cells, return_index=True)[1]]
    if are_clusters:
        # A cluster has its mean in a continuous column, or its median, and a member's levels.
        is_continuous = [values is None for values in representation.values]
        states = np.where(is_continuous, means(seen, cells), states)
        skewed = representation.column_of_input[representation.warps[1] > 0]
        states[:, skewed] = pd.DataFrame(seen[:, skewed]).groupby(cells).median()
    metric = np.eye(len(representation.metric)) if representation.is_reduced else representation.metric
    of_rows, coded = (cells[:n_rows], cells[n_rows:]), representation(states)
    anchors = Anchors(states, representation, metric, *of_rows, coded, are_clusters, steps)
    if not representation.is_reduced:
        return anchors
    return anchors._replace(coded=Coded(coded.codes, _sharpened(steps, representation, anchors)))
