"""What a Gaussian process needs of its kernel, and the kernels that have a name."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import gpytorch
import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor
from torch.linalg import solve_triangular

SMOOTHNESS = {"matern32": 1.5, "matern52": 2.5, "rbf": math.inf}
WIDTH = 256
"""The features of the prior that the inducing points miss. Set by hand for speed."""
JITTER = 1e-9
"""Beside a prior variance of 1."""
LOG_SPREAD = 1.5
"""The prior standard deviation of a lengthscale's logarithm. Set by hand."""
_RANK_TOLERANCE = 5e-6
"""The share of its prior variance that the inducing points may leave out at any state."""


def typical_lengthscale(n_inputs: int) -> float:
    """Distances grow with the root of the dimension, and so must a plausible lengthscale."""
    return 2 * math.sqrt(n_inputs)


def pivots(covariance: Tensor) -> tuple[Tensor, int]:
    """Points in the order of the variance that each adds, and how many of them add any."""
    # LAPACK's pivoted Cholesky factorization is far quicker than GPyTorch's.
    _, order, rank, _ = dpstrf(covariance.detach().cpu().numpy(), _RANK_TOLERANCE)
    return torch.as_tensor(order - 1, device=covariance.device), rank


class Kernel(ABC):
    """A GPyTorch kernel whose prior variance is 1 on average over the states."""

    starts_near_mode: ClassVar[bool]
    """Whether short searches, on the inducing points of the last one, are enough to learn it."""
    module: gpytorch.kernels.Kernel
    searched: Tensor
    """The parameters to learn, on a log scale."""

    @abstractmethod
    def __call__(self, left: Tensor, right: Tensor) -> Tensor: ...

    @abstractmethod
    def variance(self, inputs: Tensor) -> Tensor:
        """(state,)"""

    @abstractmethod
    def root(self, points: Tensor) -> Tensor:
        """The lower Cholesky factor of the kernel at these points."""

    @abstractmethod
    def with_log_prior(self, log_likelihood: Callable[[], Tensor]) -> Tensor:
        """A likelihood that uses this kernel, plus the kernel's prior, as a function of `searched`."""

    def settle(self) -> None:  # noqa: B027
        """Take on the values at which a search has left `searched`."""

    @abstractmethod
    def choose_remainder(self, inducing: Tensor, candidates: Tensor, rng: np.random.Generator) -> None:
        """Fix the basis of `remainder`, which is then part of the state."""

    @abstractmethod
    def cache(self, inducing: Tensor, root: Tensor) -> None:
        """Compute what `remainder` needs, from the state."""

    @abstractmethod
    def remainder(self, inputs: Tensor, features: Tensor) -> Tensor:
        """(state, WIDTH) features of the prior that the inducing points' (state, point) features miss.

        They grow away from those points, so that the two together have the kernel's variance.
        """

    def quick(self, points: Tensor) -> Callable[[Tensor], Tensor]:
        """From a few inputs to their (state, point) covariances."""
        return torch.no_grad()(lambda inputs: self(inputs, points))

    @abstractmethod
    def get_state(self) -> dict[str, Tensor]: ...


class NamedKernel(Kernel):
    """With one lengthscale per input, and random Fourier features for the remainder.

    References:
        Rahimi and Recht (2007), Random features for large-scale kernel machines, NeurIPS.
    """

    starts_near_mode = True

    def __init__(self, name: str, lengthscale: Tensor, frequencies: Tensor) -> None:
        self._name, self._frequencies = name, frequencies
        n_inputs = lengthscale.shape[1]
        positive = gpytorch.constraints.Positive(transform=torch.exp, inv_transform=torch.log)
        options = {"ard_num_dims": n_inputs, "lengthscale_constraint": positive}
        if name == "rbf":
            module = gpytorch.kernels.RBFKernel(**options)
        else:
            module = gpytorch.kernels.MaternKernel(SMOOTHNESS[name], **options)
        self.module = module.to(lengthscale)
        self.searched = self.module.raw_lengthscale
        self.searched.data = lengthscale.log()
        self._prior = gpytorch.priors.NormalPrior(
            *lengthscale.new_tensor([math.log(typical_lengthscale(n_inputs)), LOG_SPREAD])
        )

    @classmethod
    def start(cls, name: str, inputs: Tensor, rng: np.random.Generator) -> NamedKernel:
        n_inputs = inputs.shape[1]
        frequencies = rng.standard_normal((n_inputs, WIDTH // 2))
        if name != "rbf":
            freedom = 2 * SMOOTHNESS[name]
            frequencies /= np.sqrt(rng.chisquare(freedom, WIDTH // 2) / freedom)
        lengthscale = inputs.new_full((1, n_inputs), typical_lengthscale(n_inputs))
        return cls(name, lengthscale, inputs.new_tensor(frequencies))

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        return self.module.forward(left, right)

    def variance(self, inputs: Tensor) -> Tensor:
        return inputs.new_ones(len(inputs))

    def root(self, points: Tensor) -> Tensor:
        # GPyTorch's distances are differences of squares, whose rounding grows as a lengthscale shrinks.
        jitter = JITTER + 1e-14 * ((points - points.mean(0)) / self.module.lengthscale.detach()).square().sum(
            1
        )
        return torch.linalg.cholesky(self(points, points) + jitter.diag())

    def with_log_prior(self, log_likelihood: Callable[[], Tensor]) -> Tensor:
        return log_likelihood() + self._prior.log_prob(self.searched).sum()

    def choose_remainder(self, inducing: Tensor, candidates: Tensor, rng: np.random.Generator) -> None:
        """The frequencies serve every lengthscale."""

    def cache(self, inducing: Tensor, root: Tensor) -> None:
        self._whitened_fourier = solve_triangular(root, self._fourier(inducing), upper=False)

    def _fourier(self, inputs: Tensor) -> Tensor:
        angles = inputs @ (self._frequencies / self.module.lengthscale.T).to(inputs.dtype)
        return torch.cat([angles.cos(), angles.sin()], dim=1).div_(math.sqrt(WIDTH // 2))

    def remainder(self, inputs: Tensor, features: Tensor) -> Tensor:
        whitened = self._whitened_fourier.to(features.dtype)
        remainder = self._fourier(inputs.to(features.dtype)).addmm_(features, whitened, alpha=-1)
        # It lies in the highest frequencies, where a finite sample is thin: restore its exact variance.
        variance = (1 - features.square().sum(1, keepdim=True)).clamp_min(0)
        return remainder.mul_((variance / (remainder.square().sum(1, keepdim=True) + JITTER)).sqrt())

    def quick(self, points: Tensor) -> Callable[[Tensor], Tensor]:
        lengthscale = self.module.lengthscale.detach()
        scaled = points / lengthscale
        return lambda inputs: _correlation(self._name, torch.cdist(inputs / lengthscale, scaled))

    def get_state(self) -> dict[str, Tensor]:
        return {"frequencies": self._frequencies, "lengthscale": self.module.lengthscale.detach()}


def _correlation(name: str, distance: Tensor) -> Tensor:
    """GPyTorch's kernels in a few operations: for a few states, its overhead outweighs the arithmetic."""
    if name == "rbf":
        return distance.square_().mul_(-0.5).exp_()
    scaled = distance.mul_(math.sqrt(2 * SMOOTHNESS[name]))
    polynomial = (1 + scaled).addcmul_(scaled, scaled, value=1 / 3 if name == "matern52" else 0)
    return polynomial.mul_(scaled.neg_().exp_())
