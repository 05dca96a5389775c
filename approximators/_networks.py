"""An ensemble of nested networks, batched over its members, and its Pyro model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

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

    def __init__(self, n_inputs: int, hidden: Sequence[int], n_actions: int, activation: str) -> None:
        self.activation = ACTIVATIONS[activation]
        self.n_inputs = n_inputs
        self.shapes = [
            (fan_in + 1, fan_out) for fan_in, fan_out in pairwise([n_inputs, *hidden, 1 + n_actions])
        ]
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
        """(member, state, action)"""
        layers = self.layers(weights)
        output = torch.baddbmm(layers[-1].bias, self.hidden(layers, inputs), layers[-1].weight)
        return output[:, :, :1] + output[:, :, 1:]


class Trainer:
    """Moves every member towards the mode of its posterior, given its own reweighting of the rows."""

    def __init__(
        self,
        design: Design,
        networks: Sequence[Network],
        weights: Sequence[Tensor],
        row_weights: Tensor,
        rng: np.random.Generator,
    ) -> None:
        self.design, self.networks, self.weights, self.rng = design, networks, weights, rng
        self.row_weights = row_weights.float()

    def _batch(self, size: int) -> tuple[Tensor, list[slice], Tensor]:
        """Rows from every group, where each group lies in the batch, and how many rows each stands for."""
        totals = self.design.counts.sum(1)
        taken = np.minimum(totals, np.ceil(size * np.sqrt(totals) / np.sqrt(totals).sum()).astype(int))
        starts, ends = np.cumsum(totals) - totals, np.cumsum(taken)
        rows = [
            s + self.rng.choice(n, k, replace=False) for s, n, k in zip(starts, totals, taken, strict=True)
        ]
        device = self.design.inputs.device
        return (
            torch.as_tensor(np.concatenate(rows), device=device),
            [slice(end - count, end) for end, count in zip(ends, taken, strict=True)],
            torch.as_tensor(
                np.repeat(totals / np.maximum(taken, 1), taken), dtype=torch.float32, device=device
            ),
        )

    def _model(self, targets: Tensor, batch_size: int) -> None:
        rows, groups, multiplicity = self._batch(batch_size)
        inputs = self.design.inputs[rows].float()
        zero = targets.new_zeros(())
        prior = dist.Normal(zero, zero + 1, validate_args=False)
        output = targets.new_zeros(len(self.row_weights), len(rows), self.design.n_actions)
        for component in self.design.components:
            weights = pyro.sample(f"g_{component}", prior.expand(self.weights[component].shape).to_event(2))
            part = groups[component] if component else slice(None)
            output[:, part] += self.networks[component](weights, inputs[part])
        actions = self.design.actions[rows].expand(len(output), -1)
        output = output.gather(2, actions[:, :, None]).squeeze(2)
        observed, weight = targets[rows], self.row_weights[:, rows] * multiplicity

        def mean(values: Tensor) -> Tensor:
            return (weight * values).detach().sum(1, keepdim=True) / weight.sum(1, keepdim=True)

        # The noise is profiled out: the batch's own residuals estimate it.
        likelihood: dist.TorchDistribution
        if self.design.bounds is None:
            noise = (mean((observed - output) ** 2) + 1e-5).sqrt()
            likelihood = dist.Normal(output, noise, validate_args=False)
        else:
            share = output.sigmoid()
            dispersion = (mean((observed - share) ** 2) + 1e-7) / (mean(share * (1 - share)) + 1e-7)
            likelihood, weight = dist.Bernoulli(logits=output, validate_args=False), weight / dispersion
        pyro.factor("targets", (weight * likelihood.log_prob(observed)).sum())

    def train(self, targets: Tensor, steps: int, batch_size: int, learning_rate: float) -> None:
        """Targets are standardized, or shares in [0, 1] where the design has bounds."""
        fitted = {f"g_{c}": self.weights[c].requires_grad_() for c in self.design.components}
        model = poutine.trace(poutine.condition(self._model, data=fitted))
        optimizer = torch.optim.Adam(fitted.values(), betas=(0.9, 0.99), fused=True)
        targets = targets.float()
        with torch.enable_grad():
            for step in range(steps):
                optimizer.param_groups[0]["lr"] = learning_rate * min(
                    (step + 1) / 10, 1, 2 - 2 * step / steps
                )
                optimizer.zero_grad()
                torch.autograd.backward(-cast(Tensor, model.get_trace(targets, batch_size).log_prob_sum()))
                optimizer.step()
        for weights in fitted.values():
            weights.requires_grad_(False)
