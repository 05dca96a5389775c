"""Skipping the slow geometric tail of the recursion, which leaves its fixed point as it is."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_WARM_UP = 4
"""Iterations after a restart before changes are trusted to be geometric. Set by hand."""
_ALIGNED = 0.995
"""The cosine between two changes above which one mode dominates both. Set by hand."""


def remaining_multiple(change: Sequence[Tensor], previous: Sequence[Tensor], horizon: float) -> Tensor:
    """The (draw, 1) multiple of the last change that is still to come. Changes come in spans of states.

    It is 0 for a draw whose last two changes point different ways.
    """
    overlap, now, before = (
        torch.stack([(a * b).sum(1, keepdim=True) for a, b in zip(*pair, strict=True)]).sum(0)
        for pair in ((change, previous), (change, change), (previous, previous))
    )
    aligned = overlap > _ALIGNED * now.sqrt() * before.sqrt()
    rate = (overlap / before).where(aligned, 0).clamp_max(1 - 1 / horizon)
    return rate / (1 - rate)


class Aitken:
    """Aitken's extrapolation, for each draw by itself.

    References:
        Aitken (1926), On Bernoulli's numerical solution of algebraic equations, Proc. R. Soc. Edinb. 46.
    """

    def __init__(self, horizon: float) -> None:
        self._horizon = horizon
        self.restart()

    def restart(self) -> None:
        self._since_restart = 0
        self._previous: Sequence[Tensor] = ()

    def extrapolate(self, values: Sequence[Tensor], changes: Sequence[Tensor]) -> None:
        """In place."""
        self._since_restart += 1
        if self._since_restart == _WARM_UP:
            self._previous = changes
        elif self._since_restart > _WARM_UP:
            multiple = remaining_multiple(changes, self._previous, self._horizon)
            for span, change in zip(values, changes, strict=True):
                span.addcmul_(change, multiple)
            self.restart()
