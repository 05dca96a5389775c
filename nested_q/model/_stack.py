"""Several function classes in one model, draw by draw."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from .._utils.arrays import Codes
from ..approximators._backfitting import as_approximator
from ..approximators._checks import require_number
from ..approximators._logistic import restored
from ..approximators.base import Approximator, Design, Parameter, Size


class Stack(Approximator):
    """Each member is fitted on its own, and gives its weight's share of the draws.

    So the mean of Q is the members' weighted mean, and the intervals hold their disagreement too.
    `choose_model` learns the weights.

    Args:
        members: Function classes or `FactoredModel`s, by name.
        weights: By the same names. Only their ratios count.

    References:
        Breiman (1996), Stacked regressions, Machine Learning 24.
    """

    method = "stacked posterior draws"

    def __init__(self, members: Mapping[str, Any], weights: Mapping[str, float]) -> None:
        self.members = members
        self.weights = weights

    def classes(self) -> list[Approximator]:
        if not (isinstance(self.members, Mapping) and isinstance(self.weights, Mapping) and self.members):
            raise ValueError("A Stack takes its members and their weights by name, as two dictionaries.")
        if set(self.members) != set(self.weights):
            raise ValueError(
                f"The Stack has the members {list(self.members)}, but weights for {list(self.weights)}."
            )
        for name, weight in self.weights.items():
            require_number(f"The weight of {name!r}", weight, "a positive number", 0, closed="neither")
        return [as_approximator(member, f"member {name!r}") for name, member in self.members.items()]

    @property
    def takes_factors(self) -> bool:  # type: ignore[override]
        return all(member.takes_factors for member in self.classes())

    @property
    def takes_more_inputs(self) -> bool:  # type: ignore[override]
        return all(member.takes_more_inputs for member in self.classes())

    @property
    def ignores_background(self) -> bool:
        if len(kinds := {member.ignores_background for member in self.classes()}) > 1:
            raise ValueError("The members of a Stack must all treat the groups as exchangeable, or none may.")
        return kinds.pop()

    def memory(self, size: Size) -> float:
        return max(member.memory(size._replace(draws=1)) for member in self.classes())

    def describe(self) -> dict[str, dict[str, str]]:
        total = sum(self.weights.values()) if self.classes() else 1
        return {"Weights": {name: f"{weight / total:.2f}" for name, weight in self.weights.items()}}

    def owners(self, n_draws: int) -> Codes:
        """Each draw's member. Any run of draws has them in about their proportions."""
        weights = np.array([self.weights[name] for name in self.members])
        turns = (np.arange(n_draws)[:, None] + 0.5) / weights
        return turns.argsort(axis=None, kind="stable")[:n_draws] % len(weights)

    def holding(self, fits: Mapping[int, Approximator], owners: Tensor) -> Stack:
        """A copy with these fitted members, by their places."""
        stack = clone(self)
        stack._fits, stack._owners = dict(fits), owners
        return stack

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        raise ValueError(
            "A Stack serves only in NFQI.fit, as the first argument. Use one of its members here."
        )

    def refit(self, targets: Tensor) -> None:
        raise NotImplementedError("Each member has a loop of its own.")

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        places = [(self._owners == place).nonzero()[:, 0] for place in self._fits]
        parts = [
            fit.predict(inputs, component)[: len(own)]
            for fit, own in zip(self._fits.values(), places, strict=True)
        ]
        return torch.cat([part.to(inputs) for part in parts])[torch.cat(places).argsort()]

    def response(self, total: Tensor) -> Tensor:
        values = torch.empty_like(total)
        for place, fit in self._fits.items():
            values[self._owners == place] = fit.response(total[self._owners == place])
        return values

    def parameters(
        self, inputs: Sequence[str], actions: Sequence[object], groups: Sequence[object]
    ) -> dict[str, dict[str, Parameter]]:
        """Each draw's member, by its place."""
        return {"posterior": {"member": Parameter(self._owners.double().cpu().numpy()[None], {})}}

    def get_state(self) -> dict[str, Tensor]:
        states = ((place, fit.get_state()) for place, fit in self._fits.items())
        return {"owners": self._owners} | {
            f"{place}/{name}": one for place, own in states for name, one in own.items()
        }

    def set_state(self, state: dict[str, Tensor]) -> None:
        self._owners = state["owners"]
        self._fits = {}
        for place in self._owners.unique().tolist():
            own = {name.partition("/")[2]: one for name, one in state.items() if name.startswith(f"{place}/")}
            self._fits[place] = restored(self.classes()[place], own)
