"""One problem's true equations, for many patients at once.

The first column is the patient's health, which the outcome follows. A treatment changes it at once, by an
amount that depends on the state. It also moves the other columns, which bear on later health.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from .._batched import Actions, Array
from .axes import count

Flags = NDArray[np.bool_]
Score = Callable[[Array], Array]

_EFFECT_SIZES = {"none": 0.0, "small": 0.15, "large": 0.5, "harmful where rare": 0.3}
_MOST_OVERSTAY = 3
_LAST_STRETCH = 3


class Patients(NamedTuple):
    core: Array
    """(patient, column) the columns that matter, each on a scale of about 1."""
    last: Actions
    dose: Array
    """So far."""
    foreground: Flags
    traits: Array
    """(patient, 1 + ingredient) their own level and responses, which no log shows."""

    def take(self, rows: Any) -> Patients:
        return Patients(*(part[rows] for part in self))


class Step(NamedTuple):
    patients: Patients
    rewards: Array
    expected_rewards: Array
    """Without the noise of measurement."""
    ends: Flags


def _score(form: str, n_columns: int, rng: np.random.Generator, most_terms: int) -> Score:
    """A function of the columns, with mean 0 and variance 1 where they are standard normal."""
    first = rng.permutation(n_columns)[:most_terms]
    second = (first + rng.integers(1, max(2, n_columns), len(first))) % n_columns
    weights = rng.choice([-1, 1], len(first)) * rng.uniform(0.4, 1, len(first))
    shifts, speeds = rng.uniform(-0.8, 0.8, len(first)), rng.uniform(1, 2.2, len(first))

    def raw(core: Array) -> Array:
        own = core[:, first]
        if form == "smooth":
            return np.sin(speeds * own + 2 * shifts) @ weights
        if form == "cut points":
            return (own > shifts) @ weights
        return (own * core[:, second].clip(-2, 2) if form == "products" else own) @ weights

    sample = raw(rng.standard_normal((2000, n_columns)))
    return lambda core: ((raw(core) - sample.mean()) / sample.std()).clip(-3.5, 3.5)


def _treatments(level: str, rng: np.random.Generator) -> tuple[list[Any], Array]:
    """The labels, and the (action, ingredient) amounts. The first action is no treatment."""
    if level == "two columns":
        sizes = rng.integers(2, 5, 2)
        labels = list(np.ndindex(*sizes))
        return labels, np.array(labels) / (sizes - 1)
    n_actions = count(level, rng)
    amounts = rng.dirichlet([0.5] * 3, n_actions) if n_actions > 6 else np.linspace(0, 1, n_actions)[:, None]
    amounts[0] = 0
    return list(range(n_actions)) if n_actions <= 6 else [f"arm {n:02}" for n in range(n_actions)], amounts


class Equations:
    def __init__(self, levels: dict[str, Any], rng: np.random.Generator) -> None:
        self.levels, form = levels, levels["form"]
        self.n_columns = n_columns = count(levels["columns"], rng)
        self.planned = count(levels["steps"], rng)
        self.horizon = self.planned + _MOST_OVERSTAY * (levels["endings"] == "overstays")
        self.labels, self.amounts = _treatments(levels["actions"], rng)
        n_ingredients = self.amounts.shape[1]
        self.intensity = self.amounts.sum(1) / self.amounts.sum(1).max()
        self._size, kind = _EFFECT_SIZES[levels["effect"]], levels["patients"]
        self.trait_scales = np.array([0.3 * (kind == "own level")] + [kind == "own response"] * n_ingredients)

        few_valued = {"few-valued": 1.0, "mixed": 0.5}.get(levels["kinds"], 0.0)
        self.n_values = rng.integers(2, 6, n_columns) * (rng.random(n_columns) < few_valued)
        self.n_values[0] = 7 * bool(self.n_values[0])
        self._memory = rng.uniform(0.5, 0.9, n_columns)
        self.prognosis = _score(form, n_columns, rng, n_columns)
        self._modifiers = [[_score(form, n_columns, rng, 3) for _ in range(n_ingredients)] for _ in range(2)]
        self._mean_effects = rng.normal(0.3, 0.5, (2, n_ingredients))
        self._side_effects = rng.normal(0, 0.7, (n_ingredients, n_columns)) * (rng.random(n_columns) < 0.4)
        self._side_effects[:, 0] = 0
        self._rule_column = int(rng.integers(n_columns))
        habit_form = str(rng.choice(["smooth", "cut points", "products"]))
        self._whim = _score(habit_form if levels["habit"] == "nonlinear" else "linear", n_columns, rng, 3)
        self._slopes = np.linalg.lstsq(
            sample := rng.standard_normal((2000, n_columns)), self.prognosis(sample)
        )[0]
        self._confounding = rng.uniform(1, 2.5)
        self._preferences = rng.normal(0, 0.3, len(self.labels))
        self._is_final = levels["outcome"] not in ("each step", "far from zero", "survival") or (
            levels["outcome"] == "far from zero" and rng.random() < 0.5
        )

    def _rounded(self, core: Array) -> Array:
        """A few-valued column keeps no more than its value, so the state stays Markov."""
        if (few := self.n_values > 0).any():
            top, width = self.n_values[few] - 1, 3.6 / self.n_values[few]
            core[:, few] = (np.round(core[:, few] / width + top / 2).clip(0, top) - top / 2) * width
        return core

    def start(self, foreground: Flags, rng: np.random.Generator) -> Patients:
        n = len(foreground)
        core = rng.standard_normal((n, self.n_columns))
        core[:, self._rule_column] += 0.4 * foreground
        traits = rng.standard_normal((n, len(self.trait_scales))) * self.trait_scales
        return Patients(self._rounded(core), np.zeros(n, np.int64), np.zeros(n), foreground, traits)

    def _trend(self, step: int) -> float:
        """What time adds to both the habit and the outcome."""
        drift = 2 * step / max(1, self.planned - 1) - 1
        return {"steady": 0.0, "first visit": 1.5 * (step == 0), "drift": drift}[self.levels["time"]]

    def _need(self, core: Array) -> Array:
        """As clinicians see it: they treat the sick, so the log is confounded."""
        outlook = self.prognosis(core) if self.levels["habit"] == "nonlinear" else core @ self._slopes
        return 0.5 * (self._whim(core) - outlook - core[:, 0])

    def available(self, patients: Patients) -> Flags:
        is_free = (patients.last == 0) | (self.levels["habit"] != "started once")
        return is_free[:, None] | (patients.last[:, None] == np.arange(len(self.labels)))

    def habit(self, patients: Patients, step: int, impressions: Array | None = None) -> Array:
        """(patient, action) probabilities. The impressions are what clinicians take the traits to be."""
        kind, n_actions = self.levels["habit"], len(self.labels)
        if kind == "randomized":
            return np.full((len(patients.core), n_actions), 1 / n_actions)
        need = self._need(patients.core)
        logits = np.outer(self._confounding * need + self._trend(step), self.intensity) + self._preferences
        if impressions is not None:
            logits += 1.5 * impressions[:, 1:] @ self.amounts.T - 5 * impressions[:, :1] * self.intensity
        if kind == "started once":
            logits[:, 0] += np.log((n_actions - 1) * max(1, self.planned / 2))
        chances = 0.94 * softmax(logits, axis=1) + 0.06 / n_actions
        if kind == "nearly deterministic":
            chances[need < -0.8] = 0.995 * np.eye(n_actions)[0] + 0.005 / n_actions
        chances *= self.available(patients)
        return chances / chances.sum(1, keepdims=True)

    def effects(self, patients: Patients) -> Array:
        """(patient, action) on the next health."""
        core, foreground, kind = patients.core, patients.foreground, self.levels["foreground"]

        def responses(group: int, rows: Any) -> Array:
            return (
                np.column_stack([one(core[rows]) for one in self._modifiers[group]])
                + self._mean_effects[group]
            )

        response = responses(0, slice(None))
        if kind == "differs widely":
            response[foreground] = responses(1, foreground)
        elif kind == "one rule":
            response[:, 0] -= 2 * foreground * (core[:, self._rule_column] > 0)
        if self.levels["effect"] == "harmful where rare":
            response += 1 - 8 * (-0.6 - self._need(core)).clip(0, 1)[:, None]
        if self.levels["kinds"] == "cumulative dose":
            response -= 1.5 * patients.dose[:, None] / self.planned
        excess = (self.amounts**2 - self.amounts).sum(1)  # So a middle dose can be best.
        return self._size * ((response + patients.traits[:, 1:]) @ self.amounts.T - 1.5 * excess)

    def _planned_hazard(self, step: int) -> float:
        left, kind = self.planned - 1 - step, self.levels["endings"]
        if step == self.horizon - 1:
            return 1.0
        if kind == "overstays" and left <= 0:
            return 0.97 if left == 0 else 0.5
        return 0.4 * (kind == "several plans" and step + 1 == (self.planned + 1) // 2)

    @property
    def until(self) -> int:
        return self.planned - 1 + _LAST_STRETCH

    def stretch(self, step: int) -> int:
        """With survival as the outcome: the time from this visit to the next, or to the end of follow-up."""
        return _LAST_STRETCH if step == self.planned - 1 else 1

    def censoring(self, patients: Patients, actions: Actions, is_informative: bool) -> Array:
        """Its hazard. The sick and the untreated may be lost sooner."""
        logs = (
            -0.8 * patients.core[:, 0].clip(-2, 2)
            - 0.5 * self.prognosis(patients.core)
            - self.intensity[actions]
        )
        return np.exp(is_informative * logs) / (2 * self.until)

    def advance(self, patients: Patients, actions: Actions, step: int, rng: np.random.Generator) -> Step:
        """It takes the same random numbers whatever the actions are."""
        core, level, kind = patients.core, patients.traits[:, 0], self.levels["outcome"]
        noise, chance = rng.standard_normal((len(core), self.n_columns + 1)), rng.random((3, len(core)))
        prognosis = self.prognosis(core)
        following = self._memory * core + np.sqrt(1 - self._memory**2) * noise[:, 1:]
        following += self._size * (self.amounts @ self._side_effects)[actions]
        # Bounded, so that health cannot feed on itself without end.
        following[:, 0] += (
            0.3 * np.tanh(prognosis) + level + self.effects(patients)[range(len(core)), actions]
        )
        following = self._rounded(following)
        health = following[:, 0]

        dies = leaves = np.zeros(len(core), bool)
        if self.levels["endings"] == "death or discharge":
            rate = -np.log(2 + 2 * self.planned)
            dies, leaves = chance[0] < expit(rate - health) / 2, chance[0] > 1 - expit(rate + health) / 2
        ends = dies | leaves | (chance[1] < self._planned_hazard(step))
        mean = health + 0.6 * prognosis + level - 0.6 * self._trend(step) + 3.0 * leaves - 3.0 * dies
        if kind == "survival":
            rewards = np.minimum(
                -np.log(chance[2]) / (np.exp(-0.7 * mean.clip(-4, 4)) / (2 * self.until)), self.stretch(step)
            )
            ends = ends | (rewards < self.stretch(step))
            mean = rewards
        elif kind == "yes or no":
            rewards = 1.0 * (chance[2] < (mean := expit(mean)))
        elif kind == "rare":
            rewards = -1.0 * (chance[2] < -(mean := -expit(-3.8 - mean)))
        else:
            rewards = (mean := mean + 50 * (kind == "far from zero")) + 0.7 * noise[:, 0]
        counts = ends | (not self._is_final)
        moved = patients._replace(core=following, last=actions, dose=patients.dose + self.intensity[actions])
        return Step(moved, rewards * counts, mean * counts, ends)

    def evidence(self, patients: Patients, actions: Actions, reached: Patients) -> tuple[Array, Array]:
        """What the next health says of the traits: (patient, trait) loadings and residuals, with noise 1."""
        typical, health = patients._replace(traits=0 * patients.traits), patients.core[:, 0]
        expected = self._memory[0] * health + 0.3 * np.tanh(self.prognosis(patients.core))
        expected += self.effects(typical)[range(len(health)), actions]
        rounding = (3.6 / self.n_values[0]) ** 2 / 12 if self.n_values[0] else 0.0
        noise = np.sqrt(1 - self._memory[0] ** 2 + rounding)
        loadings = np.c_[np.ones(len(health)), self._size * self.amounts[actions]]
        return loadings / noise, (reached.core[:, 0] - expected) / noise

    def dropout(self, patients: Patients, actions: Actions) -> Array:
        """The chance that the log loses a patient after this row. No value counts dropout."""
        odds = (
            -np.log(3 * self.planned) - 0.8 * patients.core[:, 0].clip(-2, 2) + 0.5 * self.intensity[actions]
        )
        return expit(odds) * (self.levels["endings"] == "dropout")
