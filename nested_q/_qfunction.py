"""A fitted Q: the approximators of all phases, added up for each group."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._schema import Scaler
from ._schemes import Phase
from .approximators.base import Approximator

_CHUNK = 4096


@dataclass
class QFunction:
    scaler: Scaler
    stages: list[tuple[Phase, Approximator]]
    supported: NDArray[np.bool_]
    """(group, action): whether any row behind that group's Q took that action."""
    n_draws: int
    device: torch.device

    def inputs(self, states: NDArray[np.float64]) -> Tensor:
        return torch.as_tensor(self.scaler(states), device=self.device)

    @torch.no_grad()
    def __call__(self, states: NDArray[np.float64], groups: NDArray[np.int64]) -> Tensor:
        """(draw, state, action) on the device."""
        shape = (self.n_draws, self.supported.shape[1], len(states))
        q = torch.zeros(shape, dtype=torch.float64, device=self.device).transpose(1, 2)
        for group in np.unique(groups).tolist():
            members = np.flatnonzero(groups == group)
            for chunk in chunks(len(members)):
                inputs, rows = (
                    self.inputs(states[members[chunk]]),
                    torch.as_tensor(members[chunk], device=self.device),
                )
                for phase, approximator in self.stages:
                    for component in phase.serves.get(group, ()):
                        q[:, rows] += approximator.predict(inputs, component)
        return q

    def penalty(self, groups: NDArray[np.int64]) -> Tensor:
        """(state, action): 0, or −inf where the action has no data behind it."""
        return torch.as_tensor(np.where(self.supported[groups], 0.0, -np.inf), device=self.device)


def chunks(length: int) -> Iterator[slice]:
    """Slices small enough that all draws of one fit easily in memory."""
    return (slice(start, start + _CHUNK) for start in range(0, length, _CHUNK))
