"""The Pyro model of a nested regression's scales, with the coefficients integrated out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from scipy.interpolate import PchipInterpolator
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..base import Design
from .regression import TERMS, Scales

BLOCKS = 8
"""Posterior samples of the scales that the draws are spread over. Each costs a factorization. Set by hand."""

# Weakly informative, in units of the targets' standard deviation (Gelman, 2006, Prior distributions for
# variance parameters in hierarchical models, Bayesian Analysis 1(3)).
INTERCEPT_SCALE = 10.0
SHARED_PRIOR = 3.0
GROUP_PRIOR = 1.0
NOISE_FLOOR = 1e-3

_LOG_ODDS_OF_NO_DIFFERENCE = 3.0
"""Nats by which a group's own terms must raise the evidence to get half of the weight. Set by hand;
benchmarks.calibration measures the result."""

_STALE = 0.25
"""Nats per row by which a warm start may trail a fresh one. Set by hand."""
_LOG_BOUNDS = (-12.0, 5.0)
"""From far below the noise's floor to far above any prior."""
_SLICE_OFFSETS = np.array([-5, -2.5, -1.2, -0.5, -0.2, 0, 0.2, 0.5, 1.0, 2.0])
"""From the mode, in log scale. The lower tail is the long one."""

Likelihood = Callable[[Scales], Tensor]
"""Gives a log likelihood for each block."""


@dataclass(frozen=True)
class ScaleModel:
    """Half-normal priors on the scales. A point is the vector of their logarithms."""

    design: Design
    interactions: bool = True
    exchangeable: bool = False

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        foreground = self.design.n_components - 1
        distinct = min(foreground, 1) if self.exchangeable else foreground
        shapes = {
            "noise": (1,),
            "noise_ratio": (0 if self.exchangeable else foreground,),
            "shared": (len(TERMS) - 1,),
            "group": (distinct, len(TERMS)),
        }
        return {name: shape for name, shape in shapes.items() if shape[0]}

    def start(self) -> Tensor:
        starts = {"noise": 0.5, "noise_ratio": 1.0, "shared": 0.5, "group": 0.2}
        values = [np.full(shape, starts[name]).ravel() for name, shape in self._shapes.items()]
        return self.design.tensor(np.concatenate(values)).log()

    def _sites(self, points: Tensor) -> dict[str, Tensor]:
        parts = points.exp().split([int(np.prod(shape)) for shape in self._shapes.values()], dim=1)
        return {
            name: part.unflatten(1, shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def _assemble(self, sites: dict[str, Tensor]) -> Scales:
        shared = torch.nn.functional.pad(sites["shared"], (1, 0), value=INTERCEPT_SCALE)
        prior, noise = shared[:, None] * self.design.shared, sites["noise"]
        if "group" in sites:
            foreground = self.design.n_components - 1
            prior = torch.cat([prior, sites["group"].expand(-1, foreground, -1)], dim=1)
            noise = torch.cat([noise, noise * sites.get("noise_ratio", noise.new_ones(foreground))], dim=1)
        return Scales(prior * self.design.tensor([1, 1, 1, self.interactions]), noise + NOISE_FLOOR)

    @cached_property
    def _priors(self) -> dict[str, dist.TorchDistribution]:
        tensor = self.design.tensor
        return {
            "noise": dist.HalfNormal(tensor(1.0), validate_args=False),
            "noise_ratio": dist.LogNormal(tensor(0.0), tensor(0.5), validate_args=False),
            "shared": dist.HalfNormal(tensor(SHARED_PRIOR), validate_args=False),
            "group": dist.HalfNormal(tensor(GROUP_PRIOR), validate_args=False),
        }

    def log_density(self, points: Tensor, likelihood: Likelihood) -> Tensor:
        """Of one point, or of each of (block, scale) points. A trace would cost more than the sum itself."""
        sites, jacobian = self._sites(torch.atleast_2d(points)), points.sum(-1)
        prior = torch.cat([self._priors[name].log_prob(value).flatten(1) for name, value in sites.items()], 1)
        return (prior.sum(1) + likelihood(self._assemble(sites))).view_as(jacobian) + jacobian

    def scales(self, points: Tensor, unit: Tensor) -> Scales:
        """One block for each of the (block, scale) points, in the targets' own unit."""
        prior, noise = self._assemble(self._sites(points))
        return Scales(prior * unit, noise * unit)

    def mode(
        self, likelihood: Likelihood, start: Tensor, also: Sequence[Tensor] = (), steps: int = 40
    ) -> Tensor:
        """The most probable point. Log-scale parameters in `also` are maximized with it, in place."""
        # The first targets can be free of noise, when the state decides the reward. From the scales
        # that suited them, the gradient is so steep that the search leaps to fitting noise alone.
        lag = self.log_density(self.start(), likelihood) - self.log_density(start, likelihood)
        point = (self.start() if lag > _STALE * len(self.design.inputs) else start.clone()).requires_grad_()
        parameters = [point, *also]

        def loss_and_gradient(vector: np.ndarray) -> tuple[float, np.ndarray]:
            vector_to_parameters(self.design.tensor(vector.copy()), parameters)
            with torch.enable_grad():
                loss = -self.log_density(point, likelihood)
                gradient = parameters_to_vector(torch.autograd.grad(loss, parameters))
            return loss.item(), gradient.cpu().numpy()

        first = parameters_to_vector(parameters).detach().cpu().numpy()
        # Scaled so that the search takes modest first steps and stops within a fraction of a nat.
        size = np.sqrt(len(self.design.inputs))
        result = minimize(
            lambda vector: tuple(part / size for part in loss_and_gradient(vector)),
            first,
            jac=True,
            method="L-BFGS-B",
            bounds=[_LOG_BOUNDS] * len(first),
            options={"maxfun": steps, "maxiter": steps, "gtol": 0.2 / size, "ftol": 0.005 / size**2},
        )
        vector_to_parameters(self.design.tensor(result.x), parameters)
        return point.detach()

    def conditional_quantiles(
        self, likelihood: Likelihood, mode: Tensor, blocks: int, rng: np.random.Generator
    ) -> Tensor:
        """A Latin hypercube of points, each scale from its exact conditional density at the mode.

        The density of a scale near zero is far from normal, so it is traced on a grid.
        The noise is well determined and stays at its mode.
        """
        points = mode.repeat(blocks, 1)
        fine = np.linspace(_SLICE_OFFSETS[0], _SLICE_OFFSETS[-1], 1401)
        quantiles = (np.arange(blocks) + 0.5) / blocks
        for index in range(1 if self.exchangeable else self.design.n_components, len(mode)):
            moved = mode.repeat(len(_SLICE_OFFSETS), 1)
            moved[:, index] += self.design.tensor(_SLICE_OFFSETS)
            heights = self.log_density(moved, likelihood).cpu().numpy()
            density = np.exp(PchipInterpolator(_SLICE_OFFSETS, heights - heights.max())(fine))
            offsets = np.interp(quantiles, np.cumsum(density) / density.sum(), fine)
            points[:, index] += self.design.tensor(rng.permutation(offsets))
        return points

    def spike_and_slab(
        self, likelihood: Likelihood, mode: Tensor, points: Tensor, rng: np.random.Generator
    ) -> Tensor:
        """Set g_k to zero in a share of the blocks: the penalized-evidence weight of "k is no different".

        Half-normal priors alone leave too much room for a difference where there is none. A quarter
        of the blocks never merge, and where the rest do, these keep the group's level free:
        a difference too small to detect in one regression can still add up over many refits.
        """
        if self.exchangeable:
            return points
        points, blocks = points.clone(), len(points)
        differing = likelihood(self._assemble(self._sites(mode[None])))
        for first in range(self.design.n_components + len(TERMS) - 1, len(mode), len(TERMS)):
            own, merged = slice(first, first + len(TERMS)), mode.clone()
            merged[own] = -np.inf
            alike = (
                (
                    likelihood(self._assemble(self._sites(merged[None])))
                    - differing
                    + _LOG_ODDS_OF_NO_DIFFERENCE
                )
                .sigmoid()
                .item()
            )
            if alike > 0.5:
                points[:, first] = np.log(GROUP_PRIOR)
            chosen = rng.permutation(blocks)[: min(round(alike * blocks), blocks - blocks // 4)]
            points[torch.as_tensor(chosen, device=points.device), own] = -np.inf
        return points

    def sample(self, likelihood: Likelihood, mode: Tensor, blocks: int, rng: np.random.Generator) -> Tensor:
        """Points by the fast route; a single block stays at the mode."""
        points = self.conditional_quantiles(likelihood, mode, blocks, rng) if blocks > 1 else mode[None]
        return self.spike_and_slab(likelihood, mode, points, rng)

    def nuts(
        self, likelihood: Likelihood, mode: Tensor, chains: int, samples: int, rng: np.random.Generator
    ) -> Tensor:
        """(chain, sample, scale) points, each chain from its own start around the mode."""

        def potential(parameters: dict[str, Tensor]) -> Tensor:
            return -self.log_density(parameters["point"].clamp(*_LOG_BOUNDS), likelihood) + (
                (parameters["point"] - parameters["point"].clamp(*_LOG_BOUNDS)).square().sum()
            )

        runs = []
        for _ in range(chains):
            start = mode + self.design.tensor(rng.normal(0, 0.3, len(mode)))
            # Pyro's samplers draw from torch's global generators.
            with torch.random.fork_rng(devices=[mode.device] if mode.is_cuda else []), torch.enable_grad():
                seed = int(rng.integers(2**62))
                torch.default_generator.manual_seed(seed)
                if mode.is_cuda:
                    torch.cuda.default_generators[mode.device.index].manual_seed(seed)
                kernel = NUTS(potential_fn=potential, max_tree_depth=6)
                sampler = MCMC(
                    kernel, samples, samples, initial_params={"point": start}, disable_progbar=True
                )
                sampler.run()
            runs.append(sampler.get_samples()["point"].detach())
        return torch.stack(runs)
