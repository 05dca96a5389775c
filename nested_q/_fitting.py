"""One fit: its phases and, with a model of the dynamics, each phase's rounds of imagined rows."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone

from . import _dynamics, _problem
from ._bellman import Backup
from ._imagination import Imagination
from ._loop import iterate
from ._mask import Mask, require_an_action
from ._perturbation import Perturbation
from ._qfunction import QFunction
from ._rollouts import Simulator
from ._rows import Rows
from ._schema import Scaler
from ._schemes import Phase, phases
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
        self.q = QFunction(
            scaler=Scaler.learn(data.schema.columns, data.states),
            stages=[],
            supported=_problem.supported_actions(data, self.plan),
            mask=Mask(settings["forbid"], data.schema),
            n_draws=int(settings["draws"] or draws),
            device=resolve_device(settings["device"]),
        )
        require_an_action(self.q.allowed(data.states, data.groups), data.index)
        noise_rng, *self._rngs, dynamics_rng = np.random.default_rng(settings["seed"]).spawn(
            len(self.plan) + 2
        )
        perturbation = Perturbation.draw(data, settings["perturbation"], self.q.n_draws, noise_rng)
        self._logged = Rows.logged(data, perturbation)
        self._gamma = float(settings["gamma"])
        low_high = settings["q_range"]
        self._q_range = None if low_high is None else (float(low_high[0]), float(low_high[1]))
        self._horizon = _problem.horizon(data, self._gamma)
        self._dynamics: list[_dynamics.Dynamics] = []
        self.dynamics_error = None if settings["dynamics"] is None else self._learn_dynamics(dynamics_rng)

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

    def run(self, phase: Phase) -> Iterator[Line]:
        """Adds the phase to `q`. A caller that sets a line's `stopped` ends it at that iteration."""
        stage, max_iter = self.plan.index(phase), self._settings["max_iter"]
        self._earlier, self._lines = replace(self.q, stages=list(self.q.stages)), []
        self.q.stages.append((phase, clone(self._settings["approximator"])))
        if self._dynamics:
            kept, line = yield from self._rounds(stage, max_iter or _ROUNDS * _ROUND)
        else:
            yield from self._settle(
                stage, self._logged, max_iter or min(5000, round(20 * self._horizon) + 50)
            )
            kept, line = self._snapshot()
        self.q.stages[-1], line["chosen"] = (phase, kept), True

    def _snapshot(self) -> Iterate:
        """Copying only the state frees the training rows, and makes this model the one that a file holds."""
        _, approximator = self.q.stages[-1]
        copy = clone(approximator)
        copy.set_state({name: value.clone() for name, value in approximator.get_state().items()})
        return copy, self._lines[-1]

    def _settle(self, stage: int, rows: Rows, max_iter: int) -> Iterator[Line]:
        (phase, approximator), lines, settings = self.q.stages[stage], self._lines, self._settings
        problem = _problem.build(
            rows,
            phase,
            self._earlier,
            twicing=self._backup.twicing,
            gamma=self._gamma,
            horizon=self._horizon,
            q_range=self._q_range,
            latest=self.q if lines else None,
        )
        options = {"tol": settings["tol"], "max_iter": max_iter, "resume": bool(lines)}
        for step in iterate(approximator, problem, self._backup.value, self._rngs[stage], **options):
            numbered = asdict(replace(step, iteration=len(lines) + 1))
            lines.append({"phase": phase.name, **numbered, "stopped": False, "chosen": False})
            yield lines[-1]
            if lines[-1]["stopped"]:
                return

    def _rounds(self, stage: int, max_iter: int) -> Generator[Line, None, Iterate]:
        """Iterate, try the policy in the model, imagine rows where it went, and so on."""
        dynamics, rng, lines = self._dynamics[stage], self._rngs[stage], self._lines
        simulator = Simulator(dynamics, self._data, self.plan[stage], self._horizon, rng)
        imagined: list[Rows] = []
        iterates, totals, length = [], [], max(_ROUND, math.ceil(max_iter / _ROUNDS))
        while True:
            rows = sum(imagined[-_ROUNDS_KEPT:], self._logged)
            yield from self._settle(stage, rows, min(length, max_iter - len(lines)))
            rollouts, last = simulator.roll_out(self.q), lines[-1]
            last |= {"score": rollouts.totals.mean(), "cut": rollouts.cut}
            iterates.append(self._snapshot())
            totals.append(rollouts.totals)
            if last["stopped"]:
                return iterates[-1]
            has_ended = last["converged"] and len(imagined) >= _ROUNDS_KEPT
            if has_ended or len(lines) >= max_iter or not math.isfinite(last["value"]):
                return iterates[choose(np.array(totals), [line["converged"] for _, line in iterates])]
            imagined.append(Imagination(dynamics, self.q, self._gamma, self._horizon).rows(rollouts, rng))
