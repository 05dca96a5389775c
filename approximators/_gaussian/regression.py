"""The Gaussian nested regression behind the linear, Gaussian process and neural classes.

Each component is linear in its own features, whose first column is 1. Its coefficients are split
into what all actions share and contrasts between actions, which gives four independent terms
(`TERMS`), each with its own prior scale. Groups meet only through the shared component, so the
precision matrix is a block arrow, and its factor costs time linear in the number of groups.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import helmert
from torch import Tensor
from torch.linalg import solve_triangular

from .._blocks import from_blocks, per_draw, spans, to_blocks
from .._resampling import location_and_scale
from ..base import Design, Size

TERMS = ("intercept", "state", "action", "state:action")


class Scales(NamedTuple):
    prior: Tensor
    """(block, component, term) prior standard deviations."""
    noise: Tensor
    """(block, group) residual standard deviations."""


def with_intercept(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (1, 0), value=1.0)


def evaluate(features: Tensor, coefficients: Tensor) -> Tensor:
    """(state, feature) by (draw, action, feature), as (draw, state, action).

    States stay innermost in memory, which vectorizes the maximum over actions.
    """
    return (coefficients.to(features.dtype) @ features.T).transpose(1, 2)


def regression_memory(size: Size, features: int, blocks: int) -> float:
    """Of the features of rows and of next states, and of the Gram matrices and their factors."""
    return (
        2 * size.rows * features * size.itemsize
        + 8 * 3 * (1 + blocks) * size.groups * (size.actions * features) ** 2 / 2
    )


def _add(sums: dict[int, Tensor], key: int, term: Tensor) -> None:
    sums[key] = sums[key] + term if key in sums else term


class Cell(NamedTuple):
    """A span of the rows that share a group and an action."""

    group: int
    action: int
    rows: slice


class Regression:
    """Features on a design's rows, and their Gram matrices.

    The features are one tensor that all components share, or one for each that covers `design.rows(c)`.
    Sums over rows are always float64, whatever the precision of the products.
    """

    def __init__(self, design: Design, features: Tensor | Sequence[Tensor]) -> None:
        self.design, self._are_alike = design, isinstance(features, Tensor)
        groups = range(design.n_components)
        self.features = [
            features[design.rows(c)] if isinstance(features, Tensor) else features[c] for c in groups
        ]
        self._offsets = [design.rows(component).start for component in groups]
        ends, width = design.counts.cumsum().tolist(), max(design.n_draws, self.features[-1].shape[1])
        self.cells = [
            Cell(*divmod(cell, design.n_actions), rows)
            for cell, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
            for rows in spans(slice(start, end), width, design.inputs.device)
        ]
        self._weights = design.weights.to(design.precision)
        self.action_basis = design.tensor(np.c_[np.ones(design.n_actions), helmert(design.n_actions).T])
        self.shared_gram = torch.stack([self._gram(group, 0, 0) for group in groups])
        self.cross_gram = self.own_gram = list(self.shared_gram[1:])
        if not self._are_alike:
            self.cross_gram = [self._gram(group, group, 0) for group in groups[1:]]
            self.own_gram = [self._gram(group, group, group) for group in groups[1:]]

    def _at(self, component: int, cell: Cell) -> Tensor:
        offset = self._offsets[component]
        return self.features[component][cell.rows.start - offset : cell.rows.stop - offset]

    def _gram(self, group: int, left: int, right: int) -> Tensor:
        by_action: dict[int, Tensor] = {}
        for cell in self.cells:
            if cell.group == group:
                weighted = self._at(left, cell).T * self.design.weights[cell.rows]
                _add(by_action, cell.action, weighted @ self._at(right, cell).double())
        pairs = self.action_basis[:, :, None] * self.action_basis[:, None, :]
        return (
            torch.einsum("aij,apq->ipjq", pairs, torch.stack([*by_action.values()])).flatten(2).flatten(0, 1)
        )

    def statistics(self, targets: Callable[[Cell], Tensor]) -> SufficientStatistics:
        """Features times each cell's (draw, row) targets, in the targets' precision."""
        groups = range(self.design.n_components)
        sums: dict[tuple[int, int], dict[int, Tensor]] = {}
        for cell in self.cells:
            values = targets(cell)
            weights = self.design.weights if values.dtype == torch.float64 else self._weights
            weighted = values * weights[cell.rows]
            for component in {0} if self._are_alike else {0, cell.group}:
                product = weighted @ self._at(component, cell).to(weighted.dtype)
                _add(sums.setdefault((cell.group, component), {}), cell.action, product.double())
        found = {
            key: (self.action_basis.T @ torch.stack([*by_action.values()], dim=1)).flatten(1)
            for key, by_action in sums.items()
        }
        return SufficientStatistics(
            shared=torch.stack([found[group, 0] for group in groups], dim=1),
            own=[found[group, 0 if self._are_alike else group] for group in groups[1:]],
        )

    def fitted_at(self, coefficients: Sequence[Tensor], cell: Cell) -> Tensor:
        """(draw, row) values at one cell."""
        precision = self.design.precision
        parts = (coefficients[c][:, cell.action].to(precision) @ self._at(c, cell).T for c in {0, cell.group})
        return sum(parts, next(parts))

    def fitted(self, coefficients: Sequence[Tensor]) -> Tensor:
        return torch.cat([self.fitted_at(coefficients, cell) for cell in self.cells], dim=1)

    def coefficient_scales(self, prior: Tensor, component: int) -> Tensor:
        """(block, component, term) scales, spread over one component's coefficients."""
        is_contrast = np.arange(self.design.n_actions) > 0
        is_slope = np.arange(self.features[component].shape[1]) > 0
        terms = (2 * is_contrast[:, None] + is_slope).ravel()
        return prior[:, component, torch.as_tensor(terms, device=prior.device)]


@dataclass(frozen=True)
class SufficientStatistics:
    shared: Tensor
    """(draw, group, coefficient)"""
    own: list[Tensor]
    """(draw, coefficient) for each foreground group"""

    def __add__(self, other: SufficientStatistics) -> SufficientStatistics:
        return SufficientStatistics(
            self.shared + other.shared, [a + b for a, b in zip(self.own, other.own, strict=True)]
        )


def _cholesky_plus_identity(matrix: Tensor) -> Tensor:
    # Rounding grows with the diagonal, and nearly noise-free targets make it huge.
    ridge = 1 + 1e-13 * matrix.diagonal(dim1=-2, dim2=-1).detach().abs().amax(-1, keepdim=True)
    return torch.linalg.cholesky(matrix + torch.diag_embed(ridge.expand(matrix.shape[:-1])))


class BlockCholesky:
    """The Cholesky factor of the posterior precision, for coefficients in units of their prior scale."""

    def __init__(self, regression: Regression, scales: Scales) -> None:
        self.precision = scales.noise**-2
        self.spread = [
            regression.coefficient_scales(scales.prior, component)[:, :, None]
            for component in range(regression.design.n_components)
        ]
        shared = self.spread[0]
        schur = shared * torch.einsum("bg,gij->bij", self.precision, regression.shared_gram) * shared.mT
        self.own, self.cross = [], []
        for group, (own, cross) in enumerate(zip(regression.own_gram, regression.cross_gram, strict=True), 1):
            weighted = self.precision[:, group, None, None] * self.spread[group]
            self.own.append(_cholesky_plus_identity(weighted * own * self.spread[group].mT))
            self.cross.append(solve_triangular(self.own[-1], weighted * cross * shared.mT, upper=False))
            schur = schur - self.cross[-1].mT @ self.cross[-1]
        self.shared = _cholesky_plus_identity(schur)

    def half_log_determinant(self) -> Tensor:
        diagonals = [factor.diagonal(dim1=-2, dim2=-1) for factor in (self.shared, *self.own)]
        return torch.cat(diagonals, dim=-1).log().sum(-1)

    def right_side(self, statistics: SufficientStatistics) -> list[Tensor]:
        """Per component, (block, coefficient, draw in block)."""
        blocks = len(self.precision)
        shared = torch.einsum("bg,bdgi->bid", self.precision, to_blocks(statistics.shared, blocks))
        own = [
            self.precision[:, group, None, None] * to_blocks(statistic, blocks).mT
            for group, statistic in enumerate(statistics.own, 1)
        ]
        return [spread * side for spread, side in zip(self.spread, [shared, *own], strict=True)]

    def forward(self, right: Sequence[Tensor]) -> list[Tensor]:
        own = [solve_triangular(f, side, upper=False) for f, side in zip(self.own, right[1:], strict=True)]
        reduced = right[0]
        for cross, solved in zip(self.cross, own, strict=True):
            reduced = reduced - cross.mT @ solved
        return [solve_triangular(self.shared, reduced, upper=False), *own]

    def solve(self, right: Sequence[Tensor]) -> list[Tensor]:
        halfway = self.forward(right)
        shared = solve_triangular(self.shared.mT, halfway[0], upper=True)
        own = [
            solve_triangular(factor.mT, side - cross @ shared, upper=True)
            for factor, cross, side in zip(self.own, self.cross, halfway[1:], strict=True)
        ]
        return [shared, *own]


class MarginalLikelihood:
    """The log marginal likelihood of (row,) targets, for each block of scales."""

    def __init__(self, regression: Regression, targets: Tensor) -> None:
        design = regression.design
        self.regression = regression
        self.statistics = regression.statistics(lambda cell: targets[None, cell.rows])
        groups = [design.group_rows(group) for group in range(design.n_components)]
        self.squares = torch.stack([design.weights[rows] @ targets[rows] ** 2 for rows in groups])
        self.sizes = design.tensor(design.counts.sum(1))

    def __call__(self, scales: Scales) -> Tensor:
        factor = BlockCholesky(self.regression, scales)
        explained = torch.cat(factor.forward(factor.right_side(self.statistics)), dim=1).square().sum((1, 2))
        misfit = factor.precision @ self.squares - explained
        return -0.5 * misfit - factor.half_log_determinant() - scales.noise.log() @ self.sizes


class RandomizeThenOptimize:
    """Refits every draw to its own targets, holding its draw from the prior and its noise fixed.

    With Gaussian noise these are exact posterior draws given the scales. With `robust`, the noise
    is the rows' own residuals times the design's perturbation, which gives the sandwich covariance,
    and the design's twicing applies.
    `nystrom_residual` is the (draw, row) part of each prior draw that the features cannot express.

    References:
        Papandreou and Yuille (2010), Gaussian sampling by local perturbations, NeurIPS.
        Twicing: Tukey (1977), Exploratory Data Analysis.
    """

    def __init__(
        self,
        regression: Regression,
        scales: Scales,
        targets: Tensor,
        rng: np.random.Generator,
        robust: bool,
        nystrom_residual: Tensor | None = None,
    ) -> None:
        design = regression.design
        self.regression = regression
        self.factor = BlockCholesky(regression, scales)
        self.centre, _ = location_and_scale(design, targets)
        self.prior_draws = [
            to_blocks(design.tensor(rng.standard_normal((design.n_draws, spread.shape[1]))), len(spread)).mT
            for spread in self.factor.spread
        ]
        noise_sd, precision = per_draw(scales.noise, design.n_draws).to(design.precision), design.precision

        def less_nystrom(values: Tensor, cell: Cell) -> Tensor:
            return values if nystrom_residual is None else values - nystrom_residual[:, cell.rows]

        def gaussian(cell: Cell) -> Tensor:
            spread = design.weights[cell.rows].clamp_min(1e-12).rsqrt().to(precision)
            standard = rng.standard_normal((design.n_draws, len(spread)), np.float32)
            noise = torch.as_tensor(standard, device=spread.device) * spread
            return less_nystrom(noise.mul_(noise_sd[:, cell.group, None]), cell)

        def resampled(cell: Cell) -> Tensor:
            # Residuals about the mean fit are too small where leverage is high. Residuals about a
            # posterior draw have the right size; a neighbour's keeps them apart from this draw's prior.
            residuals = targets[cell.rows].to(precision) - regression.fitted_at(drawn, cell)
            residuals = less_nystrom(residuals, cell)
            noise = design.perturbation(cell.rows).mul_(residuals.roll(1, 0))
            return less_nystrom(noise.addr_(design.twicing.to(precision), residuals.mean(0)), cell)

        # SufficientStatistics are linear in the targets, so the noise need not be kept row by row.
        self.noise = regression.statistics(gaussian)
        if robust:
            drawn = self.solve(targets[None])
            self.noise = regression.statistics(resampled)

    def solve(self, targets: Tensor) -> list[Tensor]:
        """Per component, (draw, action, feature) coefficients for (draw, row) targets."""
        design = self.regression.design
        statistics = self.regression.statistics(lambda cell: targets[:, cell.rows] - self.centre)
        right = self.factor.right_side(statistics + self.noise)
        solved = self.factor.solve(
            [side + prior for side, prior in zip(right, self.prior_draws, strict=True)]
        )
        coefficients = [
            self.regression.action_basis
            @ from_blocks((spread * unit).mT, design.n_draws).unflatten(1, (design.n_actions, -1))
            for spread, unit in zip(self.factor.spread, solved, strict=True)
        ]
        coefficients[0][:, :, 0] += self.centre
        return coefficients
