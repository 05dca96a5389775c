"""A nested Gaussian process."""

from __future__ import annotations

import math
from collections.abc import Callable

import gpytorch
import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor
from torch.linalg import solve_triangular

from ._blocks import distinct_rows, in_spans, per_draw
from ._checks import require_choice, require_counts
from ._gaussian import inference
from ._gaussian.cholesky import Scales
from ._gaussian.layout import Shape
from ._gaussian.likelihood import MarginalLikelihood
from ._gaussian.priors import ScalePrior
from ._gaussian.regression import Regression, evaluate, regression_memory, with_intercept
from ._gaussian.sampler import RandomizeThenOptimize
from ._resampling import device_generator, location_and_scale
from .base import Approximator, Design, Size

_SMOOTHNESS = {"matern32": 1.5, "matern52": 2.5, "rbf": math.inf}
_SEARCH_ROWS = 2048
"""On which the lengthscales are learned. Set by hand for speed, as are the next four."""
_SEARCH_EFFORT = 0.25
_SEARCH_POINTS = 64
_CANDIDATES = 1024
_FREQUENCIES = 128
_WIDTH = 2 * _FREQUENCIES
_JITTER = 1e-9
"""Beside a prior variance of 1."""
_RANK_TOLERANCE = 5e-6
"""The share of its prior variance that the inducing points may leave out at any state."""


def _correlation(kernel: str, distance: Tensor) -> Tensor:
    """GPyTorch's kernels in a few operations: for a few states, its overhead outweighs the arithmetic."""
    if kernel == "rbf":
        return distance.square_().mul_(-0.5).exp_()
    scaled = distance.mul_(math.sqrt(2 * _SMOOTHNESS[kernel]))
    polynomial = (1 + scaled).addcmul_(scaled, scaled, value=1 / 3 if kernel == "matern52" else 0)
    return polynomial.mul_(scaled.neg_().exp_())


class GaussianProcess(Approximator):
    """A GPyTorch kernel k_s + 1[z = z′ = k]·k_k, with one lengthscale per input.

    Lengthscales and amplitudes are learned by marginal likelihood. Draws are pathwise: a function
    from the prior, plus a correction through the inducing points.

    Args:
        kernel: "matern52", "matern32" or "rbf".
        inducing_points: The most states that the posterior is built on. With no more distinct
            states than this the process is exact; beyond, a pivoted Cholesky picks them.
        robust: Take the noise from the residuals, instead of assuming that it is Gaussian.

    References:
        Titsias (2009), Variational learning of inducing variables in sparse Gaussian processes, AISTATS.
        Wilson et al. (2020), Efficiently sampling functions from Gaussian process posteriors, ICML.
    """

    method = "Gaussian process posterior"
    takes_float32 = True
    memory_settings = ("inducing_points",)

    def __init__(self, kernel: str = "matern52", *, inducing_points: int = 128, robust: bool = True) -> None:
        self.kernel = kernel
        self.inducing_points = inducing_points
        self.robust = robust

    def memory(self, size: Size) -> float:
        require_counts(inducing_points=self.inducing_points)
        nystrom_residual = size.rows * size.draws * size.actions * size.itemsize
        return nystrom_residual + regression_memory(size, 1 + min(self.inducing_points, size.rows), effort=1)

    def _make_kernel(self, lengthscale: Tensor) -> None:
        positive = gpytorch.constraints.Positive(transform=torch.exp, inv_transform=torch.log)
        options = {"ard_num_dims": lengthscale.shape[1], "lengthscale_constraint": positive}
        if self.kernel == "rbf":
            kernel = gpytorch.kernels.RBFKernel(**options)
        else:
            kernel = gpytorch.kernels.MaternKernel(_SMOOTHNESS[self.kernel], **options)
        self._kernel = kernel.to(lengthscale)
        self._kernel.raw_lengthscale.data = lengthscale.log()

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        require_choice("kernel", self.kernel, tuple(_SMOOTHNESS))
        require_counts(inducing_points=self.inducing_points)
        n_inputs = design.inputs.shape[1]
        # Distances grow with the root of the dimension, and so must a plausible lengthscale.
        typical = 2 * math.sqrt(n_inputs)
        self._make_kernel(design.tensor(np.full((1, n_inputs), typical)))
        self._log_lengthscale_prior = gpytorch.priors.NormalPrior(
            design.tensor(math.log(typical)), design.tensor(1.5)
        )
        self.resume(design, rng)
        self._mode = ScalePrior(design).start()

        frequencies = rng.standard_normal((n_inputs, _FREQUENCIES))
        if self.kernel != "rbf":
            freedom = 2 * _SMOOTHNESS[self.kernel]
            frequencies /= np.sqrt(rng.chisquare(freedom, _FREQUENCIES) / freedom)
        self._state = {"frequencies": design.tensor(frequencies)}
        self._choose_inducing_points()

    def resume(self, design: Design, rng: np.random.Generator) -> None:
        self._design, self._rng = design, rng
        self._search, self._search_rows = design.subsample(_SEARCH_ROWS, rng)
        chosen = rng.permutation(distinct_rows(design.inputs)[0])[: max(_CANDIDATES, self.inducing_points)]
        self._candidates = design.inputs[torch.as_tensor(chosen, device=design.inputs.device)]

    def _choose_inducing_points(self) -> None:
        points = self._candidates
        if len(points) > min(self.inducing_points, _SEARCH_POINTS):
            # LAPACK's pivoted Cholesky factorization is far quicker than GPyTorch's.
            _, pivots, rank, _ = dpstrf(
                self._kernel.forward(points, points).detach().cpu().numpy(), _RANK_TOLERANCE
            )
            points = points[
                torch.as_tensor(pivots[: min(rank, self.inducing_points)] - 1, device=points.device)
            ]
        self._state["inducing"] = points
        self._cache_inducing()

    def _root(self, size: int | None = None) -> Tensor:
        """Of the kernel at the first inducing points."""
        points = self._state["inducing"][:size]
        # GPyTorch's distances are differences of squares, whose rounding grows as a lengthscale shrinks.
        jitter = _JITTER + 1e-14 * (
            (points - points.mean(0)) / self._kernel.lengthscale.detach()
        ).square().sum(1)
        return torch.linalg.cholesky(self._kernel.forward(points, points) + jitter.diag())

    def _cache_inducing(self) -> None:
        """What every prediction needs, until the kernel changes."""
        with torch.no_grad():
            self._cached_root = self._root()
            at_inducing = self._fourier(self._state["inducing"])
            self._whitened_fourier = solve_triangular(self._cached_root, at_inducing, upper=False)

    def _features(self, inputs: Tensor, root: Tensor) -> Tensor:
        at_inducing = self._kernel.forward(self._state["inducing"][: len(root)], inputs)
        return with_intercept(solve_triangular(root, at_inducing, upper=False).T)

    def _fourier(self, inputs: Tensor) -> Tensor:
        angles = inputs @ (self._state["frequencies"] / self._kernel.lengthscale.T).to(inputs.dtype)
        return torch.cat([angles.cos(), angles.sin()], dim=1).div_(math.sqrt(_FREQUENCIES))

    def _residual_features(self, inputs: Tensor, features: Tensor) -> Tensor:
        """Features of the prior that the inducing points do not determine; they grow away from them."""
        whitened, features = self._whitened_fourier.to(features.dtype), features[:, 1:]
        residual_features = self._fourier(inputs.to(features.dtype)).addmm_(features, whitened, alpha=-1)
        # It lies in the highest frequencies, where a finite sample is thin: restore its exact variance.
        variance = (1 - features.square().sum(1, keepdim=True)).clamp_min(0)
        return residual_features.mul_(
            (variance / (residual_features.square().sum(1, keepdim=True) + _JITTER)).sqrt()
        )

    def _log_bound(self, scales: Scales, targets: Tensor) -> Tensor:
        """Titsias's bound on the marginal likelihood, plus the lengthscales' prior."""
        design = self._search
        shape = Shape.cheapest(design.n_components, design.action_basis)
        size = max(
            _SEARCH_POINTS, shape.affordable_width(len(design.inputs), self.inducing_points, _SEARCH_EFFORT)
        )
        regression = Regression(
            design, self._features(design.inputs, self._root(size)), _SEARCH_EFFORT, is_sorted=True
        )
        missed = design.weights * (1 - regression.features[:, 1:].square().sum(1))
        basis = design.action_basis
        shares = np.bincount(basis.whole_parts, np.square(basis.whole).mean(0), basis.n_parts)
        variance = scales.prior[0][:, 1::2].square() @ design.tensor(shares)
        variance = torch.cat([variance[:1], variance[0] + variance[1:]])
        by_group = torch.stack([missed[design.group_rows(g)].sum() for g in range(design.n_components)])
        penalty = 0.5 * (by_group * variance / scales.noise[0] ** 2).sum()
        prior = self._log_lengthscale_prior.log_prob(self._kernel.raw_lengthscale).sum()
        return MarginalLikelihood(regression, targets)(scales) - penalty + prior

    def tune(self, targets: Tensor, final: bool) -> None:
        design, prior = self._design, ScalePrior(self._design)
        centre, unit = location_and_scale(design, targets)
        standard = (targets - centre) / unit
        self._mode, _ = inference.find_mode(
            ScalePrior(self._search),
            lambda scales: self._log_bound(scales, standard[self._search_rows]),
            self._mode,
            final=False,
            also=[self._kernel.raw_lengthscale],
        )
        self._choose_inducing_points()
        self._solver: RandomizeThenOptimize | None = None  # Frees the old features before new ones are made.
        features = in_spans(
            lambda inputs: self._features(inputs, self._cached_root), design.inputs, _WIDTH, design.precision
        )
        regression = Regression(design, features, effort=1)
        likelihood, mode = MarginalLikelihood(regression, standard), self._mode
        if final:
            mode, self._has_mode = inference.find_mode(prior, likelihood, mode, final)
        samples = inference.affordable_samples(regression, inference.SAMPLES if final else 1)
        scales = prior.scales(inference.sample_scales(prior, likelihood, mode, samples, self._rng), unit)
        self._draw_fourier_weights(scales)
        self._state["prior"], self._state["noise"] = scales
        nystrom_residual = features.new_zeros(design.n_draws, len(features))
        for group, action, rows, own in regression.cells:
            residual_features = self._residual_features(design.inputs[rows], own)
            weights = self._state["fourier_weights"][:, :, action]
            nystrom_residual[:, rows] = (weights[0] + weights[group] * (group > 0)).to(
                residual_features
            ) @ residual_features.T
        self._solver = RandomizeThenOptimize(
            regression, scales, targets, self._rng, self.robust, nystrom_residual
        )

    def _draw_fourier_weights(self, scales: Scales) -> None:
        """(component, draw, action, feature), from the prior."""
        design, device = self._design, scales.prior.device
        basis, generator = design.action_basis, device_generator(self._rng, device)
        terms = design.tensor(2 * basis.whole_parts + 1).long()
        amplitudes = per_draw(scales.prior, design.n_draws)[:, :, terms].transpose(0, 1)[..., None].float()
        shape = (*amplitudes.shape[:3], _WIDTH)
        weights = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        self._state["fourier_weights"] = design.tensor(basis.whole).float() @ weights.mul_(amplitudes)

    def cautions(self) -> list[str]:
        return inference.cautions(self._has_mode)

    def refit(self, targets: Tensor) -> None:
        assert self._solver is not None
        self._state["coefficients"] = self._solver.solve(targets)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        features = self._features(inputs.double(), self._cached_root).to(inputs.dtype)
        nystrom_residual = evaluate(
            self._residual_features(inputs, features), self._state["fourier_weights"][component]
        )
        return lambda: evaluate(features, self._state["coefficients"][component]).add_(nystrom_residual)

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        with torch.no_grad():
            return self.bind(inputs, component)()

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        mean, lengthscale = self._state["coefficients"][component].mean(0), self._kernel.lengthscale.detach()
        level, points = mean[:, 0], self._state["inducing"] / lengthscale
        weights = solve_triangular(self._cached_root.T, mean[:, 1:].T, upper=True)
        return lambda inputs: torch.addmm(
            level, _correlation(self.kernel, torch.cdist(inputs / lengthscale, points)), weights
        )

    def get_state(self) -> dict[str, Tensor]:
        return {**self._state, "lengthscale": self._kernel.lengthscale.detach()}

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state = dict(state)
        self._make_kernel(self._state.pop("lengthscale"))
        self._cache_inducing()
