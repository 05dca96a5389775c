"""Posterior draws of a nested regression's coefficients, given samples of its scales."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._blocks import from_blocks, per_draw, to_blocks
from .._resampling import device_generator, location_and_scale
from .cholesky import BlockCholesky, Scales
from .regression import Cell, Regression


class RandomizeThenOptimize:
    """Refits every draw to its own targets, holding its draw from the prior and its noise fixed.

    With Gaussian noise these are exact posterior draws given the scales. With `robust`, the noise
    is the rows' own residuals times the design's perturbation, which gives the sandwich covariance,
    and the design's bias correction applies.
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

        self._prior_draws = [
            self._by_sample(normal(*tier.scales.shape).double()) for tier in self._factor.tiers
        ]
        noise_sd = per_draw(scales.noise, design.n_draws).to(precision)

        def expressible(values: Tensor, cell: Cell) -> Tensor:
            return values if unexpressed is None else values - unexpressed[:, cell.rows]

        def gaussian(cell: Cell) -> Tensor:
            spread = design.weights[cell.rows].clamp_min(1e-12).rsqrt().to(precision)
            return expressible((normal(len(spread)) * spread).mul_(noise_sd[:, cell.group, None]), cell)

        def resampled(cell: Cell) -> Tensor:
            # Residuals about the mean fit are too small where leverage is high. Residuals about a
            # posterior draw have the right size; a neighbour's keeps them apart from this draw's prior.
            residuals = expressible(
                targets[cell.rows].to(precision) - regression.fitted_at(drawn, cell), cell
            )
            noise = design.perturbation(cell.rows).mul_(residuals.roll(1, 0))
            return expressible(noise.addr_(design.twicing.to(precision), residuals.mean(0)), cell)

        # The statistics are linear in the targets, so the noise need not be kept row by row.
        self._noise = regression.statistics(gaussian)
        if robust:
            drawn = self.solve(targets[None])
            self._noise = regression.statistics(resampled)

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
