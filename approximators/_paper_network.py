"""The small network of the NFQI paper. It gives a point estimate, so only `paper` offers it."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ._checks import require_counts
from .base import Approximator, Design

_HIDDEN = (10, 5)
"""The paper's widths."""


def _shapes(n_inputs: int) -> list[tuple[int, int]]:
    """The action is one more input, and a layer's first row is its bias."""
    return [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise([n_inputs + 1, *_HIDDEN, 1])]


class PaperNetwork(Approximator):
    """[state, action] → 10 → 5 → 1 with ReLU, for each component. An iteration is one full-batch Rprop step.

    Args:
        towers: How many such networks add up to one component.

    References:
        Riedmiller (2005), Neural fitted Q iteration, ECML.
    """

    default_draws = 2
    tunings = 1
    takes_link = False
    method = "a single network, which gives no uncertainty"

    def __init__(self, towers: int = 1) -> None:
        self.towers = towers

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        require_counts(towers=self.towers)
        self._design, self._n_draws, self._n_actions = design, design.n_draws, design.n_actions
        self._n_inputs = design.inputs.shape[1]
        self._pairs = self._with_actions(design.inputs, design.actions)
        # torch's usual initial weights, from the fit's own generator.
        limits = np.concatenate(
            [np.full(rows * n, (rows - 1) ** -0.5) for rows, n in _shapes(self._n_inputs)]
        )
        initial = rng.uniform(-limits, limits, (len(design.components), self.towers, len(limits)))
        self._weights, self._first = design.tensor(initial).float(), design.components[0]
        self._optimizer = torch.optim.Rprop([self._weights])

    def _with_actions(self, inputs: Tensor, actions: Tensor) -> Tensor:
        """(input, row), with the action's code spread from −1 to 1."""
        return torch.cat([inputs.T, 2 * actions[None] / max(1, self._n_actions - 1) - 1]).float()

    def _layers(self, weights: Tensor) -> list[Tensor]:
        """Each is (tower, 1 + fan-in, fan-out)."""
        shapes = _shapes(self._n_inputs)
        flats = weights.split([math.prod(shape) for shape in shapes], dim=1)
        return [flat.unflatten(1, shape) for flat, shape in zip(flats, shapes, strict=True)]

    def _forward(self, weights: Tensor, pairs: Tensor) -> Tensor:
        hidden = pairs.expand(self.towers, -1, -1)
        for depth, layer in enumerate(layer.mT for layer in self._layers(weights)):
            hidden = torch.baddbmm(layer[:, :, :1], layer[:, :, 1:], hidden.relu() if depth else hidden)
        return hidden.sum((0, 1))

    def refit(self, targets: Tensor) -> None:
        design, weights = self._design, self._weights.detach().requires_grad_()
        with torch.enable_grad():
            errors = -targets.mean(0).float()
            for own, component in zip(weights, design.components, strict=True):
                errors[design.rows(component)] += self._forward(own, self._pairs[:, design.rows(component)])
            (self._weights.grad,) = torch.autograd.grad((design.weights.float() * errors**2).mean(), weights)
        self._optimizer.step()

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        actions = torch.arange(self._n_actions, device=inputs.device).repeat_interleave(len(inputs))
        pairs = self._with_actions(inputs.repeat(self._n_actions, 1), actions)

        def predict() -> Tensor:
            values = self._forward(self._weights[component - self._first], pairs).to(inputs)
            return values.view(self._n_actions, -1).T.expand(self._n_draws, -1, -1)

        return predict

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        """In NumPy, whose overhead is far lower for the single states of a simulator."""
        own, n_actions = self._weights[component - self._first].double(), self._n_actions
        codes = np.linspace(-1, 1, n_actions)[:, None, None]
        first, *later = [layer.cpu().numpy()[:, None] for layer in self._layers(own)]
        by_action = first[:, :, :1] + codes * first[:, :, -1:]

        def mean(inputs: Tensor) -> Tensor:
            hidden = inputs.cpu().numpy() @ first[:, :, 1:-1] + by_action
            for layer in later:
                hidden = np.maximum(hidden, 0) @ layer[:, :, 1:] + layer[:, :, :1]
            return torch.as_tensor(hidden.sum((0, 3)).T, device=inputs.device)

        return mean

    def get_state(self) -> dict[str, Tensor]:
        sizes = [self._n_draws, self._n_inputs, self._n_actions, self._first]
        return {"weights": self._weights, "sizes": torch.tensor(sizes, device=self._weights.device)}

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._weights = state["weights"]
        self._n_draws, self._n_inputs, self._n_actions, self._first = state["sizes"].tolist()
