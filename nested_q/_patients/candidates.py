"""The history that a search may add, each with a term by which it would predict an outcome."""

from __future__ import annotations

from typing import NamedTuple

import joblib
import numpy as np

from .._tables.availability import OFFERING
from .._tables.history import Found
from .._utils import products
from .._utils.arrays import Array, Codes, Flags
from ..approximators._sharing import FEWEST_SUBJECTS, count_subjects
from ..transitions import Transitions
from . import running
from .memory import FADINGS, Memory, Summary, Trait, effect_names, found_column
from .mixed import MixedModel
from .screen import FOLDS, Curve
from .visits import Coding, Visits

_MOST_INPUTS = 48
"""That are recalled or predicted. It bounds the time."""
_MOST_STAGES = 6
"""In a study this short, every earlier treatment is tried, also times each column."""
_PRIOR_ROWS = 4
"""By which a term shrinks a patient's mean residual. Only a test's power depends on that."""
_SHOWN_SHARE = 0.05
"""Of the variance that a trait's effects predict. An effect with less would be a column of noise."""


class Candidate(NamedTuple):
    summaries: tuple[Summary, ...]
    term: Array
    """(row,)"""


class Candidates:
    def __init__(self, data: Transitions) -> None:
        self.data, self.visits, self.coding = data, Visits.of(data), Coding.learn(data)
        self.predictors, self.outcomes = (
            self.coding.predictors(self.visits),
            self.coding.outcomes(self.visits),
        )
        self.subjects = np.unique(data.subjects, return_inverse=True)[1]
        self.folds = np.random.default_rng(0).permutation(self.subjects.max() + 1)[self.subjects] % FOLDS
        self.doses = (own := self.coding.doses[data.actions]) - own.mean(0)
        self._signals, self._n_inputs = self.coding.signals(self.visits), len(self.coding.mean)
        # The slope of a rare flag would tell of those few patients.
        for column in self.predictors.T:
            if len(np.unique(self.subjects[column != (usual := np.median(column))])) < FEWEST_SUBJECTS:
                column[:] = usual
        self.inputs = self._changing_inputs()
        # A file keeps these, so a tiny group has the means of all rows.
        self._typical = np.tile(self._signals.mean(0), (len(data.group_labels) + 1, 1))
        for group in np.flatnonzero(count_subjects(data.groups, self.subjects) >= FEWEST_SUBJECTS):
            self._typical[group] = self._signals[data.groups == group].mean(0)

    def _changing_inputs(self) -> Codes:
        """First those that go most with the reward."""
        owners = self.data.schema.input_columns
        inputs, rewards = self.predictors[:, : self._n_inputs], self.data.rewards
        changes = (np.diff(inputs, axis=0)[self.visits.steps[1:] > 0] != 0).any(0)
        changes &= [not (own.derivation and own.derivation[0] in OFFERING) for own in owners]
        ranked = np.argsort(-np.abs((rewards - rewards.mean()) @ inputs), kind="stable")
        return ranked[changes[ranked]][:_MOST_INPUTS]

    def values(self, summary: Summary) -> Array:
        """From the group's typical value, so that a row with no past says nothing of the group."""
        values = summary(self.visits, self._signals, summary.signal < self._n_inputs)[0]
        return values - summary.typical[self.data.groups]

    def of_summaries(self) -> list[Candidate]:
        def summary(signal: int, kind: str | int) -> Summary:
            return Summary(int(signal), kind, self._typical[:, signal])

        # A fit could only extrapolate to a lag that none of its rows has.
        length, reward = int(self.visits.steps[self.data.usable].max()), self._signals.shape[1] - 1
        actions, is_short, candidates = range(self._n_inputs, reward), length < _MOST_STAGES, []
        doses, flags = actions[: self.doses.shape[1]], actions[self.doses.shape[1] :]
        for signal in (*self.inputs, *actions, reward):
            lags = range(1, 1 + (length if signal in actions and is_short else min(2, length)))
            for kind in (*FADINGS, *lags):
                # A value from further back has to be carried through the visits in between.
                own = tuple(
                    summary(signal, one) for one in ([kind] if isinstance(kind, str) else lags[:kind])
                )
                modifiers = [1, *self.doses.T]
                if signal in doses and is_short and kind in lags:
                    modifiers += [*self.predictors[:, self.inputs].T]
                values = self.values(own[-1])
                candidates += [Candidate(own, values * one) for one in modifiers]
        if flags:  # Whether this very treatment was tried before.
            tried = tuple(summary(signal, "mean") for signal in flags)
            shares = np.column_stack([self.values(one) for one in tried])
            candidates.append(Candidate(tried, shares[np.arange(len(shares)), self.data.actions]))
        return candidates

    def _everywhere(self, residuals: Array, rows: Codes) -> Array:
        padded = np.zeros((len(self.data), *residuals.shape[1:]))
        padded[rows] = residuals
        return padded

    def _patterns(self, residuals: Array, rows: Flags | bool = True) -> Array:
        """(action, 2) for many unordered actions: the mixtures of them in which episodes differ most."""
        actions, n_actions, episodes = self.data.actions, len(self.coding.doses), self.data.starts.cumsum()
        cells, size = episodes * n_actions + actions, (episodes[-1] + 1) * n_actions
        totals, counts = (
            np.bincount(cells, own * rows, size).reshape(-1, n_actions) for own in (residuals, residuals != 0)
        )
        sums = totals.T @ totals - np.diag(np.bincount(actions, residuals**2 * rows, n_actions))
        pairs, centring = counts.T @ counts - np.diag(counts.sum(0)), np.eye(n_actions) - 1 / n_actions
        covariances = centring @ (sums / (pairs + pairs.mean() + 1)) @ centring
        return np.linalg.eigh(covariances)[1][:, :-3:-1] * n_actions**0.5

    def of_traits(self, residuals: Array, rows: Codes) -> Array:
        """(row, outcome, 2): what the earlier residuals say of a level, and of a response to this action."""
        residuals, steps = self._everywhere(residuals, rows), self.visits.steps

        def predicted(loadings: Array) -> Array:
            """From (row, outcome or 1, effect) ones."""
            loadings = loadings / np.sqrt((loadings**2).mean(0) + 1e-300)
            totals = running.sums(loadings * residuals[..., None], steps)
            effects = totals / (running.sums(loadings**2, steps) + _PRIOR_ROWS)
            return (loadings * running.before(effects, steps)).sum(2)

        loadings = self.doses[:, None]
        if not loadings.size:  # Each half of the subjects takes the other's patterns.
            half, actions = self.folds % 2 == 0, self.data.actions
            by_half = ([self._patterns(one, own)[actions] for one in residuals.T] for own in (~half, half))
            loadings = np.where(half[:, None, None], *(np.stack(own, 1) for own in by_half))
        return np.dstack([predicted(np.ones((len(steps), 1, 1))), predicted(loadings)])[rows]

    def trait(self, outcome: int, rows: Codes, curve: Curve, *, responds: bool) -> Trait:
        loadings, doses = np.ones((len(self.coding.doses), 1)), self.coding.doses
        if responds:
            responses = doses if doses.size else self._patterns(self._everywhere(curve.residuals, rows))
            loadings = np.c_[loadings, responses]
        design = products.design(curve.factors(self.predictors[rows]), curve.terms).astype(float)
        values, taken = self.outcomes[rows, outcome], loadings[self.data.actions]
        episodes, fits = self.data.starts.cumsum()[rows], {}
        # A curve may have stood in for the patients' own effects, so it must still earn its place, by BIC.
        for size in {curve.n_lines, len(curve.terms)}:
            model, deviance = MixedModel.fit(design[:, :size], taken[rows], values - values.mean(), episodes)
            fits[deviance + size * np.log(episodes[-1])] = model, curve.terms[:size]
        model, terms = fits[min(fits)]
        model.slopes[0] += values.mean()
        used = np.unique(terms)
        factors = products.Factors._make(part[used[1:] - 1] for part in curve.factors)
        trait = Trait(
            outcome, factors, np.searchsorted(used, terms), loadings, model, np.ones(loadings.shape[1], bool)
        )
        parts = ((trait(self.visits, self.coding)[0].means * taken) ** 2).mean(0)
        return trait._replace(shown=parts >= _SHOWN_SHARE * parts.sum())

    def memory(self, traits: tuple[Trait, ...], summaries: tuple[Summary, ...]) -> Memory:
        schema, key = self.data.schema, joblib.hash((self.coding, traits, summaries))[:12]
        columns = [
            found_column(Found("own", name, False, key))
            for trait in traits
            for name, is_shown in zip(effect_names(trait, self.coding, schema), trait.shown, strict=True)
            if is_shown
        ]
        names, owners = self.coding.signal_names(schema), schema.input_columns
        for signal, kind, _ in summaries:
            found = Found(kind, names[signal], bool(np.isin(self._signals[:, signal], (0, 1)).all()), key)
            is_scaled = signal < len(owners) and owners[signal].scaled_within_groups
            columns.append(found_column(found, scaled_within_groups=is_scaled))
        return Memory(self.coding, traits, summaries, tuple(columns))
