"""The posterior of a nested regression's scales: its mode, quick samples around that, and NUTS."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from pyro.infer import MCMC, NUTS
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from .likelihood import Conditionals, MarginalLikelihood
from .priors import GROUP_PRIOR, Likelihood, ScalePrior
from .regression import Regression

SAMPLES = 8
"""Posterior samples of the scales that the draws are spread over. Each costs a factorization. Set by hand."""
_FACTOR_NUMBERS = 2**25
"""What the samples' factors may hold together: a quarter of a gigabyte."""

_LOG_ODDS_OF_NO_DIFFERENCE = 3.0
"""Nats by which a group's own terms must raise the marginal likelihood to get half of the weight.

Set by hand; benchmarks.calibration measures the result.
"""
_STALE = 0.25
"""Nats per row by which a warm start may trail a fresh one. Set by hand."""
_LOG_BOUNDS = (-12.0, 5.0)
"""From far below the noise's floor to far above any prior."""
_OFFSETS = np.linspace(-5, 2, 141)
"""From the mode, in log scale. The lower tail is the long one."""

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


def affordable_samples(regression: Regression, wanted: int) -> int:
    layout = regression.layout
    numbers = layout.shape.numbers(layout.width, layout.features) + regression.grams.numel()
    return max(min(2, wanted), min(wanted, _FACTOR_NUMBERS // numbers))


def _curvatures(prior: ScalePrior) -> Tensor:
    """A guess at each logarithm's posterior precision: twice the rows or coefficients that inform it."""
    rows, basis = prior.design.counts.sum(1), prior.design.action_basis
    coefficients = np.outer(np.bincount(basis.whole_parts, minlength=basis.n_parts), [1, 4]).ravel()
    informed = 1 + np.minimum(coefficients, 20)
    return prior.point(
        noise=2.0 * rows.sum(),
        noise_ratio=1.0 if prior.exchangeable else 4 + 2.0 * rows[1:],
        shared=informed[1:],
        group=1 + informed * (len(rows) - 1 if prior.exchangeable else 1) / 4,
    )


def find_mode(
    prior: ScalePrior, likelihood: Likelihood, start: Tensor, final: bool, also: Sequence[Tensor] = ()
) -> Mode:
    """The most probable point. Log-scale parameters in `also` are maximized with it, in place."""
    # The first targets can be free of noise, when the state decides the reward. From the scales
    # that suited them, the gradient is so steep that the search leaps to fitting noise alone.
    fresh = prior.start()
    if not start.equal(fresh):
        lag = prior.log_density(fresh, likelihood) - prior.log_density(start, likelihood)
        start = fresh if lag > _STALE * len(prior.design.inputs) else start
    point = start.clone().requires_grad_()
    parameters = [point, *also]
    first = parameters_to_vector(parameters).detach().cpu().numpy()
    # The search runs in guessed posterior standard deviations, which differ a hundredfold.
    units = np.r_[_curvatures(prior).cpu().numpy(), np.full(len(first) - len(point), 8.0)] ** -0.5

    def loss_and_gradient(vector: np.ndarray) -> tuple[float, np.ndarray]:
        vector_to_parameters(prior.design.tensor(vector * units), parameters)
        with torch.enable_grad():
            loss = -prior.log_density(point, likelihood)
            gradient = parameters_to_vector(torch.autograd.grad(loss, parameters))
        return loss.item(), gradient.cpu().numpy() * units

    limit = _FINAL_EVALUATIONS if final else _EARLY_EVALUATIONS
    result = minimize(
        loss_and_gradient,
        first / units,
        jac=True,
        method="L-BFGS-B",
        bounds=np.outer(1 / units, _LOG_BOUNDS),
        options={"maxfun": limit, "gtol": _GRADIENT_TOLERANCE, "ftol": 0.005 / len(prior.design.inputs)},
    )
    vector_to_parameters(prior.design.tensor(result.x * units), parameters)
    # Status 2 is a line search that rounding has stopped, which happens at the mode of noise-free targets.
    return Mode(point.detach(), result.status != 1)


def _conditional_quantiles(
    prior: ScalePrior, conditionals: Conditionals, mode: Tensor, samples: int, rng: np.random.Generator
) -> Tensor:
    """A Latin hypercube of points, each scale from its conditional density at the mode.

    The density of a scale near zero is far from normal, so it is traced on a grid.
    The noise is well determined and stays at its mode.
    """
    offsets = prior.design.tensor(_OFFSETS)
    heights, changes = (
        prior.log_priors(mode + offsets[:, None]),
        conditionals.by_scale(offsets.exp()).movedim(2, 0),
    )
    sites = prior.sites(heights)
    sites["shared"] += changes[:, 0, 1:]
    sites["group"] += changes[:, 1:].sum(1, keepdim=True) if prior.exchangeable else changes[:, 1:]
    masses = heights.softmax(0).T.cpu().numpy()
    quantiles = (np.arange(samples) + 0.5) / samples
    moves = [rng.permutation(np.interp(quantiles, mass.cumsum() - mass / 2, _OFFSETS)) for mass in masses]
    return mode + prior.design.tensor(np.transpose(moves)) * prior.point(
        noise=0, noise_ratio=0, shared=1, group=1
    )


def spike_and_slab(
    prior: ScalePrior, conditionals: Conditionals, points: Tensor, rng: np.random.Generator
) -> Tensor:
    """Set g_k to zero in a share of the samples: the posterior weight of "k is no different".

    Half-normal priors alone leave too much room for a difference where there is none. A quarter
    of the samples never merge, and where the rest do, these keep the group's level free:
    a difference too small to detect in one regression can still add up over many refits.
    """
    if prior.exchangeable:
        return points
    points, samples = points.clone(), len(points)
    own = prior.sites(points)["group"]
    for group, alike in enumerate(
        (conditionals.without_own_terms() + _LOG_ODDS_OF_NO_DIFFERENCE).sigmoid().tolist()
    ):
        if alike > 0.5:
            own[:, group, 0] = np.log(GROUP_PRIOR)
        most = 1 if samples == 1 else samples - max(1, samples // 4)
        merged = rng.permutation(samples)[: min(round(alike * samples), most)]
        own[torch.as_tensor(merged, device=points.device), group] = -np.inf
    return points


def sample_scales(
    prior: ScalePrior, likelihood: MarginalLikelihood, mode: Tensor, samples: int, rng: np.random.Generator
) -> Tensor:
    """Points by the fast route; a single one stays at the mode."""
    conditionals = likelihood.around(prior.scales(mode[None]))
    points = _conditional_quantiles(prior, conditionals, mode, samples, rng) if samples > 1 else mode[None]
    return spike_and_slab(prior, conditionals, points, rng)


def nuts(
    prior: ScalePrior,
    likelihood: Likelihood,
    mode: Tensor,
    chains: int,
    samples: int,
    rng: np.random.Generator,
) -> Tensor:
    """(chain, sample, scale) points, each chain from its own start around the mode."""
    units = _curvatures(prior) ** -0.5

    def potential(parameters: dict[str, Tensor]) -> Tensor:
        point = mode + units * parameters["standardized"]
        inside = point.clamp(*_LOG_BOUNDS)
        return (point - inside).square().sum() - prior.log_density(inside, likelihood)

    runs = []
    for _ in range(chains):
        start = {"standardized": prior.design.tensor(rng.standard_normal(len(mode)))}
        # Pyro's samplers draw from torch's global generators.
        with torch.random.fork_rng(devices=[mode.device] if mode.is_cuda else []), torch.enable_grad():
            seed = int(rng.integers(2**62))
            torch.default_generator.manual_seed(seed)
            if mode.is_cuda:
                torch.cuda.default_generators[mode.device.index].manual_seed(seed)
            kernel = NUTS(potential_fn=potential, max_tree_depth=6)
            sampler = MCMC(kernel, samples, samples, initial_params=start, disable_progbar=True)
            sampler.run()
        runs.append(mode + units * sampler.get_samples()["standardized"].detach())
    return torch.stack(runs)
