"""A hierarchical linear model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from ._blocks import in_spans
from ._checks import require_choice, require_counts
from ._gaussian import inference
from ._gaussian.layout import term_names
from ._gaussian.likelihood import MarginalLikelihood
from ._gaussian.priors import ScalePrior
from ._gaussian.regression import Regression, evaluate, regression_memory, with_intercept
from ._gaussian.sampler import RandomizeThenOptimize
from ._resampling import location_and_scale
from .base import Approximator, Design, Parameter, Size

_BASIS_ROWS = 2048
"""That the basis is fitted on, and a model file holds. Set by hand."""
_SCALING_ROWS = 2**16
"""Enough to know a mean within half a percent of a standard deviation."""


class HierarchicalLinear(Approximator):
    """A Pyro mixed model: shared coefficients, plus group intercepts and slopes with learned scales.

    Args:
        basis: A scikit-learn transformer of the scaled state, such as `SplineTransformer()`.
        interactions: Whether slopes differ by action. Without, one action is best in every state.
        exchangeable: One noise level and one set of scales for all groups, as in a classical mixed
            model. Use it for many small groups; by default each group learns its own.
        inference: How the scales are sampled: "fast" (around their mode) or "nuts".
        chains: NUTS chains.
        samples: NUTS samples per chain, after as many warm-up steps.
        robust: Take the noise from the residuals, instead of assuming that it is Gaussian.

    References:
        Gelman and Hill (2007), Data Analysis Using Regression and Multilevel/Hierarchical Models.
    """

    method = "hierarchical linear posterior"
    takes_float32 = True

    def __init__(
        self,
        basis: Any = None,
        *,
        interactions: bool = True,
        exchangeable: bool = False,
        inference: str = "fast",
        chains: int = 2,
        samples: int = 300,
        robust: bool = True,
    ) -> None:
        self.basis = basis
        self.interactions = interactions
        self.exchangeable = exchangeable
        self.inference = inference
        self.chains = chains
        self.samples = samples
        self.robust = robust

    @property
    def ignores_background(self) -> bool:
        return self.exchangeable

    def memory(self, size: Size) -> float:
        return regression_memory(size, 1 + size.inputs)

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        require_choice("inference", self.inference, ("fast", "nuts"))
        require_counts(chains=self.chains, samples=self.samples)
        self._rng = rng
        self._state: dict[str, Tensor] = {}
        if self.basis is not None:
            # The transformer is refitted on these rows when a file is loaded, so none is pickled.
            extremes = torch.cat([design.inputs.argmin(0), design.inputs.argmax(0)])
            sample = torch.as_tensor(
                rng.permutation(len(design.inputs))[:_BASIS_ROWS], device=extremes.device
            )
            self._state["basis_rows"] = design.inputs[torch.cat([extremes, sample]).unique()]
            self._state["basis_seed"] = torch.tensor(rng.integers(2**31), device=extremes.device)
            self._fit_basis()
        columns = self._expand(design.inputs[:: -(-len(design.inputs) // _SCALING_ROWS)])
        # One gain for all columns: scaling each alone would blow up splines that few rows reach.
        self._state["gain"] = (columns.var(0, correction=0).sum() + 1e-12).rsqrt()
        self._state["column_mean"] = columns.mean(0)
        features = in_spans(self._features, design.inputs, columns.shape[1], design.precision)
        self._regression = Regression(design, features)
        self._prior = ScalePrior(design, self.interactions, self.exchangeable)
        self._mode = self._prior.start()
        self._state["action_parts"] = design.tensor(design.action_basis.codes).long()

    def _fit_basis(self) -> None:
        self._basis = clone(self.basis)
        unseeded = [
            k for k, v in self._basis.get_params().items() if k.endswith("random_state") and v is None
        ]
        self._basis.set_params(**dict.fromkeys(unseeded, int(self._state["basis_seed"])))
        self._basis.fit(self._state["basis_rows"].cpu().numpy())

    def _expand(self, inputs: Tensor) -> Tensor:
        if self.basis is None:
            return inputs
        columns = self._basis.transform(inputs.cpu().numpy())
        dense = columns.toarray() if hasattr(columns, "toarray") else np.asarray(columns)
        return torch.tensor(dense, dtype=inputs.dtype, device=inputs.device)

    def _features(self, inputs: Tensor) -> Tensor:
        return with_intercept((self._expand(inputs) - self._state["column_mean"]) * self._state["gain"])

    def tune(self, targets: Tensor, final: bool) -> None:
        centre, unit = location_and_scale(self._regression.design, targets)
        likelihood = MarginalLikelihood(self._regression, (targets - centre) / unit)
        self._mode, self._has_mode = inference.find_mode(self._prior, likelihood, self._mode, final)
        if not final or self.inference == "fast":
            samples = inference.affordable_samples(self._regression, inference.SAMPLES if final else 1)
            points = inference.sample_scales(self._prior, likelihood, self._mode, samples, self._rng)
        else:
            points = self._run_chains(likelihood, unit)
        scales = self._prior.scales(points, unit)
        self._state["prior"], self._state["noise"] = scales
        self._solver = RandomizeThenOptimize(self._regression, scales, targets, self._rng, self.robust)

    def _run_chains(self, likelihood: MarginalLikelihood, unit: Tensor) -> Tensor:
        """Keeps the chains, and gives a thinned sample of them."""
        chains = inference.nuts(self._prior, likelihood, self._mode, self.chains, self.samples, self._rng)
        prior, noise = self._prior.scales(chains.flatten(0, 1), unit)
        self._state["nuts_prior"] = prior.unflatten(0, chains.shape[:2])
        self._state["nuts_noise"] = noise.unflatten(0, chains.shape[:2])
        samples = inference.affordable_samples(self._regression, 4 * inference.SAMPLES)
        thinned = chains.flatten(0, 1)[:: max(1, len(prior) // samples)]
        conditionals = likelihood.around(self._prior.scales(self._mode[None]))
        return inference.spike_and_slab(self._prior, conditionals, thinned, self._rng)

    def cautions(self) -> list[str]:
        return inference.cautions(self._has_mode)

    def refit(self, targets: Tensor) -> None:
        self._state["coefficients"] = self._solver.solve(targets)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        features = self._features(inputs.double()).to(inputs.dtype)
        return lambda: evaluate(features, self._state["coefficients"][component])

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def get_state(self) -> dict[str, Tensor]:
        return dict(self._state)

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state = dict(state)
        if self.basis is not None:
            self._fit_basis()

    def parameters(
        self, inputs: Sequence[str], actions: Sequence[object], groups: Sequence[object]
    ) -> dict[str, dict[str, Parameter]]:
        state = {name: value.cpu().numpy() for name, value in self._state.items()}
        columns = list(inputs) if self.basis is None else self._basis_names(inputs)
        per_unit = np.r_[1.0, np.full(len(columns), state["gain"])]
        coefficients = np.moveaxis(state["coefficients"] * per_unit, 0, 1)
        draws = len(coefficients)
        block = np.arange(draws) // -(-draws // len(state["prior"]))
        axes = {"action": actions, "feature": ["intercept", *columns]}
        terms = term_names(state.get("action_parts", np.array([-1])))  # Format 1 had plain actions only.
        scale_axes = {"component": ["shared", *map(str, groups[1:])], "term": terms}
        posterior = {
            "shared": Parameter(coefficients[None, :, 0], axes),
            "scale": Parameter(state["prior"][None, block], scale_axes),
            "noise": Parameter(state["noise"][None, block], {"group": groups}),
        }
        if len(groups) > 1:
            posterior["deviation"] = Parameter(coefficients[None, :, 1:], {"foreground": groups[1:], **axes})
        if "nuts_prior" not in state:
            return {"posterior": posterior}
        chains = {
            "scale": Parameter(state["nuts_prior"], scale_axes),
            "noise": Parameter(state["nuts_noise"], {"group": groups}),
        }
        return {"posterior": posterior, "regression": chains}

    def _basis_names(self, inputs: Sequence[str]) -> list[str]:
        if hasattr(self._basis, "get_feature_names_out"):
            return list(self._basis.get_feature_names_out(list(inputs)))
        return [f"basis_{index}" for index in range(len(self._state["column_mean"]))]
