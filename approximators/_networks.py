"""An ensemble of nested networks, batched over its members, and its Pyro model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ._given_network import GivenNetwork
from ._pyro import HANDLERS
from ._resampling import device_generator
from .base import Design

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
}


class Layer(NamedTuple):
    bias: Tensor
    weight: Tensor


class Network:
    """A multilayer perceptron whose (member, weight) parameters are all standard normal a priori."""

    def __init__(self, n_inputs: int, hidden: Sequence[int], n_outputs: int, activation: str) -> None:
        self.activation = ACTIVATIONS[activation]
        self.n_inputs, self.n_outputs = n_inputs, n_outputs
        self.shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise([n_inputs, *hidden, n_outputs])]
        # One gate per input multiplies its weights, so that the prior can switch a whole input off.
        self.sizes = [n_inputs, *(rows * columns for rows, columns in self.shapes)]

    def initial_weights(self, members: int, rng: np.random.Generator) -> np.ndarray:
        weights = rng.standard_normal((members, sum(self.sizes)))
        weights[:, : self.n_inputs] = 1
        weights[:, -self.sizes[-1] :] = 0
        return weights

    def layers(self, weights: Tensor) -> list[Layer]:
        """Ready to apply: scaled by their fan-in, and with the gates folded into the first."""
        gates, *flats = weights.split(self.sizes, dim=1)
        stacked = [flat.unflatten(1, shape) for flat, shape in zip(flats, self.shapes, strict=True)]
        layers = [Layer(layer[:, :1], layer[:, 1:] / math.sqrt(layer.shape[1] - 1)) for layer in stacked]
        return [Layer(layers[0].bias, layers[0].weight * gates[:, :, None]), *layers[1:]]

    def hidden(self, layers: Sequence[Layer], inputs: Tensor) -> Tensor:
        """The last hidden layer, as (member, state, unit)."""
        values = inputs.expand(len(layers[0].bias), -1, -1)
        for bias, weight in layers[:-1]:
            values = self.activation(torch.baddbmm(bias, values, weight))
        return values

    def __call__(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """(member, state, output)"""
        layers = self.layers(weights)
        return torch.baddbmm(layers[-1].bias, self.hidden(layers, inputs), layers[-1].weight)


def heads(design: Design) -> np.ndarray:
    """(action, head): a component outputs a level, the columns' main effects, and each action's own."""
    basis = design.action_basis
    return np.c_[basis.dense[:, basis.dense_parts < basis.n_parts - 1], np.eye(design.n_actions)]


class Trainer:
    """Moves every member towards the mode of its posterior, given its own reweighting of the rows.

    The first network is g_s. The second, if there are foreground groups, has heads for each of them.
    Nothing within a step makes the host wait for the device.
    """

    def __init__(
        self,
        design: Design,
        networks: Sequence[Network | GivenNetwork],
        weights: Sequence[Tensor],
        row_weights: Tensor,
        rng: np.random.Generator,
    ) -> None:
        self._design, self._networks, self._weights, self._rng = design, networks, weights, rng
        self._row_weights = row_weights.float()
        self._heads = design.tensor(heads(design)).float()
        self._groups = design.tensor(np.arange(design.n_components).repeat(design.counts.sum(1))).long()

    def outputs(self, weights: Sequence[Tensor], rows: Tensor, n_background: int) -> Tensor:
        """(member, row) values at the logged actions. The background's rows come first."""
        inputs, loadings = self._design.inputs[rows].float(), self._heads[self._design.actions[rows]]
        total = inputs.new_zeros(len(self._row_weights), len(rows))
        if self._design.shared:
            total = (self._networks[0](weights[0], inputs) * loadings).sum(2)
        if len(self._networks) == 1:
            return total
        by_group = self._networks[1](weights[1], inputs[n_background:]).unflatten(2, (-1, loadings.shape[1]))
        groups = self._groups[rows[n_background:], None, None] - 1
        own = by_group.gather(2, groups.expand(len(total), -1, 1, loadings.shape[1]))[:, :, 0]
        return total + torch.nn.functional.pad((own * loadings[n_background:]).sum(2), (n_background, 0))

    def _batches(self, steps: int, size: int) -> tuple[Tensor, int, Tensor]:
        """(step, row) rows from every group, the background's number, and how many rows each stands for."""
        design = self._design
        totals = design.counts.sum(1)
        taken = np.minimum(totals, np.ceil(size * np.sqrt(totals) / np.sqrt(totals).sum()).astype(int))
        # One row from each of a group's equal strata, so that a small group is taken whole.
        strata = design.tensor((totals / np.maximum(taken, 1)).repeat(taken))
        places = design.tensor(np.concatenate([np.arange(n) for n in taken]))
        first, last = (
            design.tensor(at.repeat(taken)) for at in (totals.cumsum() - totals, totals.cumsum() - 1)
        )
        device = strata.device
        generator = device_generator(self._rng, device)
        uniform = torch.rand(steps, len(strata), generator=generator, dtype=strata.dtype, device=device)
        return (first + (places + uniform) * strata).minimum(last).long(), int(taken[0]), strata.float()

    def _model(self, targets: Tensor, rows: Tensor, n_background: int, multiplicity: Tensor) -> None:
        zero = targets.new_zeros(())
        prior = dist.Normal(zero, zero + 1, validate_args=False)
        weights = [
            pyro.sample(f"network_{number}", prior.expand(own.shape))
            for number, own in enumerate(self._weights)
        ]
        output = self.outputs(weights, rows, n_background)
        observed, weight = targets[rows], self._row_weights[:, rows] * multiplicity

        def mean(values: Tensor) -> Tensor:
            return (weight * values).detach().sum(1, keepdim=True) / weight.sum(1, keepdim=True)

        # The noise is profiled out: the batch's own residuals estimate it.
        noise = (mean((observed - output) ** 2) + 1e-5).sqrt()
        likelihood = dist.Normal(output, noise, validate_args=False)
        # `pyro.factor` would validate its argument, and so read it from the device.
        factor = dist.Unit((weight * likelihood.log_prob(observed)).sum(), validate_args=False)
        pyro.sample("targets", factor, obs=targets.new_empty(0))

    def train(self, targets: Tensor, steps: int, batch_size: int, learning_rate: float) -> None:
        """To standardized targets."""
        given = {f"network_{number}": weights for number, weights in enumerate(self._weights)}
        fitted = [weights.requires_grad_() for weights in self._weights[not self._design.shared :]]
        model = poutine.trace(poutine.condition(self._model, data=given))
        optimizer = torch.optim.Adam(fitted, betas=(0.9, 0.99), fused=True)
        targets, (batches, *layout) = targets.float(), self._batches(steps, batch_size)
        with HANDLERS, torch.enable_grad():
            for step, rows in enumerate(batches):
                optimizer.param_groups[0]["lr"] = learning_rate * min(
                    (step + 1) / 10, 1, 2 - 2 * step / steps
                )
                optimizer.zero_grad()
                sites: Any = model.get_trace(targets, rows, *layout).nodes
                densities = [
                    sites[name]["fn"].log_prob(sites[name]["value"]).sum() for name in (*given, "targets")
                ]
                torch.autograd.backward(-torch.stack(densities).sum())
                optimizer.step()
        for weights in fitted:
            weights.requires_grad_(False)
