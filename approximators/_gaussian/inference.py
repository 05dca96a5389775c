"""The posterior of a nested regression's scales: its mode, quick samples around that, and NUTS."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pyro.infer import MCMC, NUTS
from scipy.optimize import minimize
from torch import Tensor

from .._blocks import add_at
from .._pyro import seeded
from .likelihood import Conditionals, MarginalLikelihood
from .priors import Likelihood, ScalePrior, SpikeAndSlab, on_cpu

_STALE = 0.25
"""Nats per row by which a warm start may trail a fresh one. Set by hand."""
_LOG_BOUNDS = (-12.0, 5.0)
"""From far below the noise's floor to far above any default prior."""
_OFFSETS = on_cpu(0.3 * np.sinh(np.linspace(-4.2, 3.6, 131)))
"""From the mode, in log scale: finest there, and longest in the lower tail."""
_LOG_WIDTHS = on_cpu(np.gradient(_OFFSETS)).log()[:, None]
_STEERING_QUANTILE = 0.1
"""Of the scales of a group that seems alike, while values still build up. At larger scales its chance
differences would add up, and then pass for evidence. Set on the `difference` problems."""

_FINAL_EVALUATIONS, _EARLY_EVALUATIONS = 200, 12
"""The scales of early targets only steer the iteration, and warm the last search."""
_GRADIENT_TOLERANCE = 0.2
"""In nats per posterior standard deviation, so also about the distance to the mode in those."""


class Mode(NamedTuple):
    point: Tensor
    is_found: bool


def cautions(modes_are_found: bool) -> list[str]:
    if modes_are_found:
        return []
    return [
        f"The search for the prior's scales stopped unconverged after {_FINAL_EVALUATIONS} steps, so the "
        "amount of shrinkage may be off. Leave out redundant state columns, or compare with another class."
    ]


class Chains(NamedTuple):
    points: Tensor
    """(chain, sample, scale)"""
    diverging: Tensor
    """(chain, sample)"""


def _information(prior: ScalePrior) -> Tensor:
    """A guess at what the data add to each logarithm's precision: twice its rows or coefficients."""
    design, basis = prior.design, prior.design.action_basis
    rows, membership = design.counts.sum(1), design.membership[:, prior.foreground]
    per_term = [1] + [4] * (len(prior.terms.names) - 1)
    coefficients = np.outer(np.bincount(basis.whole_parts, minlength=basis.n_parts), per_term).ravel()
    informed = 1 + np.minimum(coefficients, 20)
    information = prior.point(
        noise=2.0 * max(rows[~membership.any(1)].sum(), rows.mean()),
        noise_ratio=2.0 * rows @ membership,
        shared_scale=informed[1:] - 1,
        group_scale=0,
        factor_scale=0,
    )
    return add_at(
        information, prior.positions[1:].flatten(), on_cpu(informed / 4).repeat(design.n_components - 1)
    )


def _spreads(prior: ScalePrior, point: Tensor) -> Tensor:
    """Guessed posterior standard deviations of the logarithms, which differ a hundredfold."""
    step = 0.1
    below, at, above = prior.log_priors(point + on_cpu([-step, 0, step])[:, None])
    return (_information(prior) + ((2 * at - below - above) / step**2).clamp_min(1)).rsqrt()


def _bounds(prior: ScalePrior) -> NDArray[np.float64]:
    """(scale, 2), widened to hold the bulk of a stated prior."""
    start = prior.start().cpu().numpy()
    return np.c_[np.minimum(_LOG_BOUNDS[0], start - 3), np.maximum(_LOG_BOUNDS[1], start + 3)]


def find_mode(
    prior: ScalePrior, likelihood: Likelihood, start: Tensor | None, final: bool, also: Sequence[Tensor] = ()
) -> Mode:
    """The most probable point where every group differs. Parameters in `also` are maximized too, in place."""
    prior, fresh = replace(prior, has_spike=False), prior.start()
    # The first targets can be free of noise, when the state decides the reward. From the scales
    # that suited them, the gradient is so steep that the search leaps to fitting noise alone.
    if start is None or (
        prior.log_density(fresh, likelihood) - prior.log_density(start, likelihood)
        > _STALE * len(prior.design.inputs)
    ):
        start = fresh
    point = start.clone().requires_grad_()
    parameters = [point, *also]

    def flattened(tensors: Sequence[Tensor]) -> NDArray[np.float64]:
        return np.concatenate([tensor.detach().flatten().cpu().numpy() for tensor in tensors])

    def assign(vector: NDArray[np.float64]) -> None:
        for own, values in zip(
            parameters, on_cpu(vector).split([p.numel() for p in parameters]), strict=True
        ):
            own.data = values.to(own).view_as(own)

    first = flattened(parameters)
    n_others = len(first) - len(point)
    units = np.r_[_spreads(prior, fresh).cpu().numpy(), np.full(n_others, 8**-0.5)]

    def loss_and_gradient(vector: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        assign(vector * units)
        with torch.enable_grad():
            loss = -prior.log_density(point, likelihood)
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return loss.item(), flattened(gradients) * units

    limit = _FINAL_EVALUATIONS if final else _EARLY_EVALUATIONS
    result = minimize(
        loss_and_gradient,
        first / units,
        jac=True,
        method="L-BFGS-B",
        bounds=np.r_[_bounds(prior), np.tile(_LOG_BOUNDS, (n_others, 1))] / units[:, None],
        options={"maxfun": limit, "gtol": _GRADIENT_TOLERANCE, "ftol": 0.005 / len(prior.design.inputs)},
    )
    assign(result.x * units)
    # Status 2 is a line search that rounding has stopped, which happens at the mode of noise-free targets.
    return Mode(point.detach(), result.status != 1)


class _Traced(NamedTuple):
    """Each scale's conditional density, on a grid around a point. Near zero it is far from normal."""

    centre: Tensor
    log_masses: Tensor
    """(offset, scale), up to the likelihood at the centre."""

    def quantiles(self, levels: Tensor) -> Tensor:
        """Points, from (sample, scale) levels."""
        masses = self.log_masses.softmax(0).T
        reached, levels = (masses.cumsum(1) - masses / 2).contiguous(), levels.T.contiguous()
        above = torch.searchsorted(reached, levels).clamp(1, len(_OFFSETS) - 1)
        low, high = reached.gather(1, above - 1), reached.gather(1, above)
        share = ((levels - low) / (high - low + 1e-300)).clamp(0, 1)
        return self.centre + _OFFSETS[above - 1].lerp(_OFFSETS[above], share).T


def _changes(prior: ScalePrior, conditionals: Conditionals, size: int) -> Tensor:
    """(offset, scale) in the log likelihood."""
    return conditionals.by_set(prior.positions, size, _OFFSETS.exp())


def _spike(
    prior: ScalePrior, mixture: SpikeAndSlab, conditionals: Conditionals, slab: _Traced, changes: Tensor
) -> tuple[_Traced, Tensor]:
    """The scales of a foreground group that is alike, and each one's posterior probability of that.

    Terms can stand in for each other, so the likelihood is expanded anew where the spike has its mode.
    """
    own = prior.positions[prior.foreground]

    def heights(centre: Tensor) -> Tensor:
        points = centre[own] + _OFFSETS[:, None, None]
        return mixture.spike.log_prob(points.exp()) + points

    moves = torch.zeros_like(slab.centre)
    moves[own] = _OFFSETS[(heights(slab.centre) + changes[:, own]).argmax(0)]
    groups = torch.full_like(prior.positions, -1)
    groups[prior.foreground] = torch.arange(len(own), device="cpu")[:, None]
    gains, nearer = conditionals.rescaled(groups, moves[prior.positions].exp())
    spike = _Traced(slab.centre + moves, slab.log_masses.clone())
    spike.log_masses[:, own] = (_changes(prior, nearer, len(moves)) + _LOG_WIDTHS)[:, own] + heights(
        spike.centre
    )
    evidence = (spike.log_masses.logsumexp(0) - slab.log_masses.logsumexp(0))[own].sum(1) + gains
    return spike, (evidence + math.log(mixture.alike / (1 - mixture.alike))).sigmoid()


def _latin_hypercube(samples: int, size: int, rng: np.random.Generator) -> Tensor:
    return on_cpu(rng.permuted(np.tile((np.arange(samples)[:, None] + 0.5) / samples, size), axis=0))


def sample_scales(
    prior: ScalePrior, likelihood: MarginalLikelihood, mode: Tensor, samples: int, rng: np.random.Generator
) -> Tensor:
    """Points by the fast route: each scale from its conditional density. A single one only steers."""
    mixture = prior.spike_and_slab
    if samples == 1 and not mixture:
        return mode[None]
    conditionals = likelihood.around(prior.scales(mode[None]))
    changes = _changes(prior, conditionals, len(mode))
    slab = _Traced(mode, prior.log_priors(mode + _OFFSETS[:, None]) + changes + _LOG_WIDTHS)
    if samples == 1:
        points, levels = mode[None].clone(), torch.full_like(mode, _STEERING_QUANTILE)[None]
    else:
        levels = _latin_hypercube(samples, len(mode), rng)
        # Many rows inform the noise, so its logarithm is close to normal.
        is_noise = prior.point(noise=1, noise_ratio=1, shared_scale=0, group_scale=0, factor_scale=0).bool()
        points = slab.quantiles(levels).where(
            ~is_noise, mode + _spreads(prior, mode) * torch.special.ndtri(levels)
        )
    if mixture:
        spike, alike = _spike(prior, mixture, conditionals, slab, changes)
        is_alike = _latin_hypercube(samples, len(alike), rng) < alike
        own = prior.positions[prior.foreground]
        points[:, own] = spike.quantiles(levels)[:, own].where(is_alike[..., None], points[:, own])
    return points


def nuts(
    prior: ScalePrior,
    likelihood: Likelihood,
    starts: Tensor,
    samples: int,
    rng: np.random.Generator,
) -> Chains:
    """A chain from each of the (chain, scale) starts."""
    centre, (low, high) = starts.mean(0), on_cpu(_bounds(prior)).T
    units = _spreads(prior, prior.start())

    def potential(parameters: dict[str, Tensor]) -> Tensor:
        point = centre + units * parameters["standardized"]
        inside = point.clamp(low, high)
        return (point - inside).square().sum() - prior.log_density(inside, likelihood)

    runs, diverging = [], torch.zeros(len(starts), samples, dtype=torch.bool, device="cpu")
    for chain, start in enumerate(starts):
        with seeded(rng), torch.enable_grad():
            kernel = NUTS(potential_fn=potential, max_tree_depth=6)
            initial = {"standardized": (start - centre) / units}
            sampler = MCMC(kernel, samples, samples, initial_params=initial, disable_progbar=True)
            sampler.run()
        runs.append(centre + units * sampler.get_samples()["standardized"].detach())
        diverging[chain, sampler.diagnostics()["divergences"]["chain 0"]] = True
    return Chains(torch.stack(runs), diverging)
