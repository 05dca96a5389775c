"""Learning the scales from one tuning's targets to the next, for any class with Gaussian coefficients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .._blocks import block_size
from .._resampling import location_and_scale
from ..base import Design
from . import inference
from .cholesky import Scales
from .likelihood import MarginalLikelihood
from .priors import Likelihood, Pooling, Priors, ScalePrior, check_priors
from .regression import Regression
from .terms import StateTerms

FEWEST_SAMPLES, MOST_SAMPLES = 8, 32
"""Posterior samples of the scales that the draws are spread over. Each costs a factorization. Set by hand."""
_CHEAP_NUMBERS, _MOST_NUMBERS = 2**21, 2**25
"""In all the samples' factors: what costs no time to speak of, and a quarter of a gigabyte."""


def affordable_samples(regression: Regression, fewest: int = FEWEST_SAMPLES, most: int = MOST_SAMPLES) -> int:
    """More than `fewest` where they are cheap, fewer only where memory forbids. Each gets as many draws."""
    layout, draws = regression.layout, regression.design.n_draws
    numbers = layout.shape.numbers(layout.width, layout.features) + regression.grams.numel()
    wanted = np.clip(_CHEAP_NUMBERS / numbers, fewest, most)
    return block_size(draws, block_size(draws, max(2, int(min(wanted, _MOST_NUMBERS / numbers)))))


def standardized(design: Design, targets: Tensor) -> tuple[Tensor, float]:
    """The targets, and their unit."""
    centre, unit = location_and_scale(design, targets)
    return (targets - centre) / unit, unit.item()


class ScaleTuner:
    """Each search for the mode starts from the last."""

    mode: Tensor

    def __init__(self, priors: Priors | None, terms: StateTerms | None = None) -> None:
        check_priors(priors)
        self._stated, self._terms = priors or {}, terms or StateTerms()
        self.pooling = Pooling()

    def prior(self, design: Design, unit: float) -> ScalePrior:
        return ScalePrior(design, self._terms, self._stated, unit, self.pooling)

    def pool(self, likelihood: MarginalLikelihood) -> None:
        """Learn from the residuals of a rough fit how many rows it takes to know a variance."""
        prior = ScalePrior(likelihood.regression.design, self._terms)
        self.pooling = Pooling(likelihood.kurtosis(prior.scales(prior.start()[None])))

    def search(
        self, design: Design, unit: float, likelihood: Likelihood, final: bool, also: Sequence[Tensor] = ()
    ) -> bool:
        """Whether the mode was found."""
        self.mode, is_found = inference.find_mode(
            self.prior(design, unit), likelihood, getattr(self, "mode", None), final, also
        )
        return is_found

    def sample(
        self, likelihood: MarginalLikelihood, unit: float, samples: int, rng: np.random.Generator
    ) -> Tensor:
        """Points around the last mode."""
        prior = self.prior(likelihood.regression.design, unit)
        return inference.sample_scales(prior, likelihood, self.mode, samples, rng)

    def prior_scales(self, design: Design, targets: Tensor, rng: np.random.Generator) -> Scales:
        """One sample for each draw, in the targets' units."""
        prior = self.prior(design, standardized(design, targets)[1])
        return prior.scales(prior.sample(design.n_draws, rng), prior.unit)
