"""Bellman arithmetic as pure functions. Q is (draw, state, action); a forbidden action is −inf."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_OPTIMISM_REMOVED = (3.6, 0.4)
"""Multiples of the measured optimism that the most and the least cautious draw take off."""
_SHARPNESS = 1.5
_SPREAD_DRAWS = 32


class Backup(NamedTuple):
    value: Callable[[Tensor], Tensor]
    """From draws of Q to (draw, state) draws of each state's value."""
    twicing: float
    """The mean over draws of `Design.twicing`."""
    description: str

    def pessimistic(self, deviations: float) -> Backup:
        """The same backup, with every action valued this many posterior standard deviations lower."""

        def value(q: Tensor) -> Tensor:
            spread = (q - q.mean(0)).square_().mean(0).sqrt_().nan_to_num_(0.0)
            return self.value(q - deviations * spread)

        description = f"pessimistic ({deviations:g} sd), {self.description}"
        return Backup(value, self.twicing, description) if deviations else self


def leaning(n_draws: int, like: Tensor) -> Tensor:
    """(draw,) each draw's fixed place from cautious (0) to bold (1), even over any run of draws."""
    return (torch.arange(n_draws, dtype=like.dtype, device=like.device) + 0.5) * (math.sqrt(5) - 1) / 2 % 1


def greedy(q: Tensor) -> Tensor:
    """Each draw's own maximum."""
    return q.amax(2)


def debiased(q: Tensor) -> Tensor:
    """The maximum, less each draw's own guess at how much of it is noise.

    The mean of the maxima exceeds the maximum of the means only where actions nearly tie. How many
    times that excess the true bias is cannot be learned from the data, so the draws span the
    plausible multiples. Where one action clearly leads, this is `greedy`.
    """
    by_action = q.transpose(1, 2)
    mean = by_action.mean(0)
    best, allowed = mean.amax(0), mean.isfinite()
    excess = by_action.amax(1).mean(0) - best
    deviations = (by_action - mean).nan_to_num_(0.0)
    # A draw's deviation is read at the likely best actions, not at its own best: left to choose, a
    # draw that overrates an action at the edge of the data would go on raising that action's targets.
    sample = deviations[:_SPREAD_DRAWS]
    contrasts = sample - sample.sum(1, keepdim=True) / allowed.sum(0)
    spread = contrasts.square().mean(0).where(allowed, math.inf).amin(0).sqrt()
    chances = (_SHARPNESS * (mean - best) / spread.clamp_min(1e-100)).softmax(0)
    cautious, bold = _OPTIMISM_REMOVED
    removed = cautious + (bold - cautious) * leaning(len(q), q)
    return deviations.mul_(chances).sum(1).add_(best).addr_(1 - removed, excess)


BACKUPS = {
    "debiased": Backup(debiased, 1.0, "bias-corrected"),
    "max": Backup(greedy, 0.0, "plain"),
}


def targets(
    rewards: Tensor, discounts: Tensor, next_values: Tensor, q_range: tuple[float, float] | None = None
) -> Tensor:
    """reward + discount × next value, as (draw, row). A terminal row's discount is 0."""
    values = rewards.addcmul(discounts, next_values)
    return values if q_range is None else values.clamp_(*q_range)


def remaining_change(change: Tensor, earlier: Tensor, horizon: float) -> Tensor:
    """Aitken's sum of all changes to come, for draws whose last two changes point the same way; else 0.

    Adding it skips the slow geometric tail of the recursion, and leaves its fixed point as it is.
    """
    overlap, now, before = (
        (a * b).sum(1, keepdim=True) for a, b in ((change, earlier), (change,) * 2, (earlier,) * 2)
    )
    aligned = overlap > 0.995 * (now * before).sqrt()
    rate = (overlap / before).where(aligned, 0).clamp_max(1 - 1 / horizon)
    return change * (rate / (1 - rate))


def attainable(lowest: float, highest: float, steps: float, may_end: bool) -> tuple[float, float]:
    """The range of a sum of rewards over at most `steps` discounted steps, which may be infinite."""

    def extreme(reward: float, pick: Callable[[float, float], float]) -> float:
        repeated = reward * steps if reward else 0.0
        return pick(reward, repeated) if may_end or math.isinf(repeated) else repeated

    return extreme(lowest, min), extreme(highest, max)
