"""The Gaussian nested regression behind the linear, Gaussian process and neural classes.

Each component is linear in its own features, whose first column is 1. Its coefficients are split
into what all actions share and contrasts between actions, which gives four independent terms
(`TERMS`), each with its own prior scale. Groups meet only through the shared component, so the
precision matrix is a block arrow, and its factor costs time linear in the number of groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import helmert
from torch import Tensor
from torch.linalg import solve_triangular

from ._blocks import from_blocks, per_draw, to_blocks
from .base import Design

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
    return (coefficients @ features.T).transpose(1, 2)


def taken(values: Tensor, actions: Tensor) -> Tensor:
    """(draw, row, action) at each row's own action."""
    return values.gather(2, actions[None, :, None].expand(len(values), -1, 1)).squeeze(2)


def location_and_scale(design: Design, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The origin and unit of the targets, which make every prior follow the data's scale."""
    share = design.weights / design.weights.sum()
    centre = (share * targets).sum() * design.shared
    spread = (share * (targets - centre) ** 2).sum().sqrt()
    # Constant targets have no spread but rounding, which must not become the unit.
    return centre, torch.maximum(spread, 1e-6 * centre.abs()).clamp_min(1e-100)


class Regression:
    """Features on a design's rows, and their Gram matrices. `features[c]` covers `design.rows(c)`."""

    def __init__(self, design: Design, features: Sequence[Tensor]) -> None:
        self.design = design
        self.features = features
        contrasts = helmert(design.n_actions).T
        self.action_basis = design.tensor(np.c_[np.ones(design.n_actions), contrasts])
        foreground = range(1, design.n_components)
        self.shared_gram = torch.stack([self._gram(group, 0, 0) for group in range(design.n_components)])
        self.cross_gram = [self._gram(group, group, 0) for group in foreground]
        self.own_gram = [self._gram(group, group, group) for group in foreground]

    def _cells(self, group: int) -> Iterator[slice]:
        start = self.design.group_rows(group).start
        for count in self.design.counts[group].tolist():
            yield slice(start, start + count)
            start += count

    def _cell_features(self, component: int, cell: slice) -> Tensor:
        offset = self.design.rows(component).start
        return self.features[component][cell.start - offset : cell.stop - offset]

    def _gram(self, group: int, left: int, right: int) -> Tensor:
        by_action = torch.stack(
            [
                (self._cell_features(left, cell).T * self.design.weights[cell])
                @ self._cell_features(right, cell)
                for cell in self._cells(group)
            ]
        )
        pairs = self.action_basis[:, :, None] * self.action_basis[:, None, :]
        return torch.einsum("aij,apq->ipjq", pairs, by_action).flatten(2).flatten(0, 1)

    def _score(self, weighted: Tensor, group: int, component: int) -> Tensor:
        by_action = [weighted[:, cell] @ self._cell_features(component, cell) for cell in self._cells(group)]
        return (self.action_basis.T @ torch.stack(by_action, dim=1)).flatten(1)

    def scores(self, targets: Tensor) -> Scores:
        """Features times (draw, row) targets."""
        weighted = targets * self.design.weights
        groups = range(self.design.n_components)
        return Scores(
            shared=torch.stack([self._score(weighted, group, 0) for group in groups], dim=1),
            own=[self._score(weighted, group, group) for group in groups[1:]],
        )

    def fitted(self, coefficients: Sequence[Tensor]) -> Tensor:
        """(draw, row) values at the design's own rows."""
        cells = []
        for group in range(self.design.n_components):
            for action, cell in enumerate(self._cells(group)):
                parts = (coefficients[c][:, action] @ self._cell_features(c, cell).T for c in {0, group})
                cells.append(sum(parts, next(parts)))
        return torch.cat(cells, dim=1)

    def coefficient_scales(self, prior: Tensor, component: int) -> Tensor:
        """(block, component, term) scales, spread over one component's coefficients."""
        is_contrast = np.arange(self.design.n_actions) > 0
        is_slope = np.arange(self.features[component].shape[1]) > 0
        terms = (2 * is_contrast[:, None] + is_slope).ravel()
        return prior[:, component, torch.as_tensor(terms, device=prior.device)]


@dataclass(frozen=True)
class Scores:
    shared: Tensor
    """(draw, group, coefficient)"""
    own: list[Tensor]
    """(draw, coefficient) for each foreground group"""


def _cholesky_plus_identity(matrix: Tensor) -> Tensor:
    # Rounding grows with the diagonal, and nearly noise-free targets make it huge.
    ridge = 1 + 1e-13 * matrix.diagonal(dim1=-2, dim2=-1).detach().abs().amax(-1, keepdim=True)
    return torch.linalg.cholesky(matrix + torch.diag_embed(ridge.expand(matrix.shape[:-1])))


class Factor:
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

    def right_side(self, scores: Scores) -> list[Tensor]:
        """Per component, (block, coefficient, draw in block)."""
        blocks = len(self.precision)
        shared = torch.einsum("bg,bdgi->bid", self.precision, to_blocks(scores.shared, blocks))
        own = [
            self.precision[:, group, None, None] * to_blocks(score, blocks).mT
            for group, score in enumerate(scores.own, 1)
        ]
        return [spread * side for spread, side in zip(self.spread, [shared, *own], strict=True)]

    def forward(self, right: Sequence[Tensor]) -> list[Tensor]:
        own = [solve_triangular(f, side, upper=False) for f, side in zip(self.own, right[1:], strict=True)]
        remainder = right[0]
        for cross, solved in zip(self.cross, own, strict=True):
            remainder = remainder - cross.mT @ solved
        return [solve_triangular(self.shared, remainder, upper=False), *own]

    def solve(self, right: Sequence[Tensor]) -> list[Tensor]:
        halfway = self.forward(right)
        shared = solve_triangular(self.shared.mT, halfway[0], upper=True)
        own = [
            solve_triangular(factor.mT, side - cross @ shared, upper=True)
            for factor, cross, side in zip(self.own, self.cross, halfway[1:], strict=True)
        ]
        return [shared, *own]


class Evidence:
    """The log marginal likelihood of (row,) targets, for each block of scales."""

    def __init__(self, regression: Regression, targets: Tensor) -> None:
        design = regression.design
        self.regression = regression
        self.scores = regression.scores(targets[None])
        groups = [design.group_rows(group) for group in range(design.n_components)]
        self.squares = torch.stack([design.weights[rows] @ targets[rows] ** 2 for rows in groups])
        self.sizes = design.tensor(design.counts.sum(1))

    def __call__(self, scales: Scales) -> Tensor:
        factor = Factor(self.regression, scales)
        explained = torch.cat(factor.forward(factor.right_side(self.scores)), dim=1).square().sum((1, 2))
        misfit = factor.precision @ self.squares - explained
        return -0.5 * misfit - factor.half_log_determinant() - scales.noise.log() @ self.sizes


class DrawSolver:
    """Refits every draw to its own targets, holding its draw from the prior and its noise fixed.

    With Gaussian noise these are exact posterior draws given the scales. With `robust`, the noise
    is the rows' own residuals times the design's perturbation, which gives the sandwich covariance,
    and the design's twicing applies.
    `remainder` is the (draw, row) part of each prior draw that the features cannot express.
    """

    def __init__(
        self,
        regression: Regression,
        scales: Scales,
        targets: Tensor,
        rng: np.random.Generator,
        robust: bool,
        remainder: Tensor | float = 0.0,
    ) -> None:
        design = regression.design
        self.regression = regression
        self.factor = Factor(regression, scales)
        self.centre, _ = location_and_scale(design, targets)
        self.prior_draws = [
            to_blocks(design.tensor(rng.standard_normal((design.n_draws, spread.shape[1]))), len(spread)).mT
            for spread in self.factor.spread
        ]
        group_of_row = np.repeat(np.arange(design.n_components), design.counts.sum(1))
        noise_sd = per_draw(scales.noise, design.n_draws)[
            :, torch.as_tensor(group_of_row, device=targets.device)
        ]
        noise = design.tensor(rng.standard_normal(noise_sd.shape)) * noise_sd
        self.shift = noise / design.weights.clamp_min(1e-12).sqrt() - remainder - self.centre
        if robust:
            # Residuals about the mean fit are too small where leverage is high. Residuals about a
            # posterior draw have the right size; a neighbour's keeps them apart from this draw's prior.
            residuals = targets - regression.fitted(self.solve(targets[None])) - remainder
            noise = design.perturbation * residuals.roll(1, 0) + design.twicing[:, None] * residuals.mean(0)
            self.shift = noise - remainder - self.centre

    def solve(self, targets: Tensor) -> list[Tensor]:
        """Per component, (draw, action, feature) coefficients for (draw, row) targets."""
        design = self.regression.design
        right = self.factor.right_side(self.regression.scores(targets + self.shift))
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
