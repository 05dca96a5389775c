"""The method of the NFQI paper, as presets of `NFQI`. docs/cartpole.md says how the paper is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Env
from numpy.typing import NDArray

from ._tables.labels import label_array
from ._utils.arrays import Array
from .approximators import HierarchicalLinear
from .approximators._checks import require_counts
from .approximators._paper_network import PaperNetwork
from .envs import collect
from .model import NFQI, Progress
from .model._estimator import fitted

__all__ = ["SimulatorStop", "linear", "network"]

_GAMMA = 0.98
"""The paper leaves it open. This looks 50 steps ahead, about a random episode's length."""
_UNBOUNDED = (-np.inf, np.inf)
"""The paper clips no Q."""


def network(scheme: str = "two-stage", **settings: Any) -> NFQI:
    """The paper's network: a point estimate, with as many parameters in every scheme."""
    towers = 2 if scheme in ("pooled", "separate") else 1
    # Single gradient steps are too small for `tol` to tell from convergence.
    preset = {"gamma": _GAMMA, "backup": "max", "tol": 1e-12, "max_iter": 500}
    return NFQI(PaperNetwork(towers), scheme=scheme, q_range=_UNBOUNDED).set_params(**preset | settings)


def linear(scheme: str = "two-stage", **settings: Any) -> NFQI:
    """The paper's linear model. With no state × action term, a group takes the same action in every state."""
    return NFQI(
        HierarchicalLinear(interactions=False), scheme=scheme, gamma=_GAMMA, q_range=_UNBOUNDED
    ).set_params(**settings)


@dataclass
class SimulatorStop:
    """A callback that ends a phase once its policy has lasted a whole episode several iterations in a row.

    A first phase that a foreground phase builds on is tried in the background alone.

    Args:
        envs: An environment for each group label. Its observations must be the model's state.
        successes: How many iterations in a row must succeed.
        steps: An episode succeeds if it is truncated, here or by the environment, and does not terminate.
        every: After a failure, wait for an iteration that is a multiple of this.
    """

    envs: Mapping[Any, Env]
    successes: int = 3
    steps: int = 1000
    every: int = 1
    seed: int = 0
    steps_taken: int = field(default=0, init=False)
    """In the simulators, so far."""
    _streak: int = field(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        require_counts(successes=self.successes, steps=self.steps, every=self.every)

    def __call__(self, progress: Progress) -> bool:
        if progress.iteration == 1:
            self._streak = 0
        if not self._streak and progress.iteration % self.every:
            return False
        model = progress.model
        phase, _ = fitted(model).q.phases[-1]
        groups = [0] if phase.name == "shared" else phase.fitted_as
        lasted = all(self._lasts(model, group, progress.iteration) for group in groups)
        self._streak = self._streak + 1 if lasted else 0
        return self._streak >= self.successes

    def _lasts(self, model: NFQI, group: int, iteration: int) -> bool:
        label = model.groups_[group]
        if label not in self.envs:
            raise ValueError(f"SimulatorStop has no environment for group {label!r}.")
        seed = int(np.random.SeedSequence([self.seed, iteration]).generate_state(1)[0])
        episode = collect({label: self.envs[label]}, 1, _QuickPolicy(model), max_steps=self.steps, seed=seed)
        self.steps_taken += len(episode)
        return not episode["terminal"].any()


class _QuickPolicy:
    """`model.predict` for numeric states, without the checks that would cost more than a step."""

    def __init__(self, model: NFQI) -> None:
        if any(column.levels is not None for column in fitted(model).schema.columns):
            raise ValueError("SimulatorStop needs a state of numbers, not categories.")
        self._q = fitted(model).q
        self._mean = self._q.quick_mean()
        self._actions, self._groups = label_array(model.actions_), model.groups_

    def predict(self, states: Array, group: Any) -> NDArray[Any]:
        groups = np.full(len(states), self._groups.index(group))
        mean = self._mean(states, groups)
        return self._actions[np.where(self._q.allowed(states, groups), mean, -np.inf).argmax(1)]
