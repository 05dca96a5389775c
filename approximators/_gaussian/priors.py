"""The Pyro model of a nested regression's scales. It runs on the CPU, wherever the likelihood does."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution, constraints

from .._checks import require_choice
from .._pyro import seeded, trace
from ..base import Design
from .cholesky import Scales
from .terms import StateTerms

# Weakly informative, in units of the targets' standard deviation (Gelman, 2006, Prior distributions for
# variance parameters in hierarchical models, Bayesian Analysis 1(3)).
INTERCEPT_SCALE = 10.0
SHARED_PRIOR = 3.0
GROUP_PRIOR = 1.0
NOISE_PRIOR = 1.0
NOISE_RATIO_PRIOR = 0.5
NOISE_FLOOR = 1e-3


ALIKE_PER_TERM = 1 / 3
"""The spike's prior probability is this to the power of a group's terms: each adds to its Bayes factor."""
SPIKE_LEVEL, SPIKE = 0.15, 0.05
"""Half-Cauchy scales. The level's is wider, since a difference in level that is too small to detect in one
regression still adds up over the iterations. All three were set on `difference 0` and `difference 0.2`."""
_POOLING_ROWS = 4
"""The normal rows that the pooled variance counts for, beside a group's own. Set on `rare event`."""

NAMES = ("group_scale", "shared_scale", "noise", "noise_ratio")

Priors = Mapping[str, Distribution]
Likelihood = Callable[[Scales], Tensor]
"""Gives a log likelihood for each sample of the scales."""


def on_cpu(values: object) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


def check_priors(priors: Any) -> None:
    example = "such as {'group_scale': pyro.distributions.HalfNormal(0.1)}"
    if priors is not None and not isinstance(priors, Mapping):
        raise ValueError(f"priors must map names to distributions, {example}, not {priors!r}.")
    for name, prior in (priors or {}).items():
        require_choice("A name in priors", name, NAMES)
        if not isinstance(prior, Distribution) or prior.batch_shape or prior.event_shape:
            raise ValueError(
                f"priors[{name!r}] must be a distribution of one number, {example}, not {prior!r}."
            )
        support: Any = prior.support
        if (
            support.is_discrete
            or getattr(support, "lower_bound", None) != 0
            or hasattr(support, "upper_bound")
        ):
            raise ValueError(
                f"priors[{name!r}] is for a standard deviation, so it must range over all positive numbers, "
                f"as HalfNormal, HalfCauchy, Exponential, Gamma and LogNormal do. {prior!r} does not."
            )


class SpikeAndSlab(dist.TorchDistribution):
    """One group's scales: all from the spike, with probability `alike`, or else all from the slab.

    The spike's heavy tail lets a single term differ in a group that is otherwise like the background.

    References:
        George and McCulloch (1993), Variable selection via Gibbs sampling, JASA 88.
        Carvalho, Polson and Scott (2010), The horseshoe estimator for sparse signals, Biometrika 97(2).
    """

    arg_constraints: ClassVar[dict] = {}
    support = constraints.independent(constraints.positive, 1)

    def __init__(self, alike: float, spike: Distribution, slab: Distribution) -> None:
        self.alike, self.spike, self.slab = alike, spike, slab
        super().__init__(event_shape=spike.batch_shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        is_alike = torch.rand((*sample_shape, 1), device="cpu") < self.alike
        spike = self.spike.sample(sample_shape)
        return spike.where(is_alike, self.slab.sample(spike.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        spike, slab = (part.log_prob(value).sum(-1) for part in (self.spike, self.slab))
        return torch.logaddexp(spike + math.log(self.alike), slab + math.log1p(-self.alike))


class Pooling(NamedTuple):
    """How far a few rows' variance is drawn to that of all rows."""

    kurtosis: float = 3.0
    """Of the residuals. n rows give a variance to within a share √((kurtosis − 1) / n) of itself."""

    def weights(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        prior_rows = _POOLING_ROWS * max(1, (self.kurtosis - 1) / 2)
        return prior_rows / (prior_rows + rows)


@dataclass(frozen=True)
class ScalePrior:
    """For standardized targets. A point is the vector of the logarithms of all sites' values."""

    design: Design
    terms: StateTerms = field(default_factory=StateTerms)
    stated: Priors = field(default_factory=dict)
    """The user's priors, in the targets' own units."""
    unit: float = 1.0
    """The targets' standard deviation."""
    pooling: Pooling = field(default_factory=Pooling)
    has_spike: bool = True
    """False gives the model in which every group differs, which has one mode."""

    def model(self, likelihood: Likelihood | None = None) -> None:
        """The coefficients are normal given these scales, and `likelihood` has them integrated out."""
        priors, sites = self._priors, {}
        sites["noise"] = pyro.sample("noise", priors["noise"])
        with pyro.plate("shared_terms", self.n_terms - 1):
            sites["shared_scale"] = pyro.sample("shared_scale", priors["shared_scale"])
        if n_groups := len(self.foreground):
            with pyro.plate("foreground_groups", n_groups):
                sites["noise_ratio"] = pyro.sample("noise_ratio", priors["noise_ratio"])
                sites["group_scale"] = pyro.sample("group_scale", self.spike_and_slab or self._free_scales)
        if n_factors := self._shapes["factor_scale"][0]:
            with pyro.plate("exchangeable_factors", n_factors):
                sites["factor_scale"] = pyro.sample("factor_scale", self._free_scales)
        if likelihood:
            values = torch.cat([sites[name].flatten() for name in self._shapes if name in sites])
            pyro.factor("targets", likelihood(self.scales(values[None].log()))[0].cpu())

    @property
    def _effect(self) -> float:
        """A large effect, as a share of the targets' standard deviation."""
        return 1.0 if self.design.effect_size is None else self.design.effect_size / self.unit

    @cached_property
    def _priors(self) -> dict[str, Any]:
        priors: dict[str, Any] = {
            "noise": dist.HalfNormal(on_cpu(NOISE_PRIOR), validate_args=False),
            "noise_ratio": dist.LogNormal(on_cpu(0.0), on_cpu(NOISE_RATIO_PRIOR), validate_args=False),
            "shared_scale": dist.HalfNormal(on_cpu(SHARED_PRIOR * self._effect), validate_args=False),
            "group_scale": dist.HalfNormal(on_cpu(GROUP_PRIOR * self._effect), validate_args=False),
        }
        for name, prior in self.stated.items():
            priors[name] = _Rescaled(prior, 1.0 if name == "noise_ratio" else self.unit)
        return priors | {"factor_scale": priors["group_scale"]}

    @cached_property
    def _free_scales(self) -> Any:
        return self._priors["group_scale"].expand([self.n_terms]).to_event(1)

    @cached_property
    def spike_and_slab(self) -> SpikeAndSlab | None:
        """Of a foreground group's scales, unless the user has stated another prior."""
        if not (self.has_spike and len(self.foreground)) or "group_scale" in self.stated:
            return None
        widths = self._effect * on_cpu([SPIKE_LEVEL] + [SPIKE] * (self.n_terms - 1))
        spike = dist.HalfCauchy(widths, validate_args=False)
        n_fitted = max(1, int(self.terms.is_fitted(self.design)[-1].sum()))
        return SpikeAndSlab(max(ALIKE_PER_TERM**n_fitted, 1e-300), spike, self._priors["group_scale"])

    @property
    def n_terms(self) -> int:
        return len(self.terms.names) * self.design.action_basis.n_parts

    def _levels(self, are_exchangeable: bool) -> list[NDArray[np.int64]]:
        factors = [factor for factor in self.design.factors if factor.is_exchangeable == are_exchangeable]
        return [levels for factor in factors if len(levels := np.setdiff1d(factor.components, [0]))]

    @cached_property
    def foreground(self) -> NDArray[np.int64]:
        """The components that have scales of their own: all but those of exchangeable levels."""
        return np.concatenate([np.empty(0, np.int64), *self._levels(False)])

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "noise": (),
            "noise_ratio": (len(self.foreground),),
            "shared_scale": (self.n_terms - 1,),
            "group_scale": (len(self.foreground), self.n_terms),
            "factor_scale": (len(self._levels(True)), self.n_terms),
        }

    def point(self, **sites: object) -> Tensor:
        """From a value, or values, for each site."""
        return torch.cat(
            [on_cpu(sites[name]).expand(shape).flatten() for name, shape in self._shapes.items()]
        )

    def sites(self, points: Tensor) -> dict[str, Tensor]:
        """Views of (sample, scale) points."""
        parts = points.split([math.prod(shape) for shape in self._shapes.values()], dim=1)
        return {
            name: part.view(len(points), *shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def start(self) -> Tensor:
        """Middling values, or the nearest that a stated prior finds plausible."""
        shared, own = 0.5 * self._effect, 0.2 * self._effect
        start = self.point(
            noise=0.5, noise_ratio=1, shared_scale=shared, group_scale=own, factor_scale=own
        ).log()
        if not self.stated:
            return start
        offsets = on_cpu(np.linspace(-10, 5, 301))[:, None]
        heights = self.log_priors(start + offsets)
        distances = offsets.abs().where(heights > heights.amax(0) - 3, math.inf)
        return start + offsets[distances.argmin(0), 0]

    @cached_property
    def positions(self) -> Tensor:
        """(component, term) where each scale lies in a point; −1 for the shared level's, which is fixed."""
        size = sum(math.prod(shape) for shape in self._shapes.values())
        sites = self.sites(torch.arange(size, device="cpu")[None])
        positions = torch.full((self.design.n_components, self.n_terms), -1, device="cpu")
        positions[0, 1:], positions[self.foreground] = sites["shared_scale"][0], sites["group_scale"][0]
        for levels, own in zip(self._levels(True), sites["factor_scale"][0], strict=True):
            positions[levels] = own
        return positions

    @cached_property
    def _constants(self) -> tuple[Tensor, ...]:
        rows, membership = self.design.counts.sum(1), self.design.membership[:, self.foreground]
        # Groups that have one noise level, as exchangeable ones do, count their rows together.
        _, kind = np.unique(membership @ np.cos(1 + self.foreground), return_inverse=True)
        weights = self.pooling.weights(np.bincount(kind, rows)[kind].astype(np.int64))
        weights[0] *= not self.design.background_dominates
        constants = self.terms.is_fitted(self.design), membership.T, rows / rows.sum(), weights
        return tuple(map(on_cpu, constants))

    def scales(self, points: Tensor, unit: float = 1.0) -> Scales:
        """One sample for each of the (sample, scale) points, on the design's device."""
        is_fitted, membership, shares, weights = self._constants
        sites = self.sites(points)
        variances = (2 * (sites["noise"][:, None] + sites["noise_ratio"] @ membership)).exp()
        # A group without events has no variance of its own, and is no surer for that.
        noise = variances.lerp((variances @ shares)[:, None], weights).sqrt() + NOISE_FLOOR
        prior = torch.nn.functional.pad(points.exp(), (0, 1), value=INTERCEPT_SCALE)[:, self.positions]
        device = self.design.inputs.device
        return Scales((prior * is_fitted * unit).to(device), (noise * unit).to(device))

    def noise_by_component(self, scales: Scales) -> Tensor:
        """(sample, component) over its rows. The shared function's are those in no foreground group."""
        shares = self.design.membership * (self.design.counts.sum(1, keepdims=True) + 1e-9)
        shares[self.design.membership[:, self.foreground].any(1), 0] = 0
        return (scales.noise**2 @ self.design.tensor(shares / shares.sum(0).clip(1e-9))).sqrt()

    def log_priors(self, points: Tensor) -> Tensor:
        """(sample, scale) the density of each logarithm, where every group differs."""
        sites = self.sites(points.exp()).items()
        densities = [self._priors[name].log_prob(value).reshape(len(points), -1) for name, value in sites]
        return torch.cat(densities, dim=1) + points

    def log_density(self, point: Tensor, likelihood: Likelihood) -> Tensor:
        values = {name: value[0] for name, value in self.sites(point[None].exp()).items()}
        return trace(partial(self.model, likelihood), values).log_prob_sum() + point.sum()

    def sample(self, size: int, rng: np.random.Generator) -> Tensor:
        """Points from the prior."""
        with seeded(rng):
            runs: list[Any] = [trace(self.model, {}).nodes for _ in range(size)]
        values = [[run[name]["value"].flatten() for name in self._shapes if name in run] for run in runs]
        return torch.stack([torch.cat(own) for own in values]).log()


class _Rescaled(dist.TorchDistribution):
    """A user's distribution, in units of `unit` and in double precision."""

    arg_constraints: ClassVar[dict] = {}
    support = constraints.positive

    def __init__(self, stated: Distribution, unit: float) -> None:
        self._stated, self._unit = stated, unit
        super().__init__(validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return on_cpu(self._stated.sample(torch.Size(sample_shape))) / self._unit

    def log_prob(self, value: Tensor) -> Tensor:
        return (
            self._stated.log_prob(value * self._unit).double() + math.log(self._unit)
            if value.numel()
            else value
        )
