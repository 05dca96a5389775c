"""The guard against values that feed on themselves."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..approximators._blocks import row_keys
from .bellman import SPREAD_DRAWS, spread
from .problem import Problem

_FAR_OUT = 3.0
"""Interquartile ranges beyond a quartile: Tukey's outer fence."""
_TRIMMED, _TRIMMED_SHARE = 10, 0.02
"""The most targets that are set aside. Set by hand, on heavy-tailed rewards."""
_SURE = 3.0
"""Posterior standard deviations by which a value must pass the range before any of that is believed."""


def cautions(effect: float) -> list[str]:
    """For an effect on the values, in posterior standard deviations."""
    if not effect > 1:
        return []
    return [
        "The fit gave some next states a value beyond every Bellman target, and those were held within that "
        f"range. This moved Q by roughly {effect:.2g} posterior standard deviations, which the intervals do "
        "not show. Look for outlying rewards, or try a more flexible approximator."
    ]


def _has_high_outliers(problem: Problem) -> bool:
    """Whether some reward that can recur lies far above its group's others."""
    if problem.next_states.moves:
        return False  # A model's rewards are expectations, and the high ones are no accident.
    rewards, discounts = (values.mean(0).cpu().numpy() for values in (problem.rewards, problem.discounts))
    for rows in map(problem.design.group_rows, range(problem.design.n_groups)):
        if len(own := rewards[rows][discounts[rows] > 0]):
            low, high = np.quantile(own, [0.25, 0.75])
            # Where most rewards are equal, the others are events and not outliers.
            if high > low and own.max() > high + _FAR_OUT * (high - low):
                return True
    return False


def _agreed(excess: Tensor) -> Tensor:
    """How much of a (draw, state) excess the draws agree on, at the state where that is most.

    It rises smoothly from nothing, and holds every draw once the excess is about five deviations.
    """
    deviation = spread(excess)
    agreed = (4 * (excess.mean(0) - _SURE * deviation)).minimum(excess.amax(0) + 2 * deviation)
    return (agreed * (deviation > 0)).max()


class RangeGuard:
    """Keeps each draw's next values within the range of its own Bellman targets.

    A value beyond every target is extrapolation, which the next fit takes for data. Two cases need more:

    - An outlying reward would raise the range itself, and a policy that stays near its row would earn it
      for ever. So where there are any, the few highest targets count only as far as the draws agree.
    - States can drift out of the logged ones, and their values are then rightly out of range. So the range
      widens as far as the draws agree at states that no row starts from. If that outgrows what the rewards
      could add up to, the recursion is diverging, and the range does not widen again.

    What the draws have once agreed on stays granted, or it would be given and taken back in a cycle.
    """

    def __init__(self, problem: Problem, spans: list[slice]) -> None:
        design, rewards, inputs = problem.design, problem.rewards, problem.next_states.inputs
        self._trimmed = min(_TRIMMED, int(_TRIMMED_SHARE * len(design.inputs))) * _has_high_outliers(problem)
        self._best_ending = rewards.where(problem.discounts == 0, -math.inf).max()
        is_new = ~torch.isin(row_keys(inputs), row_keys(design.inputs, inputs.dtype))
        self._new_states = [is_new[states].nonzero()[:, 0] for states in spans]
        self._most_widening = problem.horizon * (rewards.max() - rewards.min())
        self._below = self._above = self._above_trimmed = rewards.new_zeros(())

    def observe(self, targets: Tensor) -> None:
        """Set the limits from (draw, row) targets, and from what the draws have agreed on."""
        self._lowest, highest = targets.amin(1, keepdim=True), targets.amax(1, keepdim=True)
        self._highest = highest
        if self._trimmed:
            ordinary = targets.topk(self._trimmed + 1).values[:, -1:]
            self._highest = ordinary.maximum(self._best_ending).minimum(highest)
        self._most_widening = self._most_widening * (self._below.maximum(self._above) <= self._most_widening)
        self._floor = self._lowest - self._below.minimum(self._most_widening)
        self._ceiling = torch.maximum(
            self._highest + self._above.minimum(self._most_widening),
            (self._highest + self._above_trimmed).minimum(highest),
        )

    def clamp(self, values: Tensor, span: int) -> Tensor:
        """In place."""
        sample, lowest, highest = (
            by_draw[:SPREAD_DRAWS] for by_draw in (values, self._lowest, self._highest)
        )
        if len(states := self._new_states[span]):
            new = sample[:, states]
            self._below = self._below.maximum(_agreed(lowest - new))
            self._above = self._above.maximum(_agreed(new - highest))
        if self._trimmed:
            self._above_trimmed = self._above_trimmed.maximum(_agreed(sample - highest))
        return values.clamp_min_(self._floor).clamp_max_(self._ceiling)
