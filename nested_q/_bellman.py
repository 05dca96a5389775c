"""Bellman arithmetic as pure functions. Q is (draw, state, action); `allowed` is (state, action) or None."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_OPTIMISM_REMOVED = (3.6, 0.4)
"""Multiples of the measured optimism that the most and the least cautious draw take off."""
_SHARPNESS = 1.5
_SPREAD_DRAWS = 32


Value = Callable[[Tensor, Tensor | None], Tensor]
"""From draws of Q to new (draw, state) draws of each state's value."""


class Backup(NamedTuple):
    value: Value
    twicing: float
    """The mean over draws of `Design.twicing`."""
    description: str

    def pessimistic(self, deviations: float) -> Backup:
        """The same backup, with every action valued this many posterior standard deviations lower."""

        def value(q: Tensor, allowed: Tensor | None = None) -> Tensor:
            spread = (q - q.mean(0)).square_().mean(0).sqrt_()
            return self.value(q - deviations * spread, allowed)

        description = f"pessimistic ({deviations:g} sd), {self.description}"
        return Backup(value, self.twicing, description) if deviations else self


def leaning(n_draws: int, like: Tensor) -> Tensor:
    """(draw,) each draw's fixed place from cautious (0) to bold (1), even over any run of draws."""
    return (torch.arange(n_draws, dtype=like.dtype, device=like.device) + 0.5) * (math.sqrt(5) - 1) / 2 % 1


def greedy(q: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Each draw's own maximum."""
    by_action = q.transpose(1, 2)
    return (by_action if allowed is None else by_action.where(allowed.T.contiguous(), -math.inf)).amax(1)


def debiased(q: Tensor, allowed: Tensor | None = None) -> Tensor:
    """The maximum, less each draw's own guess at how much of it is noise.

    The mean of the maxima exceeds the maximum of the means only where actions nearly tie. How many
    times that excess the true bias is cannot be learned from the data, so the draws span the
    plausible multiples. Where one action clearly leads, this is `greedy`.
    """
    by_action = q.transpose(1, 2)
    mean = by_action.mean(0)
    counts = torch.ones_like(mean) if allowed is None else allowed.T.contiguous().to(q.dtype)
    eligible = mean + counts.log()
    best = eligible.amax(0)
    excess = greedy(q, allowed).mean(0) - best
    # A draw's deviation is read at the likely best actions, not at its own best: left to choose, a
    # draw that overrates an action at the edge of the data would go on raising that action's targets.
    sample = by_action[:_SPREAD_DRAWS] - mean
    contrasts = sample.sub_((sample * (counts / counts.sum(0))).sum(1, keepdim=True))
    spread = (contrasts.square_().mean(0) - counts.log()).amin(0).sqrt()
    chances = (_SHARPNESS * (eligible - best) / spread.clamp_min(torch.finfo(q.dtype).tiny)).softmax(0)
    cautious, bold = _OPTIMISM_REMOVED
    kept = 1 - cautious - (bold - cautious) * leaning(len(q), q)
    values = torch.addcmul(best - (chances * mean).sum(0), kept[:, None], excess)
    for action, chance in enumerate(chances):
        values.addcmul_(by_action[:, action], chance)
    return values


BACKUPS = {
    "debiased": Backup(debiased, 1.0, "bias-corrected"),
    "max": Backup(greedy, 0.0, "plain"),
}


def targets(
    rewards: Tensor,
    discounts: Tensor,
    next_values: Tensor,
    q_range: tuple[float, float] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """reward + discount × next value, as (draw, row). A terminal row's discount is 0."""
    values = torch.addcmul(rewards, discounts, next_values, out=out)
    return values if q_range is None else values.clamp_(*q_range)


def leap(change: Sequence[Tensor], earlier: Sequence[Tensor], horizon: float) -> Tensor:
    """Aitken's (draw, 1) multiple of the last change that is still to come. Changes come in spans of states.

    It is 0 for a draw whose last two changes point different ways. Adding that much skips the slow geometric
    tail of the recursion, and leaves its fixed point as it is.
    """
    overlap, now, before = (
        torch.stack([(a * b).sum(1, keepdim=True) for a, b in zip(*pair, strict=True)]).sum(0)
        for pair in ((change, earlier), (change, change), (earlier, earlier))
    )
    aligned = overlap > 0.995 * now.sqrt() * before.sqrt()
    rate = (overlap / before).where(aligned, 0).clamp_max(1 - 1 / horizon)
    return rate / (1 - rate)


def attainable(lowest: float, highest: float, steps: float, may_end: bool) -> tuple[float, float]:
    """The range of a sum of rewards over at most `steps` discounted steps, which may be infinite."""

    def extreme(reward: float, pick: Callable[[float, float], float]) -> float:
        repeated = reward * steps if reward else 0.0
        return pick(reward, repeated) if may_end or math.isinf(repeated) else repeated

    return extreme(lowest, min), extreme(highest, max)
