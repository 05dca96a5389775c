"""Any torch module as a network's hidden layers."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ._modules import blaming, copy_module, seeded, working_copy

_GAIN_SPREAD = 0.25
"""The prior standard deviation of a gain or a slope, which then keeps its sign. Set by hand."""


class _Prior(NamedTuple):
    centre: Tensor
    spread: float


def _is_centred_on_zero(name: str, parameter: Tensor) -> bool:
    return parameter.ndim > 1 or "bias" in name.rpartition(".")[2]


def _prior(name: str, parameter: Tensor) -> _Prior:
    """The default network's for weights and biases. Any other parameter stays near its given value."""
    if _is_centred_on_zero(name, parameter):
        return _Prior(torch.zeros_like(parameter), max(1, math.prod(parameter.shape[1:])) ** -0.5)
    return _Prior(parameter.detach(), _GAIN_SPREAD)


def without_redrawn_values(module: nn.Module) -> nn.Module:
    """A copy with zeros for the values that no fit reads, which differ each time the module is built."""
    copy = copy_module(module)
    for name, parameter in copy.named_parameters():
        if (
            parameter.requires_grad
            and not nn.parameter.is_lazy(parameter)
            and _is_centred_on_zero(name, parameter)
        ):
            parameter.detach().zero_()
    return copy


class GivenNetwork:
    """A module and a linear output layer, whose (member, weight) parameters are standard normal a priori.

    The module runs in its own precision, and member by member, since not every module can be vectorized.
    """

    def __init__(self, given: nn.Module, n_inputs: int, n_outputs: int, device: torch.device) -> None:
        is_double = any(tensor.dtype == torch.float64 for tensor in given.parameters())
        self._dtype = torch.float64 if is_double else torch.float32
        self._module = working_copy(given, self._dtype)
        self.width, self.n_outputs = self._checked_width(n_inputs), n_outputs
        self._module.to(device)
        self._priors = {
            name: _prior(name, parameter)
            for name, parameter in self._module.named_parameters()
            if parameter.requires_grad
        }
        self.sizes = [
            *(prior.centre.numel() for prior in self._priors.values()),
            (self.width + 1) * n_outputs,
        ]

    def _checked_width(self, n_inputs: int) -> int:
        """The first call also gives lazy layers their shapes."""
        with torch.no_grad(), seeded(0), blaming("network", n_inputs):
            rows = torch.randn(10, n_inputs, dtype=self._dtype, device="cpu")
            output, among_others = self._module(rows[:7].clone()), self._module(rows.flip(0))
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 7 or not output.shape[1]:
            found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(f"network must give a (row, feature) tensor, but for 7 rows it gave {found}.")
        if not output.isfinite().all():
            raise ValueError("network must give finite features, also for negative inputs.")
        if not (output - among_others.flip(0)[:7]).abs().max() <= 1e-3 * output.abs().max():
            raise ValueError(
                "network must give a row the same features every time, whatever the other rows. In "
                "evaluation mode, turn off its noise and give its batch norms track_running_stats=True."
            )
        return output.shape[1]

    def initial_weights(self, members: int, rng: np.random.Generator) -> np.ndarray:
        weights = rng.standard_normal((members, sum(self.sizes)))
        weights[:, -self.sizes[-1] :] = 0
        return weights

    def layers(self, weights: Tensor) -> list[dict[str, Tensor]]:
        """Each member's parameters, by name."""
        flats = weights.to(self._dtype).split(self.sizes, dim=1)
        stacked = {
            name: centre.add(flat.reshape(len(weights), *centre.shape), alpha=spread).unbind()
            for (name, (centre, spread)), flat in zip(self._priors.items(), flats, strict=False)
        }
        return [{name: values[member] for name, values in stacked.items()} for member in range(len(weights))]

    def hidden(self, layers: list[dict[str, Tensor]], inputs: Tensor) -> Tensor:
        """The module's output, as (member, state, unit)."""
        if not len(inputs):
            return inputs.new_zeros(len(layers), 0, self.width)
        # Each gets a copy, which a first layer may change in place.
        outputs = [
            torch.func.functional_call(self._module, own, inputs.to(self._dtype, copy=True)) for own in layers
        ]
        return torch.stack(outputs).to(inputs.dtype)

    def __call__(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """(member, state, output)"""
        last = weights[:, -self.sizes[-1] :].unflatten(1, (-1, self.n_outputs))
        hidden = self.hidden(self.layers(weights), inputs)
        return torch.baddbmm(last[:, :1], hidden, last[:, 1:], alpha=self.width**-0.5)
