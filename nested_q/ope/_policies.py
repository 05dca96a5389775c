"""From a model or a function to checked action probabilities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from .._tables.availability import is_available
from .._tables.columns import listed, numbers, plain, refuse
from .._tables.frames import as_pandas
from .._tables.labels import as_text, find, is_one_label, label_array, sort_key
from .._utils.arrays import Array
from ..approximators._checks import require_number
from ..errors import DataError
from ..model import NFQI
from ..model._estimator import fitted
from ..model._settings import with_discount
from ..transitions import Transitions
from ..transitions._discount import default_gamma
from ..transitions._episodes import steps_of
from ..transitions._stages import with_stages, without_stages
from ..transitions._transitions import take
from ._log import Log
from ._regimes import Regime

_ROUNDING = 0.005
"""How far from 1 a row's probabilities may add up, for each action: tables often hold two decimals."""


@dataclass(frozen=True)
class Policy:
    """A fitted model's rule, as a function from states and groups to (row, action) probabilities.

    Args:
        rule, level, usual, new_groups: As for `NFQI.predict`; `usual` is one label.
        epsilon: The chance of an action drawn evenly from the allowed ones instead.
    """

    model: NFQI
    rule: str = "mean"
    _: KW_ONLY
    level: float = 0.9
    usual: Any = None
    epsilon: float = 0.0
    new_groups: bool = False

    def __post_init__(self) -> None:
        require_number("epsilon", self.epsilon, "a probability", 0, 1)
        is_combination = isinstance(self.usual, tuple) and is_unfitted(self)
        if (
            np.ndim(self.usual)
            and not is_combination
            and not is_one_label(self.usual, getattr(self.model, "actions_", ()))
        ):
            raise ValueError("usual must be one label, since a policy is also asked about other states.")

    @property
    def uses_time_(self) -> bool:
        return getattr(self.model, "uses_time_", False)

    def __call__(self, states: Any, groups: Any = None, *, stage: Any = None) -> Array:
        (fit, parsed), parts = fitted(self.model).locate(states, groups, self.new_groups, stage), []
        if fit.leaves and self.rule == "mean":  # A tree leaves one action, whatever Q is.
            return fit.options(parsed.values, parsed.groups)[0].astype(float)
        for _, q in fit.posterior_chunks(parsed):
            by_rule = q.probabilities(self.rule, level=self.level, usual=self.usual)
            evenly = q.allowed / q.allowed.sum(1, keepdims=True)
            parts.append((1 - self.epsilon) * by_rule + self.epsilon * evenly)
        return np.concatenate(parts)


PolicyLike = NFQI | Regime | Callable[[NDArray[Any], NDArray[Any]], ArrayLike]


def as_function(policy: PolicyLike) -> Callable[..., Any]:
    if not isinstance(policy, NFQI) and not callable(policy):
        raise ValueError(
            "A policy is a fitted model, a Regime, or a function from states and groups to (row, action) "
            f"probabilities, not {type(policy).__name__}."
        )
    return Policy(policy) if isinstance(policy, NFQI) else policy


def is_unfitted(function: Callable[..., Any]) -> bool:
    return isinstance(function, Policy) and not function.model.__sklearn_is_fitted__()


def gamma_of(function: Callable[..., Any], data: Transitions, horizon: int | None) -> float:
    """Where none is given: a model's own, or else the default for the steps that are counted."""
    if isinstance(function, Policy):
        return with_discount(_settings(function), data)["gamma"]
    return default_gamma(data, horizon)


def _settings(policy: Policy) -> dict[str, Any]:
    return policy.model.get_params(deep=False) if is_unfitted(policy) else fitted(policy.model).settings


def for_stages(
    data: Transitions, policies: Sequence[Any], horizon: int | None
) -> tuple[Transitions, int | None]:
    """The data with their stages, if a model takes those; and a horizon that ends with its last, if any."""
    functions = [as_function(one) for one in policies if isinstance(one, NFQI | Policy)]
    stages = [_settings(one)["horizon"] for one in functions if isinstance(one, Policy)]
    if not (last := min(filter(None, stages), default=None)):
        is_timed = any(getattr(one, "uses_time_", False) for one in functions)
        return with_stages(data) if is_timed else data, horizon
    if horizon is not None and horizon > last:
        raise ValueError(f"horizon={horizon} is beyond the model's {last} stages. Lower it.")
    return with_stages(data), horizon or min(last, int(steps_of(data).max()) + 1)


def known_actions(data: Transitions, policies: Sequence[PolicyLike]) -> tuple[Any, ...]:
    """Those of the log, and any others that the policies name."""
    first, others = take(data, slice(1)), [one for one in policies if not isinstance(one, Regime)]
    return _union(data.action_labels, *(_ask(policy, first, "policy").columns for policy in others))


def as_table(given: Any, index: pd.Index, actions: tuple[Any, ...], name: str) -> pd.DataFrame:
    """Checked probabilities, with a column for each of `actions` and for any other that they name."""
    given = as_pandas(given)
    if np.ndim(given) != 2 or len(given) != len(index):
        raise DataError(
            f"The {name} gave shape {np.shape(given)} for {len(index)} states. "
            f"It must give (row, action) probabilities, for the actions {listed(actions)}."
        )
    table = pd.DataFrame(given).set_axis(index)
    if isinstance(given, pd.DataFrame):
        table.columns = pd.Index(tuple(_action(plain(name), actions) for name in given.columns), dtype=object)
    elif table.shape[1] == len(actions):
        table.columns = pd.Index(actions, dtype=object)
    if not set(actions) <= set(table.columns) or table.columns.has_duplicates:
        raise DataError(
            f"The {name} gave probabilities for {listed(table.columns)}, but the actions are "
            f"{listed(actions)}. Give a column for each in that order, or a frame with them as its columns."
        )
    probabilities = np.column_stack([numbers(column) for _, column in table.items()])
    totals = pd.Series(probabilities.sum(1), index, name=name)
    is_sound = (probabilities >= 0).all(1) & (np.abs(totals - 1) <= _ROUNDING * table.shape[1])
    remedy = "They must be complete, at least 0, and add up to 1."
    refuse(totals, ~is_sound, "the probabilities add up to {} or one is negative", remedy)
    return pd.DataFrame(probabilities / totals.to_numpy()[:, None], index, table.columns)


def _action(name: Any, actions: tuple[Any, ...]) -> Any:
    """The action that a column is named for, or else its name. In polars and Arrow, names are always text."""
    position = find(name, actions)
    if position is None:
        position = find(name, [as_text(action) for action in actions])
    return name if position is None else actions[position]


def query(policy: PolicyLike, data: Transitions, name: str) -> pd.DataFrame:
    """Its probabilities at the states of `data`. No value is claimed for what cannot be done."""
    table, labels = _ask(policy, data, name), data.action_labels
    barred = (in_order(table, labels).to_numpy() > 1e-9) & ~is_available(
        data.schema.columns, labels, data.states
    )
    if barred.any():
        row, action = np.argwhere(barred)[0]
        raise DataError(
            f"The {name} takes {labels[action]!r} at row {plain(data.index[row])!r}, where `available` "
            f"rules it out, and does the like in {barred.any(1).mean():.0%} of the rows. Let it choose among "
            "the available actions."
        )
    return table


def recalling(policy: PolicyLike, data: Transitions) -> Transitions:
    """With the columns that stand for what it recalls. Call it while the episodes are still whole."""
    if isinstance(policy, Regime):
        return policy.recalling(data)
    function = as_function(policy)
    return fitted(function.model).recalling(data) if isinstance(function, Policy) else data


def _ask(policy: PolicyLike, data: Transitions, name: str) -> pd.DataFrame:
    if isinstance(policy, Regime):
        return pd.DataFrame(
            policy.probabilities(data), data.index, pd.Index(data.action_labels, dtype=object)
        )
    function, data = as_function(policy), recalling(policy, data)
    states = data.schema.decode(data.states, data.index)
    if not isinstance(function, Policy):
        groups = label_array(data.group_labels)[data.groups]
        own_states = states.iloc[:, : len(without_stages(data.schema).columns)].to_numpy(copy=True)
        return as_table(function(own_states, groups), data.index, data.action_labels, name)
    # A model fitted without groups serves any.
    has_groups = fitted(function.model).schema.grouping.names
    probabilities = function(
        states, data.schema.grouping.decode(data.groups, data.index) if has_groups else None
    )
    own = function.model.actions_
    if not set(own) & set(data.action_labels):
        raise DataError(
            f"The model's actions are {listed(own)}, but the data's {listed(data.action_labels)}."
        )
    table = pd.DataFrame(probabilities, data.index, pd.Index(own, dtype=object))
    return in_order(table, _union(own, data.action_labels))


def _union(*labels: Any) -> tuple[Any, ...]:
    return tuple(sorted({plain(label) for some in labels for label in some}, key=sort_key))


def in_order(table: pd.DataFrame, actions: tuple[Any, ...]) -> pd.DataFrame:
    return table.reindex(columns=pd.Index(actions, dtype=object), fill_value=0.0)


def query_log(policy: PolicyLike, data: Transitions, horizon: int, gamma: float) -> Log:
    """`data` ends at the horizon. Actions that only the policy knows are added to its labels."""
    logged, data, goes_on = data, recalling(policy, data), data.usable & ~data.terminals
    # Most next states are the next row's state, and the policy is not asked about those twice.
    is_new = goes_on & (np.roll(data.starts, -1) | (data.next_states != np.roll(data.states, -1, 0)).any(1))
    rows = np.r_[np.arange(len(data)), np.flatnonzero(is_new)]
    asked = replace(take(data, rows), states=np.r_[data.states, data.next_states[is_new]])
    table = query(policy, asked, "policy")
    actions = _union(table.columns)
    here, there = np.split(in_order(table, actions).to_numpy(), [len(data)])
    following = np.where(goes_on[:, None], np.roll(here, -1, 0), here)
    following[is_new] = there
    codes = np.array([actions.index(label) for label in data.action_labels])[data.actions]
    relabelled = replace(logged, schema=replace(logged.schema, actions=actions), actions=codes)
    return Log(relabelled, horizon, gamma, here, following)
