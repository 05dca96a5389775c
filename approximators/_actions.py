"""How actions relate: the bases over actions that the function classes share strength through."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import helmert, null_space

_FEWEST_ORDERED = 4
"""Levels. A line and a parabola through three leave nothing to borrow."""
_TRENDS = {
    "linear": (slice(1, 2), _FEWEST_ORDERED),
    "quadratic": (slice(2, 3), _FEWEST_ORDERED),
    "smooth": (slice(3, 7), 12),
}
"""The polynomial degrees that share a scale, and the fewest levels that get them."""
_KINDS = (*_TRENDS, "level")


class ActionColumn(NamedTuple):
    """One of the columns whose levels make up an action."""

    levels: NDArray[np.int64]
    """(action,) codes from 0, in the levels' order if they have one."""
    is_ordered: bool

    @property
    def n_levels(self) -> int:
        return int(self.levels.max()) + 1

    @property
    def has_neighbours(self) -> bool:
        return self.is_ordered and self.n_levels >= _FEWEST_ORDERED


def _main_effects(column: ActionColumn, is_alone: bool) -> Iterator[tuple[str, NDArray[np.float64]]]:
    """Orthonormal contrasts of the levels, by kind. A lone column's levels are the actions themselves."""
    n = column.n_levels
    degrees = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, n), n - 1))[0]
    used = 1
    for kind, (band, fewest) in _TRENDS.items():
        if column.is_ordered and n >= fewest:
            used = band.stop
            yield kind, degrees[column.levels, band]
    if used < n and not is_alone:
        yield "level", degrees[column.levels, used:]


def part_name(column: int, kind: int) -> str:
    return "action" if column < 0 else f"action {column + 1} {_KINDS[kind]}"


@dataclass(frozen=True)
class ActionBasis:
    """A function of the action as a sum of parts, each of which gets a scale of its own.

    The parts are a constant, each column's main effects, and what is particular to an action. So
    combinations shrink towards the sum of their columns' effects, and ordered levels towards a curve.

    References:
        Tang, Makar, Sjoding, Doshi-Velez and Wiens (2022), Leveraging factored action spaces for
        efficient offline reinforcement learning in healthcare, NeurIPS.
    """

    dense: NDArray[np.float64]
    """(action, column), starting with the constant."""
    dense_parts: NDArray[np.int64]
    """(column,) the part that each belongs to."""
    one_hot: bool
    """Whether the last part is an indicator for each action, or else the contrasts that complete `dense`.

    With indicators a row touches one action's coefficients only, which is far cheaper for many actions.
    """
    codes: NDArray[np.int64]
    """(part after the constant, 2) the arguments of `part_name`."""

    @classmethod
    def of(cls, n_actions: int, columns: tuple[ActionColumn, ...]) -> ActionBasis:
        parts, codes = [np.ones((n_actions, 1))], []
        for number, column in enumerate(columns):
            for kind, contrasts in _main_effects(column, len(columns) == 1):
                parts.append(contrasts)
                codes.append((number, _KINDS.index(kind)))
        structured = np.hstack(parts)
        one_hot = n_actions > max(4, 2 * structured.shape[1])  # Below that, indicators save little.
        if not one_hot:
            parts.append(null_space(structured.T) if codes else helmert(n_actions).T)
        dense_parts = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
        return cls(np.hstack(parts), dense_parts, one_hot, np.array([*codes, (-1, 0)]))

    @property
    def n_parts(self) -> int:
        return 1 + len(self.codes)

    @cached_property
    def whole(self) -> NDArray[np.float64]:
        """`dense`, and the indicators if there are any."""
        return np.hstack([self.dense, np.eye(len(self.dense))]) if self.one_hot else self.dense

    @property
    def whole_parts(self) -> NDArray[np.int64]:
        return np.r_[self.dense_parts, np.full(len(self.dense) * self.one_hot, self.n_parts - 1)]
