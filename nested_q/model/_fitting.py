"""A fit in progress: its phases one after another, each a problem that the loop iterates on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._dynamics.sources import MOST_DEFAULT_DRAWS, source_of
from .._fqi.backups import OptimalityBackup
from .._fqi.loop import Loop
from .._fqi.problem import action_mask
from .._fqi.resources import resolve_device
from .._fqi.schemes import as_fitted, phases
from .._fqi.setup import Setup, effective_horizon, encode
from .._fqi.stages import with_empty_stages
from .._usual_care.support import Support, least_propensity
from ..approximators._backfitting import as_approximator
from ..approximators.base import Approximator
from ..transitions import Transitions
from ..transitions._clock import Clock
from ._settings import known_range, maximum

HistoryRecord = dict[str, Any]


class Iterate(NamedTuple):
    approximator: Approximator
    record: HistoryRecord
    cautions: list[str]


def set_up(
    data: Transitions, clock: Clock | None, settings: Mapping[str, Any], support: Support | None = None
) -> tuple[Setup, list[np.random.Generator]]:
    """With a generator for each phase, and a last one for the stages' models of a step."""
    approximator = as_approximator(settings["approximator"])
    grouping = as_fitted(data.schema.grouping, settings["scheme"], approximator.ignores_background)
    n_phases = len(phases(settings["scheme"], grouping))
    noise_rng, *rngs = np.random.default_rng(settings["seed"]).spawn(n_phases + 2)
    gamma, draws = float(settings["gamma"]), approximator.default_draws
    if settings["dynamics"] is not None:
        draws = min(draws, MOST_DEFAULT_DRAWS)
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
    support = support or Support.learn(data, setup.zero.scaled, noise_rng.spawn(1)[0])
    zero = replace(setup.zero, support=support, least_propensity=least_propensity(settings["support"]))
    setup = replace(setup, zero=zero, link=known_range(data, settings).link)
    return with_empty_stages(setup) if settings["horizon"] else setup, rngs


class Fitting:
    """Between calls of `advance` it can be pickled, and then goes on to the same result."""

    def __init__(self, settings: Mapping[str, Any], setup: Setup, rngs: list[np.random.Generator]) -> None:
        self._settings, self._setup, self._rngs = settings, setup, rngs
        self.q = replace(setup.zero, phases=[])
        self.history: list[HistoryRecord] = []
        self.cautions: list[str] = []
        self._loop: Loop | None = None
        self.dynamics_error: pd.DataFrame | None = None

    @property
    def is_done(self) -> bool:
        return self._loop is None and len(self.q.phases) == len(self._setup.phases)

    def advance(self, stops: Callable[[HistoryRecord], bool]) -> None:
        """Go on with this phase, or start the next. `stops` sees each record, and can end the phase."""
        self._loop = self._loop or self._begin_phase()
        phase, records = self.q.phases[-1][0], self._records
        record = {"phase": phase.name, **asdict(replace(self._loop.advance(), iteration=len(records) + 1))}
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
        self._records: list[HistoryRecord] = []
        self._iterates: list[Iterate] = []
        self._source = source_of(self._settings, self._setup, phase, self._rng)
        kind = as_approximator(self._settings["approximator"])
        self.q.phases.append((phase, self._source.approximator(kind)))
        self._max_iter = self._settings["max_iter"] or self._source.default_max_iter()
        if (error := self._source.error) is not None:
            both = pd.concat([self.dynamics_error, error])
            self.dynamics_error = both.drop_duplicates(["group", "quantity"], keep="last", ignore_index=True)
        return self._begin_round()

    def _begin_round(self) -> Loop:
        (phase, approximator), done, settings = self.q.phases[-1], len(self._records), self._settings
        rows, problem = self._source.problem(self.q, self._offset, resumes=bool(done))
        backup = OptimalityBackup(maximum(settings), action_mask(problem, rows, phase, self.q))
        del rows  # The approximator is about to need the memory.
        length = min(self._source.round_length(self._max_iter), self._max_iter - done)
        return Loop(
            approximator, problem, backup, self._rng, tol=settings["tol"], max_iter=length, resume=bool(done)
        )

    def _end_round(self, cautions: list[str]) -> Iterate | None:
        """The iterate that the phase keeps, or None if another round follows."""
        last, (_, approximator) = self._records[-1], self.q.phases[-1]
        self._iterates.append(Iterate(approximator.snapshot(), last, cautions))
        must_end = len(self._records) >= self._max_iter or not math.isfinite(last["value"])
        kept = self._source.kept_round(self.q, [one.record for one in self._iterates], must_end=must_end)
        return None if kept is None else self._iterates[kept]
