"""The next level of one discrete column, by a Bayesian average over trees on its parents."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from .._utils.arrays import Array, Codes
from . import tuning

_MOST_PARENTS = 7
_LARGEST_TABLE = 8192
"""Numbers. The time doubles with each parent, and grows with the table."""


class Parents(NamedTuple):
    """All that a next level may depend on: the discrete columns first, in their order."""

    codes: Codes
    """(row, parent)"""
    sizes: Sequence[int]

    def cells(self, chosen: Sequence[int]) -> Codes:
        return np.ravel_multi_index(tuple(self.codes.T[list(chosen)]), [self.sizes[one] for one in chosen])


class _Node(NamedTuple):
    """All nodes that have split on the same parents."""

    counts: Array
    splits: list[tuple[int, ...]]
    """Where each further split leads."""
    choices: Array
    """The posterior probabilities of stopping, and then of each split."""
    evidence: Array


class ContextTree:
    """A node stops, with one distribution for all its rows, or splits on another parent, with equal odds.

    The group is a parent like any other, so groups share every rule in which the data show no difference.

    References:
        Wong and Ma (2010), Optional Pólya tree and Bayesian inference, Annals of Statistics 38(3).
        Boutilier, Friedman, Goldszmidt and Koller (1996), Context-specific independence in Bayesian
        networks, UAI.
    """

    def __init__(self, parents: Parents, chosen: Sequence[int], observed: Observed) -> None:
        """The first of the `chosen` parents is the column's present level, on which the root splits."""
        self.chosen, n_levels = list(chosen), parents.sizes[chosen[0]]
        shape = [*(parents.sizes[one] for one in chosen), n_levels]
        cells = parents.cells(chosen)[observed.rows] * n_levels + observed.levels
        counts = np.bincount(cells, observed.weights, math.prod(shape)).astype(float).reshape(shape)
        axes = range(1, len(chosen))
        overall = counts.sum(tuple(axes), keepdims=True) + 1 / n_levels
        self._prior = tuning.IN_USE.concentration * overall / overall.sum(-1, keepdims=True)
        self._nodes: dict[tuple[int, ...], _Node] = {}
        for used in (some for n in reversed(range(len(chosen))) for some in combinations(axes, n)):
            self._nodes[used] = self._node(used, [axis for axis in axes if axis not in used], counts)
        self.evidence = float(self._nodes[()].evidence.sum())

    def _node(self, used: tuple[int, ...], free: list[int], whole: Array) -> _Node:
        splits = [tuple(sorted((*used, axis))) for axis in free]
        counts = self._nodes[splits[0]].counts.sum(free[0], keepdims=True) if free else whole
        stop = (gammaln(counts + self._prior) - gammaln(self._prior)).sum(-1, keepdims=True)
        stop += gammaln(tuning.IN_USE.concentration) - gammaln(
            counts.sum(-1, keepdims=True) + tuning.IN_USE.concentration
        )
        further = [
            self._nodes[split].evidence.sum(axis, keepdims=True) - math.log(len(free))
            for axis, split in zip(free, splits, strict=True)
        ]
        options = np.stack([stop, *further]) - math.log(2) * bool(free)
        evidence = np.logaddexp.reduce(options)
        return _Node(counts, splits, np.exp(options - evidence), evidence)

    def _table(self, leaf: Callable[[Array], Array], choose: Callable[[Array], Array]) -> Array:
        tables: dict[tuple[int, ...], Array] = {}
        for used, node in self._nodes.items():
            own = leaf(node.counts + self._prior)
            options = [own / own.sum(-1, keepdims=True), *(tables[split] for split in node.splits)]
            tables[used] = reduce(np.add, map(np.multiply, choose(node.choices), options))
        return tables[()]

    @cached_property
    def mean(self) -> Array:
        """(cell, next level) probabilities, for the `cells` of the chosen parents."""
        return self._table(lambda counts: counts, lambda choices: choices).reshape(-1, self._prior.shape[-1])

    def draws(self, n_draws: int, rng: np.random.Generator) -> Array:
        """(cell, next level, draw)"""

        def choose(choices: Array) -> Array:
            uniform = rng.random((n_draws, *choices.shape[1:]))
            return np.equal.outer(np.arange(len(choices)), (uniform > choices.cumsum(0)[:-1, None]).sum(0))

        tables = self._table(lambda counts: rng.gamma(counts, size=(n_draws, *counts.shape)) + 1e-300, choose)
        return tables.reshape(n_draws, *self.mean.shape).transpose(1, 2, 0)


class Observed(NamedTuple):
    """Next levels. A row whose next state is unknown has several, whose weights add up to 1."""

    rows: Codes
    levels: Codes
    weights: Array


def grow(parents: Parents, column: int, observed: Observed, always: Sequence[int]) -> ContextTree:
    """Add the parent that raises the evidence most, while that is by more than the search explains."""
    tree = ContextTree(parents, [column], observed)

    def has_room(added: Sequence[int]) -> bool:
        size = math.prod(parents.sizes[one] for one in (column, *tree.chosen, *added))
        return size <= _LARGEST_TABLE and len(tree.chosen) + len(added) <= _MOST_PARENTS

    if has_room(always):
        tree = ContextTree(parents, [column, *always], observed)
    while others := [one for one in range(len(parents.sizes)) if one not in tree.chosen and has_room([one])]:
        larger = (ContextTree(parents, [*tree.chosen, one], observed) for one in others)
        best = max(larger, key=lambda one: one.evidence)
        if best.evidence - tree.evidence < math.log(len(others)):
            break
        tree = best
    return tree
