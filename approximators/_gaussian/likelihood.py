"""The marginal likelihood of a nested regression's scales, with the coefficients integrated out."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._blocks import to_blocks
from .cholesky import BlockCholesky, Scales
from .regression import Regression


class MarginalLikelihood:
    """Of (row,) targets, in logarithms, for each sample of the scales."""

    def __init__(self, regression: Regression, targets: Tensor) -> None:
        design, self.regression = regression.design, regression
        statistics = regression.statistics(lambda cell: targets[None, cell.rows])
        self._statistics = to_blocks(statistics, 1).movedim(1, -1)
        groups = [design.group_rows(group) for group in range(design.n_components)]
        self._squares = torch.stack([design.weights[rows] @ targets[rows] ** 2 for rows in groups])
        self._sizes = design.tensor(design.counts.sum(1))

    def _factor(self, scales: Scales) -> BlockCholesky:
        return BlockCholesky(self.regression.layout, self.regression.grams, scales)

    def __call__(self, scales: Scales) -> Tensor:
        factor = self._factor(scales)
        explained = (
            torch.cat([tier.flatten(1) for tier in factor.forward(self._statistics)], 1).square().sum(1)
        )
        misfit = scales.noise**-2 @ self._squares - explained
        return -0.5 * misfit - factor.half_log_determinant() - scales.noise.log() @ self._sizes

    def around(self, scales: Scales) -> Conditionals:
        """For one sample of the scales."""
        with torch.enable_grad():
            factor = self._factor(Scales(scales.prior.detach().requires_grad_(), scales.noise))
            # The gradient of log det M is M⁻¹, so this gives each block's posterior covariance.
            precisions = [tier.precision for tier in factor.tiers]
            covariances = torch.autograd.grad(2 * factor.half_log_determinant().sum(), precisions)
        with torch.no_grad():
            means, _ = factor.backward(factor.forward(self._statistics))
        blocks = [
            (tier.scales.view(-1, size), mean.reshape(-1, size), covariance.reshape(-1, size, size))
            for tier, mean, covariance in zip(factor.tiers, means, covariances, strict=True)
            if tier.scales.numel() and (size := tier.scales.shape[-1])
        ]
        return Conditionals(blocks, *scales.prior.shape[1:])


class Conditionals:
    """How the log likelihood changes when some scales are multiplied, from one factorization for them all.

    It is exact for coefficients in one block, and treats those of different blocks as independent.

    References:
        Friston and Penny (2011), Post hoc Bayesian model selection, NeuroImage 56(4).
    """

    def __init__(self, blocks: list[tuple[Tensor, Tensor, Tensor]], n_components: int, n_terms: int) -> None:
        """Each tier's (block, coefficient) scales and posterior means, and their covariances."""
        self._blocks, self._n_components, self._n_terms = blocks, n_components, n_terms

    def _sets(self, together: int, first: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Runs of `together` scales: their numbers, and their coefficients' principal means and variances."""
        for scales, means, covariances in self._blocks:
            sets = scales // together
            for number in sets[0].unique().tolist():
                if number >= first:
                    own = (sets[0] == number).nonzero()[:, 0]
                    variances, axes = torch.linalg.eigh(covariances[:, own][:, :, own])
                    yield sets[:, own[0]], (means[:, None, own] @ axes)[:, 0], variances.clamp(1e-15, 1)

    def _changes(self, multiples: Tensor, together: int, first: int) -> Tensor:
        total = multiples.new_zeros(self._n_components * self._n_terms // together, len(multiples))
        for numbers, means, variances in self._sets(together, first):
            ratios = variances[..., None] + multiples**2 * (1 - variances[..., None])
            changes = 0.5 * (means[..., None] ** 2 * (multiples**2 - 1) / ratios - ratios.log())
            total.index_add_(0, numbers, changes.sum(1))
        return total

    def by_scale(self, multiples: Tensor) -> Tensor:
        """(component, term, multiple), where one scale changes at a time."""
        return self._changes(multiples, 1, 0).unflatten(0, (self._n_components, -1))

    def without_own_terms(self) -> Tensor:
        """(foreground group,) where all of one group's scales become 0."""
        return self._changes(self._blocks[0][1].new_zeros(1), self._n_terms, 1)[1:, 0]
