"""A gridworld whose policy values are known exactly."""

from __future__ import annotations

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike, NDArray

from ._batched import Actions, Array, BatchedEnv, require_share, vectorized

_SIDE = 6
_CELLS = _SIDE**2
_GOAL = _CELLS - 1
_PITS = np.ravel_multi_index(([1, 3, 4], [2, 3, 1]), (_SIDE, _SIDE))
_LEFT = 3
_MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
_PLACES = np.column_stack(np.divmod(np.arange(_CELLS), _SIDE))
_NEXT = (_PLACES[:, None] + _MOVES).clip(0, _SIDE - 1) @ [_SIDE, 1]
"""(cell, move)"""


class NestedGridworld(BatchedEnv):
    """Go up, right, down or left on a 6 × 6 grid, from cell 0 to the goal, cell 35, which pays 1 and ends it.

    The observation is the cell, 6 × row + column; read it as a category.

    Args:
        wind: The chance that a move goes left instead. 0 is the background, and 0.2 the usual foreground.
        dense: Also charge 1 for a step into one of three pits, and 0.01 for any other.
    """

    STEPS = 40

    def __init__(self, wind: float = 0.0, *, dense: bool = False, render_mode: None = None) -> None:
        super().__init__(render_mode)
        require_share(wind=wind)
        self.wind, self.dense = wind, dense
        self.observation_space, self.action_space = Discrete(_CELLS), Discrete(len(_MOVES))
        self._rewards = np.where(np.isin(np.arange(_CELLS), _PITS), -1, -0.01) * dense + 0.0
        self._rewards[_GOAL] = 1

    def _start(self, n: int, rng: np.random.Generator) -> Actions:
        return np.zeros(n, np.int64)

    def _advance(
        self, states: Actions, actions: Actions, rng: np.random.Generator
    ) -> tuple[Actions, Array, NDArray[np.bool_]]:
        following = _NEXT[states, np.where(rng.random(len(states)) < self.wind, _LEFT, actions)]
        return following, self._rewards[following], following == _GOAL

    def value(self, policy: ArrayLike, gamma: float = 0.9, horizon: int = STEPS) -> float:
        """The exact discounted return of (cell, action) probabilities, by dynamic programming."""
        probabilities, values = np.asarray(policy, dtype=float), np.zeros(_CELLS)
        if (
            probabilities.shape != _NEXT.shape
            or probabilities.min() < 0
            or not np.allclose(probabilities.sum(1), 1)
        ):
            raise ValueError(f"The policy must be probabilities shaped {_NEXT.shape}, which add up to 1.")
        for _ in range(horizon):
            by_move = (self._rewards + gamma * values)[_NEXT]
            values = (1 - self.wind) * (probabilities * by_move).sum(1) + self.wind * by_move[:, _LEFT]
            values[_GOAL] = 0
        return float(values[0])


vector = vectorized(NestedGridworld)
