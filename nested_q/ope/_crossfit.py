"""One cross-fit of a log, which `assess`, `evaluate`, `compare` and `analyze` all read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._patients.search import find_memory
from .._utils.arrays import Array, Codes, Flags
from .._utils.learners import Learners
from ..approximators._checks import check_gamma, require_number
from ..model._bedside import logged_visits
from ..transitions import Transitions
from ..transitions._episodes import products_before, sampled_rows, steps_of
from ..transitions._stages import without_stages
from ..transitions._transitions import splitter, take
from . import _behavior, _outcomes, _warnings
from ._behavior import Behavior
from ._centring import centred
from ._errors_in_q import Fit
from ._gains import Gain, Pair, Side, instability
from ._log import choose_horizon, within
from ._markov import check_markov
from ._panel import Panel
from ._policies import PolicyLike, for_stages, in_order, is_unfitted, known_actions, query, recalling
from ._weights import Choices, weigh

_MOST_ROWS = 20_000
"""That a fold's Q is fitted to. It only has to be near, since the weights correct it with all rows."""
_SUBJECTS_IN_ALL, _MOST_REPEATS = 600, 4
"""A split is repeated until so many subjects have been held out. With more, it seldom decides a verdict."""


def subject_folds(data: Transitions, n_folds: int, repeats: int | None, seed: int) -> Flags:
    """(repeat, fold, row) flags of the held-out rows. A group with fewer subjects than folds is in none."""
    require_number("folds", n_folds, "a whole number of at least 2", 2, kind=Integral)
    if repeats is None:
        repeats = int(np.clip(_SUBJECTS_IN_ALL // len(np.unique(data.subjects)), 1, _MOST_REPEATS))
    require_number("repeats", repeats, "a whole number from 1", 1, kind=Integral)
    pairs = np.unique(np.c_[data.groups, data.subjects], axis=0)
    is_large = np.bincount(pairs[:, 0])[data.groups] >= n_folds
    tests = np.zeros((repeats, n_folds, len(data)), bool)
    for repeat in range(repeats * is_large.any()):
        tests[repeat][:, is_large] = splitter(take(data, is_large)).folds(n_folds, seed + 1_000_003 * repeat)
    return tests


class Terms(NamedTuple):
    """What one fold knows of one policy."""

    policy: Array
    """(test row, action) probabilities."""
    members: Array
    """As `_outcomes.regress` gives them."""
    sample: Array
    """The probabilities in a sample of rows, which is the same in all folds."""


class Valued(NamedTuple):
    """A policy, or a way to learn one."""

    terms: Sequence[Terms]
    """Of every fold, in one or more repeats."""
    shown: Sequence[Terms] = ()
    """Of the first repeat's folds, for the policy that was learned from all rows."""


class CrossFit:
    """Its folds can be worked apart, and with policies that are chosen in any way."""

    def __init__(
        self,
        data: Transitions,
        tests: Flags,
        policies: Sequence[Any],
        gamma: float,
        horizon: int | None,
        seed: int,
        behavior: Any = None,
        learners: Any = None,
    ) -> None:
        """`tests` is as `subject_folds` gives it, and `policies` are like those that will be valued."""
        check_gamma(gamma)
        self._given, self.tests, self.folds = data, tests.reshape(-1, len(data)), tests.shape[1]
        self.data, horizon = for_stages(data, [*policies, behavior], horizon)
        self.gamma, self.horizon, self.seed = float(gamma), choose_horizon(self.data, horizon, True), seed
        self._regressors, classifiers = Learners.of(learners)
        self.behavior, own_classifiers = None, _behavior.classifiers_of(behavior)
        if behavior is not None and not own_classifiers:
            log, self.behavior = _behavior.logged_propensities(behavior, self.data)
            _warnings.of_wrong_propensities(log, self.behavior)
        data, horizon, levels, rewards = centred(self.data, self.gamma, self.horizon if gamma else 1)
        kept = self.tests.any(0) & (steps_of(data) < horizon)
        self._tests, self._levels, self._rewards = self.tests[:, kept], levels[kept], rewards[kept]
        self.groups = np.unique(data.groups[kept]).tolist()
        """The codes of those that are held out."""
        if not self.groups:
            return
        data = within(take(data, kept), horizon)
        self._asked = replace(data, rewards=self.data.rewards[kept])
        actions = known_actions(self.data, [one for one in policies if not is_unfitted(one)])
        places = np.array([actions.index(label) for label in data.action_labels])
        data = replace(self._with_history(self._asked), rewards=data.rewards, actions=places[data.actions])
        data = replace(data, schema=replace(data.schema, actions=actions))
        rng, self._sample = np.random.default_rng(seed), sampled_rows(data)
        self._panel = panel = Panel.of(data, self.gamma).with_dropout(classifiers, rng)
        known = _settled(self.behavior, kept, places, panel) if self.behavior else None
        if known is None:
            known = np.mean([panel.propensities(own_classifiers or classifiers, rng) for _ in tests], axis=0)
        self._usual: Array = known
        self._propensities = self.behavior.propensities[kept] if self.behavior else panel.taken(self._usual)

    def _with_history(self, data: Transitions) -> Transitions:
        """For the nuisances and the Markov check. A learned policy finds its own in each fold."""
        memory = find_memory(self._given)
        return memory.added_to(data, logged_visits(data, without_stages(data.schema))) if memory else data

    def training_part(self, number: int) -> Transitions:
        return take(self._given, ~self.tests[number])

    def held_out_subjects(self, number: int) -> Codes:
        return np.unique(self._given.subjects[self.tests[number]])

    @cached_property
    def markov(self) -> pd.DataFrame:
        return check_markov(self._with_history(self.data), seed=self.seed)

    @property
    def numbers(self) -> range:
        """Of the folds, through all repeats."""
        return range(len(self.tests) if self.groups else 0)

    def terms(self, number: int, policy: PolicyLike | None) -> Terms:
        """None is usual care."""
        panel, test, rng = self._panel, self._tests[number], np.random.default_rng([self.seed, number])
        train = ~test & _thinned(panel.data, rng)
        asked, chances = train | test, np.eye(self._usual.shape[1])[panel.data.actions]
        asked[self._sample] = True
        if policy is not None:
            chances[asked] = in_order(
                query(policy, take(recalling(policy, self._asked), asked), "policy"), panel.data.action_labels
            )
        members = _outcomes.regress(
            panel[train], panel[test], (chances[train], chances[test]), self._regressors, rng
        )
        return Terms(chances[test], members, chances[self._sample])

    def shown(self, policy: PolicyLike) -> list[Terms]:
        """For `Valued.shown`."""
        return [self.terms(number, policy) for number in self.numbers[: self.folds]]

    def _sides(self, terms: Sequence[Terms], repeat: int, *, is_usual: bool = False) -> dict[int, Side]:
        """By group, from the terms of all folds."""
        folds, panel = slice(repeat * self.folds, (repeat + 1) * self.folds), self._panel
        terms, order = terms[folds], np.nonzero(self._tests[folds])[1].argsort()
        policy = np.concatenate([own.policy for own in terms])[order]
        n_members = min(len(own.members) for own in terms)
        members = np.concatenate([own.members[:n_members] for own in terms], 2)[..., order]
        fit, sides = Fit.of(panel, *_outcomes.stacked(panel, members)), {}
        usual = (policy, np.ones(len(policy))) if is_usual else (self._usual, self._propensities)
        samples, usual_sample = np.array([own.sample for own in terms]), self._usual[self._sample]
        for group in self.groups:
            own = panel[rows := panel.data.groups == group]
            choices = Choices(policy[rows], usual[0][rows], usual[1][rows], bool(self.behavior) or is_usual)
            side, sampled = weigh(own, choices, fit.in_group(own, rows)), rows[self._sample]
            sides[group] = side._replace(instability=instability(samples[:, sampled], usual_sample[sampled]))
        return sides

    @cached_property
    def _usual_care(self) -> dict[int, Side]:
        """Only dropout calls for a model of it."""
        if (panel := self._panel).completions.all():
            return {group: Side.as_logged(panel[panel.data.groups == group]) for group in self.groups}
        return self._sides([self.terms(number, None) for number in range(self.folds)], 0, is_usual=True)

    def _agreement(self, terms: Sequence[Terms], shown: Terms, group: int) -> float:
        """Among the decisions that leave a choice."""
        rows = (self._panel.data.groups == group) & (self._panel.available.sum(1) > 1)
        shared = [np.minimum(own.sample, shown.sample)[rows[self._sample]].sum(1) for own in terms]
        return float(np.mean(shared)) if np.size(shared) else 1.0

    def _held_out_and_shown(self, valued: Valued | None) -> tuple[dict[int, Side], dict[int, Side]]:
        if valued is None:
            return self._usual_care, self._usual_care
        repeats = [self._sides(valued.terms, repeat) for repeat in range(len(valued.terms) // self.folds)]
        held_out = {group: Side.mean([one[group] for one in repeats]) for group in self.groups}
        return held_out, self._sides(valued.shown, 0) if valued.shown else held_out

    def gains(self, own: Valued, against: Valued | None = None) -> dict[int, Gain]:
        """By group. Without `against`, the baseline is usual care."""
        if not self.groups:
            return {}

        sides, gains = [self._held_out_and_shown(one) for one in (own, against)], {}
        for group in self.groups:
            panel = self._panel[rows := self._panel.data.groups == group]
            starts, discounts = panel.data.starts, products_before(panel.data, panel.discounts)
            returns = panel.totals(discounts * self._rewards[rows])
            kept = panel.totals(discounts * panel.data.rewards)
            is_whole = panel.data.terminals[~panel.has_next]
            held_out, shown = (Pair(one[group], other[group]) for one, other in zip(*sides, strict=True))
            gains[group] = Gain(
                held_out=held_out,
                shown=shown if own.shown or (against and against.shown) else None,
                agreement=self._agreement(own.terms, own.shown[0], group) if own.shown else math.nan,
                levels=returns - kept if is_whole.all() else self._levels[rows][starts],
                episodes=panel.episodes,
                subjects=np.unique(panel.data.subjects[starts], return_inverse=True)[1],
                sizes=panel.sizes[starts],
                is_constant=is_whole.sum() > 1 and np.ptp(returns[is_whole]) <= 1e-12 * np.abs(returns).max(),
            )
        return gains


def _settled(behavior: Behavior, rows: Flags, places: Codes, panel: Panel) -> Array | None:
    """(row, action) probabilities, if the given ones settle them, as for two actions or even chances."""
    table, given = np.zeros_like(panel.available, float), behavior.propensities[rows]
    if behavior.probabilities is not None:
        table[:, places] = behavior.probabilities[rows]
        return table
    is_taken, choices = panel.data.actions[:, None] == np.arange(table.shape[1]), panel.available.copy()
    for step in panel.by_step:
        choices[step] &= is_taken[step].any(0)
    counts = choices.sum(1)
    if not ((counts <= 2) | np.isclose(given * counts, 1, atol=0.02)).all():
        return None
    return np.where(is_taken, given[:, None], choices * ((1 - given) / (counts - 1).clip(1))[:, None])


def _thinned(data: Transitions, rng: np.random.Generator) -> Flags:
    """Whole episodes, of about `_MOST_ROWS` rows in all. A small group keeps its own."""
    luck = rng.random(data.starts.sum())[data.starts.cumsum() - 1] * np.bincount(data.groups)[data.groups]
    return luck <= np.quantile(luck, min(1, _MOST_ROWS / len(data)))
