"""Finding what the past adds to the state, by forward selection.

A linear regression screens every candidate against every outcome. What stands out may be a curve in the
present state, so it is tried again beside the cuts and products of that outcome, on held-out subjects.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np
from scipy.stats import norm

from .._utils.arrays import Array, commonest
from ..transitions import Transitions
from ..transitions._stages import unstaged
from ..transitions._transitions import take
from .candidates import Candidates
from .memory import Memory, Summary, Trait
from .screen import Curve, Screen

_MOST_ROWS = 12_000
"""They show the least correlation that counts."""
_FEWEST_SUBJECTS = 15
"""With a second row that a fit can use."""
_FALSE_ALARMS = 0.02
"""For the traits, and again for the summaries."""
_MOST_FINDS, _MOST_CURVES, _MOST_MISSES = 12, 16, 3
"""They bound the time, and the columns that a fit must take. The misses are those of one outcome."""
_LEVEL, _RESPONSE, _SUMMARIES = range(3)
"""The places of an outcome's tests."""

_FOUND: WeakKeyDictionary[Transitions, Memory | None] = WeakKeyDictionary()
"""The candidates of a comparison all ask about the same rows."""


def find_memory(data: Transitions) -> Memory | None:
    """None where the past adds nothing, or the user has decided with `lags`."""
    if data not in _FOUND:
        _FOUND[data] = _Search(sample).run() if (sample := _sample(data)) else None
    return _FOUND[data]


def _sample(data: Transitions) -> Transitions | None:
    data, later = unstaged(data), np.flatnonzero(~data.starts)
    # Rows from arrays need not follow one another.
    if not data.schema.protocol.open_to_history or (data.next_states[later - 1] != data.states[later]).any():
        return None
    luck = np.random.default_rng(0).random(data.subjects.max() + 1)[data.subjects]
    data = take(data, luck <= np.quantile(luck, min(1, _MOST_ROWS / len(data))))
    return data if len(np.unique(data.subjects[~data.starts & data.usable])) >= _FEWEST_SUBJECTS else None


def _screens(offer: Candidates, terms: Array) -> list[Screen]:
    """Of the reward, the next states and the ending."""
    data, states = offer.data, offer.predictors[:, offer.inputs]
    slopes = (states[:, :, None] * offer.doses[:, None]).reshape(len(data), -1)
    known = np.c_[np.ones(len(data)), offer.predictors, commonest(data.visits), data.visits]
    is_paid = data.usable if np.ptp(data.rewards[~data.terminals]) else data.terminals
    screens = []
    for rows, outcomes, values, design in (
        (is_paid, np.array([len(offer.coding.mean)]), data.rewards[:, None], np.c_[known, data.terminals]),
        (data.usable & ~data.terminals, offer.inputs, offer.outcomes[:, offer.inputs], known),
        (data.usable, np.array([-1]), 1.0 * data.terminals[:, None], known),
    ):
        own = np.c_[design, slopes] if rows.sum() > 10 * (design.shape[1] + slopes.shape[1]) else design
        if rows.sum() > 2 * own.shape[1] and (varies := np.ptp(values[rows], axis=0) > 0).any():
            kept = values[rows][:, varies].astype(float)
            screens.append(
                Screen(
                    np.flatnonzero(rows),
                    outcomes[varies],
                    kept,
                    own[rows],
                    terms[rows],
                    offer.subjects,
                    offer.folds,
                    np.c_[states, offer.predictors[:, -1]],
                )
            )
    return screens


def _bars(screen: Screen, n_screens: int) -> Array:
    """(outcome, test) Bonferroni's z-scores. Columns that go more with the reward get more of the chance."""
    shares, n_terms = 1 / np.arange(1, len(screen.outcomes) + 1) ** 1.5, screen.terms.shape[1]
    tests = np.r_[[2] * _SUMMARIES, [2 * n_terms] * n_terms]
    bars = norm.isf(_FALSE_ALARMS / n_screens * np.outer(shares / shares.sum(), 1 / tests))
    bars[screen.outcomes < 0, :_SUMMARIES] = np.inf  # An episode ends only once, so that has no trait.
    return bars


class _Search:
    def __init__(self, data: Transitions) -> None:
        self._offer = Candidates(data)
        self._candidates = self._offer.of_summaries()
        self._screens = _screens(self._offer, np.column_stack([one.term for one in self._candidates]))
        self._traits: dict[int, Trait] = {}
        self._summaries: dict[tuple[int, str | int], Summary] = {}

    def _scores(self, screen: Screen) -> Array:
        return screen.scores(self._offer.of_traits(screen.left, screen.rows))

    def _curve(self, screen: Screen, place: int) -> Curve:
        predictors = self._offer.predictors[screen.rows]
        may_cut, lines = self._offer.coding.may_cut(predictors), range(predictors.shape[1] - 2)
        return Curve.search(predictors, screen.values[:, place], may_cut, lines)

    def _helps(self, screen: Screen, place: int, test: int, bar: float) -> bool:
        if test < _SUMMARIES:
            term = self._offer.of_traits(screen.left[:, [place]], screen.rows)[:, 0, test]
        else:
            term = screen.terms[:, test - _SUMMARIES]
        return screen.helps(place, term, bar)

    def _keep(self, screen: Screen, place: int, test: int) -> None:
        offer, outcome = self._offer, int(screen.outcomes[place])
        if test < _SUMMARIES:
            trait = offer.trait(outcome, screen.rows, screen.curves[place], responds=test == _RESPONSE)
            self._traits[outcome], means = trait, trait(offer.visits, offer.coding)[0].means[:, trait.shown]
            design = np.c_[means, means * trait.loadings[offer.data.actions][:, trait.shown]]
        else:
            summaries, term = self._candidates[test - _SUMMARIES]
            self._summaries |= {(one.signal, one.kind): one for one in summaries}
            design = np.column_stack([*map(offer.values, summaries), term])
        for one in self._screens:
            one.add(design)

    def run(self) -> Memory | None:
        screens, finds = self._screens, 0
        bars, scores = [_bars(one, len(screens)) for one in screens], [*map(self._scores, screens)]
        misses = [np.zeros(len(one.outcomes)) for one in screens]
        while screens and finds < _MOST_FINDS and sum(len(one.curves) for one in screens) <= _MOST_CURVES:
            leads = [own - bar for own, bar in zip(scores, bars, strict=True)]
            number = int(np.argmax([own.max() for own in leads]))
            if leads[number].max() <= 0:
                break
            screen, own = screens[number], bars[number]
            place, test = divmod(int(leads[number].argmax()), own.shape[1])
            if place not in screen.curves:
                screen.bend(place, self._curve(screen, place))
                scores[number] = self._scores(screen)
            elif self._helps(screen, place, test, own[place, test]):
                self._keep(screen, place, test)
                own[place, [test, _LEVEL if test == _RESPONSE else test]] = np.inf
                scores, finds = [*map(self._scores, screens)], finds + 1
            else:
                misses[number][place] += 1
                own[place, test if misses[number][place] < _MOST_MISSES else slice(None)] = np.inf
        return self._offer.memory((*self._traits.values(),), (*self._summaries.values(),)) if finds else None
