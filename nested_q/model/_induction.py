"""A fit with a horizon: whatever the stages share, and then each stage from the last to the first."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from .._fqi.constraints import require_an_action
from .._fqi.setup import Setup
from .._fqi.stages import stage_setup
from .._utils.arrays import Codes
from ._fitting import Fitting, HistoryRecord
from ._settings import maximum


class Induction:
    """It serves as a `Fitting` does."""

    dynamics_error = None

    def __init__(self, settings: Mapping[str, Any], setup: Setup, rngs: list[np.random.Generator]) -> None:
        self._settings, self._setup, self._rngs = settings, setup, rngs
        self.history: list[HistoryRecord] = []
        self.cautions: list[str] = []
        self.q = replace(setup.zero, phases=[], stages=list(setup.zero.stages))
        self._next_stage, self._name = len(self.q.stages), "all stages"
        self._fitting: Fitting | None = None
        if settings["share_stages"]:
            self._fitting = Fitting(settings, setup, rngs)
            self.q.phases = self._fitting.q.phases

    @property
    def is_done(self) -> bool:
        return self._fitting is None and not self._next_stage

    def _backup(self, draws: Tensor, rows: Codes) -> Tensor:
        data = self._setup.data
        allowed = self.q.allowed(data.next_states[rows], data.groups[rows])
        require_an_action(allowed, data.index[rows], "the next state of row")
        return maximum(self._settings)(draws, self.q.tensor(allowed))

    def _begin_stage(self) -> Fitting:
        stage, self._next_stage = self._next_stage, self._next_stage - 1
        fitting = Fitting(self._settings, stage_setup(self._setup, self.q, stage, self._backup), self._rngs)
        self._name, self.q.stages[stage - 1] = f"stage {stage}", fitting.q
        return fitting

    def advance(self, stops: Callable[[HistoryRecord], bool], one_step: bool) -> None:
        def report(record: HistoryRecord) -> bool:
            record["phase"] = self._name + f", {record['phase']}" * (len(self._setup.phases) > 1)
            self.history.append(record)
            return stops(record)

        fitting = self._fitting = self._fitting or self._begin_stage()
        fitting.advance(report, one_step)
        if fitting.is_done:
            self.cautions += [f"In {self._name}: {caution}" for caution in fitting.cautions]
            self._fitting = None
