"""The sepsis simulator of Oberst and Sontag (ICML 2019), written from its rules."""

from __future__ import annotations

from functools import cache, reduce
from itertools import product
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from numpy.typing import NDArray

from ._batched import Actions, Array, vectorized
from ._solvable import Backup, SolvableEnv, draw

_LEVELS = (3, 3, 2, 5, 2, 2, 2)
_NORMAL = (1, 1, 1, 2)
_ACTIONS = 8
_ANTIBIOTIC = 0b100
_STATES = np.array(list(np.ndindex(_LEVELS)))
"""A state's position is 8 × that of its vitals + the last action."""
_ABNORMAL = (_STATES[:, :4] != _NORMAL).sum(1)
_REWARDS = 1.0 * ((_ABNORMAL == 0) & ~_STATES[:, 4:].any(1)) - (_ABNORMAL >= 3)
_GOES_ON = _REWARDS == 0


class NestedWard(SolvableEnv):
    """Switch three treatments on or off for a septic patient, who has four vitals of a few levels each.

    Three abnormal vitals is death, which pays −1. None, with all treatments off, is discharge, which pays 1.
    Glucose drifts up as far as its top level in everyone, where the authors' code stops a non-diabetic's
    at level 1. `nodes` holds every state in which an episode goes on, so values are exact.

    The habits are "mostly right": the non-diabetic optimum half the time; "blind spot": that optimum without
    its antibiotic 70% of the time; and "random". For the rest of the time each is uniform.

    Args:
        diabetic: The foreground, whose glucose is less steady and who respond more to a vasopressor.
    """

    STEPS = 20
    GAMMA = 0.99
    STATE = (
        "heart_rate",
        "pressure",
        "oxygen",
        "glucose",
        "on_antibiotic",
        "on_vasopressor",
        "on_ventilator",
    )
    TREATMENTS: ClassVar = {"antibiotic": 2, "vasopressor": 2, "ventilator": 2}
    HABITS = ("mostly right", "random", "blind spot")

    def __init__(self, diabetic: bool = False, *, render_mode: None = None) -> None:
        super().__init__(render_mode)
        if diabetic not in (False, True):
            raise ValueError(f"diabetic must be True or False, not {diabetic!r}.")
        self.diabetic = diabetic
        self.observation_space, self.action_space = MultiDiscrete(np.array(_LEVELS)), Discrete(_ACTIONS)
        self.nodes = _STATES[_GOES_ON]
        self._node_counts = np.ones(len(self.nodes), np.int64)
        glucose = [0.01, 0.05, 0.15, 0.6, 0.19] if diabetic else [0.05, 0.15, 0.6, 0.15, 0.05]
        chances = ([0.25, 0.5, 0.25], [0.25, 0.5, 0.25], [0.2, 0.8], glucose, np.eye(_ACTIONS)[0])
        start = _joint(chances)[_GOES_ON]
        self._start_probabilities = start / start.sum()

    def _start(self, n: int, rng: np.random.Generator) -> NDArray[Any]:
        return rng.choice(self.nodes, n, p=self._start_probabilities)

    def _advance(
        self, states: Array, actions: Actions, rng: np.random.Generator
    ) -> tuple[Actions, Array, NDArray[np.bool_]]:
        following = _ACTIONS * draw(_kernel(self.diabetic)[_positions(states), actions], rng) + actions
        return _STATES[following], _REWARDS[following], ~_GOES_ON[following]

    def _backup(self, states: Array) -> Backup:
        kernel = _kernel(self.diabetic)[_positions(states)]

        def backup(values: Array) -> Array:
            returns = _REWARDS.copy()
            returns[_GOES_ON] = self.GAMMA * values
            return np.einsum("sav,av->sa", kernel, returns.reshape(-1, _ACTIONS).T.copy())

        return backup

    def _habit(self, name: str, states: Array) -> Array:
        best = _non_diabetic_optimum()[_positions(states)]
        share, usual = {
            "mostly right": (0.5, best),
            "random": (0.0, best),
            "blind spot": (0.7, best & ~_ANTIBIOTIC),
        }[name]
        return share * np.eye(_ACTIONS)[usual] + (1 - share) / _ACTIONS


def _joint(parts: Any) -> Array:
    """The probabilities of independent variables, as one."""
    return np.asarray(reduce(np.kron, parts))


def _positions(states: Array) -> Actions:
    if ((states % 1 != 0) | (states < 0) | (states >= _LEVELS)).any():
        raise ValueError(f"The ward's states are whole numbers from 0, with {_LEVELS} levels.")
    return np.ravel_multi_index(tuple(states.T.astype(int)), _LEVELS)


@cache
def _non_diabetic_optimum() -> Actions:
    return NestedWard().optimal_q(_STATES).argmax(1)


@cache
def _kernel(diabetic: bool) -> Array:
    """(state, action, next vitals) probabilities."""
    switches = list(product((False, True), repeat=3))
    moves = [[_joint(_moves(last, now, diabetic)) for now in switches] for last in switches]
    return np.array(moves).transpose(2, 0, 1, 3).reshape(len(_STATES), _ACTIONS, -1)


def _moves(last: tuple[bool, ...], now: tuple[bool, ...], diabetic: bool) -> list[Array]:
    """Each vital's (level, next level) probabilities. A vital drifts unless a treatment acts on it."""

    def effects(treatment: int, given: Array, withdrawn: Array) -> list[Array]:
        return [given] if now[treatment] else [withdrawn] if last[treatment] else []

    raised = np.array([[0.1, 0.5, 0.4], [0, 0.1, 0.9], [0, 0, 1]]) if diabetic else _shift(3, up=0.7)
    antibiotic = effects(0, _shift(3, down=[0, 0, 0.5]), _shift(3, up=[0, 0.1, 0]))
    vasopressor = effects(1, raised, _shift(3, down=0.05 if diabetic else 0.1))
    ventilator = effects(2, _shift(2, up=0.7), _shift(2, down=0.1))
    glucose = [_shift(5, up=0.5 if diabetic else 0)] if now[1] else []
    acting = (antibiotic, antibiotic + vasopressor, ventilator, glucose)
    drifts = (0.1, 0.1, 0.1, 0.3 if diabetic else 0.1)
    return [
        reduce(np.matmul, steps or [_shift(levels, drift, drift)])
        for steps, levels, drift in zip(acting, _LEVELS[:4], drifts, strict=True)
    ]


def _shift(levels: int, up: Any = 0.0, down: Any = 0.0) -> Array:
    """One level up or down with these chances, for all levels or for each, and never beyond the ends."""
    moves = np.eye(levels, k=1) * np.c_[up] + np.eye(levels, k=-1) * np.c_[down]
    return moves + np.diag(1 - moves.sum(1))


vector = vectorized(NestedWard)
