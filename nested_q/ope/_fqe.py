"""Fitted Q-evaluation: the fitting loop, with the policy's expectation in place of the maximum."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from sklearn.base import clone

from .. import approximators
from .._fqi.backups import PolicyBackup
from .._fqi.loop import Loop, fitting_context
from .._fqi.problem import build_problem
from .._fqi.qfunction import QFunction, chunks
from .._fqi.resources import resolve_device, stride
from .._fqi.setup import encode
from .._fqi.stopping import default_max_iter
from .._tables.schema import StateColumn
from .._utils.arrays import Array
from ..approximators._checks import check_draws
from ..approximators._resampling import bootstrap_weights
from ..approximators.base import Approximator
from ..transitions import Transitions
from ..transitions._checks import check_data
from ..transitions._transitions import splitter
from ._log import Log

_TOLERANCE = 0.01
"""`NFQI`'s default."""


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
        check_draws(draws)
        return cls(approximator, draws, resolve_device(device))


@fitting_context()
def fit(log: Log, settings: Settings, rng: np.random.Generator) -> Fit:
    """The policy may take an action that no row did. Its Q is then the prior's, not ruled out.

    References:
        Le, Voloshin and Yue (2019), Batch policy learning under constraints, ICML.
    """
    data, (approximator, draws, device) = _timed(log), settings
    check_data(data, gamma=0)
    horizon = min(log.horizon, 1 / (1 - log.gamma)) if log.gamma < 1 else log.horizon
    setup = encode(
        data, approximator, rng, gamma=log.gamma, horizon=horizon, draws=draws, tol=_TOLERANCE, device=device
    )
    (phase,), zero, fitted = setup.phases, setup.zero, clone(approximator)
    problem = build_problem(setup, setup.logged_rows(), phase, zero)
    policy = log.next_policy[data.usable][problem.next_states.source]
    backup = PolicyBackup(zero.tensor(policy).to(setup.precision))
    loop = Loop(fitted, problem, backup, rng, tol=_TOLERANCE, max_iter=default_max_iter(horizon))
    while not loop.is_done:
        *_, last = loop.advance(stride(device))
    noise = setup.perturbation.noise[:, setup.perturbation.clusters[data.starts]]
    counts = bootstrap_weights(noise.astype(float))
    return Fit(replace(zero, phases=[(phase, fitted)]), last.converged, counts)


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
    for train, rng in zip(
        splitter(log.data).folds(2, seed), np.random.default_rng(seed).spawn(2), strict=True
    ):
        half = fit(log[train], settings, rng)
        q[:, ~train], v[:, ~train] = half.predict(log[~train])
        counts[:, train[log.ends]], converged = half.counts, converged and half.converged
    return CrossFit(q, v, counts, converged)
