"""A nested regression's rows, reduced to each cell's sufficient statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._actions import ActionBasis
from .._blocks import spans
from ..base import Design, Size
from .layout import Layout, Shape
from .terms import StateTerms


def with_intercept(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (1, 0), value=1.0)


def evaluate(features: Tensor, coefficients: Tensor) -> Tensor:
    """(state, feature) by (draw, action, feature), as (draw, state, action).

    States stay innermost in memory, which vectorizes the maximum over actions.
    """
    values = coefficients.to(features.dtype).flatten(0, 1) @ features.T
    return values.unflatten(0, coefficients.shape[:2]).transpose(1, 2)


def regression_memory(size: Size, features: int, effort: float = math.inf) -> float:
    """Of the features of rows and of next states, the cells' sums, and one factor."""
    shape = Shape.cheapest(size.groups, ActionBasis.of(size.actions, ()))
    width = shape.affordable_width(size.rows, features, effort)
    by_cell = size.groups * size.actions * features * 2 * (features + size.draws)
    return 2 * size.rows * features * size.itemsize + 8 * (by_cell + shape.numbers(width, features))


class Cell(NamedTuple):
    """A span of the rows that share a group and an action."""

    group: int
    action: int
    rows: slice
    features: Tensor


class Regression:
    """(row, feature) features whose first column is 1, and their Gram matrices.

    Sums over rows are always float64, whatever the precision of the products.

    Args:
        effort: The share of the usual budget that a factorization may cost. Where many groups or actions
            would pass it, all terms but the shared state's get only the leading features. Each such term
            has few rows to learn more from.
        is_sorted: Whether the leading features are the first. If not, they are principal components.
    """

    def __init__(
        self,
        design: Design,
        features: Tensor,
        effort: float = math.inf,
        is_sorted: bool = False,
        terms: StateTerms | None = None,
    ) -> None:
        self.design, self.features = design, features
        n_rows, n_features = features.shape
        ends, self._shape = design.counts.cumsum().tolist(), design.counts.shape
        places = [
            (*divmod(cell, design.n_actions), rows)
            for cell, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
            for rows in spans(slice(start, end), max(design.n_draws, n_features), features.device)
        ]
        # One split has one gradient, where each slice would have its own of the whole size.
        parts = features.split([rows.stop - rows.start for *_, rows in places])
        self.cells = [Cell(*place, part) for place, part in zip(places, parts, strict=True)]
        self._weights = None if bool((design.weights == 1).all()) else design.weights
        self._rotation: Tensor | None = None
        self.grams = self._sum_by_cell(lambda cell: cell.features.double().T)

        self.terms = terms or StateTerms()
        self._components = [np.flatnonzero(own)[1:].tolist() for own in design.membership]
        width = Shape.of(design).affordable_width(n_rows, n_features, effort)
        if is_sorted:
            varies = np.logical_or(self.terms.by_group, self.terms.by_action)[
                self.terms.of_features(n_features)
            ]
            width = min(width, 1 + int(np.flatnonzero(varies)[-1]))
        self.layout = Layout(design, self.terms, n_features, width)
        if width < n_features and not is_sorted:
            _, components = torch.linalg.eigh(self._covariance(self.grams.sum((0, 1))))
            self._rotation = torch.block_diag(components.new_ones(1, 1), components.flip(1))
            self.grams = self._rotation.T @ self.grams @ self._rotation

    def transformed(self, matrix: Tensor) -> Regression:
        """Where the priors are on the coefficients of the features times this matrix."""
        other = copy(self)
        other.grams = matrix.T @ self.grams @ matrix
        other._rotation = matrix if self._rotation is None else self._rotation @ matrix
        return other

    @staticmethod
    def _covariance(gram: Tensor) -> Tensor:
        return gram[1:, 1:] - gram[1:, :1] * gram[:1, 1:] / gram[0, 0]

    def _sum_by_cell(self, values: Callable[[Cell], Tensor]) -> Tensor:
        """(group, action, line, feature) weighted products of each cell's (line, row) values and features."""
        sums: dict[tuple[int, int], Tensor] = {}
        for cell in self.cells:
            own, key = values(cell), (cell.group, cell.action)
            weighted = own if self._weights is None else own * self._weights[cell.rows].to(own.dtype)
            product = (weighted @ cell.features.to(own.dtype)).double()
            sums[key] = sums[key] + product if key in sums else product
        return torch.stack([*sums.values()]).unflatten(0, self._shape)

    def statistics(self, targets: Callable[[Cell], Tensor]) -> Tensor:
        """(draw, group, action, feature) XᵀWy, from each cell's (draw, row) targets."""
        sums = self._sum_by_cell(targets)
        return (sums if self._rotation is None else sums @ self._rotation).permute(2, 0, 1, 3)

    def unrotated(self, coefficients: Tensor) -> Tensor:
        """From the factor's features to the given ones, along the last axis."""
        return coefficients if self._rotation is None else coefficients @ self._rotation.T

    def fitted_at(self, coefficients: Tensor, cell: Cell) -> Tensor:
        """(draw, row) values at one cell, of (component, draw, action, feature) coefficients."""
        return self.total_at(coefficients, cell).to(self.features.dtype) @ cell.features.T

    def total_at(self, coefficients: Tensor, cell: Cell) -> Tensor:
        """(draw, feature) the sum over a cell's components."""
        own = coefficients[:, :, cell.action]
        return sum((own[component] for component in self._components[cell.group]), own[0])

    def fitted(self, coefficients: Tensor) -> Tensor:
        return torch.cat([self.fitted_at(coefficients, cell) for cell in self.cells], dim=1)
