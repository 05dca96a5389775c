"""A fit in progress: its phases one after another, each a problem that the loop iterates on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from .._dynamics import rounds
from .._dynamics.model import Dynamics, learn_dynamics
from .._factored.model import FactoredModel
from .._factored.solution import plan
from .._fqi.backups import OptimalityBackup
from .._fqi.loop import Loop
from .._fqi.problem import action_mask, build_problem
from .._fqi.resources import resolve_device
from .._fqi.schemes import as_fitted, phases
from .._fqi.setup import Setup, effective_horizon, encode
from .._fqi.stages import with_empty_stages
from .._fqi.stopping import default_max_iter
from .._usual_care.support import Support, is_automatic, least_propensity
from ..approximators._backfitting import as_approximator
from ..approximators.base import Approximator
from ..transitions import Transitions
from ..transitions._clock import Clock
from ._settings import maximum

HistoryRecord = dict[str, Any]


class Iterate(NamedTuple):
    approximator: Approximator
    record: HistoryRecord
    cautions: list[str]


def set_up(
    data: Transitions, clock: Clock | None, settings: Mapping[str, Any]
) -> tuple[Setup, list[np.random.Generator]]:
    """With a generator for each phase, and a last one for the dynamics."""
    approximator = as_approximator(settings["approximator"])
    grouping = as_fitted(data.schema.grouping, settings["scheme"], approximator.ignores_background)
    n_phases = len(phases(settings["scheme"], grouping))
    noise_rng, *rngs = np.random.default_rng(settings["seed"]).spawn(n_phases + 2)
    gamma, draws = float(settings["gamma"]), approximator.default_draws
    if settings["dynamics"] is not None:
        draws = min(draws, rounds.MOST_DEFAULT_DRAWS)
    setup = encode(
        clock.shaped(data, gamma) if clock else data,
        approximator,
        noise_rng,
        gamma=gamma,
        horizon=min(effective_horizon(data, gamma), settings["horizon"] or math.inf),
        draws=int(settings["draws"] or draws),
        device=resolve_device(settings["device"]),
        **{name: settings[name] for name in ("tol", "scheme", "perturbation", "q_range", "forbid")},
    )
    support = Support.learn(data, setup.zero.scaled, noise_rng.spawn(1)[0])
    zero = replace(setup.zero, support=support, least_propensity=least_propensity(settings["support"]))
    setup = replace(setup, zero=zero)
    return with_empty_stages(setup) if settings["horizon"] else setup, rngs


class Fitting:
    """Between calls of `advance` it can be pickled, and then goes on to the same result."""

    def __init__(self, settings: Mapping[str, Any], setup: Setup, rngs: list[np.random.Generator]) -> None:
        self._settings, self._setup, self._rngs = settings, setup, rngs
        self.q = replace(setup.zero, phases=[])
        self.history: list[HistoryRecord] = []
        self.cautions: list[str] = []
        self._loop: Loop | None = None
        self._dynamics: list[Dynamics] = []
        self.dynamics_error = None
        if settings["dynamics"] is not None:
            dynamics = as_approximator(settings["dynamics"], "dynamics")
            self._dynamics, self.dynamics_error = learn_dynamics(dynamics, setup, rngs[-1])
        usual = rounds.DEFAULT_MAX_ITER if self._dynamics else default_max_iter(setup.horizon)
        self._max_iter = settings["max_iter"] or usual

    @property
    def is_done(self) -> bool:
        return self._loop is None and len(self.q.phases) == len(self._setup.phases)

    def advance(self, stops: Callable[[HistoryRecord], bool], one_step: bool) -> None:
        """Go on with this phase, or start the next. `stops` sees each record, and can end the phase."""
        self._loop = self._loop or self._begin_phase()
        phase, records = self.q.phases[-1][0], self._records
        for step in self._loop.advance(one_step):
            record = {"phase": phase.name, **asdict(replace(step, iteration=len(records) + 1))}
            records.append(record)
            record |= {"stopped": stops(record), "chosen": False}
            self.history.append(record)
        if not (self._loop.is_done or record["stopped"]):
            return
        cautions, self._loop = self._loop.cautions() if record["converged"] else [], None
        if chosen := self._end_round(cautions):
            self.cautions += chosen.cautions
            self.q.phases[-1], chosen.record["chosen"] = (phase, chosen.approximator), True
        else:
            self._loop = self._begin_round()

    def _begin_phase(self) -> Loop:
        number = len(self.q.phases)
        phase, self._rng = self._setup.phases[number], self._rngs[number]
        self._offset = replace(self.q, phases=list(self.q.phases))
        self.q.phases.append((phase, clone(as_approximator(self._settings["approximator"]))))
        self._records: list[HistoryRecord] = []
        self._iterates: list[Iterate] = []
        self._rounds = (
            rounds.Rounds(self._dynamics[number], self._setup, phase, self._rng) if self._dynamics else None
        )
        return self._begin_round()

    def _begin_round(self) -> Loop:
        """Without dynamics, a phase is one round."""
        (phase, approximator), done, settings = self.q.phases[-1], len(self._records), self._settings
        if isinstance(approximator, FactoredModel):
            cautious = is_automatic(settings["support"])
            rows, problem, anchors, cautions = plan(
                self._setup, phase, self._offset, self._rng, cautious=cautious
            )
            self.cautions += cautions
            approximator.lay_out(anchors, self.q)
        else:
            rows = self._rounds.rows() if self._rounds else self._setup.logged_rows()
            problem = build_problem(self._setup, rows, phase, self._offset, self.q if done else None)
        backup = OptimalityBackup(maximum(settings), action_mask(problem, rows, phase, self.q))
        del rows  # The approximator is about to need the memory.
        length = rounds.round_length(self._max_iter) if self._rounds else self._max_iter
        limits = {"tol": settings["tol"], "max_iter": min(length, self._max_iter - done)}
        return Loop(approximator, problem, backup, self._rng, resume=bool(done), **limits)

    def _end_round(self, cautions: list[str]) -> Iterate | None:
        """The iterate that the phase keeps, or None if another round follows."""
        last, (_, approximator) = self._records[-1], self.q.phases[-1]
        self._iterates.append(Iterate(approximator.snapshot(), last, cautions))
        if self._rounds is None:
            return self._iterates[-1]
        rollouts = self._rounds.roll_out(self.q)
        last |= {"score": rollouts.totals.mean(), "cut": rollouts.cut}
        if last["stopped"]:
            return self._iterates[-1]
        has_ended = last["converged"] and self._rounds.are_enough
        if has_ended or len(self._records) >= self._max_iter or not math.isfinite(last["value"]):
            return self._iterates[self._rounds.best([one.record["converged"] for one in self._iterates])]
        self._rounds.add_rows(self.q, rollouts)
        return None
