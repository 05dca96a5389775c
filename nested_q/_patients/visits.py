"""A patient's rows as numbers: what may be recalled, what may be predicted, and what from."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._dynamics.warping import learn_warps, warped
from .._tables.labels import as_text
from .._tables.schema import Scaler, Schema
from .._tables.state import StateColumn
from .._utils.arrays import Array, Codes, Flags
from ..transitions import Transitions
from ..transitions._episodes import steps_of

_MOST_GROUPS = 16
"""The largest ones have terms of their own. The others' differences count as their patients'."""
_FEW_LEVELS = 4
"""Of an action column with no order. With so few, a patient may have a response to each."""


class Visits(NamedTuple):
    """Rows in episode and time order, in a model's codes."""

    columns: tuple[StateColumn, ...]
    states: Array
    next_states: Array
    """NaN where unknown, as are the rewards."""
    actions: Codes
    """−1 where unknown."""
    rewards: Array
    groups: Codes
    steps: Codes

    @classmethod
    def of(cls, data: Transitions) -> Visits:
        by_row = data.states, data.next_states, data.actions, data.rewards, data.groups, steps_of(data)
        return cls(data.schema.columns, *by_row)

    @property
    def expanded(self) -> Array:
        """The states, with an indicator for each category."""
        return Scaler(self.columns, np.zeros(1), np.ones(1))(self.states)


def action_name(schema: Schema, label: object) -> str:
    first, *others = (column.name for column in schema.action_columns)
    return f"{'action' if others or first is None else first} is {as_text(label)}"


def doses(schema: Schema, verb: str = "is ") -> tuple[Array, list[str]]:
    """(action, dose) with the doses' names: an ordered column's rank, or a flag for each of a few levels."""
    parts: list[Any] = [np.zeros((len(schema.actions), 0))]
    names = []
    for place, (column, (levels, positions)) in enumerate(
        zip(schema.action_columns, schema.action_factors(), strict=True)
    ):
        name = "action" if column.name is None else str(column.name)
        if positions is not None and levels.max() > 1:
            parts.append(np.unique(positions[levels], return_inverse=True)[1][:, None])
            names.append(f"the rank of {name}")
        elif levels.max() < _FEW_LEVELS:
            for level in range(1, levels.max() + 1):
                label = schema.actions[np.argmax(levels == level)]
                parts.append((levels == level)[:, None])
                names.append(f"{name} {verb}{as_text(label[place] if isinstance(label, tuple) else label)}")
    return np.hstack(parts), names


class Coding(NamedTuple):
    """What turns any rows into the same numbers."""

    mean: Array
    gain: Array
    warps: Array
    groups: Codes
    """Those with an indicator."""
    doses: Array
    """(action, dose)"""
    length: float
    """The logged rows' mean step, plus 1."""

    @classmethod
    def learn(cls, data: Transitions) -> Coding:
        scaler = Scaler.learn(data.schema.columns, data.states)
        inputs = scaler(data.states)
        is_continuous = np.array([len(np.unique(own)) > 20 for own in inputs[:2000].T])
        warps = learn_warps(inputs, is_continuous, data.subjects)
        groups = np.argsort(-np.bincount(data.groups), kind="stable")[1:_MOST_GROUPS]
        length = float(steps_of(data).mean() + 1)
        return cls(scaler.mean, scaler.inverse_scale, warps, groups, doses(data.schema)[0], length)

    def _inputs(self, visits: Visits, states: Array) -> Array:
        return warped(Scaler(visits.columns, self.mean, self.gain)(states), self.warps)

    def _actions(self, visits: Visits) -> Array:
        """The doses, and a flag for each action where there are more than two."""
        n_actions = len(self.doses)
        table = np.c_[self.doses, np.eye(n_actions)[:, : n_actions * (n_actions > 2)]]
        return np.where(visits.actions[:, None] < 0, np.nan, table[visits.actions])

    def signals(self, visits: Visits) -> Array:
        """What may be recalled, in the table's units: the states, the actions, and last the reward."""
        return np.c_[visits.expanded, self._actions(visits), visits.rewards]

    def signal_names(self, schema: Schema) -> list[str]:
        states = [
            str(c.name) if level is None else f"{c.name} is {as_text((c.levels or ())[level])}"
            for c in schema.columns
            for level in c.indicated or [None]
        ]
        flags = [action_name(schema, label) for label in schema.actions if len(schema.actions) > 2]
        reward = "reward" if schema.protocol.reward is None else str(schema.protocol.reward)
        return [*states, *doses(schema)[1], *flags, "−" * schema.protocol.minimize + reward]

    def outcomes(self, visits: Visits) -> Array:
        """The next states, standardized and made nearly normal, and last the reward."""
        is_known = ~np.isnan(visits.next_states[:, :1])
        following = self._inputs(visits, np.nan_to_num(visits.next_states))
        return np.c_[np.where(is_known, following, np.nan), visits.rewards]

    def predictors(self, visits: Visits) -> Array:
        """The states, the groups and the actions, and last whether it is the first step, and the step."""
        actions, n_doses = np.nan_to_num(self._actions(visits)), self.doses.shape[1]
        actions[:, :n_doses] = (actions[:, :n_doses] - self.doses.mean(0)) / self.doses.std(0)
        return np.c_[
            self._inputs(visits, visits.states),
            visits.groups[:, None] == self.groups,
            actions,
            visits.steps == 0,
            2 * (visits.steps + 1) / self.length - 2,
        ]

    def may_cut(self, predictors: Array) -> Flags:
        places = np.arange(predictors.shape[1])
        return (places < len(self.mean)) | (places == places[-1])
