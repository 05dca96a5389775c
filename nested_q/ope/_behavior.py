"""The policy that made the log: logged, known, or estimated from the log itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._tables.columns import complete, listed, numbers, refuse
from .._tables.frames import as_pandas, has_index
from .._utils.arrays import Array
from .._utils.learners import Learners, is_learner
from ..errors import DataError
from ..model import NFQI
from ..transitions import Transitions
from ..transitions._episodes import steps_of
from ..transitions._transitions import take
from ._log import Log, without_policy
from ._panel import Panel
from ._policies import as_table, in_order, query


@dataclass(frozen=True)
class Behavior:
    source: str
    propensities: Array
    """(row,) the probability of the logged action."""
    probabilities: Array | None
    """(row, action), where they are known."""


def classifiers_of(given: Any) -> tuple[Any, ...]:
    """The one that `behavior` is, if it is one."""
    if isinstance(given, NFQI) or not is_learner(given):
        return ()
    if not (classifiers := Learners.of(given).classifiers):
        raise ValueError(f"behavior takes a classifier, which {type(given).__name__} is not.")
    return classifiers


def _column(name: str, data: Transitions) -> pd.Series:
    names = () if data.chances is None else data.chances.dtype.names or ()
    if data.chances is None or name not in names:
        raise DataError(
            f"behavior={name!r} names no column of the table whose numbers are all above 0 and at most 1. "
            + (f"Those are {listed(names)}." if names else "It has none.")
        )
    return pd.Series(data.chances[name], data.index, name=name)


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
                f"behavior must be None, a column's name, a classifier, a policy, or propensities for each "
                f"of the {len(distinct)} rows; got shape {np.shape(given)}."
                " For a part of a table, name the column."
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
    if (classifiers := classifiers_of(given)) or given is None:
        probabilities = estimate(log, seed, classifiers)
        return Behavior("estimated", log.taken(probabilities), probabilities)
    if isinstance(given, str):
        return Behavior("logged", _possible(_column(given, whole)[steps_of(whole) < log.horizon]), None)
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


def estimate(log: Log, seed: int, classifiers: Sequence[Any] = ()) -> Array:
    """(row, action) probabilities, each from models that did not see the row's subject; else NaN."""
    probabilities, rng = np.full(log.policy.shape, np.nan), np.random.default_rng(seed)
    if (rows := ~log.is_alone).any():
        probabilities[rows] = Panel.of(take(log.data, rows), log.gamma).propensities(classifiers, rng)
    return probabilities
