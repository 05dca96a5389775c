"""The policy that made the log: logged, known, or estimated from the log itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from .._tables.availability import is_available
from .._tables.columns import complete, numbers, refuse
from .._tables.frames import as_pandas, has_index
from .._tables.schema import Scaler
from .._utils.arrays import Array, Flags
from ..errors import DataError
from ..model import NFQI
from ..transitions import Transitions
from ..transitions._episodes import steps_of, weights_of
from ..transitions._transitions import take
from ._log import Log, without_policy
from ._policies import as_table, in_order, query

_SMOOTHING = 0.5
"""Rows that each action is given in advance, so that none is estimated to be impossible. It is Jeffreys'
prior."""
_MOST_BOOSTED = 4
"""Actions. Beside a forest, boosting took 5 times as long with 8 of them, and 20 times with 25."""
_LEAVES = (6, 30)
"""Rows in a forest's leaves. Small ones suited a habit that differs by cluster, large ones a smooth one."""


@dataclass(frozen=True)
class Behavior:
    source: str
    propensities: Array
    """(row,) the probability of the logged action."""
    probabilities: Array | None
    """(row, action), where they are known."""


def _in_row_order(given: Any, data: Transitions) -> Any:
    """Matched by its index. What has none follows the order of the table that `data` came from."""
    given = as_pandas(given)
    if not has_index(given):
        # Frequency weights repeat rows.
        distinct, places = np.unique(data.positions, return_inverse=True)
        is_frame = isinstance(given, pd.Series | pd.DataFrame)
        if is_frame and len(given) > distinct[-1] >= len(distinct):
            return given.iloc[data.positions]  # A column of the whole table, for a part of it.
        if np.ndim(given) not in (1, 2) or len(given) != len(distinct):
            raise DataError(
                f"behavior must be None, a policy, or propensities for each of the {len(distinct)} rows; got "
                f"shape {np.shape(given)}. For a part of a table, give the table's column as a Series."
            )
        return given.iloc[places] if is_frame else np.asarray(given)[places]
    if len(given) > data.positions.max() and given.index[data.positions].equals(data.index):
        return given.iloc[data.positions]
    if not given.index.is_unique or not data.index.is_unique or not data.index.isin(given.index).all():
        raise DataError(
            "The propensities' index does not match that of the table. Give the table's own column, "
            "or an array in the order of its rows."
        )
    return given.loc[data.index]


def read(given: Any, whole: Transitions, log: Log, seed: int) -> Behavior:
    """For the rows of `log`, which are those of `whole` within the horizon."""
    data, actions = log.data, log.data.action_labels
    if given is None:
        probabilities = estimate(log, seed)
        return Behavior("estimated", log.taken(probabilities), probabilities)
    if isinstance(given, NFQI) or callable(given):
        source, table = "known", query(given, take(whole, steps_of(whole) < log.horizon), "behavior")
    else:
        source, given = "logged", _in_row_order(given, whole)[steps_of(whole) < log.horizon]
        if given.ndim == 1 or (given.shape[1] == 1 and len(actions) > 1):
            column = pd.Series(np.ravel(given), data.index, name=getattr(given, "name", None) or "behavior")
            return Behavior(source, _possible(column), None)
        table = as_table(given, data.index, whole.action_labels, "behavior")
    known = in_order(table, actions).to_numpy()
    return Behavior(source, _possible(pd.Series(log.taken(known), data.index, name="behavior")), known)


def logged_propensities(given: Any, data: Transitions) -> tuple[Log, Behavior]:
    """For all rows, where no policy has been asked about them."""
    log = without_policy(data, len(data))
    return log, read(given, data, log, 0)


def _possible(column: pd.Series) -> Array:
    values = numbers(complete(column, "Fill it in, or let behavior=None estimate them all."))
    remedy = "It must be above 0 and at most 1: the chance that the logging policy gave the logged action."
    refuse(column, (values <= 0) | (values > 1 + 1e-9), "the propensity is {}", remedy)
    return values


def _classifiers(n_actions: int, seed: int) -> list[Any]:
    """Boosting grows trees for each action, while one forest serves them all."""
    boosted = HistGradientBoostingClassifier(
        max_iter=60, max_leaf_nodes=8, l2_regularization=1.0, early_stopping=False, random_state=seed
    )
    forests = [
        ExtraTreesClassifier(20, min_samples_leaf=leaf, max_features=0.5, random_state=seed)
        for leaf in _LEAVES
    ]
    return [LogisticRegression(max_iter=500), *([boosted] if n_actions <= _MOST_BOOSTED else forests)]


def _candidates(train: Log, test: Log, classifiers: list[Any]) -> Array:
    """(candidate, row, action): each group's frequencies, and then the classifiers."""
    scaler = Scaler.learn(train.data.schema.columns, train.data.states)
    shape = len(train.data.group_labels), len(train.data.action_labels)

    def inputs(log: Log) -> Array:
        groups = log.data.groups[:, None] == np.arange(shape[0])
        return np.c_[scaler(log.data.states), groups, log.cells[1] / log.horizon]

    counts = np.full(shape, _SMOOTHING)
    np.add.at(counts, (train.data.groups, train.data.actions), weights_of(train.data))
    frequencies = (counts / counts.sum(1, keepdims=True))[test.data.groups]
    candidates = np.stack((1 + len(classifiers)) * [frequencies])
    if len(seen := np.unique(train.data.actions)) > 1:
        for probabilities, classifier in zip(candidates[1:], classifiers, strict=True):
            probabilities /= len(train.data)
            classifier.fit(inputs(train), train.data.actions, sample_weight=train.data.weights)
            probabilities[:, seen] += (1 - 1 / len(train.data)) * classifier.predict_proba(inputs(test))
    candidates *= is_available(test.data.schema.columns, test.data.action_labels, test.data.states)
    return candidates / candidates.sum(2, keepdims=True)


def _mixture(likelihoods: Array) -> Array:
    """The shares of the (candidate, row) likelihoods' most likely mixture.

    Expectation-maximization stalls where candidates are alike, and a wrong one's share biases every weight.
    """

    def loss(shares: Array) -> tuple[float, Array]:
        mixed = shares @ likelihoods
        # The first term makes the best shares add up to 1, with no constraint.
        return shares.sum() - np.log(mixed).mean(), 1 - (likelihoods / mixed).mean(1)

    n = len(likelihoods)
    shares = minimize(loss, np.full(n, 1 / n), jac=True, bounds=[(1e-9, 1)] * n, tol=1e-13).x
    return shares / shares.sum()


def estimate_in_step(data: Transitions, test: Flags, seed: int) -> Array:
    """(row, action) probabilities for the rows of one step, from those outside `test`."""
    log = without_policy(data, 1)
    candidates = _candidates(log[~test], log, _classifiers(len(data.action_labels), seed))
    return (
        np.tensordot(_mixture(log.taken(candidates)[:, test]), candidates, 1) if test.any() else candidates[0]
    )


def estimate(log: Log, seed: int) -> Array:
    """(row, action) probabilities, each from classifiers that did not see the row's subject; else NaN.

    References:
        van der Laan, Polley and Hubbard (2007), Super learner, Stat. Appl. Genet. Mol. Biol. 6(1).
    """
    classifiers = _classifiers(log.policy.shape[1], seed)
    held_out = np.empty((1 + len(classifiers), *log.policy.shape))
    for train, test in log.folds(seed):
        held_out[:, test] = _candidates(log[train], log[test], classifiers)
    probabilities, likelihoods = np.full(log.policy.shape, np.nan), log.taken(held_out)
    for group in np.unique(log.data.groups[~log.is_alone]):
        own = log.data.groups == group
        probabilities[own] = np.tensordot(_mixture(likelihoods[:, own]), held_out[:, own], 1)
    return probabilities
