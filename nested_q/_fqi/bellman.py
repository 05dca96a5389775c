"""Bellman arithmetic as pure functions. Q is (draw, state, action); `allowed` is (state, action) or None."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..approximators._blocks import taken

_OPTIMISM_REMOVED = (3.8, -0.1)
"""Multiples of the measured optimism that the draws at quantiles 0 and 1 take off. Some add it, since
shrinkage also hides true leads.

Set for coverage on the `lead` problems of benchmarks.calibration, as is `_SHARPNESS`.
"""
_SHARPNESS = 1.5
"""The inverse temperature of the softmax over actions, per standard deviation of their contrasts."""
_TIE = 0.1
"""A lead, in posterior standard deviations. Set by hand."""
SPREAD_DRAWS = 32
"""Enough to know a standard deviation within an eighth."""


def _check_rank(rank: int, **tensors: Tensor | None) -> None:
    """A missing axis would broadcast without a word."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.ndim != rank:
            raise ValueError(f"{name} must have {rank} axes, not the shape {tuple(tensor.shape)}.")


def draw_quantiles(n_draws: int, like: Tensor) -> Tensor:
    """(draw,) a fixed quantile for each draw. The golden-ratio sequence is even over any run of draws."""
    return (torch.arange(n_draws, dtype=like.dtype, device=like.device) + 0.5) * (math.sqrt(5) - 1) / 2 % 1


def spread(draws: Tensor) -> Tensor:
    """A rough standard deviation along the first axis."""
    sample = draws[:SPREAD_DRAWS]
    return (sample - sample.mean(0)).square_().mean(0).sqrt_()


def greedy(q: Tensor, allowed: Tensor | None = None) -> Tensor:
    """(draw, state) each draw's own maximum."""
    _check_rank(3, q=q)
    _check_rank(2, allowed=allowed)
    by_action = q.transpose(1, 2)
    return (by_action if allowed is None else by_action.where(allowed.T.contiguous(), -math.inf)).amax(1)


def debiased(q: Tensor, allowed: Tensor | None = None) -> Tensor:
    """(draw, state) the maximum, less each draw's own guess at its maximization bias.

    The mean of the maxima exceeds the maximum of the means only where actions nearly tie. How many
    times that excess the true bias is cannot be learned from the data, so the draws span the
    plausible multiples. Where one action clearly leads, this is `greedy`.

    References:
        The bias: Smith and Winkler (2006), The optimizer's curse, Management Science 52(3).
        That no estimator removes it: Hirano and Porter (2012), Impossibility results for
        nondifferentiable functionals, Econometrica 80(4). The correction is this package's own.
    """
    mean_of_maxima = greedy(q, allowed).mean(0)
    by_action = q.transpose(1, 2)
    mean = by_action.mean(0)
    counts = torch.ones_like(mean) if allowed is None else allowed.T.contiguous().to(q.dtype)
    eligible = mean + counts.log()
    best = eligible.amax(0)
    # A draw's deviation is read at the likely best actions, not at its own best: left to choose, a
    # draw that overrates an action at the edge of the data would go on raising that action's targets.
    sample = by_action[:SPREAD_DRAWS] - mean
    contrasts = sample.sub_((sample * (counts / counts.sum(0))).sum(1, keepdim=True))
    deviation = (contrasts.square_().mean(0) - counts.log()).amin(0).sqrt()
    weights = (_SHARPNESS * (eligible - best) / deviation.clamp_min(torch.finfo(q.dtype).tiny)).softmax(0)
    most, least = _OPTIMISM_REMOVED
    kept = 1 - most - (least - most) * draw_quantiles(len(q), q)
    values = torch.addcmul(best - (weights * mean).sum(0), kept[:, None], mean_of_maxima - best)
    for action, weight in enumerate(weights):
        values.addcmul_(by_action[:, action], weight)
    return values


def recommended(q: Tensor, allowed: Tensor | None = None) -> Tensor:
    """(draw, state) each draw's Q of the action whose mean is highest, and so the value of one policy.

    Actions that all but tie blend their deviations. Those would otherwise jump as the lead changes hands, and
    with a link or a penalty, which read the spread, the recursion would cycle.
    """
    _check_rank(3, q=q)
    _check_rank(2, allowed=allowed)
    mean = q.mean(0)
    best, actions = (eligible := mean if allowed is None else mean.where(allowed, -math.inf)).max(1, True)
    width = _TIE * spread(taken(q, actions[:, 0])).clamp_min(torch.finfo(q.dtype).tiny)
    weights = ((eligible - best) / width[:, None]).softmax(1)
    return expectation(q, weights).add_(best[:, 0] - (weights * mean).sum(1))


def expectation(q: Tensor, policy: Tensor) -> Tensor:
    """(draw, state) the mean of Q under (state, action) probabilities."""
    _check_rank(3, q=q)
    _check_rank(2, policy=policy)
    return (q.transpose(1, 2) * policy.T.contiguous()).sum(1)


def penalized(q: Tensor, deviations: float) -> Tensor:
    """Q, this many posterior standard deviations lower.

    References:
        Jin, Yang and Wang (2021), Is pessimism provably efficient for offline RL?, ICML.
    """
    _check_rank(3, q=q)
    return q - deviations * (q - q.mean(0)).square_().mean(0).sqrt_() if deviations else q


def targets(
    rewards: Tensor,
    discounts: Tensor,
    next_values: Tensor,
    q_range: tuple[float, float] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """reward + discount × next value, all (draw, row) or (1, row). A terminal row's discount is 0."""
    _check_rank(2, rewards=rewards, discounts=discounts, next_values=next_values)
    values = torch.addcmul(rewards, discounts, next_values, out=out)
    return values if q_range is None else values.clamp_(*q_range)


def return_bounds(lowest: float, highest: float, steps: float) -> tuple[float, float]:
    """The range of a sum of rewards over `steps` discounted steps, which may be infinite."""
    return lowest * steps if lowest else 0.0, highest * steps if highest else 0.0
