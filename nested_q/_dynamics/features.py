"""Fixed terms of a state, an action and a group, in blocks: for the endings, and for the Markov check."""

from __future__ import annotations

from itertools import combinations

import numpy as np
from scipy.spatial.distance import cdist

from .._utils.arrays import Array, Codes
from .._utils.clustering import k_means
from ..approximators._actions import ActionBasis, ActionColumn
from .representation import Coded, Representation, indicators

_BUMPS = 20
"""Radial basis functions. Set on "two doses"."""
_MOST_TERMS = 350
"""Beyond it the largest interactions are left out, since the time grows with its cube."""

Blocks = list[Array]


def _products(first: Array, second: Array) -> Array:
    return (first[:, :, None] * second[:, None]).reshape(len(first), -1)


def _unit(block: Array) -> Array:
    """With a mean square of 1 in total, so that a block's variance is that of its function."""
    return block / (np.sqrt((block**2).sum(1).mean()) or 1.0)


class Features:
    def __init__(
        self,
        representation: Representation,
        logged: Coded,
        action_columns: tuple[ActionColumn, ...],
        shape: tuple[int, int],
        rng: np.random.Generator,
    ) -> None:
        """`shape` is the number of groups and of actions."""
        self._representation, (self.n_groups, n_actions) = representation, shape
        self.n_levels = list(map(len, representation.levels))
        self.action_levels = [column.levels for column in action_columns]
        positions = representation.positions(logged)
        self._centres = k_means(positions, _BUMPS, rng)
        self._width = np.sqrt(positions.var(0).sum()) or 1.0
        self._offsets, self._gains = [0.0, 0.0], [1.0, 1.0]
        raw = self.of_state(logged)
        self._offsets = [block.mean(0) for block in raw]
        self._gains = [1 / (np.sqrt(block.var(0).sum()) or 1.0) for block in raw]

        basis = ActionBasis.of(n_actions, action_columns)
        centred = [column.levels - column.levels.mean() for column in action_columns]
        pairs = [(first * second)[:, None] for first, second in combinations(centred, 2)]
        *effects, particular = (basis.whole[:, basis.whole_parts == n] for n in range(1, basis.n_parts))
        self._by_action = [
            _unit(part) for part in (*effects, *([np.hstack(pairs)] if pairs else []), particular)
        ]
        widths = [block.shape[1] for block in raw]
        # By group, state and action; 0 is the constant.
        sizes = [[1, self.n_groups - 1], [1, *widths], [1, *(part.shape[1] for part in self._by_action)]]
        counts = np.einsum("g,s,a->gsa", *sizes)
        self._terms: list[tuple[int, ...]] = []
        for term in sorted(
            np.ndindex(counts.shape), key=lambda term: (np.count_nonzero(term) > 1, counts[term])
        ):
            total = sum(counts[one] for one in (term, *self._terms))
            if counts[term] and (np.count_nonzero(term) < 2 or total <= _MOST_TERMS):
                self._terms.append(term)

    def of_state(self, coded: Coded) -> Blocks:
        """The linear terms, and the curved ones."""
        distances = cdist(self._representation.positions(coded), self._centres, "sqeuclidean")
        raw = self._representation.linear(coded), np.exp(distances * (-0.5 / self._width**2))
        return [
            (block - offset) * gain
            for block, offset, gain in zip(raw, self._offsets, self._gains, strict=True)
        ]

    def of_levels(self, codes: Codes) -> Array:
        return self._representation.one_hot(codes)

    def of_counters(self, codes: Codes) -> Blocks:
        return [indicators(codes[:, one], self.n_levels[one]) for one in self._representation.counters]

    @property
    def group_block(self) -> int | None:
        """The position of the groups' own constants among the blocks of a step."""
        return self._terms.index((1, 0, 0)) if self.n_groups > 1 else None

    def of_step(self, coded: Coded, actions: Codes, groups: Codes, *, interactions: bool = True) -> Blocks:
        """The constant comes first."""
        constant = np.ones((len(actions), 1))
        by_group = [constant, indicators(groups - 1, self.n_groups - 1)]
        by_state = [constant, *self.of_state(coded)]
        by_action = [constant, *(part[actions] for part in self._by_action)]
        return [
            _products(_products(by_group[group], by_action[action]), by_state[state])
            for group, state, action in self._terms
            if interactions or not (state and (action or group))
        ]
