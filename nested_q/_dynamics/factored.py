"""The function class that asks for a model of the transitions, and holds that model's Q."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from sklearn.base import BaseEstimator, clone
from torch import Tensor

from ..approximators._backfitting import as_approximator
from ..approximators.base import Approximator, Design, Size
from . import tuning
from .table import Table
from .warping import learn_warps, warped

_PREFIX = "regression/"


class FactoredModel(Approximator):
    """Learns how each column of the state moves and how episodes end, nested by group, and solves that model.

    It suits clinical tables, where groups differ in a few transition rules while their Q differs everywhere.
    With the default `backup`, its draws are of the recommended policy's Q, and not of the unknown optimum's.

    Args:
        regression: The function class for the moves and the rewards, and for Q where no table can hold it. It
            reads the table's own columns. None is a linear model that searches for cut points, bends and
            products. That one also straightens skewed columns, and sums up noisy ones in a few factors.

    References:
        Boutilier, Dearden and Goldszmidt (2000), Stochastic dynamic programming with factored
        representations, Artificial Intelligence 121. Draws as perturbed rewards: Mannor, Simester, Sun and
        Tsitsiklis (2007), Bias and variance approximation in value function estimates, Manag. Sci. 53(2).
    """

    default_draws = 64
    method = "posterior draws of a factored model of the transitions"
    draws_are_of_one_policy = True

    _lens: dict[str, Tensor]
    """What the inputs go through: "warps", and then a "metric"."""
    _q: Approximator

    def __init__(self, regression: Approximator | BaseEstimator | None = None) -> None:
        self.regression = regression

    @property
    def regression_class(self) -> Approximator:
        if self.regression is not None:
            return as_approximator(self.regression, "regression")
        from ..approximators._adaptive import AdaptiveTerms  # Pyro is slow to import.

        return AdaptiveTerms()

    @property
    def tunings(self) -> int:  # type: ignore[override]
        return self._q.tunings

    @property
    def takes_factors(self) -> bool:  # type: ignore[override]
        return self.regression_class.takes_factors

    @property
    def takes_more_inputs(self) -> bool:  # type: ignore[override]
        return self.regression_class.takes_more_inputs

    @property
    def ignores_background(self) -> bool:
        return self.regression_class.ignores_background

    def memory(self, size: Size) -> float:
        return self.regression_class.memory(size)

    def describe(self) -> dict[str, dict[str, str]]:
        return self.regression_class.describe()

    def lay_out(self, warps: Tensor, metric: Tensor, table: Table | None = None) -> None:
        """Before `prepare`: how the model sees the inputs, and any table that is to hold Q."""
        self._lens, self._q = {"warps": warps, "metric": metric}, table or clone(self.regression_class)

    def _seen(self, inputs: Tensor) -> Tensor:
        if "warps" in self._lens:
            inputs = warped(inputs, self._lens["warps"].to(inputs))
        return inputs @ self._lens["metric"].to(inputs) if "metric" in self._lens else inputs

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        if not hasattr(self, "_q"):
            self._lens, self._q, inputs = {}, clone(self.regression_class), design.inputs.cpu().numpy()
            if self.regression is None:
                is_continuous = np.array(
                    [len(np.unique(own)) > tuning.IN_USE.most_levels for own in inputs.T]
                )
                self._lens["warps"] = design.tensor(learn_warps(inputs, is_continuous, design.subjects))
        self._q.prepare(self._seen_design(design), rng)

    def _seen_design(self, design: Design) -> Design:
        return replace(design, inputs=self._seen(design.inputs), coding=None if self._lens else design.coding)

    def reweigh(self, design: Design, rng: np.random.Generator) -> None:
        self._q.reweigh(self._seen_design(design), rng)

    def tune(self, targets: Tensor, final: bool) -> None:
        self._q.tune(targets, final)

    def refit(self, targets: Tensor) -> None:
        self._q.refit(targets)

    def cautions(self) -> list[str]:
        return self._q.cautions()

    def bind(self, inputs: Tensor, component: int) -> Callable[[], Tensor]:
        return self._q.bind(self._seen(inputs), component)

    def bind_rows(self, design: Design) -> Callable[[], Tensor]:
        return self._q.bind_rows(self._seen_design(design))

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        return self._q.predict(self._seen(inputs), component)

    def quick_mean(self, component: int) -> Callable[[Tensor], Tensor]:
        mean = self._q.quick_mean(component)
        return lambda inputs: mean(self._seen(inputs))

    def get_state(self) -> dict[str, Tensor]:
        prefix = "" if isinstance(self._q, Table) else _PREFIX
        return self._lens | {prefix + name: value for name, value in self._q.get_state().items()}

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._lens = {name: state[name] for name in ("warps", "metric") if name in state}
        self._q = Table() if "tables" in state else clone(self.regression_class)
        self._q.set_state({k.removeprefix(_PREFIX): one for k, one in state.items() if k not in self._lens})

    def snapshot(self) -> Approximator:
        copy = clone(self)
        copy._lens, copy._q = self._lens, self._q.snapshot()
        return copy
