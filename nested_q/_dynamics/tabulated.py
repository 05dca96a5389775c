"""The model as a finite decision process: a row for each group, anchor and action, in that order."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy.sparse import block_diag, csr_array, vstack
from scipy.spatial import KDTree
from scipy.stats.qmc import Sobol

from .._fqi.constraints import require_an_action
from .._fqi.problem import Moves, Problem, build_problem
from .._fqi.qfunction import QFunction, chunks
from .._fqi.resources import require_memory
from .._fqi.rows import Rows
from .._fqi.schemes import Phase
from .._fqi.setup import Setup
from .._utils.arrays import Array, Codes
from . import subject_effects
from .anchors import Anchors
from .cell_effects import Correction, Expected
from .step import Forecast, Situations, StepModel

_SHOCKS, _SAMPLED = 32, 128
"""Scenarios, where only the factors are random, and where levels are too."""
_AROUND = 8
"""Where the factors do not tell which anchor is reached, it is any of so many, by their sizes."""
_BYTES_PER_ROW, _BYTES_PER_DRAW = 2000, 40
"""The least that a row's scenarios take, and its copies of the rewards."""


def _by_rows(weights: Array, columns: Codes, width: int) -> csr_array:
    """From (row, ...) weights and their columns. Those in one place add up."""
    starts = np.arange(len(weights) + 1) * weights.shape[1]
    matrix = csr_array((weights.flatten(), columns.flatten(), starts), (len(weights), width))
    matrix.sum_duplicates()
    return matrix


def _on(device: torch.device, matrix: csr_array) -> Moves:
    parts = (matrix.indices.astype(np.int64), matrix.indptr[:-1].astype(np.int64), matrix.data)
    return Moves(*(torch.as_tensor(part, device=device) for part in parts))


class Process:
    """Values are those of the flattened (group, anchor) `states`."""

    def __init__(
        self, model: StepModel, anchors: Anchors, setup: Setup, phase: Phase, rng: np.random.Generator
    ) -> None:
        # Of groups that are fitted as one, the first stands for all. A typical level has no rows.
        standing_for, q = {own: group for group, own in reversed(phase.fitted_as.items())}, setup.zero
        self._shape = n_groups, n_anchors, n_actions = (
            max(standing_for) + 1,
            len(anchors.states),
            q.supported.shape[1],
        )
        require_memory(
            n_groups * n_anchors * n_actions * (_BYTES_PER_ROW + _BYTES_PER_DRAW * q.n_draws),
            torch.device("cpu"),
            "A factored model of {} groups, {} states and {} actions".format(*self._shape),
            "Merge some groups.",
        )
        self.groups = np.repeat([standing_for.get(own, 0) for own in range(n_groups)], n_anchors)
        self.states = q.units.from_background(np.tile(anchors.states, (n_groups, 1)), self.groups)
        require_an_action(
            q.permitted(self.states, self.groups), pd.RangeIndex(len(self.states)), "the model's state"
        )
        self._kept = np.flatnonzero(
            np.isin(range(n_groups), list(standing_for)).repeat(n_anchors * n_actions)
        )
        self._model, self._anchors, self._setup, self._phase, self._rng = model, anchors, setup, phase, rng
        groups, places, actions = np.indices(self._shape).reshape(3, -1)
        self._situations = Situations(anchors.coded.at(places), actions, groups)

        # All rows share their random numbers, so that actions differ by their effects alone.
        self._uniform, representation = None, model.representation
        if anchors.coded.factors.size or not model.levels.can_be_enumerated:
            half = Sobol(1 + len(representation.discrete), seed=rng).random(
                (_SAMPLED if model.levels.trees else _SHOCKS) // 2
            )
            self._uniform = np.r_[half, 1 - half][None].clip(0, 1 - 1e-9)
        tree = KDTree(positions := representation.positions(anchors.coded))
        near = tree.query(
            positions, range(1, 1 + min(_AROUND if representation.is_reduced else 1, n_anchors))
        )[1]
        sizes = 1.0 + np.bincount(anchors.of_next, minlength=n_anchors)[near]
        self._spread = block_diag(
            [_by_rows(sizes / sizes.sum(1, keepdims=True), near, n_anchors)] * n_groups, "csr"
        )
        self._landings, shares, rewards, moves = [], [], [], []
        for rows in chunks(len(actions)):
            reached, places = (forecast := self._forecast(rows)).next_states
            nearest = tree.query(representation.positions(reached), eps=0.2)[1][places]
            self._landings.append((nearest + n_anchors * groups[rows, None]).astype(np.int32))
            shares.append(forecast.shares)
            rewards.append(forecast.rewards)
            going_on = forecast.chances[0] * forecast.scenarios.weights / shares[-1][0, :, None]
            moves.append(_by_rows(going_on, self._landings[-1], len(self.states)))
        self._shares, self._rewards, self._moves = np.hstack(shares), np.hstack(rewards), vstack(moves, "csr")
        self._correction = Correction(anchors, self._shape)

    def _forecast(self, rows: slice) -> Forecast:
        return self._model.forecast(self._situations.at(rows), self._uniform)

    def rewards(self, values: Array | None) -> Array:
        """(row, 1). Given values, they hold the effects of the cells that the logged rows show."""
        smooth = (self._shares * self._rewards).sum(0)[:, None]
        if values is None:
            return smooth
        values = self._setup.gamma * values
        mean, square = (self._moves @ (self._spread @ own) for own in (values, values**2))
        expected = Expected(self._shares, self._rewards, mean, square - mean**2)
        return smooth + self._correction.fit(expected, values)[:, None]

    def deviations(self, q: Array, values: Array) -> Array:
        """(row, draw) what each posterior draw adds to the last `rewards`, to first order about this Q."""
        (steps, anchors), n_draws = (self._anchors.steps, self._anchors), self._setup.zero.n_draws
        ahead = self._setup.gamma * (self._spread @ values)
        landings = zip(chunks(len(self._shares[0])), self._landings, strict=True)
        total = np.vstack(
            [self._model.deviations(self._forecast(rows), ahead[own]) for rows, own in landings]
        )
        total += self._correction.deviations(n_draws, self._rng)
        reached = values.reshape(self._shape[:2])[steps.groups, anchors.of_next]
        expected = q.reshape(self._shape)[steps.groups, anchors.of_state, steps.actions]
        residuals = steps.rewards + self._setup.gamma * steps.goes_on * reached - expected
        by_subjects = subject_effects.deviations(steps, residuals, self._shape[::2], n_draws, self._rng)
        total = (total.reshape(*self._shape, n_draws) + by_subjects[:, None]).reshape(-1, n_draws)
        return total - total.mean(1, keepdims=True)

    def problem(self, rewards: Array, zero: QFunction) -> tuple[Rows, Problem]:
        """Each row has its own state for a next one, which makes the anchors the problem's next states."""
        n_actions = self._shape[2]
        states = self.states.repeat(n_actions, 0)
        rows = Rows(
            states=states,
            actions=self._situations.actions,
            groups=self.groups.repeat(n_actions),
            next_states=states,
            rewards=rewards,
            continues=self._shares[0, :, None],
            clusters=np.zeros(len(states), np.int64),
            index=pd.RangeIndex(len(states)),
            noise=np.zeros((zero.n_draws, 1), np.float32),
        )[self._kept]
        problem = build_problem(self._setup, rows, self._phase, zero)
        reached = self._kept[problem.next_states.source] // n_actions
        moves = self._spread[:, reached], self._moves[self._kept[rows.order(self._phase)]]
        next_states = replace(
            problem.next_states, of_row=None, moves=tuple(_on(zero.device, m) for m in moves)
        )
        return rows, replace(problem, next_states=next_states)
