"""Skipping the slow tail of the recursion, which leaves its fixed point as it is."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Spans = Sequence[Tensor]
"""(draw, state) numbers, in spans of states."""

_CYCLE = 5
"""Iterations from one extrapolation to the next. Set on the ward, as is `_EXPLAINED`."""
_EXPLAINED = 0.5
"""An extrapolation must promise to cut the change to this share."""
_MOST_NUMBERS = 2**27
"""In the changes that are kept, but never fewer than two changes."""
_RIDGE = 1e-7
"""Relative. About float32's rounding."""
_LINGERING_HORIZONS, _LINGERING_ITERATIONS = 4, 10
"""By then a contraction has shrunk its error fiftyfold. Set by hand, for the network with 200 groups."""
_STALLED = 0.99
"""Of the squared change a cycle earlier. Half steps would only slow a recursion that still gains."""


def remaining_multiples(changes: Sequence[Spans], horizon: float) -> Tensor:
    """(draw, change): the multiples of successive changes that add up to what is still to come.

    They are 0 for a draw whose changes do not follow a linear recursion that contracts.
    """
    n = len(changes)
    products = {
        (i, j): torch.stack(
            [torch.linalg.vecdot(a, b) for a, b in zip(changes[i], changes[j], strict=True)]
        ).sum(0)
        for i in range(n)
        for j in range(i + 1)
    }
    gram = torch.stack([products[max(i, j), min(i, j)] for i in range(n) for j in range(n)], dim=1)
    gram = gram.double().unflatten(1, (n, n))
    gram = gram / gram[:, -1:, -1:].clamp_min(1e-300)
    ridge = torch.diag_embed(_RIDGE * gram.diagonal(dim1=1, dim2=2) + 1e-30)
    # The mixture of the iterates, with shares that add up to 1, whose change would be least.
    shares, _ = torch.linalg.solve_ex(gram + ridge, torch.ones_like(gram[:, 0]))
    shares = shares / shares.sum(1, keepdim=True)
    multiples = shares - shares.cumsum(1)

    def squared_norm(weights: Tensor) -> Tensor:
        return torch.einsum("di,dij,dj->d", weights, gram, weights)

    # A step against the last change would lead to a fixed point that the recursion runs away from.
    is_sound = (squared_norm(shares) < _EXPLAINED**2) & ((multiples * gram[:, -1]).sum(1) > 0)
    within_reach = ((horizon - 1) / squared_norm(multiples).sqrt()).clamp_max(1)
    return (multiples * within_reach[:, None]).where(is_sound[:, None], 0).nan_to_num()


class Anderson:
    """Restarted Anderson acceleration (reduced-rank extrapolation), for each draw by itself.

    The plain iterations in between let an approximator that refits by single steps catch up. A recursion that
    circles its fixed point, as near-ties can make it, gets half steps instead.

    References:
        Walker and Ni (2011), Anderson acceleration for fixed-point iterations, SIAM J. Numer. Anal. 49(4).
        Geist and Scherrer (2018), Anderson acceleration for reinforcement learning, EWRL.
    """

    def __init__(self, horizon: float) -> None:
        self._horizon = horizon
        self.restart()

    def restart(self) -> None:
        self._since_restart = 0
        self._changes: list[Spans] = []
        self._last_size, self._circles = math.inf, False

    def _is_circling(self, changes: Spans) -> bool:
        """Whether its change has stopped shrinking, long after it should have faded."""
        lingers = self._since_restart > _LINGERING_HORIZONS * self._horizon + _LINGERING_ITERATIONS
        if lingers and not self._circles and self._since_restart % _CYCLE == 0:
            size = float(sum(span.square().sum() for span in changes))
            self._last_size, self._circles = size, size > _STALLED * self._last_size
        return self._circles

    def extrapolate(self, values: Spans, changes: Spans) -> None:
        """In place."""
        self._since_restart += 1
        if self._is_circling(changes):
            for span, change in zip(values, changes, strict=True):
                span.sub_(change, alpha=0.5)
            return
        left = -self._since_restart % _CYCLE
        depth = max(2, min(_CYCLE - 1, _MOST_NUMBERS // sum(span.numel() for span in changes)))
        if left < depth:
            self._changes.append(changes)
        if not left:
            multiples = remaining_multiples(self._changes, self._horizon).to(values[0].dtype)
            for multiple, kept in zip(multiples.T, self._changes, strict=True):
                for span, change in zip(values, kept, strict=True):
                    span.addcmul_(change, multiple[:, None])
            self._changes = []
