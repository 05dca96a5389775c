"""One fit: its phases and, with a model of the dynamics, each phase's rounds of imagined rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone

from . import _dynamics, _problem, _resources
from ._bellman import Backup
from ._imagination import Imagination
from ._loop import Loop
from ._mask import Mask, require_an_action
from ._perturbation import Perturbation
from ._qfunction import QFunction
from ._rollouts import Simulator
from ._rows import Rows
from ._schema import Scaler
from ._schemes import phases
from ._settings import resolve_device
from .approximators.base import Approximator
from .errors import DataError
from .transitions import Transitions

Line = dict[str, Any]
"""Of the history."""
Iterate = tuple[Approximator, Line]

_ROUND = 20
"""Iterations on one set of imagined rows, unless `max_iter` leaves room for more."""
_ROUNDS = 7
_ROUNDS_KEPT = 2
"""Older imagined rows follow too old a policy."""
_DRAWS_WITH_DYNAMICS = 64
_HELD_OUT = 0.2


def choose(totals: NDArray[np.float64], converged: Sequence[bool]) -> int:
    """From (round, episode) rewards, the last round that is not clearly behind the best.

    Only a converged round has sound intervals, so it gets the greater benefit of the doubt.
    """
    behind = totals[totals.mean(1).argmax()] - totals
    allowance = np.where(converged, 3, 1) * behind.std(1) / math.sqrt(totals.shape[1])
    return int(np.flatnonzero(behind.mean(1) <= allowance)[-1])


class Fitting:
    """Between calls of `advance` it can be pickled, and then goes on to the same result."""

    _earlier: QFunction
    """The phases before the current one."""
    _lines: list[Line]
    """The current phase's history."""

    def __init__(self, settings: Mapping[str, Any], backup: Backup, data: Transitions) -> None:
        self._settings, self._backup, self._data = settings, backup, data
        self.plan = phases(settings["scheme"], len(data.group_labels))
        draws = settings["approximator"].default_draws
        if settings["dynamics"] is not None:
            draws = min(draws, _DRAWS_WITH_DYNAMICS)
        draws, device = int(settings["draws"] or draws), resolve_device(settings["device"])
        self._gamma, approximator = float(settings["gamma"]), settings["approximator"]
        self._horizon = _problem.horizon(data, self._gamma)
        self._precision = _resources.precision(approximator, data, draws, self._horizon, settings["tol"])
        _resources.require_memory_to_fit(approximator, data, draws, self._precision, device)
        self.q = QFunction(
            scaler=Scaler.learn(data.schema.columns, data.states),
            stages=[],
            supported=_problem.supported_actions(data, self.plan),
            mask=Mask(settings["forbid"], data.schema),
            n_draws=draws,
            device=device,
        )
        require_an_action(self.q.allowed(data.states, data.groups), data.index)
        noise_rng, *self._rngs, dynamics_rng = np.random.default_rng(settings["seed"]).spawn(
            len(self.plan) + 2
        )
        self._perturbation = Perturbation.draw(data, settings["perturbation"], draws, noise_rng)
        low_high = settings["q_range"]
        self._q_range = None if low_high is None else (float(low_high[0]), float(low_high[1]))
        usual = (
            _ROUNDS * _ROUND
            if settings["dynamics"] is not None
            else min(5000, round(20 * self._horizon) + 50)
        )
        self._max_iter = settings["max_iter"] or usual
        self._loop: Loop | None = None
        self.history: list[Line] = []
        self._dynamics: list[_dynamics.Dynamics] = []
        self.dynamics_error = None if settings["dynamics"] is None else self._learn_dynamics(dynamics_rng)

    @property
    def _logged(self) -> Rows:
        """Made when needed, since it copies the states."""
        return Rows.logged(self._data, self._perturbation)

    def _learn_dynamics(self, rng: np.random.Generator) -> pd.DataFrame:
        data, logged = self._data, self._logged
        _, test = data.split(_HELD_OUT, seed=int(rng.integers(2**32)))
        held_out = np.isin(data.subjects[data.usable], test.subjects)
        for group, label in enumerate(data.group_labels):
            if not logged.continues[~held_out & (logged.groups == group)].any():
                raise DataError(
                    f"Group {label!r} has too few rows with a next state to learn its dynamics from. "
                    "Use dynamics=None."
                )
        self._dynamics, errors = _dynamics.learn(
            self._settings["dynamics"], self.q, self.plan, logged, held_out, self._backup.twicing, rng
        )
        table = pd.concat(errors, names=["group", "quantity"]).reset_index()
        return table.assign(group=[data.group_labels[group] for group in table["group"]])

    @property
    def is_done(self) -> bool:
        return self._loop is None and len(self.q.stages) == len(self.plan)

    def advance(self, iterations: int, stops: Callable[[Line], bool]) -> None:
        """Go on with the current phase, or start the next. `stops` sees each line, and can end the phase."""
        loop = self._loop = self._loop or self._begin_phase()
        phase, lines = self.q.stages[-1][0], self._lines
        for step in loop.advance(iterations):
            line = {"phase": phase.name, **asdict(replace(step, iteration=len(lines) + 1))}
            lines.append(line)
            line |= {"stopped": stops(line), "chosen": False}
            self.history.append(line)
        if not (loop.is_done or line["stopped"]):
            return
        self._loop = None
        del loop
        if outcome := self._end_round() if self._dynamics else self._snapshot():
            self.q.stages[-1], outcome[1]["chosen"] = (phase, outcome[0]), True
        else:
            self._loop = self._begin_round()

    def _begin_phase(self) -> Loop:
        stage = len(self.q.stages)
        self._earlier, self._lines = replace(self.q, stages=list(self.q.stages)), []
        self.q.stages.append((self.plan[stage], clone(self._settings["approximator"])))
        self._rng = self._rngs[stage]
        self._imagined: list[Rows] = []
        self._trials: list[tuple[Iterate, NDArray[np.float64]]] = []
        if self._dynamics:
            self._model = self._dynamics[stage]
            self._simulator = Simulator(self._model, self._data, self.plan[stage], self._horizon, self._rng)
        return self._begin_round()

    def _begin_round(self) -> Loop:
        """Without dynamics, a phase is one round."""
        (phase, approximator), done = self.q.stages[-1], len(self._lines)
        length = max(_ROUND, math.ceil(self._max_iter / _ROUNDS)) if self._dynamics else self._max_iter
        problem = _problem.build(
            sum(self._imagined[-_ROUNDS_KEPT:], self._logged),
            phase,
            self._earlier,
            twicing=self._backup.twicing,
            gamma=self._gamma,
            horizon=self._horizon,
            q_range=self._q_range,
            precision=self._precision,
            latest=self.q if done else None,
        )
        limits = {"tol": self._settings["tol"], "max_iter": min(length, self._max_iter - done)}
        return Loop(approximator, problem, self._backup.value, self._rng, resume=bool(done), **limits)

    def _snapshot(self) -> Iterate:
        """Copying only the state frees the training rows, and makes this model the one that a file holds."""
        _, approximator = self.q.stages[-1]
        copy = clone(approximator)
        copy.set_state({name: value.clone() for name, value in approximator.get_state().items()})
        return copy, self._lines[-1]

    def _end_round(self) -> Iterate | None:
        """Try the policy in the model. Then choose the phase's iterate, or imagine rows where it went."""
        rollouts, last = self._simulator.roll_out(self.q), self._lines[-1]
        last |= {"score": rollouts.totals.mean(), "cut": rollouts.cut}
        self._trials.append((self._snapshot(), rollouts.totals))
        iterates, totals = zip(*self._trials, strict=True)
        if last["stopped"]:
            return iterates[-1]
        has_ended = last["converged"] and len(self._imagined) >= _ROUNDS_KEPT
        if has_ended or len(self._lines) >= self._max_iter or not math.isfinite(last["value"]):
            return iterates[choose(np.array(totals), [line["converged"] for _, line in iterates])]
        imagination = Imagination(self._model, self.q, self._gamma, self._horizon)
        self._imagined.append(imagination.rows(rollouts, self._rng))
        return None
