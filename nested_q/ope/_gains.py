"""One group's gain, with its interval and its sensitivity to confounding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from .._utils.arrays import Array, Codes
from ..transitions._episodes import products_before
from ._panel import Panel

_MOST_UNSUPPORTED, _FEWEST_ROWS = 0.2, 5
"""The share of decisions, and the effective rows, beyond which an estimate is the model's guess. Policies
within the support reach 0.14 on "clusters"."""
_LEAST_FREEDOM = 4
"""Where a few subjects have all the weight, the other rows still say how large the noise is."""
_LARGEST_ODDS_RATIO = 100.0


def kish(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights @ weights + 1e-300))


class Side(NamedTuple):
    """One policy in one group, with the folds joined."""

    scores: Array
    """(episode,) times the user's weights. Their mean is the value, and their spread gives its variance."""
    weights: Array
    residuals: Array
    noise: Array
    propensities: Array
    """These four are (row,)."""
    doubt: float = 0.0
    """The prior standard deviation of the error in Q that the weights leave uncorrected."""
    followers: float = math.inf
    """The effective episodes that follow the policy to their end."""
    evidence: float = math.inf
    """The rows of a trial of the policy that would say as much of its decisions."""
    unsupported: float = 0.0
    """The share of its decisions that usual care hardly ever takes."""
    modelled: float = 0.0
    """The share that too few rows are like."""
    unbalanced: float = 0.0
    """1 if the action could still be predicted after weighting by the propensities."""
    instability: float = 0.0
    curves: Array | float = 0.0
    """(episode, cause × time) like the scores, for the risks of a `Survival` outcome."""

    @classmethod
    def as_logged(cls, panel: Panel) -> Side:
        """Usual care, where nobody drops out."""
        weights = panel.sizes * products_before(panel.data, panel.discounts)
        nothing = np.zeros(len(panel.data))
        curves = 0.0 if panel.data.events is None else panel.totals(weights[:, None] * panel.data.events)
        scores = panel.totals(weights * panel.data.rewards)
        return cls(scores, weights, nothing, nothing, nothing + 1, curves=curves)

    @classmethod
    def mean(cls, repeats: Sequence[Side]) -> Side:
        """Repeats average out the folds' own errors, and not their covariance, whose share therefore grows.

        The root was set on small trials with no effect.
        """
        mean = cls._make(np.mean(values, axis=0) for values in zip(*repeats, strict=True))
        return mean._replace(instability=mean.instability * len(repeats) ** 0.5)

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


class Pair(NamedTuple):
    own: Side
    baseline: Side


@dataclass(frozen=True)
class Gain:
    held_out: Pair
    shown: Pair | None
    """For a policy that was learned from all rows, valued on those same rows, and so flattered."""
    agreement: float
    """The share of decisions in which the folds' policies do as that one does."""
    levels: Array
    """(episode,) what the centred rewards leave out of every policy's value."""
    episodes: Codes
    """(row,) counted from 0."""
    subjects: Codes
    sizes: Array
    """Both (episode,). The sizes are the user's weights."""
    is_constant: bool
    """Whether every episode that was followed to its end has the same return."""

    def _once(self, scores: Array, level: float, *sides: Side) -> tuple[float, float]:
        """The mean of the first side's scores, less the second's if there is one, and its interval's half."""
        value, total = scores.sum() / self.sizes.sum(), self.sizes.sum()
        squares, tail = np.bincount(self.subjects, scores - value * self.sizes) ** 2, (1 + level) / 2
        if (n := len(squares)) < 2:
            return value, math.nan
        weights = sides[0].weights - sum(side.weights for side in sides[1:])
        noise = np.max([side.noise for side in sides], axis=0)
        expected = np.bincount(self.subjects[self.episodes], (weights * noise) ** 2).astype(float)
        # The few rows with large weights may all have small residuals, as when an outcome is rare.
        observed = squares.sum() * n / (n - 1) * (1 + max(side.instability for side in sides))
        variance = max(observed, expected.sum()) / total**2
        freedom = min(n - 1, max(_LEAST_FREEDOM, 2 * kish(expected)))
        doubt = math.hypot(*(side.doubt for side in sides))
        return value, math.hypot(stats.t.ppf(tail, freedom) * variance**0.5, stats.norm.ppf(tail) * doubt)

    def _estimate(self, of_pair: Callable[[Side, Side], tuple[float, float]]) -> Estimate:
        value, half = of_pair(*self.held_out)
        # The shown policy is no better than its own rows make it look, and may be as good.
        flattered, own_half = of_pair(*self.shown) if self.shown else (value, half)
        return Estimate(value, min(value - half, flattered - own_half), max(value + half, flattered))

    def difference(self, level: float) -> Estimate:
        return self._estimate(lambda own, other: self._once(own.scores - other.scores, level, own, other))

    def value(self, level: float) -> Estimate:
        return self._estimate(lambda own, _: self._once(own.scores + self.sizes * self.levels, level, own))

    def baseline(self, level: float) -> Estimate:
        return self._estimate(lambda _, own: self._once(own.scores + self.sizes * self.levels, level, own))

    def risks(self, outcome: int | None) -> tuple[Array, Array]:
        """The (policy, cause × time) risks under the two policies, and the (2, 2, cause × time) covariances.

        Args:
            outcome: The place of a risk that is the outcome itself, and so has the verdict's estimate.
        """
        scores, total = np.array([side.curves for side in self.held_out]), self.sizes.sum()
        if outcome is not None:
            scores[..., outcome] = [-side.scores - self.sizes * self.levels for side in self.held_out]
        risks = scores.sum(1) / total
        by_subject = np.zeros((self.subjects.max() + 1, *risks.shape))
        np.add.at(by_subject, self.subjects, (scores - risks[:, None] * self.sizes[:, None]).swapaxes(0, 1))
        n, instability = len(by_subject), max(side.instability for side in self.held_out)
        products = np.einsum("sat,sbt->abt", by_subject, by_subject)
        return risks, products * n / max(1, n - 1) * (1 + instability) / total**2

    def bound(self, odds_ratio: float, sign: int, level: float) -> Estimate:
        """The least gain under confounding, or with sign −1 the greatest."""

        def of_pair(own: Side, other: Side) -> tuple[float, float]:
            shortfalls = own.shortfalls(odds_ratio, sign) + other.shortfalls(odds_ratio, -sign)
            scores = own.scores - other.scores - sign * np.bincount(self.episodes, shortfalls)
            return self._once(scores, level, own, other)

        return self._estimate(of_pair)

    def tipping_odds_ratio(self, level: float) -> float:
        """At which the interval would reach 0, for a gain whose interval does not."""
        sign = 1 if self.difference(level).value > 0 else -1

        def margin(odds_ratio: float) -> float:
            _, lower, upper = self.bound(odds_ratio, sign, level)
            return lower if sign > 0 else -upper

        if margin(_LARGEST_ODDS_RATIO) > 0:
            return math.inf
        return optimize.brentq(margin, 1, _LARGEST_ODDS_RATIO, xtol=1e-3)

    def _worse(self, name: str, pick: Callable[..., float]) -> float:
        """Of the two policies, and of those that are shown."""
        return float(pick(getattr(side, name) for side in (*self.held_out, *(self.shown or ()))))

    @property
    def effective_episodes(self) -> float:
        return self._worse("followers", min)

    @property
    def effective_rows(self) -> float:
        return min(self._worse("evidence", min), len(self.episodes))

    @property
    def modelled(self) -> float:
        return self._worse("modelled", max)

    @property
    def is_unbalanced(self) -> bool:
        return self._worse("unbalanced", max) >= 0.5

    @property
    def episodes_for_support(self) -> float:
        """For twice the fewest effective rows. None will do for actions that usual care does not take."""
        if self._worse("unsupported", max) > _MOST_UNSUPPORTED or not (
            evidence := self._worse("evidence", min)
        ):
            return math.inf
        return 2 * _FEWEST_ROWS * len(self.subjects) / evidence

    @property
    def lack(self) -> str:
        """Why the log cannot support the estimate, if it cannot."""
        if (share := self._worse("unsupported", max)) > _MOST_UNSUPPORTED:
            return f"usual care hardly ever takes the action of {share:.0%} of the decisions"
        if (evidence := self._worse("evidence", min)) < _FEWEST_ROWS:
            return (
                f"its {len(self.subjects)} episodes say as much as {evidence:.1f} rows that follow the policy"
            )
        return ""
