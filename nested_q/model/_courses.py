"""Fits that are a series of fits: over stages, over a stack's members, and again where no gain is clear."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from .._dynamics.sources import rows_of_stage
from .._fqi.constraints import require_an_action
from .._fqi.qfunction import QFunction
from .._fqi.rows import Rows
from .._fqi.setup import Setup
from .._fqi.stages import as_decisions, of_stage
from .._usual_care.support import Support, is_automatic
from .._utils.arrays import Codes
from ..transitions import Transitions
from ..transitions._clock import Clock
from . import _gain
from ._fitting import Fitting, HistoryRecord, set_up
from ._settings import maximum
from ._stack import Stack

_FEWEST_DRAWS = 16
"""That a member is fitted with, since its backup reads their spread."""

Settings = Mapping[str, Any]


class Series(ABC):
    """It serves as a `Fitting` does. `q` is the fit so far."""

    q: QFunction
    dynamics_error: pd.DataFrame | None = None

    def __init__(self, first: Course | None) -> None:
        self.history: list[HistoryRecord] = []
        self.cautions: list[str] = []
        self._part = first

    @property
    def is_done(self) -> bool:
        return self._part is None

    def _named(self, phase: str) -> str:
        return phase

    def _cautioned(self, caution: str) -> str:
        return caution

    @abstractmethod
    def _after(self, finished: Course) -> Course | None:
        """The next part."""

    def advance(self, stops: Callable[[HistoryRecord], bool]) -> None:
        def report(record: HistoryRecord) -> bool:
            record["phase"] = self._named(record["phase"])
            self.history.append(record)
            return stops(record)

        if part := self._part:
            part.advance(report)
            self.dynamics_error = part.dynamics_error
            if part.is_done:
                self.cautions += map(self._cautioned, part.cautions)
                self._part = self._after(part)


Course = Fitting | Series


class Induction(Series):
    """Whatever the stages share, and then each stage from the last to the first."""

    def __init__(self, settings: Settings, setup: Setup, rngs: list[np.random.Generator]) -> None:
        self._settings, self._setup, self._rngs = settings, setup, rngs
        self.q = replace(setup.zero, phases=[], stages=list(setup.zero.stages))
        self._next_stage, self._name = len(self.q.stages), "all stages"
        super().__init__(
            first := Fitting(settings, setup, rngs) if settings["share_stages"] else self._after(None)
        )
        if first and settings["share_stages"]:
            self.q.phases = first.q.phases

    def _named(self, phase: str) -> str:
        return self._name + f", {phase}" * (len(self._setup.phases) > 1)

    def _cautioned(self, caution: str) -> str:
        return f"In {self._name}: {caution}"

    def _backup(self, every: Rows, draws: Tensor, positions: Codes) -> Tensor:
        rows = every[positions]
        allowed = self.q.allowed(rows.next_states, rows.groups)
        require_an_action(allowed, rows.index, "the next state of row")
        return maximum(self._settings)(draws, self.q.tensor(allowed))

    def _after(self, finished: Course | None) -> Fitting | None:
        if not (stage := self._next_stage):
            return None
        own = of_stage(self._setup, stage)
        rows = rows_of_stage(self._settings, own, self.q, self._rngs[-1])
        fitting = Fitting(
            self._settings, as_decisions(own, rows, self.q, stage, partial(self._backup, rows)), self._rngs
        )
        self._name, self.q.stages[stage - 1], self._next_stage = f"stage {stage}", fitting.q, stage - 1
        return fitting


class Stacking(Series):
    """Each member in turn. Until the last is done, `q` is the present one's."""

    def __init__(
        self, settings: Settings, data: Transitions, clock: Clock | None, support: Support | None
    ) -> None:
        self._stack: Stack = settings["approximator"]
        self._settings, self._data, self._clock = settings, data, clock
        self._zero = set_up(data, clock, settings, support)[0].zero
        self._owners = self._stack.owners(self._zero.n_draws)
        self._members: dict[int, QFunction] = {}
        super().__init__(self._after(None))

    def _named(self, phase: str) -> str:
        return f"{self._name}: {phase}"

    def _cautioned(self, caution: str) -> str:
        return f"In the member {self._name!r}: {caution}"

    def _merged(self, members: Mapping[int, QFunction]) -> QFunction:
        first, owners = next(iter(members.values())), self._zero.tensor(self._owners)
        phases = [
            (phase, self._stack.holding({place: q.phases[number][1] for place, q in members.items()}, owners))
            for number, (phase, _) in enumerate(first.phases)
        ]
        stages = [
            self._merged({place: q.stages[number] for place, q in members.items()})
            for number in range(len(first.stages))
        ]
        return replace(first, phases=phases, stages=stages, n_draws=len(owners))

    def _after(self, finished: Course | None) -> Course | None:
        if finished:
            self._members[self._place] = finished.q
        if not len(waiting := np.setdiff1d(self._owners, list(self._members))):
            self.q = self._merged(self._members)
            return None
        self._place: int = int(waiting[0])
        self._name, member = list(self._stack.members.items())[self._place]
        own = {"approximator": member, "draws": max(_FEWEST_DRAWS, int((self._owners == self._place).sum()))}
        course = _one_fit({**self._settings, **own}, self._data, self._clock, self._zero.support)
        self.q = course.q
        return course


class Deferring(Series):
    """Without a clear gain, it fits again with only the commonest actions.

    Each group then keeps as close to usual care as it can without being rated below it. A fit
    whose Q counts on rare actions later cannot just be narrowed: on two of 23 generated problems, that lost
    over half a standard deviation of the return.
    """

    def __init__(self, settings: Settings, data: Transitions, clock: Clock | None) -> None:
        self._settings = settings
        self._data = data
        self._clock = clock
        self._ratios = list(_gain.CAUTIOUS_RATIOS)
        super().__init__(_one_fit(settings, data, clock, None))
        self._latest = self._part

    @property
    def q(self) -> QFunction:  # type: ignore[override]
        return self._latest.q  # type: ignore[union-attr]

    def _after(self, finished: Course) -> Course | None:
        support, gains = self.q.learned_support, _gain.by_group(self.q, self._data, self._settings["gamma"])
        if support.least_ratios.any():
            is_moved = gains.mean(1) < 0
        else:
            is_moved = np.full(
                len(gains), not _gain.is_clear(gains.sum(0), len(np.unique(self._data.subjects)))
            )
        if not (self._ratios and is_moved.any()):
            return None
        support = replace(support, least_ratios=np.where(is_moved, self._ratios.pop(0), support.least_ratios))
        if not _gain.changes_backup(self.q, support, self._data, self._settings["gamma"]):
            self.q.support = support
            return self._after(finished)
        for record in self.history:
            record["chosen"] = False
        self.cautions, self._latest = [], _one_fit(self._settings, self._data, self._clock, support)
        return self._latest


def _one_fit(settings: Settings, data: Transitions, clock: Clock | None, support: Support | None) -> Course:
    if isinstance(settings["approximator"], Stack):
        return Stacking(settings, data, clock, support)
    return (Induction if settings["horizon"] else Fitting)(settings, *set_up(data, clock, settings, support))


def begin(settings: Settings, data: Transitions, clock: Clock | None) -> Course:
    return (
        Deferring(settings, data, clock)
        if is_automatic(settings["support"])
        else _one_fit(settings, data, clock, None)
    )
