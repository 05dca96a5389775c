"""Fitted Q-evaluation: the fitting loop, with the policy's expectation in place of the maximum."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from .. import approximators
from .._fqi.backups import PolicyBackup
from .._fqi.bellman import expectation
from .._fqi.loop import Loop, fitting_context
from .._fqi.problem import build_problem
from .._fqi.qfunction import QFunction, chunks
from .._fqi.setup import Setup, effective_horizon, encode
from .._fqi.stages import as_decisions, of_stage, rows_of, with_empty_stages
from .._fqi.stopping import default_max_iter
from .._tables.schema import StateColumn
from .._utils.arrays import Array, Codes, Flags
from ..approximators._backfitting import as_approximator
from ..approximators._checks import check_draws
from ..approximators._coding import TIME_LEFT
from ..approximators._resampling import bootstrap_weights
from ..approximators.base import Approximator
from ..transitions import Transitions
from ..transitions._checks import check_data
from ..transitions._stages import without_stages
from ..transitions._transitions import take
from ._log import Log

_TOLERANCE = 0.01
"""`NFQI`'s default."""
_MOST_STAGES = 12
"""Beyond them, a fit for each stage is slow, and the last have few rows. Set by hand."""
_UNCONVERGED = (
    "FQE has not converged, so its value is unreliable, and any built on it is noisier. "
    "Try another approximator."
)


def _timed(log: Log) -> Transitions:
    """Over a finite horizon Q depends on the time left, which joins the state unless each stage has a Q."""
    data = log.data
    if data.schema.has_stages and log.horizon <= _MOST_STAGES:
        return data
    schema = without_stages(data.schema)
    return replace(
        data,
        schema=replace(schema, columns=(*schema.columns, StateColumn(TIME_LEFT))),
        states=np.c_[data.states[:, : len(schema.columns)], log.time_left()],
        next_states=np.c_[data.next_states[:, : len(schema.columns)], log.time_left(ahead=1)],
    )


def of_groups(data: Transitions, groups: Codes) -> Transitions:
    """With codes for these groups alone."""
    schema = replace(data.schema, grouping=data.schema.grouping.subset(groups))
    return replace(data, schema=schema, groups=np.searchsorted(groups, data.groups))


@dataclass(frozen=True)
class Fit:
    q: QFunction
    cautions: list[str]
    counts: Array
    """(draw, episode) bootstrap multiplicities of the training episodes, which follow each draw's noise."""
    groups: Codes
    """Those that had rows to learn from. The others' predictions are NaN."""

    def _means(self, states: Array, groups: Codes, *policies: Array) -> Array:
        """(policy, draw, state) means of Q under (state, action) probabilities."""
        means = np.full((len(policies), self.q.n_draws, len(states)), np.nan)
        known = np.flatnonzero(np.isin(groups, self.groups))
        for rows in (known[chunk] for chunk in chunks(len(known))):
            draws = self.q(states[rows], np.searchsorted(self.groups, groups[rows]))
            for mean, policy in zip(means, policies, strict=True):
                mean[:, rows] = expectation(draws, self.q.tensor(policy[rows])).cpu().numpy()
        return means

    def predict(self, log: Log) -> Array:
        """(draw, row) Q of the logged actions, and V of their states under the policy."""
        data = _timed(log)
        return self._means(data.states, data.groups, np.eye(log.policy.shape[1])[data.actions], log.policy)

    def next_values(self, log: Log, rows: Flags) -> Array:
        """(draw, row) V of these rows' next states."""
        return self._means(_timed(log).next_states[rows], log.data.groups[rows], log.next_policy[rows])[0]


class Settings(NamedTuple):
    approximator: Approximator
    draws: int

    @classmethod
    def checked(cls, given: object, draws: int | None) -> Settings:
        approximator = as_approximator(
            approximators.GaussianProcess() if given is None else given, "FQE's approximator"
        )
        draws = approximator.default_draws if draws is None else draws
        check_draws(draws)
        return cls(approximator, draws)


@fitting_context()
def fit(log: Log, settings: Settings, device: torch.device, rng: np.random.Generator) -> Fit:
    """The policy may take an action that no row did. Its Q is then the prior's, not ruled out.

    References:
        Le, Voloshin and Yue (2019), Batch policy learning under constraints, ICML.
    """
    groups, (approximator, draws) = np.unique(log.data.groups[log.data.usable]), settings
    if not len(groups):
        check_data(log.data, gamma=0)
    is_fitted = np.isin(log.data.groups, groups)
    data = of_groups(take(_timed(log), is_fitted), groups)
    horizon = min(log.horizon, effective_horizon(data, log.gamma)) if log.gamma < 1 else log.horizon
    setup = encode(
        data, approximator, rng, gamma=log.gamma, horizon=horizon, draws=draws, tol=_TOLERANCE, device=device
    )
    policy = log.next_policy[is_fitted]
    q, cautions = (_by_stages if data.schema.has_stages else _iterated)(setup, policy, approximator, rng)
    noise = setup.perturbation.noise[:, setup.perturbation.clusters[data.starts]]
    counts = np.ones((draws, len(log.subjects)))
    counts[:, is_fitted[log.ends]] = bootstrap_weights(noise.astype(float))
    return Fit(q, cautions, counts, groups)


def _iterated(
    setup: Setup, next_policy: Array, approximator: Approximator, rng: np.random.Generator
) -> tuple[QFunction, list[str]]:
    (phase,), zero, fitted = setup.phases, setup.zero, clone(approximator)
    problem = build_problem(setup, setup.logged_rows(), phase, zero)
    policy = next_policy[setup.data.usable][problem.next_states.source]
    backup = PolicyBackup(zero.tensor(policy).to(setup.precision))
    loop = Loop(fitted, problem, backup, rng, tol=_TOLERANCE, max_iter=default_max_iter(setup.horizon))
    while not loop.is_done:
        last = loop.advance()
    cautions = [f"In FQE: {one}" for one in loop.cautions()] if last.converged else [_UNCONVERGED]
    return replace(zero, phases=[(phase, fitted)]), cautions


def _expected(policy: Tensor, draws: Tensor, rows: Codes) -> Tensor:
    return expectation(draws, policy[rows])


def _by_stages(
    setup: Setup, next_policy: Array, approximator: Approximator, rng: np.random.Generator
) -> tuple[QFunction, list[str]]:
    q, cautions = with_empty_stages(setup).zero, []
    for stage in range(len(q.stages), 0, -1):
        own, policy = of_stage(setup, stage), next_policy[rows_of(setup.data, stage)]
        own = as_decisions(own, own.logged_rows(), q, stage, partial(_expected, q.tensor(policy)))
        q.stages[stage - 1], more = _iterated(own, policy, approximator, rng)
        cautions += more
    return q, list(dict.fromkeys(cautions))


@dataclass(frozen=True)
class CrossFit:
    """Each half of the subjects, as the fit to the other half sees it."""

    q: Array
    v: Array
    """Both (draw, row); NaN where the other half has nothing of the row's group."""
    tails: Array
    """(draw, episode) the discounted value that follows the last reward: 0 unless the episode is open."""
    counts: Array
    cautions: list[str]

    def of(self, rows: Flags, episodes: Flags) -> CrossFit:
        by_episode = self.tails[:, episodes], self.counts[:, episodes]
        return CrossFit(self.q[:, rows], self.v[:, rows], *by_episode, self.cautions)


def cross_fit(log: Log, settings: Settings, device: torch.device, seed: int) -> CrossFit:
    """Two halves share no row, so the mean of their draws has the spread of a fit to all."""
    q, v = np.full((2, settings.draws, len(log.data)), np.nan)
    shape = settings.draws, len(log.subjects)
    cautions: list[str] = []
    tails, counts, is_open = np.zeros(shape), np.ones(shape), log.ends & ~log.data.terminals
    for (test, train), rng in zip(log.folds(seed, 2), np.random.default_rng(seed).spawn(2), strict=False):
        half = fit(log[train], settings, device, deepcopy(rng))
        q[:, test], v[:, test] = half.predict(log[test])
        counts[:, train[log.ends]], cautions = half.counts, cautions or half.cautions
        if (rows := test & is_open & log.data.usable).any():
            tails[:, rows[log.ends]] = log.discounts[rows] * half.next_values(log[test], rows[test])
        if (rows := test & ~log.data.usable).any():
            # With no next state, the tail is Q less the expected reward, which the logged one replaces.
            rewards, _ = fit(_myopic(log[train]), settings, device, rng).predict(log[test])
            tails[:, rows[log.ends]] = q[:, rows] - rewards[:, rows[test]]
    return CrossFit(q, v, tails, counts, cautions)


def _myopic(log: Log) -> Log:
    """Its Q is the expected reward, learned from the same rows as the whole Q."""
    return replace(log, data=replace(log.data, terminals=log.data.usable))
