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
_FEWEST_SMOOTH = 12
"""Levels, from which the polynomials of degree 3 to 6 get a scale of their own. Set by hand."""
_CURVATURE = 0.5
"""The prior spread of a parabola beside a line's. Set on "two doses"."""

PARTS = ("action trend", "action curve", "action level", "action")
"""The columns share these: with a scale for each, one or two coefficients would have to estimate it."""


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
    """Orthogonal contrasts of the levels, by part. A lone column's levels are the actions themselves."""
    n, used = column.n_levels, 1
    by_degree = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, n), n - 1))[0][column.levels]
    if column.has_neighbours:
        used = 7 if n >= _FEWEST_SMOOTH else 3
        yield "action trend", by_degree[:, 1:3] * [1, _CURVATURE]
        yield "action curve", by_degree[:, 3:used]
    if not is_alone:
        yield "action level", by_degree[:, used:]


@dataclass(frozen=True)
class ActionBasis:
    """A function of the action as a sum of parts, each of which gets a scale of its own.

    The parts are a constant, the columns' main effects, and what is particular to an action. So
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
    """The positions in `PARTS` of the parts after the constant."""

    @classmethod
    def of(cls, n_actions: int, columns: tuple[ActionColumn, ...]) -> ActionBasis:
        effects = [effect for column in columns for effect in _main_effects(column, len(columns) == 1)]
        parts, codes = [np.ones((n_actions, 1))], []
        for code, name in enumerate(PARTS):
            if own := [contrasts for part, contrasts in effects if part == name and contrasts.size]:
                parts.append(np.hstack(own))
                codes.append(code)
        structured = np.hstack(parts)
        one_hot = n_actions > max(4, 2 * structured.shape[1])  # Below that, indicators save little.
        if not one_hot:
            parts.append(null_space(structured.T) if codes else helmert(n_actions).T)
        dense_parts = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
        return cls(np.hstack(parts), dense_parts, one_hot, np.array([*codes, PARTS.index("action")]))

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
