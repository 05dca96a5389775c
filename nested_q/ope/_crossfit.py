"""One cross-fit of a log, which `assess`, `evaluate`, `compare` and `analyze` all read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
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
from . import _behavior, _choosing, _outcomes, _warnings
from ._behavior import Behavior
from ._centring import centred
from ._design import balance, follows_no_state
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


class Chosen(NamedTuple):
    terms: list[Terms]
    by_fold: list[Codes]
    """(group,) each fold's options."""
    by_group: dict[int, int]
    """By all episodes' scores."""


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
        randomized: bool | None = None,
    ) -> None:
        """`tests` is as `subject_folds` gives it, and `policies` are like those that will be valued."""
        check_gamma(gamma)
        self._given, self.tests, self.folds = data, tests.reshape(-1, len(data)), tests.shape[1]
        self.data, horizon = for_stages(data, [*policies, behavior], horizon)
        self.gamma, self.horizon, self.seed = float(gamma), choose_horizon(self.data, horizon, True), seed
        if (
            data.schema.protocol.survival
            and not data.schema.protocol.is_single
            and (gamma < 1 or self.horizon <= steps_of(data).max())
        ):
            raise ValueError(
                "A Survival outcome counts all of follow-up, so leave out gamma, and any horizon that is "
                "shorter than the visits. To look less far ahead, lower until."
            )
        self._regressors, classifiers = Learners.of(learners)
        self.behavior, own_classifiers = None, _behavior.classifiers_of(behavior)
        if behavior is not None and not own_classifiers:
            log, self.behavior = _behavior.logged_propensities(behavior, self.data)
            _warnings.of_wrong_propensities(log, self.behavior)
        _warnings.of_regimes(policies, self.data)
        if randomized is None:
            randomized = bool(self.behavior and follows_no_state(self.data, self.behavior.propensities))
        self.is_randomized, self._sides_of = randomized, dict[int, tuple[Valued, Any]]()
        data, horizon, levels, rewards = centred(self.data, self.gamma, self.horizon if gamma else 1)
        data = _with_later_events(data, horizon)
        kept = self.tests.any(0) & (steps_of(data) < horizon)
        self.held_out, self._levels, self._rewards = self.tests[:, kept], levels[kept], rewards[kept]
        """`held_out` is (fold, row), among `rows`."""
        self.groups = np.unique(data.groups[kept]).tolist()
        """The codes of those that are held out."""
        if not self.groups:
            return
        data = within(take(data, kept), horizon)
        self.rows = replace(data, rewards=self.data.rewards[kept])
        """Those that count, as a policy is asked about them."""
        actions = known_actions(self.data, [one for one in policies if not is_unfitted(one)])
        places = np.array([actions.index(label) for label in data.action_labels])
        data = replace(self._with_history(self.rows), rewards=data.rewards, actions=places[data.actions])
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
        panel, test, rng = self._panel, self.held_out[number], np.random.default_rng([self.seed, number])
        train = ~test & _thinned(panel.data, rng)
        asked, chances = train | test, np.eye(self._usual.shape[1])[panel.data.actions]
        asked[self._sample] = True
        if policy is not None:
            chances[asked] = in_order(
                query(policy, take(recalling(policy, self.rows), asked), "policy"), panel.data.action_labels
            )
        members = _outcomes.regress(
            panel[train], panel[test], (chances[train], chances[test]), self._regressors, rng
        )
        return Terms(chances[test], members, chances[self._sample])

    def shown(self, policy: PolicyLike) -> list[Terms]:
        """For `Valued.shown`."""
        return [self.terms(number, policy) for number in self.numbers[: self.folds]]

    def _joined(self, terms: Sequence[Terms], repeat: int) -> tuple[Array, Fit]:
        """The (row, action) policy and its Q, each row's from the fold that held it out."""
        folds, panel = slice(repeat * self.folds, (repeat + 1) * self.folds), self._panel
        terms, order = terms[folds], np.nonzero(self.held_out[folds])[1].argsort()
        policy = np.concatenate([own.policy for own in terms])[order]
        n_members = min(len(own.members) for own in terms)
        members = np.concatenate([own.members[:n_members] for own in terms], 2)[..., order]
        return policy, Fit.of(panel, *_outcomes.stacked(panel, members))

    def _sides(self, terms: Sequence[Terms], repeat: int, *, is_usual: bool = False) -> dict[int, Side]:
        """By group, from the terms of all folds."""
        (policy, fit), panel, sides = self._joined(terms, repeat), self._panel, {}
        terms = terms[repeat * self.folds : (repeat + 1) * self.folds]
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
        if id(valued) not in self._sides_of:
            repeats = [self._sides(valued.terms, repeat) for repeat in range(len(valued.terms) // self.folds)]
            held_out = {group: Side.mean([one[group] for one in repeats]) for group in self.groups}
            self._sides_of[id(valued)] = (
                valued,
                (held_out, self._sides(valued.shown, 0) if valued.shown else held_out),
            )
        return self._sides_of[id(valued)][1]

    def choose(self, options: Sequence[Valued], pick: Callable[[Array], int], *, by_group: bool) -> Chosen:
        """Each fold takes the option that the other folds' scores pick.

        Args:
            pick: From (option, episode) scores to an option.
        """
        if not self.groups:
            return Chosen([], [], {})
        data, sides = self._panel.data, [self._held_out_and_shown(one)[0] for one in options]
        of_episode = data.groups[data.starts]
        scores = np.zeros((len(options), len(of_episode)))
        for group in self.groups:
            scores[:, of_episode == group] = [own[group].scores for own in sides]

        def picks(episodes: Flags) -> Codes:
            found = np.zeros(len(data.group_labels), np.int64)
            for groups in [[one] for one in self.groups] if by_group else [self.groups]:
                found[groups] = pick(scores[:, episodes & np.isin(of_episode, groups)])
            return found

        terms, by_fold = [], [picks(~test[data.starts]) for test in self.held_out]
        for number, test in enumerate(self.held_out):
            chosen, given = by_fold[number][data.groups], [one.terms[number] for one in options]
            n_members, rows, sampled = (
                min(len(one.members) for one in given),
                range(test.sum()),
                range(len(self._sample)),
            )
            members = np.array([one.members[:n_members] for one in given])[chosen[test], :, :, rows]
            policy = np.array([one.policy for one in given])[chosen[test], rows]
            sample = np.array([one.sample for one in given])[chosen[self._sample], sampled]
            terms.append(Terms(policy, members.transpose(1, 2, 0), sample))
        return Chosen(terms, by_fold, {group: int(picks(of_episode >= 0)[group]) for group in self.groups})

    def effects(self, valued: Valued) -> Callable[[Flags, int], tuple[int, Array] | None]:
        """From some of `rows` and an action, to `_choosing.effect`."""
        return partial(_choosing.effect, self._panel, self._joined(valued.terms, 0)[1], self._usual)

    def balance(self) -> pd.DataFrame:
        return (
            balance(self._panel, self._usual)
            if self.groups
            else pd.DataFrame(columns=["column", "before", "after"])
        )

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


def _with_later_events(data: Transitions, horizon: int) -> Transitions:
    """Where the last visits' rewards were moved to an earlier one, their events follow."""
    if data.events is None or (steps := steps_of(data)).max() < horizon:
        return data
    events = np.zeros_like(data.events)
    np.add.at(events, np.arange(len(data)) - (steps - horizon + 1).clip(0), data.events)
    return replace(data, events=events)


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
