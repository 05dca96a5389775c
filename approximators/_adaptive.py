"""The default regression of a factored model: linear terms, gentle curves, and terms that a search finds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ._blocks import add_at, in_spans
from ._gaussian.cholesky import Scales
from ._gaussian.likelihood import MarginalLikelihood
from ._gaussian.priors import INTERCEPT_SCALE, NOISE_FLOOR, Pooling, ScalePrior
from ._gaussian.regression import Regression, evaluate, regression_memory, with_intercept
from ._gaussian.sampler import RandomizeThenOptimize
from ._gaussian.terms import StateTerms
from ._gaussian.tuning import standardized
from ._term_search import REACH, TermSearch, evaluated
from .base import Approximator, Design, Size

_SEARCHES, _UPDATES = 4, 2
"""In one tuning, and of the scales before each."""
_MOST_TERMS, _MOST_CURVES, _VARYING_CURVES, _EFFORT = (24, 12), 48, 16, 0.4
"""Found terms of the level, and those that vary by action and group; and likewise. They bound the time."""
_USUAL = 0.05
"""A term's spread beside the targets', before any data. It counts for one coefficient. Set on "two doses"."""
_WAVES = 12
_FAINTEST = 0.005
"""Of a curve's variance beside the first's. Fainter ones explode beyond the data, and on "two doses" fed
their own values."""


def _expanded(inputs: Tensor, waves: Tensor) -> Tensor:
    """The inputs, and gentle curves of each and along some random directions."""
    inputs = inputs.clamp(-REACH, REACH)
    bumps, angles = (-0.5 * inputs**2).exp(), inputs @ waves
    return torch.cat([inputs, bumps, bumps * inputs, angles.cos(), angles.sin()], dim=1)


def _components(values: Tensor, most: int, faintest: float = 0.0) -> Tensor:
    """(column, component) the leading principal ones of centred values, with a total variance of 1."""
    variances, axes = (part.flip(-1) for part in torch.linalg.eigh(values.T @ values / len(values)))
    kept = int((variances[:most] > max(1e-8, faintest * float(variances[0]))).sum())
    return axes[:, :kept] / variances[:kept].sum().sqrt()


class AdaptiveTerms(Approximator):
    """A nested linear model, in which each found term has prior scales of its own.

    References:
        MacKay (1992), Bayesian interpolation, Neural Computation 4(3).
    """

    tunings = 2
    takes_float32 = takes_factors = takes_more_inputs = refits_exactly = True

    def memory(self, size: Size) -> float:
        return regression_memory(size, 1 + size.inputs + _MOST_CURVES, _EFFORT)

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        sample, width = design.inputs[:: 1 + len(design.inputs) // 4096], design.inputs.shape[1]
        raw = _expanded(sample, waves := design.tensor(rng.standard_normal((width, _WAVES)) / width**0.5))
        centre, whole = raw.mean(0), torch.eye(raw.shape[1], dtype=raw.dtype, device=raw.device)
        raw = raw - centre
        lines = whole[:, :width] @ _components(raw[:, :width], width)
        curves = whole[:, width:] - lines @ torch.linalg.pinv(raw @ lines) @ raw[:, width:]
        self._n_lines = lines.shape[1]
        self._state = {
            "waves": waves,
            "centre": centre,
            "dense": torch.cat([lines, curves @ _components(raw @ curves, _MOST_CURVES, _FAINTEST)], dim=1),
            "terms": design.actions.new_zeros(0, 4),
            "varies": design.actions.new_zeros(0).bool(),
        }
        self._scales = Scales(sample.new_zeros(0), design.tensor(np.full((1, design.n_groups), 0.5)))
        self._names: tuple[str, ...] = ()
        # Twicing would undo the shrinkage of the mean, which a policy needs. So it only spreads the draws.
        self._design, self._rng = replace(design, twicing=design.twicing - 1), rng
        self._lay_out()

    def reweigh(self, design: Design, rng: np.random.Generator) -> None:
        self._design = replace(self._design, weights=design.weights)
        self._lay_out()

    def _features(self, inputs: Tensor) -> Tensor:
        """The constant, the terms that vary, the lines, the curves, and the other terms."""
        state = {
            name: one.to(inputs) if one.is_floating_point() else one for name, one in self._state.items()
        }
        found = (evaluated(inputs, state["terms"]) - state["term_mean"]) * state["term_gain"]
        dense = (_expanded(inputs, state["waves"]) - state["centre"]) @ state["dense"]
        return with_intercept(
            torch.cat([found[:, state["varies"]], dense, found[:, ~state["varies"]]], dim=1)
        )

    def _lay_out(self) -> None:
        design, state = self._design, self._state
        values = evaluated(design.inputs, state["terms"])
        state["term_mean"] = values.mean(0)
        state["term_gain"] = (values - values.mean(0)).square().mean(0).clamp_min(1e-6).rsqrt()
        n_curves, varies = state["dense"].shape[1] - self._n_lines, state["varies"].tolist()
        leading = min(n_curves, _VARYING_CURVES)
        runs = [("constant", 1, True)]
        runs += [(f"term {number}", 1, True) for number, own in enumerate(varies) if own]
        runs += [
            ("lines", self._n_lines, True),
            ("curves", leading, True),
            ("rest", n_curves - leading, False),
        ]
        runs += [(f"term {number}", 1, False) for number, own in enumerate(varies) if not own]
        names, sizes, flags = zip(*(run for run in runs if run[1]), strict=True)
        terms = StateTerms(names, tuple(np.cumsum([0, *sizes[:-1]]).tolist()), flags, flags)
        features = in_spans(self._features, design.inputs, sum(sizes), design.precision)
        self._regression = Regression(design, features, _EFFORT, is_sorted=True, terms=terms)
        self._prior = ScalePrior(design, terms)

        # Terms that were there before keep their scales.
        shape = design.n_components, design.action_basis.n_parts, len(names)
        prior, kept = design.tensor(np.full(shape, 0.2)), [names.index(name) for name in self._names]
        prior[..., kept] = self._scales.prior.view(*shape[:2], len(kept))
        self._names, self._is_fitted = names, design.tensor(terms.is_fitted(design))
        self._scales = Scales(self._constrained(prior.flatten(1))[None], self._scales.noise)

    def _constrained(self, prior: Tensor) -> Tensor:
        prior[0, 0] = INTERCEPT_SCALE
        return prior * self._is_fitted

    def _update(self, likelihood: MarginalLikelihood) -> Tensor:
        """One step towards the likeliest scales. Gives the residuals, in units of the noise."""
        design, scales = self._design, self._scales
        ties = 1 + self._prior.positions.to(design.actions)  # Exchangeable levels share their scales.
        squares, freedom = (design.inputs.new_zeros(int(ties.max()) + 1) for _ in range(2))
        for places, means, covariances in likelihood.around(scales).tiers:
            own = places.flatten()
            add_at(squares, ties.flatten()[own], (means.flatten() * scales.prior.flatten()[own]) ** 2)
            add_at(freedom, ties.flatten()[own], 1 - covariances.diagonal(0, 1, 2).flatten())
        residuals, rows = likelihood.residuals(scales), design.counts.sum(1)
        sums = torch.stack([own.sum() for own in (design.weights * residuals**2).split(rows.tolist())])
        sums = sums / (1 - freedom.sum() / rows.sum()).clamp_min(0.05)
        pooling = design.tensor(Pooling().weights(rows))
        noise = (sums / design.tensor(rows.clip(1))).lerp(
            sums.sum() / rows.sum(), pooling
        ).sqrt() + NOISE_FLOOR
        prior = ((squares + _USUAL**2) / (freedom + 1)).sqrt()[ties]
        self._scales = Scales(self._constrained(prior)[None], noise[None])
        return residuals / noise.repeat_interleave(design.tensor(rows).long())

    def _add_found(self, search: TermSearch, residuals: Tensor) -> bool:
        """Whether there were any new terms, and room for them."""
        state = self._state
        found = search(
            residuals, torch.cat([state["terms"][state["varies"]], state["terms"][~state["varies"]]])
        )
        every = torch.cat([torch.column_stack(own) for own in ((state["terms"], state["varies"]), found)])
        kept, counts = [], [0, 0]
        for *term, varies in dict.fromkeys(map(tuple, every.tolist())):
            counts[varies] += 1
            kept += [[*term, varies]] * (counts[varies] <= _MOST_TERMS[varies])
        if has_grown := len(kept) > len(state["terms"]):
            state["terms"] = every.new_tensor(kept)[:, :4]
            state["varies"] = every.new_tensor(kept)[:, 4].bool()
            self._lay_out()
        return has_grown

    def tune(self, targets: Tensor, final: bool) -> None:
        (standard, unit), search = standardized(self._design, targets), TermSearch(self._design)
        for remaining in reversed(range(_SEARCHES + 1)):
            likelihood = MarginalLikelihood(self._regression, standard)
            *_, residuals = (self._update(likelihood) for _ in range(_UPDATES))
            if not (remaining and self._add_found(search, residuals)):
                break
        for _ in range(_UPDATES):
            self._update(likelihood)
        scales = Scales(*(unit * part for part in self._scales))
        self._solver = RandomizeThenOptimize(self._regression, scales, targets, self._rng, robust=True)

    def refit(self, targets: Tensor) -> None:
        self._coefficients = coefficients = self._solver.solve(targets)
        width = self._regression.layout.width
        self._state["varying"] = coefficients[..., :width].contiguous()
        self._state["level"] = coefficients[0, :, :1, width:].contiguous()

    def _values(self, features: Tensor, component: int, varying: Tensor, level: Tensor) -> Tensor:
        values = evaluate(features[:, : varying.shape[-1]], varying)
        return values if component else values.add_(evaluate(features[:, varying.shape[-1] :], level))

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        features = self._features(inputs)
        return lambda: self._values(
            features, component, self._state["varying"][component], self._state["level"]
        )

    def bind_rows(self, design: Design) -> Callable[[], Tensor]:
        return lambda: self._regression.fitted(self._coefficients)

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.bind(inputs, component)()

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        means = self._state["varying"][component].mean(0, True), self._state["level"].mean(0, True)
        return lambda inputs: self._values(self._features(inputs), component, *means)[0]

    def get_state(self) -> dict[str, Tensor]:
        return dict(self._state)

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._state = dict(state)
