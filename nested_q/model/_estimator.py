"""The estimator."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from .._fqi.constraints import Rules
from .._fqi.loop import fitting_context
from .._fqi.resources import resolve_device
from .._fqi.stopping import Step
from .._patients.memory import given_columns
from .._patients.search import find_memory
from .._rules import leaves
from .._tables.labels import one_each
from .._tables.schema import Schema
from ..approximators._checks import check_level
from ..approximators._logistic import without_link
from ..approximators.base import Approximator, Parameter
from ..errors import FitWarning
from ..posterior import Posterior, _arviz
from ..transitions import Transitions
from ..transitions._episodes import weights_of
from ..transitions._fingerprints import fingerprints
from . import _checks, _storage
from ._checkpoint import Checkpoint
from ._coefficients import coefficient_table
from ._courses import begin
from ._diagnostics import diagnose
from ._distillation import distilled
from ._effects import effects_table
from ._fitted import Fitted
from ._fitting import HistoryRecord
from ._own_contrasts import with_own_responses, worth
from ._prior import describe, draw_prior
from ._settings import as_fitted, check_settings, known_range, with_discount


@dataclass(frozen=True)
class Progress(Step):
    """What a callback is told after each iteration."""

    phase: str
    model: NFQI
    """The fit so far, ready for `posterior` and `predict`."""


Callback = Callable[[Progress], bool | None]


class NFQI(BaseEstimator):
    """Nested fitted Q-iteration: Q = g_s + 1[z = k]·g_k, with a Bellman recursion for every draw.

    Args:
        approximator: The function class, a `FactoredModel`, a `Stack`, or any scikit-learn regressor, which
            is then nested by backfitting: far slower, with bootstrap draws, and not to be saved. It is
            cloned, never changed.
        gamma: The discount, from 0 to 1; 1 needs episodes that end. None takes 1 where the study has an end
            (stages, a planned last visit, or an outcome that comes last), and otherwise 0.9.
        horizon: The number of stages, each of which gets a Q of its own, by backward induction. A row's stage
            is its visit, from 1. None fits one Q, which takes the visit as an input only if that predicts the
            action, the reward or the ending.
        share_stages: First fit one Q to all stages, and shrink each stage towards it by a learned amount.
        find_history: Add to the state whatever of a patient's earlier rows predicts what follows: their
            own level and response, last values and running means. A table with `lags` is left as it is.
        scheme: "joint", "two-stage", "background-first", "pooled", "separate" or "transfer".
        draws: How many posterior draws; None takes the approximator's default, at most 64 with `dynamics`.
        q_range: Known bounds on Q, to which the targets and the draws are clipped. None works them out where
            the rewards are scores or events. An outcome that comes once and reaches a bound, as yes or no
            does, is fitted on the logit scale. (-inf, inf) turns both off.
        dynamics: A function class for the transitions themselves. The fit then adds rows simulated in
            that model, and keeps the iterate whose policy does best in it.
        perturbation: What counts as independent: each "row", or each "episode" (subject, if given).
        backup: How a draw values the next state: "debiased" corrects the "max" for near-ties.
        pessimism: Value each next action this many posterior standard deviations lower, so that the
            policy avoids states with little data. Q is then a cautious value, no longer an estimate of Q*.
        forbid: Rules (action, condition, ...), such as [("raise", ("dose_mg", ">=", 120))]. Where all of a
            rule's conditions hold, its action is neither recommended nor counted on in the future.
        support: True keeps the recommendation and the backup to actions that the log supports in that state
            and group: those that usual care takes there with probability 0.01, or another that is given
            here, and in at least five similar rows. Where there is none, it defers to usual care's likeliest.
            With True, a fit that finds no clear gain recommends no change from usual care.
            None warns of recommendations that lack support, and False does not.
        rule_depth: Make the policy a tree of at most this depth for each group and stage, the one that loses
            the least of the fitted Q. Printing the model then gives it in words, and `leaves` as a table.
        tol: Stop within this distance of the fixed point. The unit is the reward's standard deviation, or
            ten posterior standard deviations of a state's value where that is more.
        max_iter: The most iterations per phase; None allows 20 / (1 − gamma) + 50, up to 5,000,
            or 140 with `dynamics`.
        seed: The same seed gives the same fit; None gives a new one each time.
        device: "cpu", "cuda", "cuda:1" and so on, or "auto" for a GPU where there is one.

    Attributes:
        actions_, groups_: The user's labels; any background group comes first.
        gamma_: The discount that was used.
        uses_time_: Whether Q depends on the visit, so that `predict` needs the time column or `stage`.
        history_columns_: The names of the columns that `find_history=True` has added.
        approximator_: The fitted clone. In a scheme of several phases, that of the first.
        history_: One line per iteration; `chosen` marks the one that each phase kept.
        converged_: Whether those met `tol`.
        dynamics_error_: The dynamics' error on held-out episodes, by group and quantity; None without.

    References:
        Mandyam, Jones, Laudanski and Engelhardt (2021), Nested policy reinforcement learning.
    """

    def __init__(
        self,
        approximator: Approximator | BaseEstimator,
        *,
        gamma: float | None = None,
        horizon: int | None = None,
        share_stages: bool = False,
        find_history: bool = False,
        scheme: str = "joint",
        draws: int | None = None,
        q_range: tuple[float, float] | None = None,
        dynamics: Approximator | BaseEstimator | None = None,
        perturbation: str = "episode",
        backup: str = "debiased",
        pessimism: float = 0.0,
        forbid: Rules | None = None,
        support: bool | float | None = None,
        rule_depth: int | None = None,
        tol: float = 0.01,
        max_iter: int | None = None,
        seed: int | None = 0,
        device: str = "auto",
    ) -> None:
        self.approximator = approximator
        self.gamma = gamma
        self.horizon = horizon
        self.share_stages = share_stages
        self.find_history = find_history
        self.scheme = scheme
        self.draws = draws
        self.q_range = q_range
        self.dynamics = dynamics
        self.perturbation = perturbation
        self.backup = backup
        self.pessimism = pessimism
        self.forbid = forbid
        self.support = support
        self.rule_depth = rule_depth
        self.tol = tol
        self.max_iter = max_iter
        self.seed = seed
        self.device = device

    _fit: Fitted

    def fit(
        self,
        data: Transitions,
        *,
        callbacks: Sequence[Callback] = (),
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
        # Check.
        settings = self._checked_settings(given := data)
        memory = find_memory(given) if settings["find_history"] else None
        data, clock = as_fitted(given, settings, memory)
        saved = None if checkpoint is None else Checkpoint(checkpoint, settings, data)
        with fitting_context():
            # Encode the data, once for all phases.
            fitting = (saved and saved.read()) or begin(settings, data, clock)
            trained_on, no_history = (
                fingerprints(data.states[:, given_columns(data.schema)], data),
                pd.DataFrame(),
            )

            bounds = known_range(data, settings).bounds

            def so_far() -> Fitted:
                parts = fitting.q, no_history, fitting.dynamics_error, trained_on
                return Fitted(settings, data.schema, *parts, clock=clock, memory=memory, bounds=bounds)

            # Build each phase's problem, and iterate on it.
            with self._reporter(so_far, callbacks, progress, len(fitting.history)) as report:
                while not fitting.is_done:
                    fitting.advance(report)
                    if saved:
                        saved.write_if_due(fitting)
            fit = replace(so_far(), history=pd.DataFrame(fitting.history))
            if memory and any(trait.loadings.shape[1] > 1 for trait in memory.traits):
                fit = replace(fit, worth=worth(fit, memory, data))
            self._fit = distilled(fit, data, [depth])[0] if (depth := settings["rule_depth"]) else fit
        if saved:
            saved.remove()
        # Diagnose.
        diagnose(fit, data, given)
        for caution in dict.fromkeys(fitting.cautions):
            warnings.warn(caution, FitWarning, stacklevel=2)
        return self

    def _checked_settings(self, data: Transitions) -> dict[str, Any]:
        """A copy, which a later `set_params` cannot change."""
        check_settings(self.get_params(deep=False))
        return with_discount(clone(self).get_params(deep=False), data)

    def prior_predictive(
        self, data: Transitions, states: Any = None, group: Any = None, *, stage: Any = None
    ) -> Posterior:
        """Joint draws of Q under the prior. It needs no fit, and changes none.

        Args:
            data: Gives the columns, actions and groups, and the rewards' mean and spread as units.
            states: With `group` and `stage`, as for `posterior`. None takes the first state of each episode.
        """
        settings = self._checked_settings(data)
        data, clock = as_fitted(data, settings)
        prior = draw_prior(data, clock, settings)
        if states is None:
            first = data.schema.decode(data.states[data.starts], data.index[data.starts])
            logged = data.schema.grouping.decode(data.groups[data.starts], first.index)
            states, group = first, logged if group is None else group
        prior, parsed = prior.locate(states, group, stage=stage)
        return replace(prior.posterior(*parsed), method="draws from the prior")

    def __str__(self) -> str:
        """The settings, the terms and the priors; or, once a rule is fitted, that."""
        fit = getattr(self, "_fit", None)
        if fit and fit.leaves:
            return "\n\n".join(
                filter(None, [fit.deferral, leaves.words(fit.leaves, fit.schema, fit.settings["gamma"])])
            )
        return "\n\n".join([repr(self), *describe(fit.settings if fit else self.get_params(deep=False), fit)])

    @contextmanager
    def _reporter(
        self, so_far: Callable[[], Fitted], callbacks: Sequence[Callback], progress: bool | None, done: int
    ) -> Iterator[Callable[[HistoryRecord], bool]]:
        """Tells the progress bar and the callbacks of an iteration, and says whether one asks to stop."""
        model = copy(self)

        def report(record: HistoryRecord) -> bool:
            # The bar redraws by the clock, and would never show a brief phase.
            bar.set_description(record["phase"], refresh=record["iteration"] == 1)
            bar.set_postfix(error=f"{record['error']:.2g}", tol=self.tol, refresh=False)
            bar.update()
            step = {field.name: record[field.name] for field in fields(Step)}
            model._fit = so_far()
            told = Progress(**step, phase=record["phase"], model=model)
            answers = [callback(told) for callback in callbacks]
            return any(answers)

        with tqdm(initial=done, leave=False, disable=None if progress is None else not progress) as bar:
            yield report

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fit")

    @property
    def _schema(self) -> Schema:
        return fitted(self).schema

    @property
    def approximator_(self) -> Any:
        return without_link(next(iter(fitted(self).q.parts.values())).phases[0][1])

    @property
    def gamma_(self) -> float:
        return fitted(self).settings["gamma"]

    @property
    def uses_time_(self) -> bool:
        return self._schema.has_stages

    @property
    def history_columns_(self) -> tuple[Any, ...]:
        return tuple(column.name for column in memory.columns) if (memory := fitted(self).memory) else ()

    @property
    def actions_(self) -> tuple[Any, ...]:
        return self._schema.actions

    @property
    def groups_(self) -> tuple[Any, ...]:
        return self._schema.groups

    @property
    def history_(self) -> pd.DataFrame:
        return fitted(self).history

    @property
    def dynamics_error_(self) -> pd.DataFrame | None:
        return fitted(self).dynamics_error

    @property
    def converged_(self) -> bool:
        return bool(self.history_.loc[self.history_["chosen"], "converged"].all())

    def posterior(
        self, states: Any, group: Any = None, *, new_groups: bool = False, stage: Any = None
    ) -> Posterior:
        """Joint draws of Q.

        Args:
            states: A frame, matched by column name, or an array in the state's column order. With history, or
                blanks to carry forward, the frame holds each patient's rows so far. Where patients have
                responses of their own, the contrasts are then each patient's own, and so less certain.
            group: One label or one per row. None reads the frame's group columns. With several columns
                a label is a tuple or a mapping, in which None is a typical level of an exchangeable one.
            new_groups: Draw the terms of a level that was never logged from the fitted prior.
            stage: The visit, from 1, as one or one per row. None reads the frame's time column. A model whose
                Q is the same at every visit needs neither.
        """
        fit, parsed = fitted(self).locate(states, group, new_groups, stage)
        return with_own_responses(fit, fit.posterior(*parsed))

    def recall(self, rows: Any, group: Any = None, *, new_groups: bool = False) -> pd.DataFrame:
        """The columns that `find_history=True` has found, for each of a patient's rows so far.

        A frame that holds them needs no earlier rows for `predict`.
        """
        if not self.history_columns_:
            return pd.DataFrame(index=fitted(self).schema.as_frame(rows).index)
        fit, parsed = fitted(self).locate(rows, group, new_groups)
        return pd.DataFrame(
            parsed.values[:, ~given_columns(fit.schema)], parsed.labels, self.history_columns_
        )

    def group_difference(
        self, states: Any, group: Any = None, *, new_groups: bool = False, stage: Any = None
    ) -> Posterior:
        """Joint draws of the group's Q minus the background's, or minus a typical level's without one.

        Where there is only one foreground group, None means that, unless new groups are allowed.
        """
        if group is None and not new_groups and self.groups_[:-1] == (self._schema.grouping.background,):
            group = self.groups_[1]
        fit, parsed = fitted(self).with_background().locate(states, group, new_groups, stage)
        own = fit.posterior(*parsed)
        return replace(own, draws=own.draws - fit.posterior(*fit.in_background(parsed)).draws)

    def predict(
        self,
        states: Any,
        group: Any = None,
        rule: str = "mean",
        *,
        level: float = 0.9,
        usual: Any = None,
        seed: int | None = None,
        new_groups: bool = False,
        stage: Any = None,
        marks: bool = False,
    ) -> Any:
        """The recommended action's label for each state. `Posterior.recommend` describes the rules.

        Args:
            seed: For "thompson" and "lcb"; None takes the model's. Vary it between calls to explore.
            new_groups, stage: As for `posterior`.
            marks: Give a frame in place of an array: the `action`, its `propensity` under usual care,
                whether the log `supported` it, and whether `support=` or "lcb" `deferred` to usual care:
                the label is then no recommendation to change anything. A model that has found history adds
                whether the answer is for a `typical` patient of the group, as it is with no earlier row.
        """
        fit, parsed = fitted(self).locate(states, group, new_groups, stage)
        rng = np.random.default_rng(self.seed if seed is None else seed)
        each = None if usual is None else one_each(usual, parsed.labels, "usual", self.actions_).to_numpy()
        actions, defers = [], np.zeros(len(parsed.labels), bool)
        for rows, q in fit.posterior_chunks(parsed):
            actions.append(
                q.recommend(rule, level=level, usual=None if each is None else each[rows], seed=rng)
            )
            defers[rows] = rule == "lcb" and q.defers(level)
        if not marks:
            return np.concatenate(actions)
        table = fit.marks(parsed.values, parsed.groups, np.concatenate(actions)).set_axis(parsed.labels)
        table["deferred"] |= defers
        table.insert(0, "action", np.concatenate(actions))
        return table.assign(typical=fit.past.steps == 0) if fit.past else table

    def summary(self, data: Transitions, level: float = 0.9) -> pd.DataFrame:
        """Per group of `data`: the value of acting optimally from its episodes' first states, with an
        interval, and the share of its rows where each action is recommended.

        The interval is for those states: it leaves out the sampling of the states themselves.
        """
        fit, logged = fitted(self).locate_logged(data)
        seen = fit.view(data)
        return fit.summary(logged, seen.starts * weights_of(seen), level)

    def effects(
        self, data: Transitions, action: Any, baseline: Any, *, by: Any = None, level: float = 0.9
    ) -> pd.DataFrame:
        """Q(action) − Q(baseline), averaged over the rows of `data` in which both could be taken.

        Where the outcome is yes or no, the lines are its risk difference and ratio. The intervals are for
        those rows: they leave out the sampling of the rows themselves.

        Args:
            by: "group", "stage", a state or group column's name, a series with your table's index, or a list
                of those. A number with many values is cut at its quartiles. With groups, further lines give
                each one's difference from the first.
        """
        return effects_table(fitted(self), data, action, baseline, by, level)

    def coefficients(self, level: float = 0.9, *, baseline: Any = None) -> pd.DataFrame:
        """The coefficients of Q and its variance components, in the data's units, for `HierarchicalLinear`.

        A "coefficient" is the shared one or what a group adds to it. An "sd" is the prior standard deviation
        of what groups add, and "correlation" that of their intercepts and slopes. "noise" is the residuals'.
        Where `find_history=True` has found patient effects, their components follow, for any class.

        Args:
            baseline: An action. Each other action's coefficients are then its contrasts with that one's.
        """
        return coefficient_table(fitted(self), level, baseline)

    def leaves(self, level: float = 0.9) -> pd.DataFrame:
        """With `rule_depth`: each leaf's condition and action, what was done there, and the contrast."""
        check_level(level)
        if not (fit := fitted(self)).leaves:
            raise ValueError("This model's policy is no tree. Fit it with rule_depth=3.")
        return leaves.table(fit.leaves, fit.schema, level)

    def _parameters(self) -> dict[str, dict[str, Parameter]]:
        return fitted(self).q.parameters(self.actions_)

    def to_arviz(self, data: Transitions | None = None) -> Any:
        """The function class's scales, and its coefficients where it has any.

        Args:
            data: The fitted table, which a model does not keep. It adds the observed outcomes, their
                predictive draws and their pointwise log likelihood, for ArviZ's `loo` and predictive plots.
                Those are of the last decisions, or where episodes end at any visit, of every step.
        """
        fit, groups = fitted(self), self._parameters()
        for name, own in _checks.predictive(fit, data).items() if data is not None else ():
            groups[name] = groups.get(name, {}) | own
        if not groups:
            kind = type(fit.settings["approximator"]).__name__
            raise ValueError(f"This {kind} keeps no parameters. Give its table too, as to_arviz(data).")
        return _arviz.export(groups, {"method": fit.method})

    def check_usual_care(self, data: Transitions, level: float = 0.9) -> pd.DataFrame:
        """Usual care simulated in a model of a step, beside the log, by group, visit and quantity.

        The quantities are the reward, the share of episodes that go on, and each numeric state column. If the
        model is right, a `logged` mean lies between `lower` and `upper` with about the probability `level`.
        """
        return _checks.usual_care_table(fitted(self), data, level)

    def regression_diagnostics(self) -> pd.DataFrame:
        """R-hat, ESS and divergences of the NUTS chains behind the regression's scales, and not behind Q."""
        parameters = self._parameters()
        if "regression" not in parameters:
            raise ValueError("This fit ran no chains. Use HierarchicalLinear(inference='nuts').")
        table = _arviz.chain_diagnostics(parameters["regression"]).rename_axis("regression parameter (not Q)")
        if stats := parameters.get("regression_stats"):  # Files of format 1 have none.
            table["divergences"] = sum(int(diverging.draws.sum()) for diverging in stats.values())
        return table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file, which replaces any old one only when it is complete."""
        _storage.write(path, fitted(self))


def fitted(model: NFQI) -> Fitted:
    """For the other packages. Raises scikit-learn's NotFittedError before a fit."""
    check_is_fitted(model)
    return model._fit


def as_rules(model: NFQI, data: Transitions, depths: Sequence[int]) -> list[NFQI]:
    """What fits to the same data with each `rule_depth` give, without those fits."""
    rules = [copy(model).set_params(rule_depth=depth) for depth in depths]
    with fitting_context():
        for rule, fit in zip(rules, distilled(fitted(model), fitted(model).view(data), depths), strict=True):
            rule._fit = fit
    return rules


def with_leaves(rule: NFQI, found: Sequence[leaves.Leaf]) -> NFQI:
    other = copy(rule)
    other._fit = replace(fitted(rule), leaves=tuple(found))
    return other


def load(path: str | os.PathLike[str], device: str = "cpu", *, classes: Sequence[type] = ()) -> NFQI:
    """Read a saved model. No code in the file is run.

    Args:
        classes: Your own approximator, basis, kernel or module classes that the model uses.
    """
    contents = _storage.read(path, resolve_device(device), classes)
    model = clone(NFQI(**{**contents.settings, "device": device}))
    model._fit = contents
    return model
