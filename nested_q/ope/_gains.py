"""One group's gain by double reinforcement learning, with its interval and its sensitivity to confounding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from .._utils.arrays import Array, Codes

_MOST_UNSUPPORTED, _FEWEST_EPISODES = 0.2, 5
"""The share of decisions, and the effective episodes, beyond which an estimate is the model's guess. Policies
within the support reach 0.14 on "clusters"."""
_MOST_MODELLED = 0.9
"""It limits how far the other rows are stretched. Set by hand."""
_LARGEST_ODDS_RATIO = 100.0


class Side(NamedTuple):
    """One policy's `Terms` in one group, with the folds joined."""

    starts: Array
    weights: Array
    residuals: Array
    propensities: Array
    unsupported: float
    modelled: float
    doubt: float
    instability: float

    @property
    def scores(self) -> Array:
        """Noise that chose a policy has also misled the model, which saw the same rows. So as far as the
        choices follow noise, the held-out rows correct the modelled decisions too."""
        modelled = min(self.modelled, _MOST_MODELLED)
        stretch = 1 + self.instability * modelled / (1 - modelled)
        return self.starts + stretch * self.weights * self.residuals

    def shortfalls(self, odds_ratio: float, sign: int) -> Array:
        """What each row's score may overstate (or, with sign −1, understate) under confounding.

        In each state, those who did not get the action may be any reweighting of those who did, within the
        odds ratio. The worst one is a conditional value at risk, which any quantile bounds from the safe
        side. The steps' shortfalls are added up along the policy's estimated visits, so to first order.

        References:
            Bruns-Smith and Zhou (2023), Robust fitted-Q-evaluation and iteration under sequentially exogenous
            unobserved confounders. Dorn, Guo and Kallus (2025), Doubly-valid/doubly-sharp sensitivity
            analysis for causal inference with unmeasured confounding, JASA 120(549).
        """
        # A certain action's propensity can round to just above 1, and the quantile takes no negative weight.
        exposed, tail = (self.weights * (1 - self.propensities)).clip(min=0), 1 / (1 + odds_ratio)
        if not exposed.any():
            return exposed
        residuals = sign * self.residuals
        above = residuals - np.quantile(residuals, tail, weights=exposed, method="inverted_cdf")
        # The decisions that rest on the model are taken to be as exposed as the others.
        return (
            exposed * (1 - 1 / odds_ratio) * (above - above.clip(max=0) / tail) / max(1 - self.modelled, 0.01)
        )


def instability(policies: Array, usual: Array) -> float:
    """The share by which the folds' covariance adds to the variance, from (fold, row, action) probabilities.

    A fold judges policies that the other folds chose, and helps to choose theirs. Where the choices follow
    noise, the folds' errors are therefore correlated. The factor is exact, by Stein's lemma, for a choice
    between two tied actions by the sign of a normal mean, and is scaled by how much the policies differ.
    """
    departures = ((policies - usual) / np.sqrt(usual + 0.01)).reshape(len(policies), -1)
    apart = np.mean([((one - other) ** 2).sum() for one, other in combinations(departures, 2)])
    shared = (len(policies) - 2) / (len(policies) - 1)
    differing = apart / (2 * (departures**2).sum(1).mean() + 1e-300)
    return min(1.0, float(differing) / (math.sqrt(1 - shared**2) * math.acos(shared)))


class Estimate(NamedTuple):
    value: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Gain:
    own: Side
    baseline: Side
    usual: Side
    returns: Array | None
    """(row,) discounted rewards, where no episode is cut off before the horizon."""
    episodes: Codes
    """(row,) counted from 0."""
    subjects: Codes
    sizes: Array
    """Both (episode,). The sizes are the user's weights, which the scores and the returns have too."""

    def _estimate(self, scores: Array, level: float, *sides: Side) -> Estimate:
        """Student's t by subject, with no more degrees of freedom than effective episodes."""
        by_episode = np.bincount(self.episodes, scores)
        value, subjects = (
            by_episode.sum() / self.sizes.sum(),
            np.unique(self.subjects, return_inverse=True)[1],
        )
        squares, tail = np.bincount(subjects, by_episode - value * self.sizes) ** 2, (1 + level) / 2
        if (n := len(squares)) < 2:
            return Estimate(value, math.nan, math.nan)
        freedom = min(n - 1, max(1, self.effective_episodes))
        variance = squares.sum() * n / (n - 1) / self.sizes.sum() ** 2
        variance *= 1 + max(side.instability for side in sides)
        doubt = math.hypot(*(side.doubt for side in sides))
        half = math.hypot(stats.t.ppf(tail, freedom) * math.sqrt(variance), stats.norm.ppf(tail) * doubt)
        return Estimate(value, value - half, value + half)

    def difference(self, level: float) -> Estimate:
        return self._estimate(self.own.scores - self.baseline.scores, level, self.own, self.baseline)

    def value(self, level: float) -> Estimate:
        """Usual care's mean return plus the gain over it, in which the model's errors mostly cancel."""
        correction = 0 if self.returns is None else self.returns - self.usual.scores
        return self._estimate(self.own.scores + correction, level, self.own)

    def bound(self, odds_ratio: float, sign: int, level: float) -> Estimate:
        """The least gain under confounding, or with sign −1 the greatest."""
        shortfalls = self.own.shortfalls(odds_ratio, sign) + self.baseline.shortfalls(odds_ratio, -sign)
        scores = self.own.scores - self.baseline.scores - sign * shortfalls
        return self._estimate(scores, level, self.own, self.baseline)

    def tipping_odds_ratio(self, level: float) -> float:
        """At which the interval would reach 0, for a gain whose interval does not."""
        sign = 1 if self.difference(level).value > 0 else -1

        def margin(odds_ratio: float) -> float:
            _, lower, upper = self.bound(odds_ratio, sign, level)
            return lower if sign > 0 else -upper

        if margin(_LARGEST_ODDS_RATIO) > 0:
            return math.inf
        return optimize.brentq(margin, 1, _LARGEST_ODDS_RATIO, xtol=1e-3)

    @property
    def effective_episodes(self) -> float:
        """Kish's, for the side that has fewer."""
        totals = [np.bincount(self.episodes, side.weights) for side in (self.own, self.baseline)]
        return min(float(own.sum() ** 2 / (own @ own + 1e-300)) for own in totals)

    @property
    def unsupported(self) -> float:
        return max(self.own.unsupported, self.baseline.unsupported)

    @property
    def modelled(self) -> float:
        return max(self.own.modelled, self.baseline.modelled)

    @property
    def episodes_for_support(self) -> float:
        """For twice the fewest effective ones. None will do for actions that usual care does not take."""
        if self.unsupported > _MOST_UNSUPPORTED or not self.effective_episodes:
            return math.inf
        return 2 * _FEWEST_EPISODES * len(self.subjects) / self.effective_episodes

    @property
    def lack(self) -> str:
        """Why the log cannot support the estimate, if it cannot."""
        if self.unsupported > _MOST_UNSUPPORTED:
            return f"usual care hardly ever takes the action of {self.unsupported:.0%} of the decisions"
        if self.effective_episodes < _FEWEST_EPISODES:
            return f"the {len(self.subjects)} episodes count as {self.effective_episodes:.1f}"
        return ""
