"""Rows with a Bellman target, logged or made by a model, and their layout for an approximator."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._tables.schema import Scaler, Schema
from .._utils.arrays import Array, Codes
from ..approximators._actions import ActionColumn
from ..approximators._coding import Coding, Column
from ..approximators.base import Design
from ..transitions import Transitions
from ..transitions._episodes import filled_next_states, weights_of
from .bellman import draw_quantiles
from .perturbation import Perturbation
from .qfunction import QFunction
from .schemes import Phase

_NOT_BY_ROW = ("noise", "action_columns")


def action_columns(schema: Schema) -> tuple[ActionColumn, ...]:
    return tuple(_action_column(*factor) for factor in schema.action_factors())


def _action_column(levels: Codes, positions: Array | None) -> ActionColumn:
    """Only the order of the levels counts, since doses often go up in multiples."""
    keys = levels if positions is None else positions[levels]
    return ActionColumn(np.unique(keys, return_inverse=True)[1], positions is not None)


def _fitted_weights(data: Transitions) -> Array | None:
    """A row that was not censored stands for those like it that were."""
    if data.completions is None:
        return data.weights
    weights = weights_of(data) * data.completions
    return weights / weights[data.usable].mean()


@dataclass(frozen=True)
class Rows:
    states: Array
    actions: Codes
    groups: Codes
    next_states: Array
    """A terminal row stands in for its own."""
    rewards: Array
    """(row, 1), or (row, draw) where the draws disagree."""
    continues: Array
    """The probability that the episode goes on, shaped like `rewards`."""
    clusters: Codes
    index: pd.Index
    noise: NDArray[np.float32]
    """(draw, cluster)"""
    action_columns: tuple[ActionColumn, ...] = ()
    weights: Array | None = None
    elapsed: Array | None = None
    """Both as `Transitions` has them. A simulated row counts once, and takes one unit of time."""
    subjects: Codes | None = None
    """Whose each row is. Rows without any may repeat logged states, so together they count as one."""

    @classmethod
    def logged(cls, data: Transitions, perturbation: Perturbation) -> Rows:
        return cls(
            states=data.states,
            actions=data.actions,
            groups=data.groups,
            next_states=filled_next_states(data),
            rewards=data.rewards[:, None],
            continues=np.where(data.terminals[:, None], 0.0, 1.0),
            clusters=perturbation.clusters,
            noise=perturbation.noise,
            index=data.index,
            action_columns=action_columns(data.schema),
            weights=_fitted_weights(data),
            elapsed=data.elapsed,
            subjects=data.subjects,
        )[data.usable]

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: NDArray[np.generic]) -> Rows:
        return replace(self, **{name: getattr(self, name)[rows] for name in self._by_row})

    @property
    def _by_row(self) -> list[str]:
        return [
            f.name for f in fields(self) if f.name not in _NOT_BY_ROW and getattr(self, f.name) is not None
        ]

    @property
    def owners(self) -> Codes:
        return np.zeros(len(self), np.int64) if self.subjects is None else self.subjects

    def discounts(self, gamma: float) -> Array:
        """Of the next states' values, shaped like `continues`."""
        return self.continues * (gamma if self.elapsed is None else gamma ** self.elapsed[:, None])

    def __add__(self, other: Rows) -> Rows:
        """The rows of both, which share no cluster."""
        other = replace(other, clusters=other.clusters + self.noise.shape[1], subjects=other.owners)
        lacking: Any = dict.fromkeys({*self._by_row} - {*other._by_row}, np.ones(len(other)))
        other = replace(other, **lacking)

        def stacked(name: str) -> NDArray[np.generic]:
            parts = [getattr(rows, name) for rows in (self, other)]
            width = max(part.shape[1:] for part in parts)
            return np.concatenate([np.broadcast_to(part, (len(part), *width)) for part in parts])

        arrays = {name: stacked(name) for name in self._by_row if name != "index"}
        arrays["noise"] = np.c_[self.noise, other.noise]
        return replace(self, **arrays, index=self.index.append(other.index))  # type: ignore[arg-type]

    def fitted_as(self, phase: Phase) -> Codes:
        """Each row's group in the phase's regression, or −1 if the phase leaves it out."""
        return np.array([phase.fitted_as.get(group, -1) for group in range(self.groups.max() + 1)])[
            self.groups
        ]

    def order(self, phase: Phase) -> Codes:
        """The positions of the phase's rows, sorted as a `Design` needs them."""
        fitted_as = self.fitted_as(phase)
        own = np.flatnonzero(fitted_as >= 0)
        return own[np.lexsort((self.actions[own], fitted_as[own]))]

    def design(self, phase: Phase, q: QFunction) -> Design:
        """Of rows that are in `order`."""
        counts = np.zeros((max(phase.fitted_as.values()) + 1, q.supported.shape[1]), dtype=np.int64)
        np.add.at(counts, (self.fitted_as(phase), self.actions), 1)
        inputs = q.inputs(self.states, self.groups)
        return Design(
            inputs=inputs,
            actions=q.tensor(self.actions),
            counts=counts,
            weights=q.tensor(np.ones(len(self)) if self.weights is None else self.weights),
            clusters=self.clusters,
            subjects=self.owners,
            noise=q.tensor(self.noise),
            twicing=2 * draw_quantiles(q.n_draws, inputs),
            shared=phase.shared,
            factors=phase.factors,
            coding=_coding(q.scaler),
            action_columns=self.action_columns,
        )


def _coding(scaler: Scaler) -> Coding:
    columns = [Column.of(column.name, column.levels) for column in scaler.columns]
    return Coding(tuple(columns), tuple(scaler.mean.tolist()), tuple(scaler.inverse_scale.tolist()))
