"""Posterior draws of a nested regression's coefficients, given samples of its scales."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._blocks import add_at, from_blocks, per_draw, to_blocks
from .._resampling import device_generator, location_and_scale
from .cholesky import BlockCholesky, Scales
from .priors import Pooling
from .regression import Cell, Regression

_NEGLIGIBLE = 1e-3
"""A share of a variance that is not worth a pass over the rows."""
_CORRELATION_DRAWS = 32


def _within_correlation(residuals: Tensor, clusters: NDArray[np.int64]) -> float:
    """Between two rows of a cluster, from (draw, row) residuals.

    References:
        Liang and Zeger (1986), Longitudinal data analysis using generalized linear models, Biometrika 73(1).
    """
    sizes, residuals = np.bincount(clusters), residuals.double()
    index = torch.as_tensor(clusters, device=residuals.device)
    sums = add_at(residuals.new_zeros(len(sizes), len(residuals)), index, residuals.T.contiguous())
    ratio = (sums.square().sum() / residuals.square().sum().clamp_min(1e-300)).item()
    return float(np.clip((ratio - 1) * len(clusters) / (sizes @ (sizes - 1)), 0, 1))


def _widening(regression: Regression, scales: Scales) -> Tensor:
    """(component, term) multiples of the groups' draws from the prior.

    A term that adds up h times over the refits is shrunk, at their fixed point, as by a prior of h times the
    variance, so its draws must have that variance too. For a level h is the horizon. For the state it lies
    between 1 and that, and their geometric mean stands in.
    """
    widening, horizon = torch.ones_like(scales.prior[0]), regression.design.horizon
    widening[1:, 0], widening[1:, 1 : len(regression.terms.names)] = horizon**0.5, horizon**0.25
    return widening


def prior_coefficients(
    regression: Regression, scales: Scales, targets: Tensor, rng: np.random.Generator
) -> Tensor:
    """(component, draw, action, feature) draws from the prior, given each draw's own scales."""
    design, layout, basis = regression.design, regression.layout, regression.design.action_basis
    terms = len(regression.terms.names) * basis.whole_parts[:, None] + regression.terms.of_features(
        layout.features
    )
    spread = scales.prior.transpose(0, 1)[:, :, design.tensor(terms).long()]
    spread[1:, :, :, layout.width :], spread[0, :, 1:, layout.width :] = 0, 0
    drawn = design.tensor(basis.whole) @ (spread * design.tensor(rng.standard_normal(spread.shape)))
    coefficients = regression.unrotated(drawn)
    coefficients[0, :, :, 0] += location_and_scale(design, targets)[0]
    return coefficients


class RandomizeThenOptimize:
    """Refits every draw to its own targets, holding its draw from the prior and its noise fixed.

    With Gaussian noise these are exact posterior draws given the scales. With `robust`, the noise
    is the rows' own residuals times the design's perturbation, which gives the sandwich covariance,
    and the design's bias correction applies. Without, the rows of a cluster are equally correlated.
    `unexpressed` is the (draw, row) part of each prior draw that the features cannot express.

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
        unexpressed: Tensor | None = None,
        pooling: Pooling | None = None,
    ) -> None:
        design, precision = regression.design, regression.design.precision
        self.regression, self._n_samples = regression, len(scales.noise)
        self._factor = BlockCholesky(regression.layout, regression.grams, scales)
        self._centre, _ = location_and_scale(design, targets)
        generator = device_generator(rng, targets.device)

        def normal(*shape: int) -> Tensor:
            return torch.randn(
                design.n_draws, *shape, generator=generator, dtype=torch.float32, device=targets.device
            )

        widening = _widening(regression, scales).flatten()
        self._prior_draws = [
            self._by_sample(normal(*tier.scales.shape) * widening[tier.scales]) for tier in self._factor.tiers
        ]
        noise_sd = per_draw(scales.noise, design.n_draws).to(precision)

        def expressible(values: Tensor, cell: Cell) -> Tensor:
            return values if unexpressed is None else values - unexpressed[:, cell.rows]

        def spread(cell: Cell) -> Tensor:
            return design.weights[cell.rows].clamp_min(1e-12).rsqrt().to(precision)

        def gaussian(cell: Cell, correlation: float = 0) -> Tensor:
            noise = normal(len(cell.features)).to(precision)
            if correlation:
                noise = (1 - correlation) ** 0.5 * noise + correlation**0.5 * design.perturbation(cell.rows)
            return expressible(noise.mul_(spread(cell)).mul_(noise_sd[:, cell.group, None]), cell)

        def residuals(cell: Cell) -> Tensor:
            # Residuals about the mean fit are too small where leverage is high. Residuals about a
            # posterior draw have the right size.
            return expressible(targets[cell.rows].to(precision) - regression.fitted_at(drawn, cell), cell)

        variances, rows = scales.noise.square().mean(0), design.counts.sum(1)
        expected = variances.clamp_min(variances @ design.tensor(rows / rows.sum()))
        if design.background_dominates:
            expected[0] = variances[0]
        pooled_shares = (pooling or Pooling()).weights(design.counts)

        def resampled(cell: Cell) -> Tensor:
            own = residuals(cell)
            # A neighbour's residuals keep them apart from this draw's prior.
            noise = design.perturbation(cell.rows).mul_(own.roll(1, 0))
            noise.addr_(design.twicing.to(precision), own.mean(0))
            # A few rows may just have missed the rare outcomes, so their variance is drawn up to the usual.
            if (share := pooled_shares[cell.group, cell.action]) > _NEGLIGIBLE and len(cell.features):
                missing = (expected[cell.group] - (own / spread(cell)).square().mean()).clamp_min(0)
                noise.addcmul_(normal(len(cell.features)), spread(cell) * (share * missing).sqrt())
            return expressible(noise, cell)

        # The statistics are linear in the targets, so the noise need not be kept row by row.
        self._noise = regression.statistics(gaussian)
        if robust:
            drawn = self.solve(targets[None])
            self._noise = regression.statistics(resampled)
        elif len(np.unique(design.clusters)) < len(design.clusters):
            drawn = self.solve(targets[None])
            standard = [
                residuals(cell)[:_CORRELATION_DRAWS] / (spread(cell) * variances[cell.group].sqrt())
                for cell in regression.cells
            ]
            correlation = _within_correlation(torch.cat(standard, dim=1), design.clusters)
            self._noise = regression.statistics(lambda cell: gaussian(cell, correlation))

    def _by_sample(self, by_draw: Tensor) -> Tensor:
        """(draw, ...) as (sample, ..., draw of that sample)."""
        return to_blocks(by_draw, self._n_samples).movedim(1, -1).contiguous()

    def solve(self, targets: Tensor) -> Tensor:
        """(component, draw, action, feature) coefficients for (draw, row) targets."""
        statistics = (
            self.regression.statistics(lambda cell: targets[:, cell.rows] - self._centre) + self._noise
        )
        _, solved = self._factor.backward(
            self._factor.forward(self._by_sample(statistics), self._prior_draws)
        )
        by_draw = from_blocks(solved.movedim(-1, 1), self.regression.design.n_draws)
        coefficients = self.regression.unrotated(by_draw).transpose(0, 1).contiguous()
        coefficients[0, :, :, 0] += self._centre
        return coefficients
