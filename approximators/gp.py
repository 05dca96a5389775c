"""A nested Gaussian process."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import deepcopy

import gpytorch
import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ._blocks import in_spans, per_draw
from ._checks import require_counts
from ._gaussian import inference
from ._gaussian.cholesky import Scales
from ._gaussian.description import describe_priors, scales_alone
from ._gaussian.layout import Shape
from ._gaussian.likelihood import MarginalLikelihood
from ._gaussian.priors import Priors
from ._gaussian.regression import Regression, evaluate, regression_memory, with_intercept
from ._gaussian.sampler import RandomizeThenOptimize, prior_coefficients
from ._gaussian.tuning import ScaleTuner, affordable_samples, standardized
from ._given_kernel import GivenKernel
from ._kernels import SMOOTHNESS, WIDTH, Kernel, NamedKernel, pivots
from ._resampling import device_generator
from ._sharing import stand_ins
from .base import Approximator, Design, Parameter, Size

_SEARCH_ROWS = 2048
"""On which the kernel is learned. Set by hand for speed, as are the next three."""
_SEARCH_EFFORT = 0.25
_SEARCH_POINTS = 64
_CANDIDATES = 1024
_LEAST_PENALTY = 0.05
"""Of Titsias's penalty, in a search that has run out of points. The whole of it then favours long
lengthscales, which pass structure off as noise. The share rises to 1 as the missed variance nears the noise.
Set on benchmarks.generated_intervals, where Q then covers about five points more."""


class GaussianProcess(Approximator):
    """A GPyTorch kernel k_s + 1[z = z′ = k]·k_k.

    The kernel's parameters and each term's amplitude are learned by marginal likelihood. Draws are
    pathwise: a function from the prior, plus a correction through the inducing points.

    A kernel reads the state's columns in order, each centred and divided by its standard deviation, with
    indicators in the place of a category. So lengthscales and periods are in standard deviations.

    Args:
        kernel: "matern52", "matern32" or "rbf", with one lengthscale per input, or any GPyTorch kernel,
            which is copied. Its priors and constraints hold, a parameter without a prior gets a weak one
            around its start, and one with `requires_grad=False` stays fixed. It is divided by its mean
            variance at the logged states, so a `ScaleKernel` matters only as a weight within a sum.
        inducing_points: The most points that the posterior is built on. A pivoted Cholesky picks them
            among the states that five subjects share, and summaries of the other rows. The process is exact
            if all states are so shared and are no more than this.
        priors: Pyro distributions for any of "group_scale", "shared_scale" and "noise", in the reward's
            units, and for "noise_ratio".
        robust: Take the noise from the residuals, instead of assuming that it is Gaussian.

    References:
        Titsias (2009), Variational learning of inducing variables in sparse Gaussian processes, AISTATS.
        Wilson et al. (2020), Efficiently sampling functions from Gaussian process posteriors, ICML.
    """

    method = "Gaussian process posterior"
    takes_float32 = True
    takes_factors = refits_exactly = True
    memory_settings = ("inducing_points",)

    @property
    def takes_more_inputs(self) -> bool:  # type: ignore[override]
        return isinstance(self.kernel, str)

    def __init__(
        self,
        kernel: str | gpytorch.kernels.Kernel = "matern52",
        *,
        inducing_points: int = 128,
        priors: Priors | None = None,
        robust: bool = True,
    ) -> None:
        self.kernel = kernel
        self.inducing_points = inducing_points
        self.priors = priors
        self.robust = robust

    @property
    def kernel_(self) -> gpytorch.kernels.Kernel:
        """A copy of the fitted kernel."""
        if not hasattr(self, "_kernel"):
            raise AttributeError(
                "Only a fitted GaussianProcess has kernel_; NFQI fits a clone, its approximator_."
            )
        return deepcopy(self._kernel.module)

    @property
    def log_marginal_likelihood_(self) -> float:
        """Of the targets that it was last tuned to, in their own units, at the most probable scales.

        Where the process is not exact, this is Titsias's lower bound. It compares kernels only on the
        same targets, as at γ = 0.
        """
        if "log_marginal_likelihood" not in getattr(self, "_state", ()):
            raise AttributeError(
                "log_marginal_likelihood_ needs a fit: this model has had none, or its file lacks it."
            )
        return self._state["log_marginal_likelihood"].item()

    def memory(self, size: Size) -> float:
        require_counts(inducing_points=self.inducing_points)
        nystrom_residual = size.rows * size.draws * size.actions * size.itemsize
        return nystrom_residual + regression_memory(size, 1 + min(self.inducing_points, size.rows), effort=1)

    def describe(self) -> dict[str, dict[str, str]]:
        kernel = self.kernel if isinstance(self.kernel, str) else type(self.kernel).__name__
        terms = f"1 + gp(state, {kernel})"
        return {"Terms": {"shared, by action, by group": terms}, "Priors": describe_priors(self.priors)}

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        is_named = isinstance(self.kernel, str) and self.kernel in SMOOTHNESS
        if not (is_named or isinstance(self.kernel, gpytorch.kernels.Kernel)):
            raise ValueError(
                f"kernel must be one of {', '.join(map(repr, SMOOTHNESS))}, or an instance of a GPyTorch "
                f"kernel such as MaternKernel(), not {self.kernel!r}."
            )
        require_counts(inducing_points=self.inducing_points)
        self.resume(design, rng)
        self._tuner = ScaleTuner(self.priors)
        start = NamedKernel.start if is_named else GivenKernel.start
        self._kernel: Kernel = start(self.kernel, self._candidates, rng)
        self._state = {"action_parts": design.tensor(design.action_basis.codes).long()}
        self._choose_inducing_points()

    def resume(self, design: Design, rng: np.random.Generator) -> None:
        self._design, self._rng = design, rng
        self._search, self._search_rows = design.subsample(_SEARCH_ROWS, rng)
        most = max(_CANDIDATES, self.inducing_points)
        sizes = min(most, max(self.inducing_points, len(design.inputs))), most
        self._candidates = design.tensor(stand_ins(design.inputs.cpu().numpy(), design.subjects, *sizes, rng))

    def reweigh(self, design: Design, rng: np.random.Generator) -> None:
        self._design, self._search = design, design.at(self._search_rows.cpu().numpy())

    @torch.no_grad()
    def _choose_inducing_points(self) -> None:
        points, rank = self._candidates, len(self._candidates)
        if len(points) > min(self.inducing_points, _SEARCH_POINTS):
            order, rank = pivots(self._kernel(points, points))
            points = points[order[: self.inducing_points]]
        self._rank = rank
        self._state["inducing"] = inducing = points[:rank]
        # Points that add nothing now do so once a lengthscale has shrunk.
        self._search_points = inducing if self._kernel.starts_near_mode else points
        self._kernel.choose_remainder(inducing, self._candidates, self._rng)
        self._cache_inducing()

    @torch.no_grad()
    def _cache_inducing(self) -> None:
        """What every prediction needs, until the kernel changes."""
        self._root = self._kernel.root(self._state["inducing"])
        self._kernel.cache(self._state["inducing"], self._root)

    def _features(self, inputs: Tensor, points: Tensor, root: Tensor) -> Tensor:
        return with_intercept(solve_triangular(root, self._kernel(points, inputs), upper=False).T)

    def _missed_penalty(self, regression: Regression, scales: Scales) -> Tensor:
        """What Titsias's bound takes from the marginal likelihood, for the variance that is missed."""
        design, basis = regression.design, regression.design.action_basis
        explained = torch.cat([cell.features[:, 1:].square().sum(1) for cell in regression.cells])
        missed = design.weights * (self._kernel.variance(design.inputs) - explained)
        shares = np.bincount(basis.whole_parts, np.square(basis.whole).mean(0), basis.n_parts)
        variance = scales.prior[0][:, 1::2].square() @ design.tensor(shares)
        variance = design.tensor(design.membership) @ variance
        by_group = torch.stack([own.sum() for own in missed.split(design.counts.sum(1).tolist())])
        return 0.5 * (by_group * variance / scales.noise[0] ** 2).sum()

    def _search_likelihood(self, scales: Scales, targets: Tensor) -> Tensor:
        """The approximate log marginal likelihood of the search's rows."""
        design = self._search
        shape = Shape.of(design)
        size = max(
            _SEARCH_POINTS, shape.affordable_width(len(design.inputs), self.inducing_points, _SEARCH_EFFORT)
        )
        points = self._search_points[:size]
        features = self._features(design.inputs, points, self._kernel.root(points))
        regression = Regression(design, features, _SEARCH_EFFORT, is_sorted=True)
        penalty = self._missed_penalty(regression, scales)
        share = (_LEAST_PENALTY + 2 * penalty / len(targets)).clamp_max(1) if self._rank > size else 1.0
        return MarginalLikelihood(regression, targets)(scales) - share * penalty

    def _record_evidence(self, likelihood: MarginalLikelihood, scales: Scales, unit: float) -> None:
        """From the likelihood and scales of the targets divided by `unit`."""
        bound = likelihood(scales)[0] - self._missed_penalty(likelihood.regression, scales)
        constants = 0.5 * (self._design.weights.clamp_min(1e-12) / (2 * math.pi)).log() - math.log(unit)
        self._state["log_marginal_likelihood"] = bound + constants.sum()
        self._state["modal_prior"] = scales.prior[0] * unit
        self._state["modal_noise"] = scales.noise[0] * unit

    def _regression(self) -> Regression:
        features = in_spans(
            lambda inputs: self._features(inputs, self._state["inducing"], self._root),
            self._design.inputs,
            WIDTH,
            self._design.precision,
        )
        return Regression(self._design, features, effort=1)

    def tune(self, targets: Tensor, final: bool) -> None:
        design, tuner, kernel = self._design, self._tuner, self._kernel
        standard, unit = standardized(design, targets)
        is_thorough = final and not kernel.starts_near_mode

        def bound(scales: Scales) -> Tensor:
            return kernel.with_log_prior(lambda: self._search_likelihood(scales, standard[self._search_rows]))

        has_kernel = tuner.search(self._search, unit, bound, is_thorough, also=[kernel.searched])
        self._kernel_is_unsettled = is_thorough and not has_kernel
        kernel.settle()
        self._choose_inducing_points()
        self._solver: RandomizeThenOptimize | None = None  # Frees the old features before new ones are made.
        regression = self._regression()
        likelihood = MarginalLikelihood(regression, standard)
        tuner.pool(likelihood)
        if final:
            self._has_mode = tuner.search(design, unit, likelihood, final)
        prior = tuner.prior(design, unit)
        self._record_evidence(likelihood, prior.scales(tuner.mode[None]), unit)
        points = tuner.sample(likelihood, unit, affordable_samples(regression) if final else 1, self._rng)
        scales = prior.scales(points, unit)
        self._state["prior"], self._state["noise"] = scales.prior, prior.noise_by_component(scales)
        self._draw_fourier_weights(scales)
        self._nystrom_residual = nystrom_residual = regression.features.new_zeros(
            design.n_draws, len(design.inputs)
        )
        for cell in regression.cells:
            remainder = kernel.remainder(design.inputs[cell.rows], cell.features[:, 1:])
            weights = regression.total_at(self._state["fourier_weights"], cell)
            nystrom_residual[:, cell.rows] = weights.to(remainder) @ remainder.T
        self._solver = RandomizeThenOptimize(
            regression, scales, targets, self._rng, self.robust, nystrom_residual, tuner.pooling
        )

    def draw_prior(self, targets: Tensor) -> None:
        scales = self._tuner.prior_scales(self._design, targets, self._rng)
        self._state["coefficients"] = prior_coefficients(self._regression(), scales, targets, self._rng)
        self._draw_fourier_weights(scales)

    def _draw_fourier_weights(self, scales: Scales) -> None:
        """(component, draw, action, feature), from the prior."""
        design, device = self._design, scales.prior.device
        basis, generator = design.action_basis, device_generator(self._rng, device)
        terms = design.tensor(2 * basis.whole_parts + 1).long()
        amplitudes = per_draw(scales.prior, design.n_draws)[:, :, terms].transpose(0, 1)[..., None].float()
        shape = (*amplitudes.shape[:3], WIDTH)
        weights = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        self._state["fourier_weights"] = design.tensor(basis.whole).float() @ weights.mul_(amplitudes)

    def cautions(self) -> list[str]:
        unsettled = (
            "The search for the kernel's parameters stopped unconverged, so the fit may be off. Start them "
            "nearer to plausible values, give them priors, or fix some with requires_grad=False."
        )
        return inference.cautions(self._has_mode) + [unsettled] * self._kernel_is_unsettled

    def refit(self, targets: Tensor) -> None:
        assert self._solver is not None
        self._state["coefficients"] = self._solver.solve(targets)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        features = self._features(inputs.double(), self._state["inducing"], self._root).to(inputs.dtype)
        nystrom_residual = evaluate(
            self._kernel.remainder(inputs, features[:, 1:]), self._state["fourier_weights"][component]
        )
        return lambda: evaluate(features, self._state["coefficients"][component]).add_(nystrom_residual)

    def bind_rows(self, design: Design) -> Callable[[], Tensor]:
        solver = self._solver
        assert solver is not None
        return lambda: solver.regression.fitted(self._state["coefficients"]).add_(self._nystrom_residual)

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        with torch.no_grad():
            return self.bind(inputs, component)()

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        mean = self._state["coefficients"][component].mean(0)
        level, covariance = mean[:, 0], self._kernel.quick(self._state["inducing"])
        weights = solve_triangular(self._root.T, mean[:, 1:].T, upper=True)
        return lambda inputs: torch.addmm(level, covariance(inputs), weights)

    def parameters(
        self, inputs: Sequence[str], actions: Sequence[object], groups: Sequence[object]
    ) -> dict[str, dict[str, Parameter]]:
        return scales_alone(self._state, self._state["coefficients"].shape[1], groups)

    def get_state(self) -> dict[str, Tensor]:
        return self._state | self._kernel.get_state()

    def set_state(self, state: dict[str, Tensor]) -> None:
        if isinstance(self.kernel, str):
            self._kernel = NamedKernel(self.kernel, state["lengthscale"], state["frequencies"])
        else:
            self._kernel = GivenKernel.restore(self.kernel, state)
        self._state = dict(state)
        self._cache_inducing()
