"""Fitted Q-evaluation: the fitting loop, with the policy's expectation in place of the maximum."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_ndtr
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from .. import _problem, _resources, approximators
from .._diagnostics import check_data
from .._loop import Loop, stride
from .._mask import Mask
from .._perturbation import Perturbation
from .._qfunction import QFunction, chunks
from .._rows import Rows
from .._schema import Scaler, StateColumn
from .._schemes import phases
from .._settings import resolve_device
from .._splits import folds
from ..approximators.base import Approximator, require_counts
from ..transitions import Transitions
from ._estimators import Array
from ._log import Log

_TOLERANCE = 0.01
_TWICING = 1.0


def _timed(log: Log) -> Transitions:
    """Over a finite horizon Q depends on the time left, so that joins the state."""
    data = log.data
    return replace(
        data,
        schema=replace(data.schema, columns=(*data.schema.columns, StateColumn("time left"))),
        states=np.c_[data.states, log.time_left()],
        next_states=np.c_[data.next_states, log.time_left(ahead=1)],
    )


@dataclass(frozen=True)
class Fit:
    q: QFunction
    converged: bool
    counts: Array
    """(draw, episode) bootstrap multiplicities of the training episodes, which follow each draw's noise."""

    def predict(self, log: Log) -> tuple[Array, Array]:
        """(draw, row) Q of the logged actions, and V of their states under the policy."""
        data = _timed(log)
        q, v = np.empty((2, self.q.n_draws, len(data)))
        for rows in chunks(len(data)):
            draws = self.q(data.states[rows], data.groups[rows]).cpu().numpy()
            q[:, rows] = np.take_along_axis(draws, data.actions[None, rows, None], 2)[:, :, 0]
            v[:, rows] = np.einsum("dra,ra->dr", draws, log.policy[rows])
        return q, v


class Settings(NamedTuple):
    approximator: Approximator
    draws: int
    device: torch.device

    @classmethod
    def checked(cls, approximator: Approximator | None, draws: int | None, device: str) -> Settings:
        if not isinstance(approximator, Approximator | None):
            raise ValueError(f"FQE needs an instance such as GaussianProcess(), not {approximator!r}.")
        approximator = approximator or approximators.GaussianProcess()
        draws = approximator.default_draws if draws is None else draws
        require_counts(draws=draws)
        if draws < 2:
            raise ValueError("draws must be at least 2, since one draw has no spread.")
        return cls(approximator, draws, resolve_device(device))


def _expectation(q: torch.Tensor, policy: torch.Tensor | None) -> torch.Tensor:
    assert policy is not None
    return (q.transpose(1, 2) * policy.T.contiguous()).sum(1)


@torch.no_grad()
def fit(log: Log, settings: Settings, rng: np.random.Generator) -> Fit:
    data = _timed(log)
    check_data(data, gamma=0)
    (phase,) = phases("joint", len(data.group_labels))
    q = QFunction(
        scaler=Scaler.learn(data.schema.columns, data.states),
        stages=[],
        supported=np.ones((len(data.group_labels), len(data.action_labels)), dtype=bool),
        mask=Mask(None, data.schema),
        n_draws=settings.draws,
        device=settings.device,
    )
    horizon = min(log.horizon, 1 / (1 - log.gamma)) if log.gamma < 1 else log.horizon
    precision = _resources.precision(settings.approximator, data, q.n_draws, horizon, _TOLERANCE)
    _resources.require_memory_to_fit(settings.approximator, data, q.n_draws, precision, q.device)
    perturbation = Perturbation.draw(data, "episode", q.n_draws, rng)
    # The policy may take an action that no row did. Its Q is then the prior's, not ruled out.
    problem = _problem.build(
        Rows.logged(data, perturbation),
        phase,
        q,
        twicing=_TWICING,
        gamma=log.gamma,
        horizon=horizon,
        q_range=None,
        precision=precision,
        policy=log.next_policy[data.usable],
    )
    fitted, max_iter = clone(settings.approximator), min(5000, round(20 * horizon) + 50)
    with threadpool_limits(1, user_api="blas"):
        loop = Loop(fitted, problem, _expectation, rng, tol=_TOLERANCE, max_iter=max_iter)
        while not loop.is_done:
            *_, last = loop.advance(stride(q.device))
    noise = perturbation.noise[:, perturbation.clusters[data.starts]].astype(float)
    return Fit(replace(q, stages=[(phase, fitted)]), last.converged, -log_ndtr(-noise))


@dataclass(frozen=True)
class CrossFit:
    """Each half of the subjects, as the fit to the other half sees it."""

    q: Array
    v: Array
    """Both (draw, row)."""
    counts: Array
    converged: bool


def cross_fit(log: Log, settings: Settings, seed: int) -> CrossFit:
    """Two halves share no row, so the mean of their draws has the spread of a fit to all."""
    q, v = np.empty((2, settings.draws, len(log.data)))
    counts, converged = np.empty((len(q), len(log.subjects))), True
    for train, rng in zip(folds(log.data, 2, seed), np.random.default_rng(seed).spawn(2), strict=True):
        half = fit(log[train], settings, rng)
        q[:, ~train], v[:, ~train] = half.predict(log[~train])
        counts[:, train[log.ends]], converged = half.counts, converged and half.converged
    return CrossFit(q, v, counts, converged)
