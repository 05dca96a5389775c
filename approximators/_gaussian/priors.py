"""The priors on a nested regression's scales, as Pyro distributions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ..base import Design
from .cholesky import Scales

# Weakly informative, in units of the targets' standard deviation (Gelman, 2006, Prior distributions for
# variance parameters in hierarchical models, Bayesian Analysis 1(3)).
INTERCEPT_SCALE = 10.0
SHARED_PRIOR = 3.0
GROUP_PRIOR = 1.0
NOISE_FLOOR = 1e-3

Likelihood = Callable[[Scales], Tensor]
"""Gives a log likelihood for each sample of the scales."""


@dataclass(frozen=True)
class ScalePrior:
    """Half-normal priors on the scales. A point is the vector of their logarithms."""

    design: Design
    interactions: bool = True
    exchangeable: bool = False

    @property
    def n_terms(self) -> int:
        return 2 * self.design.action_basis.n_parts

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        foreground = self.design.n_components - 1
        return {
            "noise": (1,),
            "noise_ratio": (0 if self.exchangeable else foreground,),
            "shared": (self.n_terms - 1,),
            "group": (min(foreground, 1) if self.exchangeable else foreground, self.n_terms),
        }

    @cached_property
    def _priors(self) -> dict[str, dist.TorchDistribution]:
        tensor = self.design.tensor
        return {
            "noise": dist.HalfNormal(tensor(1.0), validate_args=False),
            "noise_ratio": dist.LogNormal(tensor(0.0), tensor(0.5), validate_args=False),
            "shared": dist.HalfNormal(tensor(SHARED_PRIOR), validate_args=False),
            "group": dist.HalfNormal(tensor(GROUP_PRIOR), validate_args=False),
        }

    def point(self, **sites: object) -> Tensor:
        """From a value, or values, for each site."""
        values = [self.design.tensor(sites[name]).expand(shape) for name, shape in self._shapes.items()]
        return torch.cat([value.flatten() for value in values])

    def start(self) -> Tensor:
        return self.point(noise=0.5, noise_ratio=1.0, shared=0.5, group=0.2).log()

    def sites(self, points: Tensor) -> dict[str, Tensor]:
        """Views of (sample, scale) points."""
        parts = points.split([int(np.prod(shape)) for shape in self._shapes.values()], dim=1)
        return {
            name: part.unflatten(1, shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    @cached_property
    def _is_fitted(self) -> Tensor:
        """(component, term)"""
        fitted = np.ones((self.design.n_components, self.n_terms))
        fitted[0] = self.design.shared
        fitted[:, 3::2] *= self.interactions
        return self.design.tensor(fitted)

    def scales(self, points: Tensor, unit: Tensor | float = 1.0) -> Scales:
        """One sample for each of the (sample, scale) points."""
        sites, foreground = self.sites(points.exp()), self.design.n_components - 1
        shared = torch.nn.functional.pad(sites["shared"], (1, 0), value=INTERCEPT_SCALE)
        prior = torch.cat([shared[:, None], sites["group"].expand(-1, foreground, -1)], dim=1)
        ratios = points.new_ones(len(points), foreground) if self.exchangeable else sites["noise_ratio"]
        noise = sites["noise"] * torch.nn.functional.pad(ratios, (1, 0), value=1.0)
        return Scales(prior * self._is_fitted * unit, (noise + NOISE_FLOOR) * unit)

    def log_priors(self, points: Tensor) -> Tensor:
        """(sample, scale) the density of each logarithm."""
        sites = self.sites(points.exp()).items()
        return torch.cat([self._priors[name].log_prob(value).flatten(1) for name, value in sites], 1) + points

    def log_density(self, point: Tensor, likelihood: Likelihood) -> Tensor:
        """Of one point. A trace would cost more than the sum itself."""
        return self.log_priors(point[None]).sum() + likelihood(self.scales(point[None]))[0]
