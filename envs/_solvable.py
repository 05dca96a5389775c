"""Clinical simulators whose Q* and policy values come from dynamic programming."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import anderson

from ._batched import Actions, Array, BatchedEnv

Backup = Callable[[Array], Array]
"""From the value of each latent state to Q as (row, action)."""

_TOLERANCE = 1e-10
_CHUNK = 2000


class SolvableEnv(BatchedEnv):
    """An observation determines a latent state, on which alone the rewards and transitions depend."""

    GAMMA: ClassVar[float]
    """The discount of `optimal_q` and `value`."""
    STATE: ClassVar[tuple[str, ...]]
    """The names of an observation's columns."""
    TREATMENTS: ClassVar[dict[str, int]]
    """Each treatment's number of levels. `np.unravel_index` turns an action into their levels."""
    HABITS: ClassVar[tuple[str, ...]] = ("clinician",)
    """The names of the logging policies."""

    nodes: Array
    """The observations at which `value` needs a policy, in the order of their latent states."""
    _node_counts: Actions
    """How many of them each latent state has."""
    _start_probabilities: Array

    @abstractmethod
    def _backup(self, states: Array) -> Backup: ...

    @abstractmethod
    def _habit(self, name: str, states: Array) -> Array: ...

    def habit(self, name: str) -> Callable[..., Array]:
        """A logging policy, the same for every group: from states to (row, action) probabilities."""
        if name not in self.HABITS:
            raise ValueError(f"The habit must be one of {self.HABITS}, not {name!r}.")

        def policy(states: ArrayLike, groups: Any = None) -> Array:
            return self._habit(name, self._checked(states))

        return policy

    def optimal_q(self, states: ArrayLike) -> Array:
        """Q* as (row, action), for episodes that are never truncated."""
        return self._q(states, self._optimal_values)

    def policy_q(self, policy: ArrayLike, states: ArrayLike) -> Array:
        """Q as (row, action), where a policy, given as for `value`, takes every later step."""
        return self._q(states, self._values(policy))

    def _q(self, states: ArrayLike, values: Array) -> Array:
        rows = self._checked(states)
        chunks = np.split(rows, range(_CHUNK, len(rows), _CHUNK))
        return np.concatenate([self._backup(chunk)(values) for chunk in chunks])

    def value(self, policy: ArrayLike, horizon: int | None = None) -> float:
        """The expected discounted return from the start.

        Args:
            policy: At each of `nodes`, an action or the probabilities of all actions.
            horizon: The steps that count; None takes all.
        """
        return float(self._start_probabilities @ self._values(policy, horizon))

    def _values(self, policy: ArrayLike, horizon: int | None = None) -> Array:
        actions, given = np.arange(np.prod([*self.TREATMENTS.values()])), np.asarray(policy, dtype=float)
        probabilities = (given[:, None] == actions) * 1.0 if given.ndim == 1 else given
        if (
            probabilities.shape != (len(self.nodes), len(actions))
            or probabilities.min() < 0
            or not np.allclose(probabilities.sum(1), 1)
        ):
            raise ValueError(
                f"For each of the {len(self.nodes)} nodes, give an action from 0 to {actions[-1]}, "
                f"or {len(actions)} probabilities that add up to 1."
            )
        by_latent = np.add.reduceat(probabilities, self._first_nodes) / self._node_counts[:, None]
        return self._iterate(lambda q: (by_latent * q).sum(1), horizon)

    @property
    def _first_nodes(self) -> Actions:
        return self._node_counts.cumsum() - self._node_counts

    @cached_property
    def _optimal_values(self) -> Array:
        return self._iterate(lambda q: q.max(1))

    def _iterate(self, choose: Callable[[Array], Array], horizon: int | None = None) -> Array:
        start = np.zeros(len(self._start_probabilities))
        backup = self._backup(self.nodes[self._first_nodes])
        if horizon is not None:
            return reduce(lambda values, _: choose(backup(values)), range(horizon), start)

        def residual(values: Array) -> Array:
            return choose(backup(values)) - values

        # A few times fewer backups than value iteration. It raises if it does not converge.
        return anderson(residual, start, alpha=1, f_tol=_TOLERANCE, line_search=None)

    def _checked(self, states: ArrayLike) -> Array:
        rows = np.asarray(states, dtype=float)
        if rows.shape[1:] != (len(self.STATE),) or not np.isfinite(rows).all():
            raise ValueError(f"States must be rows of {len(self.STATE)} finite numbers; got {rows.shape}.")
        return rows


def draw(probabilities: Array, rng: np.random.Generator) -> Actions:
    """One column's position for each row."""
    return (rng.random((len(probabilities), 1)) >= probabilities.cumsum(1)[:, :-1]).sum(1)
