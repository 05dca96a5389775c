"""How the inputs of a regression were made from the columns of the user's table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

TIME_LEFT = "time left"
"""The column that evaluation over a finite horizon adds to the state."""
STAGE = "(stage)"
"""The column that a fit with a horizon adds, counted from 1."""


class Column(NamedTuple):
    name: str
    levels: tuple[bool | int | float | str, ...] | None = None
    """Of a column of categories. Each has an indicator, but for the first of two."""

    @classmethod
    def of(cls, name: object, levels: Sequence[object] | None) -> Column:
        """With text for whatever JSON cannot hold."""
        plain = (level.item() if isinstance(level, np.generic) else level for level in levels or ())
        labels = tuple(level if isinstance(level, int | float) else str(level) for level in plain)
        return cls(str(name), None if levels is None else labels)


class Coding(NamedTuple):
    """Inputs are (numbers and indicators − mean) · inverse_scale."""

    columns: tuple[Column, ...]
    mean: tuple[float, ...]
    inverse_scale: tuple[float, ...]
    """0 for a constant."""

    @classmethod
    def plain(cls, n_inputs: int) -> Coding:
        return cls(tuple(Column(f"x{index}") for index in range(n_inputs)), (0,) * n_inputs, (1,) * n_inputs)

    def decode(self, inputs: NDArray[np.float64]) -> pd.DataFrame:
        scales = np.divide(
            1, self.inverse_scale, np.zeros(len(self.mean)), where=np.not_equal(self.inverse_scale, 0)
        )
        values, columns, at = inputs * scales + self.mean, {}, 0
        for name, levels in self.columns:
            width = 1 if levels is None or len(levels) == 2 else len(levels)
            if levels is None:
                # Undo the rounding error, which would put a value on the wrong side of a threshold.
                digits = 13 - math.ceil(math.log10(scales[at] + abs(self.mean[at]) or 1))
                columns[name] = values[:, at].round(digits)
            else:
                own = values[:, at : at + width]
                codes = (own[:, 0] > 0.5).astype(int) if len(levels) == 2 else own.argmax(1)
                columns[name] = pd.Categorical.from_codes(codes, levels)
            at += width
        return pd.DataFrame(columns, index=range(len(inputs)))


def as_tensor(value: object, device: torch.device) -> Tensor:
    """As bytes of JSON, since a fitted state holds only tensors."""
    return torch.tensor(list(msgspec.json.encode(value)), dtype=torch.uint8, device=device)


def from_tensor(text: Tensor, kind: type) -> object:
    return msgspec.json.decode(text.cpu().numpy().tobytes(), type=kind)
