"""A log as the doubly robust estimate reads it: what was known at each row, and whose sequel is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._fqi.rows import action_columns
from .._patients import running
from .._tables.availability import is_available
from .._tables.schema import Scaler, Schema
from .._usual_care.habit import held_out_propensities
from .._usual_care.sample import Sample
from .._utils.arrays import Array, Codes, Flags
from .._utils.products import Table
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, steps_of, weights_of
from ..transitions._transitions import take

STATE, GROUP, TIME, PAST = range(4)
"""The kinds of input."""
_MOST_GROUPS = 16
"""The largest ones have inputs of their own. Each group's weights correct for the rest."""
_FEW_LEVELS = 4
"""Of an action column with no order. With so few, each has slopes of its own, and a place in the past."""
_FADING = 0.6
"""For each step that is left. About how fast the effects in generated problems fade."""
_LEAST_STAY = 0.05
"""The chance of a next row. It keeps one row from standing for all who dropped out."""


def standardized(values: Array) -> Table:
    """A column that varies only by rounding becomes 0."""
    spread, size = values.std(0), np.abs(values).max(0, initial=0)
    return ((values - values.mean(0)) / np.where(spread > 1e-6 * size, spread, np.inf)).astype(np.float32)


def action_codings(schema: Schema) -> tuple[Array, Array]:
    """(action, column) the few codings that may have slopes, such as a dose, and all the others."""
    broad, fine = [np.empty((len(schema.actions), 0))], [np.eye(len(schema.actions))]
    for levels, is_ordered in (columns := action_columns(schema)):
        flags = np.eye(levels.max() + 1)[levels]
        if is_ordered or levels.max() < 2:
            broad.append(dose := standardized(levels[:, None].astype(float)))
            fine.append(dose**2)
        elif levels.max() < _FEW_LEVELS:
            broad.append(flags)
        fine += [flags] * (len(columns) > 1)
    return np.hstack(broad), np.hstack(fine)


@dataclass(frozen=True)
class Panel:
    """Whole episodes, whose last step within the horizon is terminal."""

    data: Transitions
    gamma: float
    inputs: Table
    kinds: Codes
    """(input,)"""
    sizes: Array
    """(row,) its episode's weight."""
    completions: Array
    """(row,) 0 where the patient then drops out, and else the number of like rows that it stands for."""

    @classmethod
    def of(cls, data: Transitions, gamma: float) -> Panel:
        """Until `with_dropout`, nobody stands for those who drop out."""
        steps, ends = steps_of(data), np.roll(data.starts, -1)
        left = steps.max() - steps
        largest = np.argsort(-np.bincount(data.groups), kind="stable")[1:_MOST_GROUPS]
        states = standardized(Scaler.learn(data.schema.columns, data.states)(data.states))
        parts = [
            states,
            data.groups[:, None] == largest,
            np.c_[left, _FADING**left, data.starts],
            _past(data, states),
        ]
        inputs = np.hstack([standardized(part.astype(float)) for part in parts])
        kinds, varies = np.arange(4).repeat([part.shape[1] for part in parts]), inputs.any(0)
        varies = np.r_[True, np.asarray(varies)[1:]]  # A learner needs an input.
        is_lost = ends & ~data.terminals
        # Where only those who stayed are in the table, their last censoring weight counts from the start.
        sizes = weights_of(data)[data.starts if is_lost.any() else ends][data.starts.cumsum() - 1]
        return cls(data, gamma, inputs[:, varies], kinds[varies], sizes, (~is_lost).astype(float))

    def with_dropout(self, classifiers: Sequence[Any], rng: np.random.Generator) -> Panel:
        if self.data.completions is not None:
            return replace(self, completions=self.data.completions)
        if self.completions.all():
            return self
        if "censoring" in dict(self.data.schema.protocol.weight):
            weights = weights_of(self.data)
            stay = weights / np.where(self.has_next, np.roll(weights, -1), weights)
        else:
            stay = self._chances_to_stay(classifiers, rng)
        return replace(self, completions=self.completions / stay)

    def _chances_to_stay(self, classifiers: Sequence[Any], rng: np.random.Generator) -> Array:
        """Given all that is known of a row, its next state included if every row has one."""
        rows, chances = ~self.data.terminals, np.ones(len(self.data))
        data = take(self.data, rows)
        known = [self.codings[data.actions], data.rewards[:, None]]
        if data.usable.all():
            known.append(Scaler.learn(data.schema.columns, data.next_states)(data.next_states))
        features, stays = np.c_[self.inputs[rows], standardized(np.hstack(known))], self.has_next[rows]
        sample = Sample.of(
            features, 1 * stays, np.ones((len(data), 2), bool), data.subjects, self.sizes[rows]
        )
        chances[rows] = held_out_propensities(sample, self.steps[rows], classifiers, rng)[:, 1]
        return chances.clip(_LEAST_STAY)

    def propensities(self, classifiers: Sequence[Any], rng: np.random.Generator) -> Array:
        """(row, action) of usual care, each from fits without the row's subject."""
        data = self.data
        sample = Sample.of(self.inputs, data.actions, self.available, data.subjects, weights_of(data))
        return held_out_propensities(sample, data.groups, classifiers, rng)

    def __getitem__(self, rows: Flags) -> Panel:
        by_row = {name: getattr(self, name)[rows] for name in ("inputs", "sizes", "completions")}
        return replace(self, data=take(self.data, rows), **by_row)

    @cached_property
    def steps(self) -> Codes:
        return steps_of(self.data)

    @cached_property
    def by_step(self) -> list[Codes]:
        return np.split(self.steps.argsort(kind="stable"), np.bincount(self.steps).cumsum()[:-1])

    @cached_property
    def episodes(self) -> Codes:
        """(row,) counted from 0."""
        return self.data.starts.cumsum() - 1

    @cached_property
    def has_next(self) -> Flags:
        return ~np.roll(self.data.starts, -1)

    @cached_property
    def discounts(self) -> Array:
        """(row,) to the next row, and 0 where there is none."""
        return discounts_of(self.data, self.gamma) * self.has_next

    @cached_property
    def available(self) -> Flags:
        return is_available(self.data.schema.columns, self.data.action_labels, self.data.states)

    @cached_property
    def codings(self) -> Array:
        return np.hstack(action_codings(self.data.schema))

    @property
    def length(self) -> float:
        """Of the average episode."""
        return len(self.data) / self.data.starts.sum()

    def targets(self, values: Array) -> Array:
        """Each row's reward, and its next row's value."""
        return self.data.rewards + self.discounts * np.roll(values, -1)

    def totals(self, values: Array) -> Array:
        """(episode,) sums of (row,) values."""
        return np.add.reduceat(values, np.flatnonzero(self.data.starts))

    def taken(self, by_action: Array) -> Array:
        return by_action[np.arange(len(self.data)), self.data.actions]


def _past(data: Transitions, states: Table) -> Array:
    """The last action, and the means of earlier states, actions and rewards, shrunk by one average row."""
    actions = standardized(action_codings(data.schema)[0][data.actions])
    values = np.c_[states, actions, standardized(data.rewards[:, None])]
    return running.before(np.c_[actions, running.means(values, steps := steps_of(data), 0.0)], steps)
