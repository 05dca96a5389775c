"""The one set-up behind NFQI and FQE: all that is derived from the transitions before the first iteration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .._tables.schema import Scaler
from .._tables.units import Units
from .._utils.arrays import Flags
from ..approximators._logistic import on_scale
from ..approximators.base import Approximator
from ..transitions import Transitions
from . import resources
from .constraints import Mask, Rules, require_an_action
from .perturbation import Perturbation
from .qfunction import QFunction
from .ranges import Bounds
from .rows import Rows
from .schemes import Phase, as_fitted, phases, require_factors


@dataclass(frozen=True)
class Setup:
    data: Transitions
    perturbation: Perturbation
    phases: list[Phase]
    zero: QFunction
    """Q before any phase: it holds the scaling of the states, the allowed actions and the device."""
    gamma: float
    horizon: float
    """How many steps a change takes to fade: 1 / (1 − γ), or an episode's length for γ = 1."""
    q_range: Bounds | None
    """As the user has stated it. It clips the targets."""
    precision: torch.dtype
    rows: Rows | None = None
    """In place of the data's."""
    link: Bounds | None = None
    """The range on whose logit scale Q is fitted."""

    def approximator(self, kind: Approximator, phase: Phase) -> Approximator:
        """A new one. What earlier phases leave over has no range of its own."""
        return on_scale(kind, self.link if phase.shared else None)

    def logged_rows(self) -> Rows:
        """A copy, which is not kept: at a million rows it is a gigabyte."""
        return Rows.logged(self.data, self.perturbation) if self.rows is None else self.rows


def effective_horizon(data: Transitions, gamma: float) -> float:
    if gamma < 1:
        return 1 / (1 - (gamma if data.elapsed is None else float(np.mean(gamma**data.elapsed))))
    return float(max(np.bincount(data.episodes).max(), data.usable.sum() / data.terminals.sum()))


def supported_actions(data: Transitions, phases: Sequence[Phase]) -> Flags:
    seen = data.action_counts().to_numpy() > 0
    supported = np.zeros_like(seen)
    for phase in phases:
        supported[list(phase.components_of)] |= seen[list(phase.fitted_as)].any(0)
    return supported


def encode(
    data: Transitions,
    approximator: Approximator,
    rng: np.random.Generator,
    *,
    gamma: float,
    horizon: float,
    draws: int,
    tol: float,
    device: torch.device,
    scheme: str = "joint",
    perturbation: str = "episode",
    q_range: Sequence[float] | None = None,
    forbid: Rules | None = None,
) -> Setup:
    """Refuses a fit that would not fit in memory, or that has a state with no action."""
    grouping = as_fitted(data.schema.grouping, scheme, approximator.ignores_background)
    plan = phases(scheme, grouping)
    require_factors(approximator, plan)
    precision = resources.precision(approximator, data, draws, horizon, tol, device)
    resources.require_memory_to_fit(approximator, data, draws, precision, device)
    units = Units.learn(data.schema, data.states, data.groups)
    zero = QFunction(
        grouping=grouping,
        units=units,
        scaler=Scaler.learn(data.schema.columns, units.to_background(data.states, data.groups)),
        phases=[],
        supported=supported_actions(data, plan),
        mask=Mask(forbid, data.schema),
        n_draws=draws,
        device=device,
    )
    require_an_action(zero.allowed(data.states, data.groups), data.index)
    bounds = None if q_range is None else (float(q_range[0]), float(q_range[1]))
    noise = Perturbation.draw(data, perturbation, draws, rng)
    return Setup(data, noise, plan, zero, gamma, horizon, bounds, precision)
