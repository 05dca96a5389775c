"""The estimator."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from . import _arviz, _diagnostics, _storage
from ._bellman import BACKUPS, Backup
from ._checkpoint import Checkpoint
from ._fingerprints import Fingerprints, fingerprints
from ._fitting import Fitting, Line
from ._labels import label_array, one_each, position_of
from ._loop import Step, stride
from ._mask import Rules
from ._perturbation import has_few_subjects
from ._qfunction import QFunction, chunks
from ._schema import Schema
from ._settings import check_settings, resolve_device
from .approximators.base import Approximator, Parameter
from .posterior import Draws, Posterior
from .transitions import Transitions


@dataclass(frozen=True)
class Progress(Step):
    """What a callback is told after each iteration."""

    phase: str
    model: NFQI
    """The fit so far, ready for `posterior` and `predict`."""


class NFQI(BaseEstimator):
    """Nested fitted Q-iteration: Q = g_s + 1[z = k]·g_k, with a Bellman recursion for every draw.

    Args:
        approximator: The function class. It is cloned, never changed.
        gamma: The discount, from 0 to 1. 1 needs episodes that end.
        scheme: "joint", "two-stage", "background-first", "pooled", "separate" or "transfer".
        draws: How many posterior draws; None takes the approximator's default, at most 64 with `dynamics`.
        q_range: Known bounds on Q, to which the targets and the draws are clipped.
        dynamics: A function class for the transitions themselves. The fit then adds rows imagined in
            that model, and keeps the iterate whose policy does best in it.
        perturbation: What counts as independent: each "row", or each "episode" (subject, if given).
        backup: How a draw values the next state: "debiased" corrects the "max" for near-ties.
        pessimism: Value each next action this many posterior standard deviations lower, so that the
            policy avoids states with little data. Q is then a cautious value, no longer an estimate of Q*.
        forbid: Rules (action, condition, ...), such as [("raise", ("dose_mg", ">=", 120))]. Where all of a
            rule's conditions hold, its action is neither recommended nor counted on in the future.
        tol: Stop within this distance of the fixed point, in standard deviations of the reward.
        max_iter: The most iterations per phase; None allows 20 / (1 − gamma) + 50, up to 5,000,
            or 140 with `dynamics`.
        seed: The same seed gives the same fit; None gives a new one each time.
        device: "cpu", "cuda", "cuda:1" and so on, or "auto" for a GPU where there is one.

    Attributes:
        actions_, groups_: The user's labels; the background group comes first.
        history_: One line per iteration; `chosen` marks the one that each phase kept.
        converged_: Whether those met `tol`.
        dynamics_error_: The dynamics' error on held-out episodes, by group and quantity; None without.
    """

    def __init__(
        self,
        approximator: Approximator,
        *,
        gamma: float = 0.9,
        scheme: str = "joint",
        draws: int | None = None,
        q_range: tuple[float, float] | None = None,
        dynamics: Approximator | None = None,
        perturbation: str = "episode",
        backup: str = "debiased",
        pessimism: float = 0.0,
        forbid: Rules | None = None,
        tol: float = 0.01,
        max_iter: int | None = None,
        seed: int | None = 0,
        device: str = "auto",
    ) -> None:
        self.approximator = approximator
        self.gamma = gamma
        self.scheme = scheme
        self.draws = draws
        self.q_range = q_range
        self.dynamics = dynamics
        self.perturbation = perturbation
        self.backup = backup
        self.pessimism = pessimism
        self.forbid = forbid
        self.tol = tol
        self.max_iter = max_iter
        self.seed = seed
        self.device = device

    _schema: Schema
    _q: QFunction
    _fitted_with: dict[str, Any]
    """The settings at the time of the fit, which a later `set_params` must not change."""
    _trained_on: Fingerprints
    history_: pd.DataFrame
    dynamics_error_: pd.DataFrame | None

    def fit(
        self,
        data: Transitions,
        *,
        callbacks: Sequence[Callable[[Progress], bool | None]] = (),
        progress: bool | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> NFQI:
        """Fit afresh. A fit that fails or is interrupted leaves the model as it was.

        Args:
            callbacks: Called after each iteration. One that returns True ends the current phase.
            progress: Show a progress bar on stderr; None shows it on a terminal only.
            checkpoint: A file to keep the work in, about twice a minute. The same call then resumes from it
                after an interruption, to the same result. It is removed when the fit is done.
        """
        check_settings(self)
        _diagnostics.check_data(data, self.gamma)
        fitting = copy(self)
        # NumPy's idle BLAS threads would spin against torch's.
        with torch.no_grad(), threadpool_limits(1, user_api="blas"):
            fitting._run(data, callbacks, progress, checkpoint)
        self.__dict__.update(vars(fitting))
        _diagnostics.warn_of_unseen_actions(data, self._q.supported)
        _diagnostics.warn_if_unconverged(self.history_, self.tol)
        _diagnostics.warn_of_cut_rollouts(self.history_)
        _diagnostics.warn_of_few_subjects(data, has_few_subjects(data) & (self.perturbation == "episode"))
        rows = _diagnostics.checked_rows(data)
        logged = self._posterior(data.states[rows], data.groups[rows], data.index[rows])
        _diagnostics.warn_if_out_of_range(logged, data, self.gamma)
        _diagnostics.warn_of_near_ties(logged, data.groups[rows], data, self.gamma)
        return self

    def _run(
        self,
        data: Transitions,
        callbacks: Sequence[Callable[[Progress], bool | None]],
        progress: bool | None,
        path: str | os.PathLike[str] | None,
    ) -> None:
        self._schema, self._fitted_with = data.schema, clone(self).get_params(deep=False)
        checkpoint = None if path is None else Checkpoint(path, self._fitted_with, data)
        fitting = (checkpoint and checkpoint.read()) or Fitting(self._fitted_with, self._backup, data)
        self._trained_on = fingerprints(data.states, data)
        self._q, self.dynamics_error_ = fitting.q, fitting.dynamics_error

        def stops(line: Line) -> bool:
            bar.set_description(line["phase"], refresh=False)
            bar.set_postfix(error=f"{line['error']:.2g}", tol=self.tol, refresh=False)
            bar.update()
            step = {field.name: line[field.name] for field in fields(Step)}
            report = Progress(**step, phase=line["phase"], model=self)
            answers = [callback(report) for callback in callbacks]
            return any(answers)

        hidden = None if progress is None else not progress
        with tqdm(initial=len(fitting.history), leave=False, disable=hidden) as bar:
            while not fitting.is_done:
                fitting.advance(1 if callbacks else stride(self._q.device), stops)
                if checkpoint:
                    checkpoint.write_if_due(fitting)
        self.history_ = pd.DataFrame(fitting.history)
        if checkpoint:
            checkpoint.remove()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_q")

    @property
    def actions_(self) -> tuple[Any, ...]:
        check_is_fitted(self)
        return self._schema.actions

    @property
    def groups_(self) -> tuple[Any, ...]:
        check_is_fitted(self)
        return self._schema.groups

    @property
    def converged_(self) -> bool:
        check_is_fitted(self)
        return bool(self.history_.loc[self.history_["chosen"], "converged"].all())

    @property
    def _backup(self) -> Backup:
        return BACKUPS[self._fitted_with["backup"]].pessimistic(float(self._fitted_with["pessimism"]))

    @property
    def _method(self) -> str:
        settings = self._fitted_with
        recursion = f"a {self._backup.description} Bellman recursion per draw"
        return f"{settings['approximator'].method}, {recursion}, perturbed by {settings['perturbation']}"

    def _parse(self, states: Any, group: Any) -> tuple[NDArray[np.float64], NDArray[np.int64], pd.Index]:
        check_is_fitted(self)
        if self._schema.is_parsed(states) and group is not None and np.ndim(group) == 0:
            code = position_of(group, self.groups_, "group")
            return states, np.full(len(states), code), pd.RangeIndex(len(states))
        frame = self._schema.as_frame(states)
        return self._schema.parse(frame), self._schema.group_codes(group, frame), frame.index

    def _parse_logged(self, data: Transitions) -> tuple[NDArray[np.float64], NDArray[np.int64], pd.Index]:
        """In this model's codes, which data from another table may not share."""
        _diagnostics.require_transitions(data)
        return self._parse(
            data.schema.decode(data.states, data.index), label_array(data.group_labels)[data.groups]
        )

    def _draws(self, states: NDArray[np.float64], groups: NDArray[np.int64]) -> torch.Tensor:
        q, q_range = self._q(states, groups), self._fitted_with["q_range"]
        return q if q_range is None else q.clamp_(*q_range)

    def _values(self, states: NDArray[np.float64], groups: NDArray[np.int64]) -> NDArray[np.float64]:
        """(draw, state) values, as the loop takes them."""
        allowed = self._q.tensor(self._q.allowed(states, groups))
        return self._backup.value(self._draws(states, groups), allowed).cpu().numpy()

    def _posterior(
        self, states: NDArray[np.float64], groups: NDArray[np.int64], index: pd.Index
    ) -> Posterior:
        draws, allowed = self._draws(states, groups).cpu().numpy(), self._q.allowed(states, groups)
        return Posterior(draws, index, self._method, label_array(self.actions_), allowed)

    def _posterior_chunks(self, states: Any, group: Any) -> Iterator[tuple[slice, Posterior]]:
        parsed, groups, index = self._parse(states, group)
        for rows in chunks(max(1, len(index))):
            yield rows, self._posterior(parsed[rows], groups[rows], index[rows])

    def posterior(self, states: Any, group: Any = None) -> Posterior:
        """Joint draws of Q.

        Args:
            states: A frame, matched by column name, or an array in the state's column order.
            group: One label or one per row. None reads the frame's group column.
        """
        return self._posterior(*self._parse(states, group))

    def group_difference(self, states: Any, group: Any = None) -> Posterior:
        """Joint draws of the group's Q minus the background's. None means the only foreground group."""
        if group is None and len(self.groups_) == 2:
            group = self.groups_[1]
        own = self.posterior(states, group)
        return replace(own, draws=own.draws - self.posterior(states, self.groups_[0]).draws)

    def predict(
        self,
        states: Any,
        group: Any = None,
        rule: str = "mean",
        *,
        level: float = 0.9,
        usual: Any = None,
        seed: int | None = None,
    ) -> NDArray[Any]:
        """The recommended action's label for each state. `Posterior.recommend` describes the rules.

        Args:
            seed: For "thompson"; None takes the model's. Vary it between calls to explore.
        """
        check_is_fitted(self)
        rng = np.random.default_rng(self.seed if seed is None else seed)
        index = None if usual is None else self._schema.as_frame(states).index
        each = None if index is None else one_each(usual, index, "usual").to_numpy()
        return np.concatenate(
            [
                q.recommend(rule, level=level, usual=None if each is None else each[rows], seed=rng)
                for rows, q in self._posterior_chunks(states, group)
            ]
        )

    def summary(self, data: Transitions, level: float = 0.9) -> pd.DataFrame:
        """Per group of `data`: the value of acting optimally from its episodes' first states, with an
        interval, and the share of its rows where each action is recommended.

        The interval is for those states: it leaves out the sampling of the states themselves.
        """
        states, groups, _ = self._parse_logged(data)
        recommended = self.predict(self._schema.decode(states), label_array(self.groups_)[groups])
        present = np.unique(groups)
        values = np.zeros((self._q.n_draws, len(present)))
        for column, group in enumerate(present):
            first = np.flatnonzero(data.starts & (groups == group))
            for rows in (first[chunk] for chunk in chunks(len(first))):
                values[:, column] += self._values(states[rows], groups[rows]).sum(1) / len(first)
        index = pd.Index([self.groups_[group] for group in present], name="group")
        lower, upper = interval = Draws(values, index, self._method).interval(level)
        table = pd.DataFrame({"value": values.mean(0), "lower": lower, "upper": upper}, index=index)
        for action in self.actions_:
            table[f"share {action}"] = [np.mean(recommended[groups == group] == action) for group in present]
        table.attrs["interval"] = interval.description
        return table

    def _parameters(self) -> dict[str, dict[str, Parameter]]:
        check_is_fitted(self)
        return self._q.parameters(self.actions_, self.groups_)

    def to_arviz(self) -> Any:
        """The approximator's coefficients and scales, where it has any, as `HierarchicalLinear` does."""
        parameters = self._parameters()
        if not parameters:
            name = type(self._fitted_with["approximator"]).__name__
            raise ValueError(f"{name} has no coefficients to export. For Q, use posterior(...).to_arviz().")
        return _arviz.export(parameters, {"method": self._method})

    def regression_diagnostics(self) -> pd.DataFrame:
        """R-hat and ESS of the NUTS chains behind the regression's scales. They say nothing about Q."""
        chains = self._parameters().get("regression")
        if chains is None:
            raise ValueError("This fit ran no chains. Use HierarchicalLinear(inference='nuts').")
        return _arviz.chain_diagnostics(chains).rename_axis("regression parameter (not Q)")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file, which replaces any old one only when it is complete."""
        check_is_fitted(self)
        contents = self._fitted_with, self._schema, self._q, self.history_, self.dynamics_error_
        _storage.write(path, _storage.Contents(*contents, self._trained_on))


def load(path: str | os.PathLike[str], device: str = "cpu", *, classes: Sequence[type] = ()) -> NFQI:
    """Read a saved model. No code in the file is run.

    Args:
        classes: Your own approximator or basis classes that the model uses.
    """
    contents = _storage.read(path, resolve_device(device), classes)
    model = clone(NFQI(**{**contents.settings, "device": device}))
    model._fitted_with, model._schema, model._q, model.history_, model.dynamics_error_ = contents[:-1]
    model._trained_on = contents.trained_on
    return model
