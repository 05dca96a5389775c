"""Staged trials and uneven visits, with exact answers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import nested_q as nq

COLUMNS = {
    "episode": "episode",
    "time": "stage",
    "action": "action",
    "reward": "reward",
    "terminal": "terminal",
}


@dataclass(frozen=True)
class BinaryTrial:
    """Y = g₁ + g₂X₁ + g₃A₁ + g₄X₁A₁ + (g₅ + g₆X₂ + g₇A₁)A₂ + noise, where all of those are ±1.

    References:
        Chakraborty, Laber and Zhao (2013), Inference for optimal dynamic treatment regimes using an adaptive
        m-out-of-n bootstrap scheme, Biometrics 69(3).
    """

    g: tuple[float, ...]
    d: tuple[float, float]
    """P(X₂ = 1) = expit(d₁X₁ + d₂A₁)."""

    FORMULA = "x1 * action_lag1 + x2"

    def wide(self, patients: int, seed: int) -> pd.DataFrame:
        rng, g = np.random.default_rng(seed), self.g
        x1, a1, a2 = rng.choice([-1, 1], (3, patients))
        x2 = np.where(rng.random(patients) < expit(self.d[0] * x1 + self.d[1] * a1), 1, -1)
        y = g[0] + g[1] * x1 + g[2] * a1 + g[3] * x1 * a1 + (g[4] + g[5] * x2 + g[6] * a1) * a2
        return pd.DataFrame({"x1": x1, "a1": a1, "o2": x2, "a2": a2, "y": y + rng.normal(size=patients)})

    def transitions(self, patients: int, seed: int) -> nq.Transitions:
        wide = self.wide(patients, seed)
        long = nq.wide_to_long(wide, action=["a1", "a2"], reward="y", state={"x2": [None, "o2"]})
        return nq.Transitions.from_frame(long, state=["x1", "x2"], lags={"action": 1}, **COLUMNS)

    def first_q(self, x1: np.ndarray, a1: int) -> np.ndarray:
        g, high = self.g, expit(self.d[0] * x1 + self.d[1] * a1)
        later = high * abs(g[4] + g[5] + g[6] * a1) + (1 - high) * abs(g[4] - g[5] + g[6] * a1)
        return g[0] + g[1] * x1 + g[2] * a1 + g[3] * x1 * a1 + later


EXAMPLES = {
    "1, non-regular": BinaryTrial((0, 0, 0, 0, 0, 0, 0), (0.5, 0.5)),
    "2, nearly so": BinaryTrial((0, 0, 0, 0, 0.01, 0, 0), (0.5, 0.5)),
    "3, non-regular": BinaryTrial((0, 0, -0.5, 0, 0.5, 0, 0.5), (0.5, 0.5)),
    "4, nearly so": BinaryTrial((0, 0, -0.5, 0, 0.5, 0, 0.49), (0.5, 0.5)),
    "5, non-regular": BinaryTrial((0, 0, -0.5, 0, 1, 0.5, 0.5), (1, 0)),
    "6, regular": BinaryTrial((0, 0, -0.5, 0, 0.25, 0.5, 0.5), (0.1, 0.1)),
    "A, regular": BinaryTrial((0, 0, -0.25, 0, 0.75, 0.5, 0.5), (0.1, 0.1)),
    "B, non-regular": BinaryTrial((0, 0, 0, 0, 0.25, 0, 0.25), (0, 0)),
    "C, nearly so": BinaryTrial((0, 0, 0, 0, 0.25, 0, 0.24), (0, 0)),
}

GRID = np.linspace(-5, 5, 201)
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(21)


@dataclass(frozen=True)
class Stages:
    """Treating pays b + c·x in a stage, and raises the next x. Two other covariates do nothing."""

    effects: tuple[tuple[float, float], ...]
    """(b, c) for each stage."""

    STATE = ("x", "u", "v")

    def log(self, patients: int, seed: object, habit: float = 0.0) -> pd.DataFrame:
        """`habit` is the slope of the log odds of treatment on x."""
        rng, parts = np.random.default_rng(seed), []
        x = rng.normal(size=patients)
        for stage, (b, c) in enumerate(self.effects, 1):
            action, (u, v, noise) = (
                1 * (rng.random(patients) < expit(habit * x)),
                rng.normal(size=(3, patients)),
            )
            columns = {
                "episode": np.arange(patients),
                "stage": stage,
                "x": x,
                "u": u,
                "v": v,
                "action": action,
            }
            columns |= {
                "reward": x / 2 + action * (b + c * x) + noise,
                "terminal": stage == len(self.effects),
            }
            parts.append(pd.DataFrame(columns))
            x = x / 2 + (action - 0.5) / 2 + 0.8 * rng.normal(size=patients)
        return pd.concat(parts, ignore_index=True)

    def solve(
        self, policy: Callable[[np.ndarray, int], np.ndarray] | None = None
    ) -> tuple[np.ndarray, float]:
        """(stage, x on the grid, action) Q and the value, of the optimum or of a policy's chance to treat."""
        values, tables = np.zeros_like(GRID), []
        for stage, (b, c) in reversed(list(enumerate(self.effects, 1))):
            x, action = GRID[:, None], np.arange(2)
            following = (x / 2 + (action - 0.5) / 2)[:, :, None] + 0.8 * _NODES
            later = np.average(np.interp(following, GRID, values), 2, _NODE_WEIGHTS)
            tables.insert(0, q := x / 2 + action * (b + c * x) + later)
            values = q.max(1) if policy is None else q[:, 0] + policy(GRID, stage) * (q[:, 1] - q[:, 0])
        return np.array(tables), float(np.average(values, weights=np.exp(-(GRID**2) / 2)))


@dataclass(frozen=True)
class SemiMarkov:
    """Two states. Action 1 pays more, but the wait for the next visit is longer, and varies."""

    rewards = np.array([[1.0, 1.6], [0.0, 1.5]])
    to_first = np.array([[0.8, 0.4], [0.3, 0.6]])
    waits = np.array([[1, 2], [2, 7]])
    """(action, 2), equally likely."""

    def log(self, patients: int, steps: int, seed: int) -> pd.DataFrame:
        rng, parts = np.random.default_rng(seed), []
        state, day = rng.integers(2, size=patients), np.zeros(patients, int)
        for _ in range(steps):
            action = rng.integers(2, size=patients)
            reward = self.rewards[state, action] + rng.normal(0, 0.2, patients)
            columns = {
                "episode": np.arange(patients),
                "day": day,
                "s": state,
                "action": action,
                "reward": reward,
            }
            parts.append(pd.DataFrame(columns))
            state = 1 * (rng.random(patients) > self.to_first[state, action])
            day = day + self.waits[action, rng.integers(2, size=patients)]
        return pd.concat(parts, ignore_index=True)

    def q(self, gamma: float, steps: int = 500, policy: np.ndarray | None = None) -> np.ndarray:
        """(state, action) over so many visits, of the optimum or of (state, action) probabilities."""
        q, discounts = np.zeros((2, 2)), (gamma**self.waits).mean(1)
        for _ in range(steps):
            first, second = q.max(1) if policy is None else (q * policy).sum(1)
            q = self.rewards + discounts * (self.to_first * first + (1 - self.to_first) * second)
        return q
