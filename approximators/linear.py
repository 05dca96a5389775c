"""A hierarchical linear model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from ._blocks import in_spans
from ._checks import require_choice, require_counts, require_number
from ._coding import Coding, as_tensor, from_tensor
from ._formula import FormulaColumns
from ._formula_text import Terms, parse, refuse_misreadings, shown
from ._gaussian import inference
from ._gaussian.cholesky import Scales
from ._gaussian.description import describe_priors
from ._gaussian.likelihood import MarginalLikelihood
from ._gaussian.priors import Priors, ScalePrior
from ._gaussian.regression import Regression, evaluate, regression_memory, with_intercept
from ._gaussian.sampler import RandomizeThenOptimize, prior_coefficients
from ._gaussian.terms import StateTerms
from ._gaussian.tuning import MOST_SAMPLES, ScaleTuner, affordable_samples, standardized
from ._linear_parameters import Description, Labels, as_fitted, in_data_units
from ._stand_ins import stand_in_rows, summarize
from .base import Approximator, Design, Parameter, Size

_BASIS_ROWS = 2048
"""That knots and centres are learned from, beside each column's extremes. Set by hand."""
_SCALING_ROWS = 2**16
"""Enough to know a mean within half a percent of a standard deviation."""
_ORIGIN_PRIOR = 2.0
"""Standard deviations of a feature. It lets intercepts and slopes correlate up to about 0.97. Set by hand."""
_MOST_DIVERGENCES = 0.02
"""The share of NUTS transitions above which a fit warns. Set by hand."""


class HierarchicalLinear(Approximator):
    """A Pyro mixed model: shared coefficients, plus group intercepts and slopes with learned scales.

    Args:
        basis: A scikit-learn transformer of the scaled state, such as `SplineTransformer()`.
        formula: In place of `basis`, the state's terms in the table's own columns and units, such as
            "bs(k, df=5) + age * urine". Each term gets its own scales.
        by_group: The terms that vary by group, such as "age", or "1" for the intercept alone. None is all.
        by_action: Likewise, those that vary by action.
        priors: Pyro distributions for any of "group_scale", "shared_scale" and "noise", in the reward's
            units, and for "noise_ratio".
        interactions: Whether slopes differ by action. Without, one action is best in every state.
        exchangeable: Treat all groups alike, the background too, with one noise level and one set of scales,
            as in a classical mixed model. That is also what a factor without a background gets.
        inference: How the scales are sampled: "fast" (around their mode) or "nuts".
        chains: NUTS chains.
        samples: NUTS samples per chain, after as many warm-up steps.
        robust: Take the noise from the residuals, instead of assuming that it is Gaussian.

    References:
        Gelman and Hill (2007), Data Analysis Using Regression and Multilevel/Hierarchical Models.
    """

    method = "hierarchical linear posterior"
    takes_factors = refits_exactly = True
    link_margin = 0  # Its coefficients are log odds.

    def __init__(
        self,
        basis: Any = None,
        *,
        formula: str | None = None,
        by_group: Terms | None = None,
        by_action: Terms | None = None,
        priors: Priors | None = None,
        interactions: bool = True,
        exchangeable: bool = False,
        inference: str = "fast",
        chains: int = 2,
        samples: int = 300,
        robust: bool = True,
    ) -> None:
        self.basis = basis
        self.formula = formula
        self.by_group = by_group
        self.by_action = by_action
        self.priors = priors
        self.interactions = interactions
        self.exchangeable = exchangeable
        self.inference = inference
        self.chains = chains
        self.samples = samples
        self.robust = robust

    @property
    def _has_formula(self) -> bool:
        return any(setting is not None for setting in (self.formula, self.by_group, self.by_action))

    @property
    def _takes_inputs(self) -> bool:
        """Whether the columns are the inputs themselves."""
        return self.basis is None and not self._has_formula

    @property
    def takes_float32(self) -> bool:  # type: ignore[override]
        """A formula's thresholds and logarithms need the table's own values."""
        return not self._has_formula

    @property
    def takes_more_inputs(self) -> bool:  # type: ignore[override]
        return self._takes_inputs

    @property
    def ignores_background(self) -> bool:
        return self.exchangeable

    def memory(self, size: Size) -> float:
        return regression_memory(size, 1 if self._has_formula else 1 + size.inputs)

    def _check_settings(self) -> None:
        require_choice("inference", self.inference, ("fast", "nuts"))
        require_counts(chains=self.chains, samples=self.samples)
        if self.inference == "nuts":
            require_number("samples", self.samples, "at least 4, the fewest that have an R-hat", 4)
        if isinstance(self.basis, str):
            raise ValueError(f"basis must be a transformer. For a formula, write formula={self.basis!r}.")
        if self._has_formula and self.basis is not None:
            raise ValueError(
                "basis cannot go with formula, by_group or by_action. In a formula, bs() is a spline."
            )
        if self.by_action is not None and not self.interactions:
            raise ValueError("by_action cannot go with interactions=False, which means by_action='1'.")

    def describe(self) -> dict[str, dict[str, str]]:
        self._check_settings()

        def written(setting: str, text: Terms | None, otherwise: str) -> str:
            return otherwise if text is None else " + ".join(map(shown, parse(setting, text)))

        shared = written("formula", self.formula, f"1 + {'state' if self.basis is None else 'basis(state)'}")
        by_action = written("by_action", self.by_action, shared if self.interactions else "1")
        terms = {
            "shared": shared,
            "by action": by_action,
            "by group": written("by_group", self.by_group, shared),
        }
        return {"Terms": terms, "Priors": describe_priors(self.priors)}

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        self._check_settings()
        if self.exchangeable:
            design = replace(design, factors=tuple(f._replace(is_exchangeable=True) for f in design.factors))
        self._rng, inputs = rng, design.inputs
        self._state = {"action_parts": design.tensor(design.action_basis.codes).long()}
        coding = self._coding = design.coding or Coding.plain(inputs.shape[1])
        if not self._takes_inputs:
            self._learn_columns(design, rng)
            self._build_columns()
        terms = self._formula.terms(self.by_group, self.by_action) if self._has_formula else StateTerms()
        if not self.interactions:
            terms = terms._replace(by_action=tuple(start == 0 for start in terms.starts))
        exchangeable = {
            factor.name: levels
            for factor in design.factors
            if factor.is_exchangeable and (levels := np.setdiff1d(factor.components, [0]).tolist())
        }
        self._state["description"] = as_tensor(Description(coding, terms, exchangeable), inputs.device)

        columns = self._expand(inputs[:: -(-len(inputs) // _SCALING_ROWS)])
        of_columns = terms.of_features(1 + columns.shape[1])[1:]
        means = columns.mean(0)
        variances = (columns - means).square().mean(0).cpu().numpy()
        # One gain for all of a term's columns: scaling each alone would blow up splines that few rows reach.
        totals = np.bincount(of_columns, variances, minlength=1)[of_columns]
        varies = totals > 1e-24 * means.square().cpu().numpy()
        gains = varies / np.sqrt(np.where(varies, totals, 1))
        self._state["gain"], self._state["column_mean"] = design.tensor(gains), means
        features = in_spans(self._features, inputs, 1 + columns.shape[1], design.precision)
        self._regression = Regression(design, features, terms=terms)
        self._tuner = ScaleTuner(self.priors, terms)

        # Independent intercepts and slopes about a learned origin are correlated ones about any other.
        has_origin = np.array(terms.by_group)[of_columns] * bool(exchangeable)
        self._origin_spread = design.tensor(_ORIGIN_PRIOR * has_origin * gains * np.sqrt(variances))
        self._origin = [torch.zeros_like(means).requires_grad_()] if has_origin.any() else []
        self._state["origin"] = torch.zeros_like(means)

    def reweigh(self, design: Design, rng: np.random.Generator) -> None:
        old = self._regression
        self._regression = Regression(
            replace(old.design, weights=design.weights), old.features, terms=old.terms
        )

    def _learn_columns(self, design: Design, rng: np.random.Generator) -> None:
        """Keeps summaries for `_build_columns`, so that a file holds no pickle and no logged row."""
        inputs, columns = design.inputs, self._coding.columns
        extremes = torch.cat([inputs.argmin(0), inputs.argmax(0)]).cpu().numpy()
        sample = np.union1d(extremes, rng.permutation(len(inputs))[:_BASIS_ROWS])
        rows, subjects, seed = inputs[sample].cpu().numpy(), design.subjects[sample], rng.integers(2**31)
        if self._has_formula:
            for setting in ("formula", "by_group", "by_action"):
                if (text := getattr(self, setting)) is not None:
                    refuse_misreadings(setting, text, [column.name for column in columns])
            formula = FormulaColumns(self.formula, columns, states := self._coding.decode(rows), subjects)
            formula(states)  # Refuses a value that is not finite.
            self._state["formula"] = as_tensor(formula.learned, inputs.device)
        else:
            summaries = summarize(rows, subjects, np.random.default_rng(seed)) | {"seed": seed}
            self._state |= {
                f"basis_{name}": torch.as_tensor(one, device=inputs.device) for name, one in summaries.items()
            }

    def _build_columns(self) -> None:
        state, coding = self._state, self._coding
        if self._has_formula:
            typical = coding.decode(np.zeros((1, len(coding.mean))))
            learned = str(from_tensor(state["formula"], str))
            self._formula = FormulaColumns(self.formula, coding.columns, typical, learned=learned)
            return
        summaries = (state[f"basis_{name}"].cpu().numpy() for name in ("margins", "centres", "sizes"))
        rows = stand_in_rows(*summaries)
        self._basis = clone(self.basis)
        unseeded = [
            k for k, v in self._basis.get_params().items() if k.endswith("random_state") and v is None
        ]
        self._basis.set_params(**dict.fromkeys(unseeded, int(state["basis_seed"]))).fit(rows)

    def _expand(self, inputs: Tensor) -> Tensor:
        if self._takes_inputs:
            return inputs
        rows = inputs.cpu().numpy()
        columns = (
            self._formula(self._coding.decode(rows)) if self._has_formula else self._basis.transform(rows)
        )
        dense = columns.toarray() if hasattr(columns, "toarray") else np.asarray(columns)
        return torch.tensor(dense, dtype=inputs.dtype, device=inputs.device)

    def _features(self, inputs: Tensor) -> Tensor:
        return with_intercept((self._expand(inputs) - self._state["column_mean"]) * self._state["gain"])

    def _about_origin(self, likelihood: MarginalLikelihood) -> MarginalLikelihood:
        for standard in self._origin:
            origin = standard * self._origin_spread
            self._state["origin"] = origin.detach()
            identity = torch.eye(1 + len(origin), dtype=origin.dtype, device=origin.device)
            return likelihood.transformed(
                identity - identity[:, :1] * torch.nn.functional.pad(origin, (1, 0))
            )
        return likelihood

    def tune(self, targets: Tensor, final: bool) -> None:
        design, tuner = self._regression.design, self._tuner
        standard, unit = standardized(design, targets)
        centred = MarginalLikelihood(self._regression, standard)
        tuner.pool(centred)

        def with_origin(scales: Scales) -> Tensor:
            return self._about_origin(centred)(scales) - sum(own.square().sum() for own in self._origin) / 2

        self._has_mode = tuner.search(design, unit, with_origin, final, also=self._origin)
        likelihood, prior = self._about_origin(centred), tuner.prior(design, unit)
        if final and self.inference == "nuts":
            points = self._run_chains(prior, likelihood)
        else:
            points = tuner.sample(
                likelihood, unit, affordable_samples(self._regression) if final else 1, self._rng
            )
        scales = prior.scales(points, unit)
        self._state["prior"], self._state["noise"] = scales.prior, prior.noise_by_component(scales)
        self._solver = RandomizeThenOptimize(
            likelihood.regression, scales, targets, self._rng, self.robust, pooling=tuner.pooling
        )

    def _run_chains(self, prior: ScalePrior, likelihood: MarginalLikelihood) -> Tensor:
        """Keeps the chains, and gives a thinned sample of them."""
        starts = self._tuner.sample(likelihood, prior.unit, max(2, self.chains), self._rng)[: self.chains]
        points, diverging = inference.nuts(prior, likelihood, starts, self.samples, self._rng)
        scales = prior.scales(points := points.flatten(0, 1), prior.unit)
        self._state["nuts_prior"] = scales.prior.unflatten(0, diverging.shape)
        self._state["nuts_noise"] = prior.noise_by_component(scales).unflatten(0, diverging.shape)
        self._state["nuts_diverging"] = diverging.to(scales.prior.device)
        samples = affordable_samples(self._regression, fewest=MOST_SAMPLES)
        return points[self._rng.permutation(np.linspace(0, len(points) - 1, samples).round().astype(int))]

    def draw_prior(self, targets: Tensor) -> None:
        design = self._regression.design
        scales = self._tuner.prior_scales(design, targets, self._rng)
        self._state["coefficients"] = prior_coefficients(self._regression, scales, targets, self._rng)

    def cautions(self) -> list[str]:
        cautions, diverging = inference.cautions(self._has_mode), self._state.get("nuts_diverging")
        if diverging is not None and diverging.double().mean() > _MOST_DIVERGENCES:
            cautions.append(
                f"{int(diverging.sum())} of {diverging.numel()} NUTS transitions diverged, so the chains "
                "may miss part of the scales' posterior. Raise `samples`, which lengthens the warm-up, or "
                "state narrower `priors`."
            )
        return cautions

    def refit(self, targets: Tensor) -> None:
        self._state["coefficients"] = self._solver.solve(targets)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        features = self._features(inputs.double()).to(inputs.dtype)
        return lambda: evaluate(features, self._state["coefficients"][component])

    def bind_rows(self, design: Design) -> Callable[[], Tensor]:
        return lambda: self._regression.fitted(self._state["coefficients"])

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def get_state(self) -> dict[str, Tensor]:
        return dict(self._state)

    def _description(self) -> Description | None:
        text = self._state.get("description")
        return None if text is None else cast("Description", from_tensor(text, Description))

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state = dict(state)
        description = self._description()
        self._coding = description.coding if description else Coding.plain(0)
        if not self._takes_inputs:
            self._build_columns()

    def parameters(
        self, inputs: Sequence[str], actions: Sequence[object], groups: Sequence[object]
    ) -> dict[str, dict[str, Parameter]]:
        state = {name: value.cpu().numpy() for name, value in self._state.items()}
        are_inputs, description = self._takes_inputs, self._description()
        columns = (
            inputs if are_inputs else self._formula.names if self._has_formula else self._basis_names(inputs)
        )
        labels = Labels(columns, actions, groups)
        parameters = as_fitted(state, description.terms if description else StateTerms(), labels)
        if description:
            parameters["posterior"] |= in_data_units(state, description, labels, are_inputs)
        return parameters

    def _basis_names(self, inputs: Sequence[str]) -> list[str]:
        if hasattr(self._basis, "get_feature_names_out"):
            return list(self._basis.get_feature_names_out(list(inputs)))
        return [f"basis_{index}" for index in range(len(self._state["column_mean"]))]
