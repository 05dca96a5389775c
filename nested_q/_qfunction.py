"""A fitted Q: the approximators of all phases, added up for each group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._mask import Mask
from ._resources import require_memory
from ._schema import Scaler
from ._schemes import Phase
from .approximators.base import Approximator, Parameter

_CHUNK = 4096


@dataclass
class QFunction:
    scaler: Scaler
    stages: list[tuple[Phase, Approximator]]
    supported: NDArray[np.bool_]
    """(group, action): whether any row behind that group's Q took that action."""
    mask: Mask
    n_draws: int
    device: torch.device

    def tensor(self, values: NDArray[np.generic]) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), device=self.device)

    def inputs(self, states: NDArray[np.float64]) -> Tensor:
        return self.tensor(self.scaler(states))

    @torch.no_grad()
    def __call__(
        self, states: NDArray[np.float64], groups: NDArray[np.int64], dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """(draw, state, action) on the device."""
        shape = (self.n_draws, self.supported.shape[1], len(states))
        require_memory(
            math.prod(shape) * dtype.itemsize,
            self.device,
            f"Holding {self.n_draws:,} draws at {len(states):,} states",
            "Ask for fewer states at a time, or lower draws.",
        )
        q = torch.zeros(shape, dtype=dtype, device=self.device).transpose(1, 2)
        for group in np.unique(groups).tolist():
            members = np.flatnonzero(groups == group)
            for chunk in chunks(len(members)):
                inputs, rows = (
                    self.inputs(states[members[chunk]]),
                    torch.as_tensor(members[chunk], device=self.device),
                )
                for phase, approximator in self.stages:
                    for component in phase.serves.get(group, ()):
                        q[:, rows] += approximator.predict(inputs, component).to(dtype)
        return q

    def quick_mean(self) -> Callable[[Tensor, NDArray[np.int64]], Tensor]:
        """From inputs and groups to the (state, action) mean over draws, for many calls with few states."""
        parts = [
            (
                approximator.quick_mean(component),
                np.array([component in phase.serves.get(group, ()) for group in range(len(self.supported))]),
            )
            for phase, approximator in self.stages
            for component in sorted(set().union(*phase.serves.values()))
        ]

        def mean(inputs: Tensor, groups: NDArray[np.int64]) -> Tensor:
            total = inputs.new_zeros(len(inputs), self.supported.shape[1])
            for part, served in parts:
                if len(members := np.flatnonzero(served[groups])):
                    rows = slice(None) if len(members) == len(groups) else self.tensor(members)
                    total[rows] += part(inputs[rows])
            return total

        return mean

    def allowed(self, states: NDArray[np.float64], groups: NDArray[np.int64]) -> NDArray[np.bool_]:
        """(state, action): whether the action has data behind it and is not forbidden."""
        return self.supported[groups] & self.mask(states, groups)

    def parameters(self, actions: Sequence[Any], groups: Sequence[Any]) -> dict[str, dict[str, Parameter]]:
        """Of all phases, by ArviZ group, under the given labels."""
        merged: dict[str, dict[str, Parameter]] = {}
        for phase, approximator in self.stages:
            roles = range(max(phase.fits.values()) + 1)
            members = [[groups[g] for g, role in phase.fits.items() if role == r] for r in roles]
            labels = [
                found[0] if len(found) == 1 else " + ".join(map(str, found)) or "none" for found in members
            ]
            prefix = f"{phase.name.replace(' ', '_')}_" if len(self.stages) > 1 else ""
            for group, parameters in approximator.parameters(self.scaler.names, actions, labels).items():
                for name, (draws, axes) in parameters.items():
                    own_axes = {prefix + axis: values for axis, values in axes.items()}
                    merged.setdefault(group, {})[prefix + name] = Parameter(draws, own_axes)
        return merged


def chunks(length: int) -> Iterator[slice]:
    """Slices small enough that all draws of one fit easily in memory."""
    return (slice(start, start + _CHUNK) for start in range(0, length, _CHUNK))
