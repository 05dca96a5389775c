"""SCOPE's potential as a small network, trained on the estimate's variance."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._tables.schema import Scaler
from .._utils.arrays import Array
from ..approximators._blocks import add_at
from ..approximators._networks import Network
from ._controls import Model, penalty_folds, shaping_terms
from ._estimators import Episodes
from ._log import Log

# All set by hand; `nested-q reproduce ope` measures the result.
_HIDDEN = (32, 32)
_STEPS = 300
_CHECK_EVERY = 10
_PATIENCE = 6
_BATCH_ROWS = 4096
_LEARNING_RATE = 0.03


def neural_potential(train: Log, episodes: Episodes, rng: np.random.Generator) -> Model:
    """It starts at 0, and stops where the variance on a fifth of the episodes is lowest."""
    scaler = Scaler.learn(train.data.schema.columns, train.data.states)
    plain, multiples = shaping_terms(train, episodes)
    unit, spread = float(np.sqrt(np.mean(episodes.returns**2))), plain.std() or 1.0

    def tensor(values: Array) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def inputs(log: Log) -> Tensor:
        return tensor(np.c_[scaler(log.data.states), 2 * log.time_left() - 1])

    x, episode = inputs(train), torch.as_tensor(train.cells[0], device="cpu")
    centred, scaled = tensor((plain - plain.mean()) / spread), tensor(multiples * unit / spread)
    network = Network(x.shape[1], _HIDDEN, 1, "tanh")

    def variance(weights: Tensor, chosen: np.ndarray) -> Tensor:
        rows = chosen[train.cells[0]]
        added = scaled[rows] * network(weights, x[rows])[0, :, 0]
        return add_at(centred.clone(), episode[rows], added)[chosen].var(correction=0)

    held_out, weights = penalty_folds(train)[0], tensor(network.initial_weights(1, rng))
    checks = [(variance(weights, held_out).item(), weights.clone())]
    optimizer = torch.optim.Adam([weights.requires_grad_()], _LEARNING_RATE)
    for step in range(1, 1 + _STEPS * (min(held_out.sum(), (~held_out).sum()) > 1)):
        batch = ~held_out & (rng.random(len(plain)) < max(_BATCH_ROWS / len(x), 32 / len(plain)))
        with torch.enable_grad():
            (weights.grad,) = torch.autograd.grad(variance(weights, batch), weights)
        optimizer.step()
        if step % _CHECK_EVERY == 0:
            checks.append((variance(weights.detach(), held_out).item(), weights.detach().clone()))
            if np.nanargmin([loss for loss, _ in checks]) < len(checks) - _PATIENCE:
                break
    _, best = checks[np.nanargmin([loss for loss, _ in checks])]
    return lambda log: np.broadcast_to(
        unit * network(best, inputs(log))[0].double().cpu().numpy(), log.policy.shape
    )
