"""The marginal likelihood of a nested regression's scales, with the coefficients integrated out."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from .._blocks import add_at, to_blocks
from .cholesky import BlockCholesky, Scales
from .regression import Regression


class MarginalLikelihood:
    """Of (row,) targets, in logarithms, for each sample of the scales."""

    def __init__(self, regression: Regression, targets: Tensor) -> None:
        design, self.regression, self._targets = regression.design, regression, targets
        statistics = regression.statistics(lambda cell: targets[None, cell.rows])
        self._statistics = to_blocks(statistics, 1).movedim(1, -1)
        squares = (design.weights * targets**2).split(design.counts.sum(1).tolist())
        self._squares = torch.stack([own.sum() for own in squares])
        self._sizes = design.tensor(design.counts.sum(1))

    def transformed(self, matrix: Tensor) -> MarginalLikelihood:
        """Where the features are multiplied by this matrix."""
        other = copy(self)
        other.regression, other._statistics = self.regression.transformed(matrix), matrix.T @ self._statistics
        return other

    def _factor(self, scales: Scales) -> BlockCholesky:
        return BlockCholesky(self.regression.layout, self.regression.grams, scales)

    def __call__(self, scales: Scales) -> Tensor:
        factor = self._factor(scales)
        explained = (
            torch.cat([tier.flatten(1) for tier in factor.forward(self._statistics)], 1).square().sum(1)
        )
        misfit = scales.noise**-2 @ self._squares - explained
        return -0.5 * misfit - factor.half_log_determinant() - scales.noise.log() @ self._sizes

    def residuals(self, scales: Scales) -> Tensor:
        """About the posterior mean, for one sample of the scales."""
        factor, regression = self._factor(scales), self.regression
        _, mean = factor.backward(factor.forward(self._statistics))
        return self._targets - regression.fitted(regression.unrotated(mean[0].movedim(-1, 1)))[0]

    def kurtosis(self, scales: Scales) -> float:
        squares = self.regression.design.weights * self.residuals(scales) ** 2 + 1e-30
        return (squares.square().mean() / squares.mean() ** 2).item()

    def around(self, scales: Scales) -> Conditionals:
        """For one sample of the scales."""
        with torch.enable_grad():
            factor = self._factor(Scales(scales.prior.detach().requires_grad_(), scales.noise))
            # The gradient of log det M is M⁻¹, so this gives each block's posterior covariance.
            precisions = [tier.precision for tier in factor.tiers]
            covariances = torch.autograd.grad(2 * factor.half_log_determinant().sum(), precisions)
        with torch.no_grad():
            means, _ = factor.backward(factor.forward(self._statistics))
        return Conditionals(
            [
                Blocks(tier.scales.view(-1, size), mean.reshape(-1, size), covariance.reshape(-1, size, size))
                for tier, mean, covariance in zip(factor.tiers, means, covariances, strict=True)
                if tier.scales.numel() and (size := tier.scales.shape[-1])
            ]
        )


class Blocks(NamedTuple):
    """The posterior of blocks of coefficients, each in units of its prior scale."""

    scales: Tensor
    """(block, coefficient) positions among the flattened (component, term) scales."""
    means: Tensor
    covariances: Tensor


class Conditionals:
    """How the log likelihood changes when some scales are multiplied, from one factorization for them all.

    It is exact for coefficients in one block, and treats those of different blocks as independent.
    `sets` numbers the (component, term) scales that change together, and has −1 for those that stay.
    Arguments and results are on the CPU.

    References:
        Friston and Penny (2011), Post hoc Bayesian model selection, NeuroImage 56(4).
    """

    def __init__(self, tiers: list[Blocks]) -> None:
        self.tiers = tiers

    def _split(self, sets: Tensor) -> Iterator[tuple[Tensor, Blocks]]:
        """Each set's coefficients in each block, with the set's number."""
        for scales, means, covariances in self.tiers:
            numbers = sets.flatten()[scales.cpu()]
            for number in numbers[0].unique().tolist():
                if number >= 0:
                    own = (numbers[0] == number).nonzero()[:, 0]
                    at = own.to(scales.device)
                    yield (
                        numbers[:, own[0]],
                        Blocks(scales[:, at], means[:, at], covariances[:, at][:, :, at]),
                    )

    def by_set(self, sets: Tensor, n_sets: int, multiples: Tensor) -> Tensor:
        """(multiple, set), where one set changes at a time."""
        total, squares = multiples.new_zeros(n_sets, len(multiples)), multiples**2
        for numbers, blocks in self._split(sets):
            # Many small decompositions are quicker on the CPU.
            variances, axes = torch.linalg.eigh(blocks.covariances.cpu())
            means, variances = (blocks.means.cpu()[:, None] @ axes).mT, variances.clamp(1e-15, 1)[..., None]
            ratios = variances + squares * (1 - variances)
            add_at(total, numbers, 0.5 * (means**2 * (squares - 1) / ratios - ratios.log()).sum(1))
        return total.T

    def rescaled(self, sets: Tensor, multiples: Tensor) -> tuple[Tensor, Conditionals]:
        """Where one set changes at a time, each scale by its own (component, term) multiple.

        Gives each set's change, and the conditionals of its scales from there.
        """
        total, tiers = multiples.new_zeros(int(sets.max()) + 1), []
        for numbers, (scales, means, covariances) in self._split(sets):
            own = multiples.to(means).flatten()[scales]
            mixed = torch.diag_embed(own**2) + covariances * (1 - own**2)[:, None]
            solved = torch.linalg.solve(mixed, torch.cat([means[..., None], covariances], dim=2))
            change = ((own**2 - 1) * means * solved[..., 0]).sum(1) - torch.linalg.slogdet(mixed)[1]
            add_at(total, numbers, 0.5 * change.cpu())
            tiers.append(
                Blocks(scales, own * solved[..., 0], own[..., None] * solved[..., 1:] / own[:, None])
            )
        return total, Conditionals(tiers)
