"""The function class that holds a solved model: a table of Q at the anchors."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .._fqi.qfunction import QFunction
from ..approximators.base import Approximator, Design
from .anchors import Anchors
from .warping import warped

_NEIGHBOURS = 12
"""Anchors, through which a plane is laid between the points of a grid."""
_RIDGE = 0.1
"""On that plane's slopes, relative to the neighbours' spread. It limits extrapolation. Set by hand."""


class FactoredModel(Approximator):
    """Learns how each column of the state moves and how episodes end, nested by group, and solves that model.

    It suits clinical tables, where groups differ in a few transition rules while their Q differs everywhere.
    With the default `backup`, its draws are of the recommended policy's Q, and not of the unknown optimum's.
    It takes one group column, and the schemes "joint", "pooled" and "separate".

    References:
        Boutilier, Dearden and Goldszmidt (2000), Stochastic dynamic programming with factored
        representations, Artificial Intelligence 121. Draws as perturbed rewards: Mannor, Simester, Sun and
        Tsitsiklis (2007), Bias and variance approximation in value function estimates, Manag. Sci. 53(2).
    """

    SCHEMES = ("joint", "pooled", "separate")
    default_draws = 64
    tunings = 1
    method = "posterior draws of a factored model of the transitions"

    _state: dict[str, Tensor]
    _kept: Tensor | None

    def lay_out(self, anchors: Anchors, q: QFunction) -> None:
        """Before `prepare`: the states at which the table has its entries."""
        neighbours = min(_NEIGHBOURS if anchors.kind == "grid" else 1, len(anchors.states))
        positions = warped(q.scaler(anchors.states), anchors.warps) @ anchors.metric
        arrays = {"metric": anchors.metric, "positions": positions, "neighbours": np.array([neighbours])}
        if anchors.warps[1].any():
            arrays["warps"] = anchors.warps
        self.set_state({name: q.tensor(array) for name, array in arrays.items()})
        self._kept = q.tensor(anchors.kept_positions(q.scaler))

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        if not hasattr(self, "_state"):
            raise ValueError(
                "FactoredModel is no regression: it serves only in NFQI.fit, as the first argument. Use "
                "another class for dynamics, for evaluation and for a prior predictive check."
            )
        self._n_actions, self._has_background = design.n_actions, bool(design.counts[0].any())

    def refit(self, targets: Tensor) -> None:
        shape = len(targets), -1, self._n_actions, len(self._state["positions"])
        tables = targets.reshape(shape).permute(1, 3, 0, 2)
        shared = tables[:1] if self._has_background else tables.mean(0, keepdim=True)
        self._state["tables"] = torch.cat([shared, tables[int(self._has_background) :] - shared]).contiguous()

    def _neighbours(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """(state, neighbour) anchors, and weights that are exact at an anchor and nearly so for a plane."""
        anchors = self._state["positions"]
        nearest = torch.cdist(positions, anchors).topk(self._count, largest=False).indices
        offsets = anchors[nearest] - positions[:, None]
        products = offsets @ offsets.mT
        products.diagonal(dim1=1, dim2=2).mul_(1 + _RIDGE).add_(1e-18)
        weights = torch.linalg.solve_ex(products, torch.ones_like(products[:, 0])).result
        return nearest, weights / weights.sum(1, keepdim=True)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        if "warps" in self._state:
            inputs = warped(inputs, self._state["warps"])
        return self._bind_positions(inputs @ self._state["metric"], component)

    def _bind_positions(self, positions: Tensor, component: int) -> Callable[[], Tensor]:
        nearest, weights = self._neighbours(positions)

        def predict() -> Tensor:
            table = self._state["tables"][component]
            mixed = embedding_bag(nearest, table.flatten(1), per_sample_weights=weights, mode="sum")
            return mixed.unflatten(1, table.shape[1:]).transpose(0, 1)

        return predict

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def get_state(self) -> dict[str, Tensor]:
        """The solved table, read off at positions that each stand for several subjects."""
        if (kept := self._kept) is None:
            return self._state
        tables = [self._bind_positions(kept, n)().transpose(0, 1) for n in range(len(self._state["tables"]))]
        neighbours = self._state["neighbours"].clamp_max(len(kept))
        return self._state | {"positions": kept, "tables": torch.stack(tables), "neighbours": neighbours}

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state, self._count, self._kept = dict(state), int(state["neighbours"]), None
