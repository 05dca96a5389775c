"""Two ordered doses for a patient with two continuous variables, seen through 40 columns. All is invented."""

from __future__ import annotations

from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray
from scipy.special import softmax

from ._batched import Actions, Array, require_share, vectorized
from ._solvable import Backup, SolvableEnv, draw

_COLUMNS, _NUISANCE_FACTORS = 40, 4
_NOISE_SOURCES = _COLUMNS + _NUISANCE_FACTORS
_SKEWED, _SKEW = slice(None, None, 3), 0.4
_FLUID, _VASOPRESSOR = np.indices((5, 5)).reshape(2, -1) / 4
_START_MEAN, _START_SD = np.array([0.4, -0.8]), np.array([1.0, 0.7])
_NOISE = 0.5
_LIMIT = 3.0
"""No expected next value lies beyond it, so the grid reaches nearly four standard deviations further."""
_AXIS = np.linspace(-4.8, 4.8, 33)
_GRID = np.stack(np.meshgrid(_AXIS, _AXIS, indexing="ij"), -1).reshape(-1, 2)
_PAIRS = 1 + (3900 * softmax(-0.5 * ((_GRID - [0.2, -0.2]) ** 2).sum(1))).round().astype(np.int64)
"""Of nodes at each grid point: about 10,000 nodes in all, most of them where patients are."""
_REWARDS: Array = np.array([-1.0, 0.0, 1.0])
"""Of death, staying and discharge."""


class NestedTwoDoses(SolvableEnv):
    """Give fluid and a vasopressor, each at one of five doses, until discharge pays 1 or death −1.

    Two variables matter: the severity of shock, and the drug that has built up. Both raise the risk of death.
    Fluid helps the severely ill, up to a point; the vasopressor helps more after fluid, and builds up.
    The clinician raises both doses with severity, and overlooks the build-up and the harm of fluid.

    The 40 columns mix these two with four factors and with noise, all new at each step, and every third
    column is skewed. The two can be recovered exactly, so the columns are Markov and have one Q*.
    Expectations are sums over a 33 × 33 grid of the two, and `nodes` holds fixed observations of each
    grid point, in pairs of opposite noise, over which `value` averages a policy.

    Args:
        impairment: The share of the vasopressor's clearance that is lost. 0 is the background, and 0.6 the
            usual foreground.
    """

    STEPS = 20
    GAMMA = 0.99
    STATE = tuple(f"x{column}" for column in range(_COLUMNS))
    TREATMENTS: ClassVar = {"fluid": 5, "vasopressor": 5}

    def __init__(self, impairment: float = 0.0, *, render_mode: None = None) -> None:
        super().__init__(render_mode)
        require_share(impairment=impairment)
        self.impairment = impairment
        self.observation_space = Box(-np.inf, np.inf, (_COLUMNS,), np.float64)
        self.action_space = Discrete(len(_FLUID))
        self._node_counts = 2 * _PAIRS
        self._start_probabilities = softmax(-0.5 * (((_GRID - _START_MEAN) / _START_SD) ** 2).sum(1))

    @cached_property
    def nodes(self) -> Array:  # type: ignore[override]
        noise = np.random.RandomState(1).standard_normal((_PAIRS.sum(), _NOISE_SOURCES))
        return _mix(_GRID.repeat(self._node_counts, 0), np.kron(noise, [[1], [-1]]))

    def _expected_next(self, states: Array) -> Array:
        """(variable, row, action)"""
        severity, drug = _recover(states).T[:, :, None]
        need = (1 + np.tanh(1.3 * severity)) / 2
        by_fluid = 2.0 * need * _FLUID - 1.3 * _FLUID**2
        by_vasopressor = 0.9 * need * (1 + 0.5 * _FLUID) * (1 - np.exp(-2 * _VASOPRESSOR))
        clearance = 0.6 * (1 - self.impairment)
        expected = [
            severity + 0.5 - by_fluid - by_vasopressor,
            drug - clearance * (drug + 1.2) + 1.2 * _VASOPRESSOR,
        ]
        return _LIMIT * np.tanh(np.array(expected) / _LIMIT)

    def _start(self, n: int, rng: np.random.Generator) -> Array:
        return _measure(rng.normal(_START_MEAN, _START_SD, (n, 2)), rng)

    def _advance(
        self, states: Array, actions: Actions, rng: np.random.Generator
    ) -> tuple[Array, Array, NDArray[np.bool_]]:
        following = rng.normal(self._expected_next(states)[:, np.arange(len(states)), actions].T, _NOISE)
        rewards = _REWARDS[draw(_outcomes(following), rng)]
        return _measure(following, rng), rewards, rewards != 0

    def _backup(self, states: Array) -> Backup:
        distances = (_AXIS - self._expected_next(states).reshape(2, -1, 1)) / _NOISE
        to_severity, to_drug = softmax(-0.5 * distances**2, axis=2)
        dies, stays, leaves = _outcomes(_GRID).T

        def backup(values: Array) -> Array:
            returns = (leaves - dies + self.GAMMA * stays * values).reshape(len(_AXIS), -1)
            return np.einsum("rd,rd->r", to_severity @ returns, to_drug).reshape(-1, len(_FLUID))

        return backup

    def _habit(self, name: str, states: Array) -> Array:
        severity = _recover(states)[:, :1]
        misses = (_FLUID - 0.65 - 0.2 * severity) ** 2 + (_VASOPRESSOR - 0.35 - 0.2 * severity) ** 2
        return 0.95 * softmax(-0.5 * misses / 0.25**2, axis=1) + 0.05 / len(_FLUID)


def _outcomes(latent: Array) -> Array:
    """(row, 3) chances of death, of staying and of discharge, on reaching these values."""
    severity, drug = latent.T
    death = -4.0 + 0.9 * severity + 0.8 * np.logaddexp(0, 2 * drug)
    return softmax(np.c_[death, np.zeros(len(latent)), -2.4 - severity], axis=1)


class _Mixing(NamedTuple):
    signal: Array
    """(variable, column)"""
    nuisance: Array
    """(source, column), all of which `readout` cancels."""
    readout: Array
    """(column, variable)"""


@cache
def _mixing() -> _Mixing:
    rng = np.random.RandomState(0)  # NumPy keeps this generator's stream the same across releases.
    signal = rng.normal(0, 0.5, (2, _COLUMNS))
    nuisance = np.r_[rng.normal(0, 0.3, (_NUISANCE_FACTORS, _COLUMNS)), 0.5 * np.eye(_COLUMNS)]
    readout = np.asarray(np.linalg.pinv(signal), dtype=np.float64)
    return _Mixing(signal, nuisance - nuisance @ readout @ signal, readout)


def _measure(latent: Array, rng: np.random.Generator) -> Array:
    return _mix(latent, rng.standard_normal((len(latent), _NOISE_SOURCES)))


def _mix(latent: Array, noise: NDArray[Any]) -> Array:
    signal, nuisance, _ = _mixing()
    states = latent @ signal + noise @ nuisance
    states[:, _SKEWED] = np.exp(_SKEW * states[:, _SKEWED])
    return states


def _recover(states: Array) -> Array:
    if (states[:, _SKEWED] <= 0).any():
        raise ValueError("Every third column is positive in this simulator's states. Give them unscaled.")
    unskewed = states.copy()
    unskewed[:, _SKEWED] = np.log(states[:, _SKEWED]) / _SKEW
    return unskewed @ _mixing().readout


vector = vectorized(NestedTwoDoses)
