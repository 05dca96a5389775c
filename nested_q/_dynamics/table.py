"""Q as a table, with an entry for each group, anchor and action."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..approximators.base import Approximator, Design

_RIDGE = 0.1
"""Of a plane through several neighbours, which files of format 2 may ask for."""


class Table(Approximator):
    """Its rows are the entries themselves, and a state takes its nearest anchor's."""

    tunings = 1
    _kept: Tensor | None = None

    def keep_at(self, positions: Tensor) -> Table:
        """Where a snapshot is to have its entries, since an anchor may be one patient's state."""
        self._kept = positions
        return self

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        self._n_actions, self._has_background = design.n_actions, bool(design.counts[0].any())
        self._state = {
            "positions": design.inputs[: design.counts.max()],
            "neighbours": design.actions.new_ones(1),
        }

    def refit(self, targets: Tensor) -> None:
        shape = len(targets), -1, self._n_actions, len(self._state["positions"])
        tables = targets.reshape(shape).permute(1, 3, 0, 2)
        shared = tables[:1] if self._has_background else tables.mean(0, keepdim=True)
        self._state["tables"] = torch.cat([shared, tables[int(self._has_background) :] - shared]).contiguous()

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        anchors = self._state["positions"]
        nearest = torch.cdist(inputs, anchors).topk(int(self._state["neighbours"]), largest=False).indices
        offsets = anchors[nearest] - inputs[:, None]
        products = offsets @ offsets.mT
        products.diagonal(dim1=1, dim2=2).mul_(1 + _RIDGE).add_(1e-18)
        weights = torch.linalg.solve_ex(products, torch.ones_like(products[:, 0])).result
        weights = weights / weights.sum(1, keepdim=True)

        def predict() -> Tensor:
            table = self._state["tables"][component]
            mixed = embedding_bag(nearest, table.flatten(1), per_sample_weights=weights, mode="sum")
            return mixed.unflatten(1, table.shape[1:]).transpose(0, 1)

        return predict

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def get_state(self) -> dict[str, Tensor]:
        if (kept := self._kept) is None:
            return self._state
        tables = [self.predict(kept, number).transpose(0, 1) for number in range(len(self._state["tables"]))]
        return self._state | {"positions": kept, "tables": torch.stack(tables)}

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state = dict(state)
