"""Any function class on the logit scale, for targets that lie in a known range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from .base import Approximator, Design, Parameter, bind_any_rows

_LEAST_CURVATURE = 0.1
"""Of a row, beside the mean. One event at a tiny risk would otherwise pass for most of the noise."""
_LEAST_SHARE = 1e-3
_MOST_STEP = 1.5
"""In logits. Set by hand, as are the two above."""


def _line(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The intercept and slope of the line that best fits the inverse link over the draws."""
    shares = logits.sigmoid()
    mean = shares.mean(0)
    slope = (mean - shares.square_().mean(0)).clamp_min_(0)
    return mean - slope * logits.mean(0), slope


def _in_logits(design: Design) -> Design:
    """With the priors' unit at one logit, whatever the noise. Twicing only spreads the draws: undoing the
    mean's shrinkage would drive most risks to nothing where events are few."""
    return replace(design, bounds=None, effect_size=1.0, twicing=design.twicing - 1)


class Logistic(Approximator):
    """The components add up to the logit of a target's place between `bounds`.

    The likelihood is quasi-binomial: the noise's variance is a learned multiple of p(1 − p). The class inside
    fits it by iteratively reweighted least squares, with one step in each refit. All draws share the weights
    of the last tuning, so a step needs no new factorization. The weights set how fast a draw settles, and not
    where. The link is linearized over the draws, as in a Gaussian variational fit, so that every draw stays
    finite where a group has no event.

    References:
        Wedderburn (1974), Quasi-likelihood functions, generalized linear models, and the Gauss-Newton
        method, Biometrika 61(3). Scales from the working responses: Breslow and Clayton (1993), Approximate
        inference in generalized linear mixed models, JASA 88.
    """

    def __init__(self, approximator: Approximator, bounds: tuple[float, float]) -> None:
        self.approximator = approximator
        self.bounds = bounds

    @property
    def tunings(self) -> int:  # type: ignore[override]
        return self.approximator.tunings

    def response(self, total: Tensor) -> Tensor:
        low, high = self._ends
        return total.sigmoid().mul_(high - low).add_(low)

    def linear_response(self, total: Tensor) -> Tensor:
        low, high = self._ends
        intercept, slope = _line(total)
        return torch.addcmul(low + (high - low) * intercept, total, (high - low) * slope)

    def _shares(self, targets: Tensor) -> Tensor:
        low, high = self._ends
        return (targets - low).div_(high - low)

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        self._design, self._rng = _in_logits(design), rng
        self.approximator.prepare(self._design, rng)
        low, high = self.bounds
        margin = (high - low) * self.approximator.link_margin / len(np.unique(design.subjects))
        self._ends = low - margin, high + margin
        self._logits: Tensor | None = None
        """(draw, row) the points about which the link is linearized."""
        self._at_rows: Callable[[], Tensor] | None = None

    def resume(self, design: Design, rng: np.random.Generator) -> None:
        self._design, self._rng, self._at_rows = _in_logits(design), rng, None
        self._logits = bind_any_rows(self.approximator, design)()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_at_rows": None}

    def _level(self, targets: Tensor) -> Tensor:
        weights = self._design.weights
        return (weights @ self._shares(targets) / weights.sum()).logit(_LEAST_SHARE)

    def tune(self, targets: Tensor, final: bool) -> None:
        design, is_first = self._design, self._logits is None
        if self._logits is None:
            self._logits = self._level(targets).to(design.precision).expand(design.n_draws, len(targets))
        (intercept, slope), logits = _line(self._logits), self._logits.mean(0)
        curvature = slope.clamp_min(_LEAST_CURVATURE * slope.mean().clamp_min(_LEAST_SHARE)).double()
        self._mean_curvature = design.weights @ curvature / design.weights.sum()
        if not is_first:
            weights = design.weights * curvature / self._mean_curvature
            self.approximator.reweigh(replace(design, weights=weights), self._rng)
        working = logits + (self._shares(targets) - intercept - slope * logits) / curvature
        self.approximator.tune(working, final)
        self._curvature, self._at_rows = curvature.to(design.precision), None

    def refit(self, targets: Tensor) -> None:
        assert self._logits is not None
        old, (intercept, slope) = self._logits, _line(self._logits)
        working = self._shares(targets).sub_(intercept).div_(self._curvature)
        self.approximator.refit(working.addcmul_(old, 1 - slope / self._curvature))
        self._at_rows = self._at_rows or self.approximator.bind_rows(self._design)
        # Where the link is steeper than the weights assume, a whole step would overshoot.
        step = self._at_rows().sub_(old).mul_((self._curvature / slope).clamp_max_(1))
        self._logits = step.mul_((_MOST_STEP / step.mean(0).abs()).clamp_max_(1)).add_(old)

    def draw_prior(self, targets: Tensor) -> None:
        level = self._level(targets)
        mean = level.sigmoid()
        self.approximator.draw_prior(level + (self._shares(targets) - mean) / (mean * (1 - mean)))

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self.approximator.predict(inputs, component)

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        return self.approximator.bind(inputs, component)

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        return self.approximator.quick_mean(component)

    def cautions(self) -> list[str]:
        return self.approximator.cautions()

    def parameters(
        self, inputs: Sequence[str], actions: Sequence[object], groups: Sequence[object]
    ) -> dict[str, dict[str, Parameter]]:
        """In logits. The noise is a multiple of √(p(1 − p)), and so about 1 for a yes-or-no outcome."""
        parameters = self.approximator.parameters(inputs, actions, groups)
        for own in parameters.values():
            if "noise" in own:
                draws, axes = own["noise"]
                own["noise"] = Parameter(draws * self._mean_curvature.sqrt().item(), axes)
        return parameters

    def get_state(self) -> dict[str, Tensor]:
        link = torch.cat([self._mean_curvature.new_tensor(self._ends), self._mean_curvature[None]])
        return self.approximator.get_state() | {"logistic": link}

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._ends, self._mean_curvature = _ends(state), state["logistic"][2]
        self.approximator.set_state({name: one for name, one in state.items() if name != "logistic"})

    def snapshot(self) -> Approximator:
        copy = Logistic(self.approximator.snapshot(), self.bounds)
        copy._ends, copy._mean_curvature = self._ends, self._mean_curvature
        return copy


def _ends(state: dict[str, Tensor]) -> tuple[float, float]:
    low, high, _ = state["logistic"].tolist()
    return low, high


def on_scale(kind: Approximator, bounds: tuple[float, float] | None) -> Approximator:
    """A new copy, on the logit scale if there are bounds."""
    return Logistic(clone(kind), bounds) if bounds and kind.takes_link else clone(kind)


def without_link(fit: Approximator) -> Approximator:
    return fit.approximator if isinstance(fit, Logistic) else fit


def restored(kind: Approximator, state: dict[str, Tensor]) -> Approximator:
    (fit := on_scale(kind, _ends(state) if "logistic" in state else None)).set_state(state)
    return fit
