"""The next levels of all the discrete columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._utils.arrays import Array, Codes, Flags
from .context_tree import ContextTree, Observed, Parents, grow
from .representation import indicators

_MOST_ENUMERATED = 256
"""Combinations, up to which all are weighed. Otherwise some are sampled."""


class Scenarios(NamedTuple):
    """For each row, some combinations of levels that it may lead to."""

    codes: Codes
    """(combination, column)"""
    places: Codes
    """(row, scenario) among the combinations."""
    weights: Array

    def add_up(self, weights: Array) -> csr_array:
        """(row, combination), from (row, scenario) weights."""
        starts = np.arange(len(weights) + 1) * weights.shape[1]
        return csr_array((weights.ravel(), self.places.ravel(), starts), (len(weights), len(self.codes)))


class _Rule(NamedTuple):
    """A column that follows from itself or the action, as a fixed trait or a carried-over treatment does."""

    chosen: list[int]
    mean: Array


def _rule(parents: Parents, column: int, seen: Observed, actions: Sequence[int]) -> _Rule | None:
    for chosen in ([column], *([one] for one in actions), list(actions)):
        table = np.zeros((math.prod(parents.sizes[one] for one in chosen), parents.sizes[column]))
        table[parents.cells(chosen)[seen.rows], seen.levels] = 1
        if table.sum(1).max() == 1:
            unseen = np.flatnonzero(~table.any(1))
            table[unseen, unseen if chosen == [column] else 0] = 1
            return _Rule(chosen, table)
    return None


class NextLevels:
    """The columns move independently, given their parents."""

    def __init__(
        self,
        parents: Parents,
        following: Codes,
        goes_on: Flags,
        weights: Array,
        actions: Sequence[int],
        always: Sequence[int],
    ) -> None:
        """`actions` are the parents that make up the action; those in `always` are never left out."""
        self._parents, self._always, self._ending = parents, always, np.flatnonzero(~goes_on)
        moving, self._weights = np.flatnonzero(goes_on), weights
        self._seen = [Observed(moving, levels, weights[moving]) for levels in following[moving].T]
        self._columns: list[ContextTree | _Rule] = [
            _rule(parents, column, seen, actions) or grow(parents, column, seen, always)
            for column, seen in enumerate(self._seen)
        ]

    @property
    def trees(self) -> dict[int, ContextTree]:
        return {column: own for column, own in enumerate(self._columns) if isinstance(own, ContextTree)}

    def _widths(self) -> list[int]:
        trees = self.trees
        return [self._parents.sizes[column] if column in trees else 1 for column in range(len(self._columns))]

    @property
    def can_be_enumerated(self) -> bool:
        return math.prod(self._widths()) <= _MOST_ENUMERATED

    def refit(self, scenarios: Scenarios, posterior: Array, regrow: bool) -> None:
        """With the rows that end, each spread over its scenarios by the (row, scenario) weights."""
        by_combination = scenarios.add_up(posterior)
        for column, tree in self.trees.items():
            shares = by_combination @ indicators(scenarios.codes[:, column], self._parents.sizes[column])
            rows, levels = shares.nonzero()
            guessed = self._ending[rows], levels, shares[rows, levels] * self._weights[self._ending[rows]]
            both = Observed._make(map(np.concatenate, zip(self._seen[column], guessed, strict=True)))
            self._columns[column] = (
                grow(self._parents, column, both, self._always)
                if regrow
                else ContextTree(self._parents, tree.chosen, both)
            )

    def chances(self, parents: Parents) -> list[Array]:
        """Each column's (row, level) ones."""
        return [own.mean[parents.cells(own.chosen)] for own in self._columns]

    def scenarios(self, parents: Parents, uniform: Array | None) -> Scenarios:
        """All of them, or those that the (row or 1, scenario, column) uniform numbers pick."""
        chances = self.chances(parents)
        if uniform is None:
            levels, weights = _every_level(chances, self._widths(), len(parents.codes))
        else:
            levels = [_quantiles(own, uniform[:, :, column]) for column, own in enumerate(chances)]
            weights = np.full((len(parents.codes), uniform.shape[1]), 1 / uniform.shape[1])
        codes = np.array(levels, np.int64).reshape(len(levels), weights.size)
        # A weighted sum tells combinations apart, and is far quicker to sort.
        keys = np.cos(1 + np.arange(len(codes))) @ codes
        _, first, places = np.unique(keys, return_index=True, return_inverse=True)
        return Scenarios(codes.T[first], places.reshape(weights.shape), weights)

    def draw(self, n_draws: int, rng: np.random.Generator) -> dict[int, Array]:
        """For each column that is random, (cell, next level, draw) probabilities."""
        return {column: tree.draws(n_draws, rng) for column, tree in self.trees.items()}

    def deviations(
        self,
        parents: Parents,
        scenarios: Scenarios,
        gains: Array,
        bonuses: list[Array],
        draws: dict[int, Array],
    ) -> Array | float:
        """(row, draw) first-order changes in the mean of the (row, scenario) gains, which is 0, and of each
        column's (row, level) bonuses."""
        gained, chances = scenarios.add_up(scenarios.weights * gains), self.chances(parents)
        total: Array | float = 0.0
        for column, tree in self.trees.items():
            by_level = gained @ indicators(scenarios.codes[:, column], parents.sizes[column])
            by_level = by_level / chances[column].clip(1e-300) + bonuses[column]
            total += np.einsum("rl,rld->rd", by_level, draws[column][parents.cells(tree.chosen)])
        return total


def _every_level(chances: list[Array], widths: list[int], n_rows: int) -> tuple[list[Codes], Array]:
    """Each column's (row, scenario) levels, and the scenarios' probabilities."""
    grid = np.indices(widths).reshape(len(widths), math.prod(widths))
    weights, levels = np.ones((n_rows, grid.shape[1])), []
    for own, places, width in zip(chances, grid, widths, strict=True):
        levels.append(np.broadcast_to(places if width > 1 else own.argmax(1)[:, None], weights.shape))
        weights = weights * np.take_along_axis(own, levels[-1], 1)
    return levels, weights


def _quantiles(chances: Array, uniform: Array) -> Codes:
    """(row, scenario) levels, from (row, level) probabilities."""
    rows = np.arange(len(chances))[:, None]
    found = np.searchsorted((chances.cumsum(1) + rows).ravel(), uniform + rows)
    return (found - rows * chances.shape[1]).clip(0, chances.shape[1] - 1)
