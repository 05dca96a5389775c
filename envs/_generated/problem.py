"""A generated problem's logs, and the true values of policies in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import pandas as pd

from .._batched import Actions, Array
from .._solvable import draw
from .axes import AXES, draw_levels
from .chart import Chart
from .equations import Equations, Flags, Patients, Step
from .planning import Plan

GROUPS = ("background", "foreground")


class _Visit(NamedTuple):
    step: int
    patients: Patients
    states: Array
    actions: Actions
    outcome: Step
    present: Flags
    chances: Array


class _Rule:
    """A policy that knows the true equations."""

    def __init__(self, chart: Chart, chances: Callable[[Patients, int], Array], *, uses_time: bool) -> None:
        self._chart, self.chances, self.uses_time_ = chart, chances, uses_time

    def __call__(self, states: Any, groups: Any, stage: int | None = None) -> Array:
        if self.uses_time_ and stage is None:
            raise ValueError("This policy depends on the visit. Give it as stage, from 1.")
        states = np.asarray(states)
        foreground = np.broadcast_to(np.asarray(groups) == GROUPS[1], len(states))
        return self.chances(self._chart.read(states, foreground), (stage or 1) - 1)


class _Filtering(NamedTuple):
    """A rule that takes a patient's traits to be their posterior mean, given the earlier visits."""

    rule: _Rule


class GeneratedProblem:
    """An invented clinic, with two groups. The seed draws its structure: a level for each of the `AXES`.

    A policy is None, for the habit; a fitted model; or a function from states and groups to probabilities of
    the `actions`. An object with `advise(frame, usual)` turns the habit's probabilities into its own. A
    patient keeps a treatment that cannot be stopped, whatever the policy says.

    Args:
        habit_recalls: Clinicians also treat more where earlier visits suggest a low level or a response.
        censoring: "independent" or "informative" makes the outcome a censored time to death. Visits are then
            one unit of time apart, and a value is the restricted mean survival up to `until`.
        levels: To fix some axes, as in `steps="5 to 10"`.
    """

    AXES: ClassVar = AXES
    """Each axis, with its levels."""

    def __init__(
        self, seed: int, *, habit_recalls: bool = False, censoring: str | None = None, **levels: Any
    ) -> None:
        if censoring not in (None, "independent", "informative"):
            raise ValueError(f"censoring must be None, 'independent' or 'informative', not {censoring!r}.")
        self.habit_recalls, self.censoring = habit_recalls, censoring
        self.seed, self.levels = seed, draw_levels(seed, levels)
        if censoring:
            self.levels |= {"outcome": "survival", "endings": "planned"}
        rng = np.random.default_rng([seed, 1])
        self._equations = Equations(self.levels, rng)
        self._chart = Chart(self._equations, rng)
        foreground = int(rng.integers(30, min(300, self.levels["episodes"] // 3) + 1))
        self.episodes = dict(zip(GROUPS, (self.levels["episodes"] - foreground, foreground), strict=True))
        self.actions = self._equations.labels
        self.state = self._chart.names
        self.horizon, self.until = self._equations.horizon, self._equations.until
        self._action_columns = ["first", "second"] if self.levels["actions"] == "two columns" else ["action"]

    def __repr__(self) -> str:
        given = self.levels
        if self.censoring:
            given = {"censoring": self.censoring} | {axis: given[axis] for axis in given if axis != "outcome"}
        levels = ", ".join(f"{axis}={level!r}" for axis, level in given.items())
        return f"GeneratedProblem({self.seed}, {'habit_recalls=True, ' * self.habit_recalls}{levels})"

    @property
    def roles(self) -> dict[str, Any]:
        """The arguments of `Transitions.from_frame` for a `log`.

        With `censoring`, add `reward=Survival("stop", "died", problem.until)`.
        """
        roles = {name: name for name in ("episode", "time", "reward", "group", "terminal")}
        if self.levels["endings"] == "unmarked" or self.censoring:
            del roles["terminal"]
        if self.censoring:
            del roles["reward"]
        return roles | {
            "state": self.state,
            "action": self._action_columns,
            "actions": self.actions,
            "background": GROUPS[0],
            "real": [*self.state, "stop" if self.censoring else "reward"],
            "available": self._offers or None,
        }

    @property
    def _offers(self) -> dict[Any, str]:
        names = {label: f"offers {number}" for number, label in enumerate(self.actions)}
        return names if self.levels["habit"] == "started once" else {}

    def _frame(self, patients: Patients, states: Array, step: int) -> pd.DataFrame:
        flags = dict(zip(self._offers.values(), self._equations.available(patients).T, strict=False))
        groups = np.array(GROUPS)[patients.foreground.astype(int)]
        return pd.DataFrame(
            {"group": groups, "time": step, **dict(zip(self.state, states.T, strict=True)), **flags}
        )

    def _table(self, visit: _Visit) -> pd.DataFrame:
        """As a log has it, but with those who have left too."""
        labels = pd.DataFrame(self.actions, columns=self._action_columns)
        return self._frame(visit.patients, visit.states, visit.step).assign(
            episode=range(len(visit.actions)),
            **labels.iloc[visit.actions].reset_index(drop=True),
            reward=visit.outcome.rewards,
        )

    def _believed(self, patients: Patients, past: list[_Visit]) -> Patients:
        scales = self._equations.trait_scales
        information, moments = np.eye(len(scales))[None], np.zeros_like(patients.traits)
        for visit in past:
            loadings, residuals = self._equations.evidence(
                visit.patients, visit.actions, visit.outcome.patients
            )
            information = information + (own := loadings * scales)[:, :, None] * own[:, None]
            moments += own * residuals[:, None]
        return patients._replace(traits=scales * np.linalg.solve(information, moments[..., None])[..., 0])

    def _chances(
        self, policy: Any, patients: Patients, states: Array, step: int, present: Flags, past: list[_Visit]
    ) -> Array:
        """For the patients who are present."""
        if isinstance(policy, _Filtering):
            return policy.rule.chances(self._believed(patients, past).take(present), step)
        if policy is None:
            impressions = self._believed(patients, past).traits[present] if self.habit_recalls else None
            return self._equations.habit(patients.take(present), step, impressions)
        usual = (
            self._chances(None, patients, states, step, present, past) if hasattr(policy, "advise") else None
        )
        patients, states = patients.take(present), states[present]
        when = {"stage": step + 1} if getattr(policy, "uses_time_", False) else {}
        if callable(policy):
            return np.asarray(
                policy(states, np.array(GROUPS)[patients.foreground.astype(int)], **when), float
            )
        codes = {label: code for code, label in enumerate(self.actions)}
        frame = self._frame(patients, states, step)
        if getattr(policy, "history_columns_", ()):
            now = frame.assign(episode=np.flatnonzero(present))
            rows = pd.concat([*(self._table(visit)[present] for visit in past), now], ignore_index=True)
            frame = frame.join(policy.recall(rows).tail(len(frame)).reset_index(drop=True))
        if usual is not None:
            return policy.advise(frame, usual, **when)
        chosen = policy.predict(frame, **when)
        return np.eye(len(codes))[[codes[label] for label in chosen]]

    def _visits(
        self,
        policy: Any,
        patients: Patients,
        rng: np.random.Generator,
        first: int = 0,
        forced: int | None = None,
    ) -> Iterator[_Visit]:
        """Those who have left are moved too, so that every policy meets the same random numbers."""
        present, past = np.ones(len(patients.core), bool), list[_Visit]()
        for step in range(first, self.horizon):
            states, chances = self._chart.write(patients, rng), np.ones((len(present), len(self.actions)))
            if step == first and forced is not None:
                chances = chances * np.eye(len(self.actions))[forced]
            else:
                chances[present] = self._chances(policy, patients, states, step, present, past)
            actions = draw(chances / chances.sum(1, keepdims=True), rng)
            is_offered = self._equations.available(patients)[range(len(actions)), actions]
            actions = np.where(is_offered, actions, patients.last)
            outcome = self._equations.advance(patients, actions, step, rng)
            past.append(_Visit(step, patients, states, actions, outcome, present, chances))
            yield past[-1]
            patients, present = outcome.patients, present & ~outcome.ends
            if not present.any():
                return

    def _cohort(self, sizes: Any, rng: np.random.Generator) -> Patients:
        return self._equations.start(np.repeat([False, True], sizes), rng)

    def log(self, seed: int = 0) -> pd.DataFrame:
        """A table of the habit's decisions. Its `propensity` is the true chance of each logged action."""
        rng, losses = np.random.default_rng([self.seed, 2, seed]).spawn(2)
        cohort, tables = self._cohort(list(self.episodes.values()), rng), []
        is_followed = np.ones(len(cohort.core), bool)
        for visit in self._visits(None, cohort, rng):
            step, patients, _, actions, outcome, present, chances = visit
            table = self._table(visit).assign(
                terminal=outcome.ends,
                propensity=chances[range(len(actions)), actions],
            )
            if self.censoring:
                hazards = self._equations.censoring(patients, actions, self.censoring == "informative")
                is_lost = (lost_at := losses.exponential(1 / hazards)) < outcome.rewards
                dies = ~is_lost & (outcome.rewards < self._equations.stretch(step))
                table = table.drop(columns="reward").assign(
                    stop=step + np.minimum(lost_at, outcome.rewards), died=dies
                )
            else:
                is_lost = losses.random(len(actions)) < self._equations.dropout(patients, actions)
            tables.append(table[present & is_followed])
            is_followed &= ~is_lost
        table = pd.concat(tables).sort_values(["episode", "time"], ignore_index=True)
        return table if "terminal" in self.roles else table.drop(columns="terminal")

    def traits(self, seed: int = 0) -> Array:
        """(episode, trait) of the patients in that `log`: their own level, and then their own responses."""
        return self._cohort(
            list(self.episodes.values()), np.random.default_rng([self.seed, 2, seed]).spawn(2)[0]
        ).traits

    def _returns(self, visits: Iterator[_Visit], gamma: float, horizon: int | None) -> Array:
        return np.sum(
            [
                gamma**ahead * visit.present * visit.outcome.expected_rewards
                for ahead, visit in zip(range(horizon or self.horizon), visits, strict=False)
            ],
            axis=0,
        )

    def value(
        self, policy: Any = None, *, gamma: float = 1.0, horizon: int | None = None, episodes: int = 10_000
    ) -> pd.Series:
        """By group, the mean return of so many episodes. All policies get the same patients and noise."""
        rng = np.random.default_rng([self.seed, 3])
        returns = self._returns(self._visits(policy, self._cohort(episodes, rng), rng), gamma, horizon)
        return pd.Series(returns.reshape(2, -1).mean(1), pd.Index(GROUPS, name="group"))

    def patient_values(
        self, policy: Any, *, gamma: float = 1.0, patients: int = 25, episodes: int = 40
    ) -> Array:
        """(group, patient) each one's mean return, over so many courses from their first state."""
        rng = np.random.default_rng([self.seed, 6])
        cohort = self._cohort(patients, rng).take(np.arange(2 * patients).repeat(episodes))
        return self._returns(self._visits(policy, cohort, rng), gamma, None).reshape(2, patients, -1).mean(2)

    def gain(self, policy: Any, **options: Any) -> pd.Series:
        """By group, its `value` less the habit's."""
        return self.value(policy, **options) - self.value(None, **options)

    def q(
        self,
        states: Any,
        group: str,
        policy: Any,
        *,
        stage: int = 1,
        gamma: float = 1.0,
        episodes: int = 1000,
        traits: Array | None = None,
    ) -> Array:
        """(state, action) returns of each action and then the policy, for patients of these or any traits."""
        rows, columns = np.asarray(states, float).repeat(episodes, axis=0), []
        for action in range(len(self.actions)):
            rng = np.random.default_rng([self.seed, 4])
            drawn = self._equations.start(np.full(len(rows), group == GROUPS[1]), rng)
            patients = self._chart.read(rows, drawn.foreground)._replace(
                traits=drawn.traits if traits is None else traits.repeat(episodes, axis=0)
            )
            returns = self._returns(self._visits(policy, patients, rng, stage - 1, action), gamma, None)
            columns.append(returns.reshape(-1, episodes).mean(1))
        return np.column_stack(columns)

    def _greedy(self, patients: Patients, scores: Array) -> Array:
        return np.eye(len(self.actions))[
            np.where(self._equations.available(patients), scores, -np.inf).argmax(1)
        ]

    @cached_property
    def near_best(self) -> Callable[..., Array]:
        """A policy from planning with the true equations, undiscounted. It takes the visit as `stage`."""
        plan = Plan(self._equations, np.random.default_rng([self.seed, 5]))
        planned = _Rule(
            self._chart, lambda p, step: self._greedy(p, plan.advantages(p, step)), uses_time=True
        )
        myopic = _Rule(self._chart, self._myopic, uses_time=True)
        # The plan rests on regressions, whose errors can cost more than looking ahead earns.
        return max(planned, myopic, key=lambda policy: self.value(policy, episodes=3000).mean())

    @property
    def filtering(self) -> Any:
        """`near_best`, with the traits that a patient's past suggests. For `value` and `gain` only."""
        return _Filtering(cast("_Rule", self.near_best))

    def _myopic(self, patients: Patients, _: int, sign: int = 1) -> Array:
        # The second term decides where no treatment has an effect.
        ties = 1e-6 * np.outer(patients.core[:, -1] - 0.01, self._equations.intensity)
        return self._greedy(patients, sign * (self._equations.effects(patients) + ties))

    @property
    def fixed_policies(self) -> dict[str, Callable[..., Array]]:
        """Good, bad and indifferent policies that need no fit and no time."""
        equations, intensity = self._equations, self._equations.intensity
        rules: dict[str, Callable[[Patients, int], Array]] = {
            "myopic": self._myopic,
            "contrary": partial(self._myopic, sign=-1),
            "treat all": lambda patients, _: self._greedy(patients, intensity),
            "treat the sick": lambda patients, _: self._greedy(
                patients, np.outer(0.01 - patients.core[:, 0], intensity)
            ),
            "nudge": lambda patients, _: (self._myopic(patients, 0) + equations.habit(patients, 1)) / 2,
        }
        return {name: _Rule(self._chart, rule, uses_time=False) for name, rule in rules.items()}
