"""Several quantities, each regressed on the state, the action and the group by one function class."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from .._utils.arrays import Array, Codes
from ..approximators._blocks import distinct_rows
from ..approximators._resampling import tune_and_refit
from ..approximators.base import Approximator, Design

_REFITS = 6
"""Enough for a warm-started solver to settle on fixed targets."""
_NUDGE = 0.3
"""In standard deviations. It is wide enough to give a cut point a slope."""
_PROBED = 100


class Regressions:
    def __init__(
        self, kind: Approximator, design: Design, targets: Array, unit: float, rng: np.random.Generator
    ) -> None:
        """`targets` is (row, quantity). One that is constant, in that unit, needs no regression."""
        self._centres, self.spreads = targets.mean(0), targets.std(0)
        self._membership, self._shape = design.membership, (design.n_draws, design.n_actions)
        self._device, self._fits = design.inputs.device, {}
        for quantity in np.flatnonzero(self.spreads > 1e-12 * unit).tolist():
            fit, left = clone(kind), design.tensor(targets[:, quantity] - self._centres[quantity])
            fit.prepare(design, rng)
            refits = 1 if fit.refits_exactly else _REFITS
            tune_and_refit(fit, left.expand(design.n_draws, -1), max(1, fit.tunings // 2), refits)
            self._fits[quantity] = fit.snapshot()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_means"}

    @property
    def are_constant(self) -> bool:
        return not self._fits

    @cached_property
    def _means(self) -> dict[tuple[int, int], Callable[[Tensor], Tensor]]:
        components = range(self._membership.shape[1])
        return {(own, part): fit.quick_mean(part) for own, fit in self._fits.items() for part in components}

    def _added_up(
        self, inputs: Array, actions: Codes, groups: Codes, predict: Callable[[int, int, Tensor], Tensor]
    ) -> Iterator[tuple[int, Array]]:
        """For each quantity, the (..., row) sums of its components' (..., state, action) predictions."""
        first, places = distinct_rows(torch.as_tensor(np.c_[inputs, groups], device="cpu"))
        parts: list[Any] = []
        for component in np.flatnonzero(self._membership[np.unique(groups)].any(0)).tolist():
            is_member = self._membership[groups[first], component]
            rows = np.flatnonzero(is_member[places])
            own = inputs[first[is_member]], rows, (is_member.cumsum() - 1)[places[rows]], actions[rows]
            parts.append((component, *(torch.as_tensor(one, device=self._device) for one in own)))
        for quantity in self._fits:
            (_, total), *others = (
                (rows, predict(quantity, component, states)[..., at, taken])
                for component, states, rows, at, taken in parts
            )
            for members, values in others:
                total[..., members] += values
            yield quantity, total.cpu().numpy()

    def __call__(self, inputs: Array, actions: Codes, groups: Codes) -> Array:
        """(row, quantity) posterior means."""
        means = np.tile(self._centres, (len(inputs), 1))
        for own, values in self._added_up(inputs, actions, groups, lambda q, c, x: self._means[q, c](x)):
            means[:, own] += values
        return means

    def slopes(self, inputs: Array, actions: Codes, groups: Codes, first: int) -> Array:
        """(row, input) the first quantity's, in the inputs from `first` on. Slight ones get a mean slope."""
        slopes = np.zeros((len(inputs), inputs.shape[1] - first))
        some = slice(None, None, 1 + len(inputs) // _PROBED)

        def of(rows: slice, nudges: Array) -> Array:
            moved = inputs[rows, None] + np.r_[nudges, -nudges]
            values = self(
                np.concatenate(moved), *(one[rows].repeat(moved.shape[1]) for one in (actions, groups))
            )
            return np.subtract(*np.split(values[:, 0].reshape(moved.shape[:2]), 2, axis=1)) / (2 * _NUDGE)

        if slopes.size:
            probes = of(some, nudges := _NUDGE * np.eye(inputs.shape[1])[first:])
            slopes += probes.mean(0)
            for column in np.flatnonzero(probes.std(0) > 0.2 * np.sqrt((probes**2).mean(0).sum())):
                slopes[:, column] = of(slice(None), nudges[column, None])[:, 0]
        return slopes

    def deviations(self, inputs: Array, actions: Codes, groups: Codes) -> Iterator[tuple[int, Array]]:
        """For each quantity that varies, its (row, draw) draws less their mean."""
        for own, draws in self._added_up(
            inputs, actions, groups, lambda q, c, x: self._fits[q].predict(x, c)
        ):
            yield own, (draws - draws.mean(0)).T
