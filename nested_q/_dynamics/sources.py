"""Where the loop gets its rows: from the log, or from a model of a step, simulated or tabulated."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from .._fqi.backups import Maximum, OptimalityBackup
from .._fqi.loop import Loop
from .._fqi.problem import Problem, action_mask, build_problem
from .._fqi.qfunction import QFunction
from .._fqi.rows import Rows
from .._fqi.schemes import Phase, phases, require_factors
from .._fqi.setup import Setup
from .._fqi.stopping import default_max_iter
from .._utils.arrays import Array
from ..approximators._backfitting import as_approximator
from ..approximators._logistic import without_link
from ..approximators.base import Approximator
from . import anchors as anchoring
from . import tuning
from .factored import FactoredModel
from .held_out import held_out_errors
from .representation import Steps
from .rollouts import Rollouts
from .simulated import TRIED, Sampler, logged_states
from .simulator import Simulator
from .step import StepModel
from .table import Table
from .tabulated import Process

_ROUGH_DRAWS, _ROUGH_TOLERANCE = 2, 0.1
"""Of the values about which the draws are linearized."""
_CORRECTIONS = 3
"""The cells' effects depend on the values, which depend on them. A further round changes little."""
# Set by hand, so that the CartPole fit of benchmarks.dynamics takes under a minute.
_ROUND, _ROUNDS, _ROUNDS_KEPT = 20, 7, 2
"""Iterations on one set of rows, unless `max_iter` allows more. Older rows follow an old policy."""
_LOOKAHEAD, _MAX_LOOKAHEAD, _ROLLED_ROWS = 1 / 6, 32, 3000
"""The share of the horizon that one row spans. The fit's errors then compound over only six rows."""
MOST_DEFAULT_DRAWS = 64

Record = dict[str, Any]


class Source:
    """The logged rows of one phase. Another source may take several rounds."""

    error: pd.DataFrame | None = None
    """Of a model of the transitions, on held-out rows."""

    def __init__(self, setup: Setup, phase: Phase, rng: np.random.Generator) -> None:
        self.setup, self.phase, self.rng = setup, phase, rng

    def approximator(self, kind: Approximator) -> Approximator:
        return self.setup.approximator(kind, self.phase)

    def default_max_iter(self) -> int:
        return default_max_iter(self.setup.horizon)

    def round_length(self, max_iter: int) -> int:
        return max_iter

    def rows(self, q: QFunction) -> Rows:
        """`q` values their next states."""
        return self.setup.logged_rows()

    def problem(self, q: QFunction, offset: QFunction, *, resumes: bool) -> tuple[Rows, Problem]:
        """`q` is `offset` with this phase's approximator, which has been fitted if the loop `resumes`."""
        rows = self.rows(q)
        return rows, build_problem(self.setup, rows, self.phase, offset, q if resumes else None)

    def kept_round(self, q: QFunction, rounds: Sequence[Record], *, must_end: bool) -> int | None:
        """Given each round's last record, which it may add to. None asks for another round."""
        return -1


class _Planned(Source):
    """A model's draws are perturbed rewards, which need its values. So the loop first finds those roughly."""

    def _fewer_draws(self, offset: QFunction) -> QFunction:
        return replace(offset, phases=[], n_draws=_ROUGH_DRAWS) if self.phase.shared else offset

    def _solved(
        self, rows: Rows, problem: Problem, offset: QFunction, fit: Approximator, tol: float
    ) -> QFunction:
        q = replace(offset, phases=[*offset.phases, (self.phase, fit)])
        backup = OptimalityBackup(Maximum("recommended"), action_mask(problem, rows, self.phase, q))
        loop = Loop(fit, problem, backup, self.rng, tol=tol, max_iter=default_max_iter(self.setup.horizon))
        while not loop.is_done:
            loop.advance()
        return q

    def _from(self, rough: QFunction, rows: Rows, problem: Problem) -> tuple[Rows, Problem]:
        source = problem.next_states.source
        means = rough.tensor(rough.quick_mean()(rows.next_states[source], rows.groups[source]))
        return rows, replace(problem, start=means.to(problem.rewards).expand(problem.design.n_draws, -1, -1))


class Simulated(_Planned):
    """Rows that the model makes at logged states, for a regression."""

    def __init__(
        self, setup: Setup, phase: Phase, rng: np.random.Generator, simulator: Simulator, steps: int
    ) -> None:
        super().__init__(setup, phase, rng)
        self._simulator, self._steps = simulator, steps

    def rows(self, q: QFunction, rough: bool = False) -> Rows:
        logged = (logged := self.setup.logged_rows())[logged.order(self.phase)]
        visited = logged_states(logged, np.unique(logged.groups).tolist(), q, self.rng)
        steps = 1 if rough else self._steps
        return Sampler(self._simulator, q, self.setup.gamma, self.rng, steps).rows(
            visited, logged, rough=rough
        )

    def problem(self, q: QFunction, offset: QFunction, *, resumes: bool) -> tuple[Rows, Problem]:
        seen, few = self._simulator.model.representation, self._fewer_draws(offset)
        first = clone(q.phases[-1][1])
        fits: list[Any] = [without_link(first), without_link(q.phases[-1][1])]
        for fit in fits if seen.is_reduced else ():
            fit.lay_out(q.tensor(seen.warps), q.tensor(seen.to_regressors))
        rows = self.rows(few, rough=True)
        rough = self._solved(
            rows, build_problem(self.setup, rows, self.phase, few), few, first, _ROUGH_TOLERANCE
        )
        rows = self.rows(replace(rough, n_draws=q.n_draws))
        return self._from(rough, rows, build_problem(self.setup, rows, self.phase, offset))


class Tabulated(_Planned):
    """A row for each group, anchor and action, with all its next states."""

    def __init__(
        self,
        setup: Setup,
        phase: Phase,
        rng: np.random.Generator,
        model: StepModel,
        anchors: anchoring.Anchors,
    ) -> None:
        super().__init__(setup, phase, rng)
        self._process, self._anchors = Process(model, anchors, setup, phase, rng), anchors

    def approximator(self, kind: Approximator) -> Approximator:
        """A table holds the model's own values, and so needs no link."""
        return clone(kind)

    def problem(self, q: QFunction, offset: QFunction, *, resumes: bool) -> tuple[Rows, Problem]:
        process, anchors, few = self._process, self._anchors, self._fewer_draws(offset)
        lens = q.tensor(anchors.representation.warps), q.tensor(anchors.metric)
        allowed = q.allowed(process.states, process.groups)

        def solved(rows: Rows, problem: Problem) -> tuple[QFunction, Array, Array]:
            (fit := FactoredModel()).lay_out(*lens, Table())
            rough = self._solved(rows, problem, few, fit, _ROUGH_TOLERANCE / 10)
            means = rough.quick_mean()(process.states, process.groups)
            return rough, means, np.where(allowed, means, -np.inf).max(1)

        rough, means, values = solved(*process.problem(rewards := process.rewards(None), few))
        for _ in range(_CORRECTIONS):
            rough, means, values = solved(
                *self._from(rough, *process.problem(rewards := process.rewards(values), few))
            )
        final: Any = q.phases[-1][1]
        final.lay_out(*lens, Table().keep_at(q.tensor(anchors.kept_positions())))
        return self._from(rough, *process.problem(rewards + process.deviations(means, values), offset))


def choose(totals: Array, converged: Sequence[bool]) -> int:
    """From (round, episode) rewards, the last round that is not clearly behind the best.

    Only a converged round has sound intervals, so it may lag by more.
    """
    behind = totals[totals.mean(1).argmax()] - totals
    allowance = np.where(converged, 3, 1) * behind.std(1) / math.sqrt(totals.shape[1])
    return int(np.flatnonzero(behind.mean(1) <= allowance)[-1])


class Explored(Source):
    """The logged rows, and in each round further ones that are simulated where the policy went.

    References:
        Sutton (1991), Dyna, an integrated architecture for learning, planning, and reacting,
        SIGART Bulletin 2(4).
    """

    def __init__(self, setup: Setup, phase: Phase, rng: np.random.Generator, simulator: Simulator) -> None:
        super().__init__(setup, phase, rng)
        self._simulator = simulator
        self._rollouts = Rollouts(simulator, setup.data, phase, setup.horizon, rng)
        self._added: list[Rows] = []
        self._totals: list[Array] = []

    def default_max_iter(self) -> int:
        return _ROUNDS * _ROUND

    def round_length(self, max_iter: int) -> int:
        return max(_ROUND, math.ceil(max_iter / _ROUNDS))

    def rows(self, q: QFunction) -> Rows:
        return sum(self._added[-_ROUNDS_KEPT:], self.setup.logged_rows())

    def kept_round(self, q: QFunction, rounds: Sequence[Record], *, must_end: bool) -> int | None:
        totals, cut, visited = self._rollouts(q)
        self._totals.append(totals)
        rounds[-1].update(score=totals.mean(), cut=cut)
        if rounds[-1]["stopped"]:
            return -1
        if must_end or (rounds[-1]["converged"] and len(self._added) >= _ROUNDS_KEPT):
            return choose(np.array(self._totals), [record["converged"] for record in rounds])
        members = [np.flatnonzero(visited.groups == group) for group in np.unique(visited.groups)]
        each = math.ceil(_ROLLED_ROWS / len(members) / min(TRIED, q.supported.shape[1]))
        visited = visited.at(np.concatenate([self.rng.permutation(own)[:each] for own in members]))
        steps = int(np.clip(_LOOKAHEAD * self.setup.horizon, 1, _MAX_LOOKAHEAD))
        rows = Sampler(self._simulator, q, self.setup.gamma, self.rng, steps).rows(
            visited, self.setup.logged_rows()
        )
        is_doubtful = self._simulator.is_uncertain(rows.states, rows.actions, rows.groups)
        self._added.append(rows[~is_doubtful & ~self._simulator.is_outside(rows.states, rows.groups)])
        return None


def step_regression(settings: Mapping[str, Any]) -> tuple[Approximator, bool] | None:
    """That of the model of a step, if the settings ask for one, and whether the user chose it."""
    if isinstance(approximator := settings["approximator"], FactoredModel):
        if settings["dynamics"] is not None:
            raise ValueError("FactoredModel learns the dynamics itself. Use dynamics=None.")
        return approximator.regression_class, approximator.regression is not None
    return None if settings["dynamics"] is None else (as_approximator(settings["dynamics"], "dynamics"), True)


def source_of(settings: Mapping[str, Any], setup: Setup, phase: Phase, rng: np.random.Generator) -> Source:
    """The one place where settings become a source."""
    if setup.rows is not None or not (wanted := step_regression(settings)):
        return Source(setup, phase, rng)
    # A phase that adds to earlier ones reads the nested model of all groups.
    (regression, is_plain), q = wanted, setup.zero
    modelled = phase if phase.shared else phases("joint", q.grouping)[0]
    require_factors(regression, [modelled])
    logged = (logged := setup.logged_rows())[logged.order(modelled)]

    def simulator(rows: Rows) -> Simulator:
        return Simulator(rows, modelled, q, setup.gamma, regression, is_plain, rng)

    if settings["dynamics"] is not None and not settings["horizon"]:
        error = held_out_errors(simulator, logged, setup.data, rng)
        source = Explored(setup, phase, rng, simulator(logged))
        source.error = error[error["group"].isin([setup.data.group_labels[one] for one in phase.fitted_as])]
        return source
    if not (setup.gamma and logged.continues.any()):
        return Source(setup, phase, rng)  # Single decisions have no step to model.
    is_stationary = not settings["horizon"] and logged.weights is None and logged.elapsed is None
    if is_stationary and settings["scheme"] in ("joint", "pooled", "separate") and len(phase.factors) < 2:
        steps = Steps.of(logged, phase, q.units, setup.gamma)
        if anchors := anchoring.choose(steps, q.scaler, q.learned_support.centres, is_plain):
            model = StepModel(
                steps, anchors.of_steps(), anchors.representation, logged.design(phase, q), regression, rng
            )
            return Tabulated(setup, phase, rng, model, anchors)
    # Within a row the policy is the plain one, and the model stays the same.
    is_stepwise = settings["horizon"] or settings["pessimism"] or settings["backup"] == "max"
    return Simulated(setup, phase, rng, simulator(logged), 1 if is_stepwise else tuning.IN_USE.steps)


def rows_of_stage(settings: Mapping[str, Any], setup: Setup, q: QFunction, rng: np.random.Generator) -> Rows:
    """Of all groups, where `setup` has one stage and `q` the later ones. A stage has a model of its own."""
    if not (step_regression(settings) and setup.gamma and setup.logged_rows().continues.any()):
        return setup.logged_rows()
    last_to_fit = {group: phase for phase in setup.phases for group in phase.fitted_as}
    parts = [setup.logged_rows()] if settings["dynamics"] is not None else []
    for phase in dict.fromkeys(last_to_fit.values()):
        rows = source_of(settings, setup, phase, rng).rows(q)
        parts.append(
            rows[np.isin(rows.groups, [group for group, own in last_to_fit.items() if own is phase])]
        )
    return sum(parts[1:], parts[0])
