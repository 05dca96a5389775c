"""One group under the background's rule: what it loses, and how its action contrasts differ."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from .._fqi.bellman import debiased
from .._fqi.qfunction import chunks
from .._fqi.setup import effective_horizon
from .._fqi.stopping import default_max_iter
from .._fqi.visits import Logged, places_of, visits
from .._tables.columns import plain
from .._tables.labels import label_array
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError
from ..model._fitted import Fitted, States
from ..posterior import Draws, Posterior
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, weights_of

_BAND_ROWS = 256
"""At random, since even steps could meet one stage of the episodes only. More add little to a band."""
_STAGES_APART = 1e3
"""Far more than any two places of one stage, so that no state is matched to another stage's."""
_ROUNDING = 1e-10
"""A difference within this share of Q is rounding error, whose sign must decide nothing."""


class _Choices(NamedTuple):
    """At some states."""

    action: Codes
    """The background's best, among those that both groups may take."""
    is_overruled: Flags
    """Whether the background has a better one, which this group may not take."""
    disagrees: Flags
    shortfall: Array
    """(state, draw) what that action gives up in this group."""
    means: Array
    """(state, 2, action) Q of this group and of the background."""


class Loss(NamedTuple):
    draws: Array
    disagreement: float
    is_overruled: bool
    lacks_an_action: bool
    """Whether the rule takes an action that none of the rows did."""
    cut_at: int | None
    """The steps that were counted, if some episodes do not end."""


def _without_rounding(differences: Array, q: Array) -> Array:
    return np.where(np.abs(differences) > _ROUNDING * np.abs(q).max(), differences, 0.0)


@dataclass(frozen=True)
class OneRule:
    fit: Fitted
    group: int
    data: Transitions
    """The group's episodes, in the model's codes."""

    def _posteriors(self, values: Array, labels: pd.Index) -> tuple[Posterior, Posterior]:
        states = States(values, np.full(len(values), self.group), labels)
        return self.fit.posterior(*states), self.fit.posterior(*self.fit.in_background(states))

    def _common(self, own: Posterior, background: Posterior) -> Flags:
        """Where the groups' supports do not meet, the group cannot follow, and keeps to its own."""
        both = own.allowed & background.allowed
        if self.fit.q.least_propensity is None:
            return both
        return np.where(both.any(1, keepdims=True), both, own.allowed)

    def _choices(self, states: Array, labels: pd.Index) -> _Choices:
        own, background = self._posteriors(states, labels)
        both = self._common(own, background)
        if len(stuck := np.flatnonzero(~both.any(1))):
            raise DataError(
                f"No one rule can serve group {self.fit.schema.groups[self.group]!r} and the background: at "
                f"or after row {plain(labels[stuck[0]])!r}, each action is forbidden for one of them or has "
                "no data behind it. Leave this group out, or allow an action for both."
            )
        means = np.stack([own.mean, background.mean], axis=1)
        best, unrestricted, action = (
            np.where(allowed, means[:, whose], -np.inf).argmax(1)
            for whose, allowed in ((0, own.allowed), (1, background.allowed), (1, both))
        )
        # Whatever the fit's backup: the plain maximum finds a loss in every draw, even where there is none.
        values = debiased(*(torch.as_tensor(part, device="cpu") for part in (own.draws, own.allowed)))
        shortfall = values.cpu().numpy() - own.draws[:, np.arange(len(states)), action]
        return _Choices(
            action, action != unrestricted, action != best, _without_rounding(shortfall, means).T, means
        )

    def loss(self, rng: np.random.Generator) -> Loss:
        """The shortfalls, summed over the states that the rule leads to.

        References:
            The performance-difference lemma: Kakade and Langford (2002), Approximately optimal approximate
            reinforcement learning, ICML. The weights: Rubin (1981), The Bayesian bootstrap, Annals of
            Statistics 9(1).
        """
        data, gamma = self.data, float(self.fit.settings["gamma"])
        continues = data.usable & ~data.terminals
        states, labels = np.r_[data.states, data.next_states[continues]], data.index
        distinct, first, position = np.unique(states, axis=0, return_index=True, return_inverse=True)
        labels = labels[np.r_[np.arange(len(data)), np.flatnonzero(continues)][first]]
        parts = [self._choices(distinct[chunk], labels[chunk]) for chunk in chunks(len(distinct))]
        choices = _Choices(*map(np.concatenate, zip(*parts, strict=True)))
        of_row, following = np.split(position.ravel(), [len(data)])
        reached, places = np.r_[of_row[data.starts], following], places_of(choices.means)
        if data.schema.has_stages:
            places = np.c_[places, _STAGES_APART * distinct[:, -1]]

        subjects = np.unique(data.subjects, return_inverse=True)[1]
        weights = rng.exponential(size=(subjects.max() + 1, self.fit.q.n_draws))[subjects]
        weights *= weights_of(data)[:, None]
        rows = data.usable
        discounts = discounts_of(data, gamma)[continues]
        logged = Logged(places[of_row[rows]], data.actions[rows], continues[rows], weights[rows])
        start = weights[data.starts] / weights[data.starts].sum(0)
        follow = partial(visits, start, places[reached], choices.action[reached], logged, discounts)
        horizon = effective_horizon(data, gamma)
        counts, has_ended = follow(steps := default_max_iter(horizon))
        if gamma == 1 and not has_ended:
            # A few rows can match each other in a circle, where the sum would grow without end.
            counts, _ = follow(steps := math.ceil(horizon))
        is_visited = counts.any(1)
        return Loss(
            draws=(counts * choices.shortfall[reached]).sum(0).clip(min=0),
            disagreement=float(choices.disagrees[of_row].mean()),
            is_overruled=bool(choices.is_overruled[reached][is_visited].any()),
            lacks_an_action=bool(gamma and continues.any())
            and not np.isin(choices.action[reached][is_visited], logged.actions).all(),
            cut_at=None if has_ended else steps,
        )

    def contrasts(self, rng: np.random.Generator) -> Draws:
        """Against the most often logged action: the best known, and chosen with no regard to the rewards."""
        rows = np.sort(rng.permutation(len(self.data))[:_BAND_ROWS])
        own, background = self._posteriors(self.data.states[rows], self.data.index[rows])
        both = self._common(own, background)
        baseline = np.where(both, np.bincount(self.data.actions, minlength=both.shape[1]), -1).argmax(1)
        state, action = np.nonzero(both & (np.arange(both.shape[1]) != baseline[:, None]))
        difference, actions = own.draws - background.draws, label_array(self.fit.schema.actions)
        index = pd.MultiIndex.from_arrays(
            [own.index.to_flat_index()[state], actions[action], actions[baseline[state]]],
            names=["row", "action", "baseline"],
        )
        draws = difference[:, state, action] - difference[:, state, baseline[state]]
        return Draws(_without_rounding(draws, own.mean), index, own.method)
