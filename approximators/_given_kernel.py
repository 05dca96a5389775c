"""Any GPyTorch kernel, of which nothing is assumed but that it is a covariance."""

from __future__ import annotations

import math
from collections.abc import Callable

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import solve_triangular

from ._kernels import JITTER, LOG_SPREAD, WIDTH, Kernel, pivots, typical_lengthscale
from ._modules import blaming, seeded, working_copy

_REFERENCE_STATES = 256
"""Over which the kernel's variance is averaged. Set by hand for speed, as are the next three."""
_POOL = 384
_FURTHER_POINTS = WIDTH // 2
_DIAGONAL_ROWS = 1024
_FREQUENCIES = (WIDTH - _FURTHER_POINTS) // 2
_REACH = 1.5
"""How far from a logged state the further points may lie, in standard deviations. Set by hand."""
_ROUGHNESS = 3.0
"""What no point explains is rougher than the kernel: where that has correlation 0.9, it has 0.4."""


class _Caller(nn.Module):
    """Lets `functional_call` swap a kernel's parameters for the length of any function."""

    def __init__(self, kernel: nn.Module) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


class GivenKernel(Kernel):
    """A copy of the user's kernel, divided by its mean variance.

    The remainder is a Nyström basis on further points, in and around the data. The variance that this too
    misses goes to Fourier features of that basis, which have unit length and keep the kernel's invariances.

    References:
        Williams and Seeger (2000), Using the Nyström method to speed up kernel machines, NeurIPS.
    """

    starts_near_mode = False

    def __init__(self, given: gpytorch.kernels.Kernel, states: Tensor, seed: int = 0) -> None:
        self.module = working_copy(given, states.dtype)
        self._reference, self._unit = states[:_REFERENCE_STATES], states.new_ones(())
        self._basis: dict[str, Tensor] = {}
        few = states[:3].cpu()
        with torch.no_grad(), seeded(seed), blaming("kernel", states.shape[1]):
            shape = self.module(few, few[:1]).to_dense().shape
        if shape != (len(few), 1):
            raise ValueError(
                "kernel must give one number for a pair of states: no batch_shape, tasks or gradients."
            )
        self.module.to(states.device)
        for _, _, prior, *_ in self.module.named_priors():
            # A log-normal prior, among others, keeps copies of its parameters, which `to` leaves behind.
            prior.load_state_dict(prior.state_dict())
        self._forget()

    @classmethod
    def start(cls, given: gpytorch.kernels.Kernel, states: Tensor, rng: np.random.Generator) -> GivenKernel:
        kernel = cls(given, states, int(rng.integers(2**62)))
        kernel._start_search()
        return kernel

    @classmethod
    def restore(cls, given: gpytorch.kernels.Kernel, state: dict[str, Tensor]) -> GivenKernel:
        kernel = cls(given, state["inducing"])
        for name, tensor in kernel._tensors().items():
            tensor.data = state[name]
        kernel._unit = state["kernel_variance"]
        kernel._basis = {name: state[name] for name in ("further", "frequencies")}
        kernel._forget()
        return kernel

    def _tensors(self) -> dict[str, Tensor]:
        buffers = self.module.named_buffers(
            "kernel", remove_duplicate=False
        )  # A file does not keep their ties.
        return dict([*self.module.named_parameters("kernel"), *buffers])

    def _forget(self) -> None:
        """A change of mode clears GPyTorch's caches."""
        self.module.train().eval()

    def _start_search(self) -> None:
        free = {name: raw for name, raw in self.module.named_parameters() if raw.requires_grad}
        self._positive = {}
        for name, raw in free.items():
            constraint = self.module.constraint_for_parameter_name(name)
            if isinstance(constraint, gpytorch.constraints.GreaterThan) and constraint.enforced:
                self._positive[name] = constraint
                # From GPyTorch's own start of 0.69, states with many inputs all look unrelated.
                if name.endswith("raw_lengthscale") and not raw.any():
                    typical = typical_lengthscale(self._reference.shape[1])
                    raw.data = constraint.inverse_transform(constraint.lower_bound + typical + raw.data)
        self._starts = {name: raw.detach().clone() for name, raw in free.items()}
        with torch.enable_grad():
            own = self._own_log_prior()
            slopes = (
                torch.autograd.grad(own, [*free.values()], allow_unused=True) if own.requires_grad else ()
            )
        has_prior = {name for name, slope in zip(free, slopes, strict=False) if slope is not None}
        self._lacks_prior = self._reference.new_tensor(
            [name not in has_prior for name, raw in free.items() for _ in range(raw.numel())]
        )
        self.searched = torch.zeros_like(self._lacks_prior, requires_grad=True)
        self.settle()

    def _raw_values(self) -> dict[str, Tensor]:
        """`searched` multiplies a positive parameter's start, and is added to any other's raw start."""
        steps = (
            self.searched.split([start.numel() for start in self._starts.values()]) if self._starts else ()
        )
        values = {}
        for (name, start), step in zip(self._starts.items(), steps, strict=True):
            if (constraint := self._positive.get(name)) is None:
                values[name] = start + step.view_as(start)
            else:
                excess = (constraint.transform(start) - constraint.lower_bound) * step.view_as(start).exp()
                values[name] = constraint.inverse_transform(constraint.lower_bound + excess)
        return values

    def _own_log_prior(self) -> Tensor:
        total = self._reference.new_zeros(())
        for name, owner, prior, closure, _ in self.module.named_priors():
            value = closure(owner)
            try:
                total = total + prior.log_prob(value).sum()
                is_possible = bool(total.isfinite())
            except ValueError:
                is_possible = False
            if not is_possible:
                raise ValueError(
                    f"The kernel's {name} rules out {value.detach().flatten().tolist()}, which its "
                    "constraint allows. Give the parameter an Interval constraint within the prior's range."
                )
        return total

    def _normalize(self) -> None:
        self._forget()
        self._unit = self._diagonal(self._reference).mean()
        if not 0 < self._unit < math.inf:
            raise ValueError(
                f"kernel must have a positive variance at the logged states, not {self._unit.item():g}."
            )

    def with_log_prior(self, log_likelihood: Callable[[], Tensor]) -> Tensor:
        def log_density() -> Tensor:
            self._normalize()
            return self._own_log_prior() + log_likelihood()

        values = {f"kernel.{name}": value for name, value in self._raw_values().items()}
        weak = -0.5 * (self._lacks_prior * self.searched / LOG_SPREAD).square().sum()
        return torch.func.functional_call(_Caller(self.module), values, log_density) + weak

    @torch.no_grad()
    def settle(self) -> None:
        for name, value in self._raw_values().items():
            self.module.get_parameter(name).data = value
        self._normalize()

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        # For equal arguments, GPyTorch's sums and products take approximate, randomized square roots.
        padded = torch.cat([right, right[:1]]) if len(left) == len(right) else right
        return self.module(left, padded).to_dense()[:, : len(right)] / self._unit

    def _diagonal(self, inputs: Tensor) -> Tensor:
        """In spans, since a subclass may ignore `diag` and compute every pair."""
        return torch.cat([self.module(rows, diag=True).to_dense() for rows in inputs.split(_DIAGONAL_ROWS)])

    def variance(self, inputs: Tensor) -> Tensor:
        return self._diagonal(inputs) / self._unit

    def root(self, points: Tensor) -> Tensor:
        covariance = self(points, points)
        size = covariance.detach().diagonal().clamp_min(1).diag()
        # The rounding of distances grows as a lengthscale shrinks. `remainder` restores what jitter takes.
        for jitter in (JITTER, 1e2 * JITTER, 1e4 * JITTER, 1e6 * JITTER):
            root, failed = torch.linalg.cholesky_ex(covariance + jitter * size)
            if not failed:
                return root
        raise ValueError(
            "kernel is not positive semi-definite at the logged states, so it is no covariance. "
            "Check its formula, and constrain its parameters to where that holds."
        )

    def choose_remainder(self, inducing: Tensor, candidates: Tensor, rng: np.random.Generator) -> None:
        centres = candidates[torch.arange(_POOL, device=candidates.device) % len(candidates)]
        moves = rng.standard_normal(centres.shape) * rng.uniform(0, _REACH, (_POOL, 1))
        pool = torch.cat([candidates[:_POOL], centres + centres.new_tensor(moves)])
        explained = solve_triangular(self.root(inducing), self(inducing, pool), upper=False)
        # A point outside the kernel's domain is never chosen.
        order, rank = pivots((self(pool, pool) - explained.T @ explained).nan_to_num(0, 0, 0))
        further = pool[order[: min(rank, _FURTHER_POINTS)]]
        frequencies = _ROUGHNESS * rng.standard_normal((len(inducing) + len(further), _FREQUENCIES))
        self._basis = {"further": further, "frequencies": pool.new_tensor(frequencies)}

    def cache(self, inducing: Tensor, root: Tensor) -> None:
        self._points = torch.cat([inducing, self._basis["further"]])
        self._whole_root = self.root(self._points)

    def remainder(self, inputs: Tensor, features: Tensor) -> Tensor:
        inputs = inputs.double()
        basis = solve_triangular(self._whole_root, self(self._points, inputs), upper=False).T
        further = basis[:, features.shape[1] :]
        missed = self.variance(inputs) - features.double().square().sum(1) - further.square().sum(1)
        size = (missed.clamp_min(0) / _FREQUENCIES).sqrt()[:, None]
        angles = basis @ self._basis["frequencies"]
        parts = [part.to(features.dtype) for part in (further, size * angles.cos(), size * angles.sin())]
        return nn.functional.pad(torch.cat(parts, dim=1), (_FURTHER_POINTS - further.shape[1], 0))

    def get_state(self) -> dict[str, Tensor]:
        tensors = {name: tensor.detach() for name, tensor in self._tensors().items()}
        return {**tensors, **self._basis, "kernel_variance": self._unit}
