"""A fitted Q: the approximators of all phases, added up for each group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._tables.groups import Grouping
from .._tables.schema import Scaler
from .._tables.units import Units
from .._usual_care.support import Support, UsualCare
from .._utils.arrays import Array, Codes, Flags
from ..approximators.base import Approximator, Parameter
from .constraints import Mask
from .resources import require_memory
from .schemes import Phase

_CHUNK = 4096
"""States. With 128 draws of 50 actions, 200 MB."""


@dataclass
class QFunction:
    grouping: Grouping
    """As it is fitted, which may be without the data's backgrounds."""
    units: Units
    scaler: Scaler
    """Of states in the background's units."""
    phases: list[tuple[Phase, Approximator]]
    supported: Flags
    """(group, action): whether any row behind that group's Q took that action."""
    mask: Mask
    n_draws: int
    device: torch.device
    support: Support | None = None
    least_propensity: float | None = None
    """Below which an action is not allowed; None where the support only informs."""
    stages: list[QFunction] = field(default_factory=list)
    """With a horizon, what each stage adds to `phases`. A state's last column then holds its stage."""
    constants: Array | None = None
    """(stage, column) the value of each column that has only one in that stage, and else NaN."""

    def _by_stage(self, states: Array) -> Iterator[tuple[QFunction, Codes]]:
        for number, stage in enumerate(self.stages, 1):
            if len(rows := np.flatnonzero(states[:, -1].round().clip(1, len(self.stages)) == number)):
                yield stage, rows

    @property
    def parts(self) -> dict[str, QFunction]:
        """Those that have phases, by their stage; this one has no name."""
        named = {"": self} | {f"stage {number}": stage for number, stage in enumerate(self.stages, 1)}
        return {name: part for name, part in named.items() if part.phases}

    def tensor(self, values: NDArray[np.generic]) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), device=self.device)

    def scaled(self, states: Array, groups: Codes) -> Array:
        return self.scaler(self.units.to_background(states, groups))

    def inputs(self, states: Array, groups: Codes) -> Tensor:
        return self.tensor(self.scaled(states, groups))

    @torch.no_grad()
    def __call__(
        self, states: Array, groups: Codes, dtype: torch.dtype = torch.float64, *, linear: bool = False
    ) -> Tensor:
        """(draw, state, action) on the device. With `linear`, as the recursion takes them."""
        shape = (self.n_draws, self.supported.shape[1], len(states))
        require_memory(
            math.prod(shape) * dtype.itemsize,
            self.device,
            f"Holding {self.n_draws:,} draws at {len(states):,} states",
            "Ask for fewer states at a time, or lower draws.",
        )
        q = torch.zeros(shape, dtype=dtype, device=self.device).transpose(1, 2)
        for stage, own in self._by_stage(states):
            q[:, self.tensor(own)] = stage(states[own], groups[own], dtype, linear=linear)
        for group in np.unique(groups).tolist() if self.phases else ():
            members = np.flatnonzero(groups == group)
            for chunk in chunks(len(members)):
                inputs = self.inputs(states[members[chunk]], groups[members[chunk]])
                rows = torch.as_tensor(members[chunk], device=self.device)
                for phase, approximator in self.phases:
                    if group in phase.components_of:
                        total = sum(self._terms(phase, approximator, inputs, group), q.new_zeros(()))
                        response = approximator.linear_response if linear else approximator.response
                        q[:, rows] += response(total).to(dtype)
        return q

    def _terms(self, phase: Phase, fit: Approximator, inputs: Tensor, group: int) -> Iterator[Tensor]:
        for component in phase.components_of[group]:
            yield fit.predict(inputs, component)
        for component, weights in phase.mixtures.get(group, {}).items():
            yield self.tensor(weights)[:, None, None] * fit.predict(inputs, component)

    def quick_mean(self) -> Callable[[Array, Codes], Array]:
        """From states and groups to about the (state, action) mean over draws, for many calls."""
        of_stages = {id(stage): stage.quick_mean() for stage in self.stages}
        of_phases = [self._quick_phase(*one) for one in self.phases]

        def mean(states: Array, groups: Codes) -> Array:
            total, inputs = np.zeros((len(states), self.supported.shape[1])), self.inputs(states, groups)
            for stage, own in self._by_stage(states):
                total[own] = of_stages[id(stage)](states[own], groups[own])
            return sum((of_phase(inputs, groups) for of_phase in of_phases), total)

        return mean

    def _quick_phase(self, phase: Phase, approximator: Approximator) -> Callable[[Tensor, Codes], Array]:
        n_groups, n_actions = self.supported.shape
        served = [phase.components_of.get(group, ()) for group in range(n_groups)]
        parts = [
            (approximator.quick_mean(component), np.array([component in own for own in served]))
            for component in sorted(set().union(*served))
        ]
        is_served = np.array([bool(own) for own in served])

        def mean(inputs: Tensor, groups: Codes) -> Array:
            total = inputs.new_zeros(len(inputs), n_actions)
            for part, has_part in parts:
                members = np.flatnonzero(has_part[groups])
                for rows in (self.tensor(members[chunk]) for chunk in chunks(len(members))):
                    total[rows] += part(inputs[rows])
            return approximator.response(total).cpu().numpy() * is_served[groups, None]

        return mean

    @property
    def learned_support(self) -> Support:
        if self.support is None:
            raise ValueError(
                "This model's file, of format 1, does not say what the log supports. Fit it again."
            )
        return self.support

    def usual_care(self, states: Array, groups: Codes) -> UsualCare:
        available = self.mask.available(states)
        return self.learned_support(self.scaled(states, groups), groups, available, self.least_propensity)

    def permitted(self, states: Array, groups: Codes) -> Flags:
        """(state, action): whether the action was ever logged in that stage, and is not ruled out."""
        permitted = self.supported[groups] & self.mask(states, groups)
        for stage, rows in self._by_stage(states):
            permitted[rows] &= stage.supported[groups[rows]]
        return permitted

    def allowed(
        self, states: Array, groups: Codes, among: Flags | bool = True, care: UsualCare | None = None
    ) -> Flags:
        """(state, action): the permitted actions that keep to the support, where that is asked for.

        A caller that has `usual_care` at these states gives it as `care`.
        """
        permitted = self.permitted(states, groups) & among
        if self.least_propensity is None:
            return permitted
        return (care or self.usual_care(states, groups)).narrow(permitted)

    def parameters(self, actions: Sequence[Any]) -> dict[str, dict[str, Parameter]]:
        """Of all phases, by ArviZ group, under the given labels."""
        merged: dict[str, dict[str, Parameter]] = {}
        every = [(stage, *one) for stage, part in self.parts.items() for one in part.phases]
        for stage, phase, approximator in every:
            labels = phase.component_labels(self.grouping)
            prefix = "".join(
                f"{name} " for name in (stage, phase.name * (len(every) > len(self.parts))) if name
            )
            prefix = prefix.replace(" ", "_")
            for group, parameters in approximator.parameters(self.scaler.names, actions, labels).items():
                for name, (draws, axes) in parameters.items():
                    own_axes = {prefix + axis: values for axis, values in axes.items()}
                    merged.setdefault(group, {})[prefix + name] = Parameter(draws, own_axes)
        return merged


def chunks(length: int) -> Iterator[slice]:
    """Slices small enough that all draws of one fit easily in memory."""
    return (slice(start, start + _CHUNK) for start in range(0, length, _CHUNK))
