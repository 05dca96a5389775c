"""Logs of the ward, two doses and clusters, with each group's exact values and Q*.

`python -m benchmarks.clinical_problems` prints what each habit and the optimum are worth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

import nested_q as nq
from nested_q.envs import NestedWard, collect

GROUPS = ("background", "foreground")


@dataclass(frozen=True)
class ClinicalProblem:
    """An action is a number, and also a tuple of its treatments' levels; `actions` pairs them."""

    env_id: str
    foreground: dict[str, Any]
    """The environment's arguments that make the foreground."""
    habit: str = "clinician"
    settings: dict[str, Any] = field(default_factory=dict)
    """Its arguments for both groups."""
    foreground_share: float = 0.2

    def _arguments(self, group: str) -> dict[str, Any]:
        return self.settings | (self.foreground if group == "foreground" else {})

    @cached_property
    def envs(self) -> dict[str, Any]:
        return {group: gymnasium.make(self.env_id, **self._arguments(group)).unwrapped for group in GROUPS}

    @property
    def gamma(self) -> float:
        return self.envs["background"].GAMMA

    @property
    def state(self) -> list[str]:
        return list(self.envs["background"].STATE)

    @property
    def treatments(self) -> list[str]:
        return list(self.envs["background"].TREATMENTS)

    @property
    def actions(self) -> list[tuple[int, ...]]:
        return list(np.ndindex(*self.envs["background"].TREATMENTS.values()))

    def codes(self, labels: Iterable[Any]) -> NDArray[np.int64]:
        """The numbers of actions that are labelled in either way."""
        numbers = {label: number for number, levels in enumerate(self.actions) for label in (number, levels)}
        return np.array([numbers[tuple(label) if np.ndim(label) else label] for label in labels])

    def log(self, episodes: int, seed: int, habit: Callable[..., NDArray] | None = None) -> pd.DataFrame:
        """Episodes under the habit or another, of both groups together, in episode and time order.

        The columns are group, episode, time, action, reward, terminal, `state`, the same after "next_",
        `treatments`, and propensity, which is the habit's probability of the action taken.
        """
        few = round(episodes * self.foreground_share)
        counts = dict(zip(GROUPS, (episodes - few, few), strict=True))
        envs = {
            g: gymnasium.make_vec(self.env_id, min(n, 500), **self._arguments(g)) for g, n in counts.items()
        }
        habit = habit or self.envs["background"].habit(self.habit)
        log = collect(envs, counts, habit, seed=seed)
        names = {f"{when}x{i}": when + name for when in ("", "next_") for i, name in enumerate(self.state)}
        log, taken = log.rename(columns=names), log["action"].to_numpy()
        chosen = pd.DataFrame(np.array(self.actions)[taken], columns=self.treatments)
        return log.join(
            chosen.assign(
                propensity=habit(log[self.state], log["group"].to_numpy())[np.arange(len(log)), taken]
            )
        )

    def transitions(self, log: pd.DataFrame, *, structured: bool = False, **options: Any) -> nq.Transitions:
        """With `structured`, an action is its treatments' columns. `options` go to `from_frame`."""
        state = options.pop("state", self.state)
        return nq.Transitions.from_frame(
            log,
            **{role: role for role in ("episode", "time", "reward", "terminal", "group")},
            state=state,
            next_state=[f"next_{name}" for name in state],
            action=self.treatments if structured else "action",
            background="background",
            **options,
        )

    def value(
        self,
        policy: nq.NFQI | Callable[[pd.DataFrame, str], ArrayLike],
        horizon: int | None = None,
        **options: Any,
    ) -> pd.Series:
        """Each group's value of a policy, which is asked about some 10,000 states a group at most.

        Args:
            policy: A fitted model, or a function from a frame of states and one group's label to action
                numbers or (row, action) probabilities.
            options: For the model's `predict`.
        """

        def decide(env: Any, group: str) -> ArrayLike:
            states = pd.DataFrame(env.nodes, columns=self.state, dtype=float)
            if callable(policy):
                return policy(states, group)
            return self.codes(policy.predict(states, group, **options))

        return pd.Series({group: env.value(decide(env, group), horizon) for group, env in self.envs.items()})

    @cached_property
    def habit_value(self) -> pd.Series:
        return self.value(self.envs["background"].habit(self.habit))

    @cached_property
    def optimal_value(self) -> pd.Series:
        return self.value(lambda states, group: self.envs[group].optimal_q(states).argmax(1))

    def optimal_q(self, log: pd.DataFrame) -> NDArray[np.float64]:
        """Q* as (row, action number). `[:, codes(model.actions_)]` puts it in a model's order."""
        q = np.full((len(log), len(self.actions)), np.nan)
        for group, rows in log.groupby("group").indices.items():
            q[rows] = self.envs[group].optimal_q(log[self.state].iloc[rows])
        return q


PROBLEMS = {
    **{
        f"ward, {habit}": ClinicalProblem("nested_q/NestedWard-v0", {"diabetic": True}, habit)
        for habit in NestedWard.HABITS
    },
    "two doses": ClinicalProblem("nested_q/NestedTwoDoses-v0", {"impairment": 0.6}),
    "clusters": ClinicalProblem("nested_q/NestedClusters-v0", {"difference": 1.0}),
}

if __name__ == "__main__":
    values = {
        name: pd.concat({"habit": p.habit_value, "optimum": p.optimal_value}) for name, p in PROBLEMS.items()
    }
    print(pd.DataFrame(values).T.round(3).to_string())
