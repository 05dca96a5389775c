"""How draws of Q give the next states' values: by the best allowed action, or under a target policy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from . import bellman

Backup = Callable[[Tensor, slice], Tensor]
"""From (draw, state, action) Q at a span of the next states to new (draw, state) values."""

MAXIMA = {"debiased": (bellman.debiased, "bias-corrected"), "max": (bellman.greedy, "plain")}
_KINDS = MAXIMA | {"recommended": (bellman.recommended, "recommended policy's")}


@dataclass(frozen=True)
class Maximum:
    """What `NFQI`'s `backup` and `pessimism` choose, and all that they choose."""

    kind: str
    pessimism: float = 0.0

    def __call__(self, q: Tensor, allowed: Tensor | None = None) -> Tensor:
        return _KINDS[self.kind][0](bellman.penalized(q, self.pessimism), allowed)

    @property
    def description(self) -> str:
        return f"pessimistic ({self.pessimism:g} sd), " * bool(self.pessimism) + _KINDS[self.kind][1]


@dataclass(frozen=True)
class OptimalityBackup:
    maximum: Maximum
    action_mask: Tensor | None
    """(state, action), or None where all are allowed."""

    def __call__(self, q: Tensor, states: slice) -> Tensor:
        return self.maximum(q, None if self.action_mask is None else self.action_mask[states])


@dataclass(frozen=True)
class PolicyBackup:
    target_policy: Tensor
    """(state, action) probabilities."""

    def __call__(self, q: Tensor, states: slice) -> Tensor:
        return bellman.expectation(q, self.target_policy[states])
