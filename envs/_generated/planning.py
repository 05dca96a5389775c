"""A near-best policy without memory, by backward induction on steps drawn from the true equations."""

from __future__ import annotations

import numpy as np

from .._batched import Actions, Array
from .._solvable import draw
from .equations import Equations, Patients

_PATIENTS, _TRIED = 3000, 4
"""At each step, and the actions that each tries with the same noise."""


def _outlook(equations: Equations, patients: Patients) -> Array:
    health = patients.core[:, 0]
    return np.c_[
        np.ones(len(health)),
        health,
        np.tanh(health) ** 2,
        equations.prognosis(patients.core),
        patients.foreground,
    ]


def _value_terms(equations: Equations, patients: Patients) -> Array:
    effects = np.where(equations.available(patients), equations.effects(patients), -np.inf)
    course = np.c_[effects.max(1), patients.dose, patients.last == 0, equations.amounts[patients.last]]
    return np.c_[_outlook(equations, patients), patients.core, course, course * patients.foreground[:, None]]


def _ridge(terms: Array, targets: Array) -> Array:
    return np.linalg.solve(terms.T @ terms + 0.01 * np.eye(terms.shape[1]), terms.T @ targets).astype(float)


class Plan:
    """An action's advantage is its true effect and its amounts, each times a function of the outlook."""

    def __init__(self, equations: Equations, rng: np.random.Generator) -> None:
        self._equations, n_actions = equations, len(equations.labels)
        patients = equations.start(rng.random(_PATIENTS) < 0.5, rng)
        visited = [patients := patients._replace(traits=0 * patients.traits)]
        for step in range(equations.horizon - 1):
            greedy = np.where(equations.available(patients), equations.effects(patients), -np.inf).argmax(1)
            actions = np.where(np.arange(_PATIENTS) % 2, greedy, draw(equations.habit(patients, step), rng))
            visited.append(patients := equations.advance(patients, actions, step, rng).patients)

        self._slopes: dict[int, Array] = {}
        value = np.zeros(_value_terms(equations, patients).shape[1])
        for step, patients in reversed(list(enumerate(visited))):
            seed = int(rng.integers(2**32))

            def q(actions: Actions, step: int = step, seed: int = seed, value: Array = value) -> Array:
                moved = equations.advance(visited[step], actions, step, np.random.default_rng(seed))
                return moved.expected_rewards + ~moved.ends * (
                    _value_terms(equations, moved.patients) @ value
                )

            tried = rng.integers(n_actions, size=(_TRIED, _PATIENTS))
            outlook, effects = _outlook(equations, patients), equations.effects(patients)
            drivers = np.dstack([effects[range(_PATIENTS), tried], equations.amounts[tried]])
            terms = np.einsum("tpd,po->tpdo", drivers - drivers.mean(0), outlook).reshape(tried.size, -1)
            returns = np.array([q(actions) for actions in tried])
            self._slopes[step] = _ridge(terms, (returns - returns.mean(0)).ravel()).reshape(
                -1, outlook.shape[1]
            )
            value = _ridge(_value_terms(equations, patients), q(self.advantages(patients, step).argmax(1)))

    def advantages(self, patients: Patients, step: int) -> Array:
        """(patient, action), and −∞ where the action is not available."""
        equations = self._equations
        weights = _outlook(equations, patients) @ self._slopes[step].T
        advantages = weights[:, :1] * equations.effects(patients) + weights[:, 1:] @ equations.amounts.T
        return np.where(equations.available(patients), advantages, -np.inf)
