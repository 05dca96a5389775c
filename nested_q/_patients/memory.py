"""The columns that a model adds to the state, from a patient's earlier rows.

A row's columns never read its own action or reward, or any later row.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._tables.history import FOUND, Found
from .._tables.schema import Schema
from .._tables.state import StateColumn
from .._utils import products
from .._utils.arrays import Array, Codes, Flags
from ..transitions import Transitions
from . import running
from .mixed import Belief, MixedModel
from .visits import Coding, Visits, doses

FADINGS = {"mean": 1.0, "recent mean": 0.7}
"""How much a visit counts beside the next one. The second lies about midway to the last value alone."""


class Summary(NamedTuple):
    """Of one of `Coding.signals`."""

    signal: int
    kind: str | int
    """One of `FADINGS`, or how many visits back."""
    typical: Array
    """(group + 1,) the last is for a group that was never logged."""

    def __call__(self, visits: Visits, signals: Array, is_state: bool) -> tuple[Array, Array]:
        """Before each row, and after it. With no such earlier visit, a state column has its first value."""
        values, steps = signals[:, self.signal], visits.steps
        typical = self.typical.take(visits.groups, mode="clip")
        if isinstance(self.kind, str):
            after = running.means(values, steps, typical, FADINGS[self.kind])
        else:
            typical = values[np.arange(len(steps)) - steps] if is_state else typical
            after = np.roll(values, self.kind - 1)
            after = np.where((steps + 1 >= self.kind) & ~np.isnan(after), after, typical)
        return running.before(after, steps, typical), after


class Trait(NamedTuple):
    """A patient's own effects on one of `Coding.outcomes`: a level, and any responses to the actions."""

    outcome: int
    factors: products.Factors
    terms: Codes
    """Of the regression that says what a typical patient's outcome would be."""
    loadings: Array
    """(action, effect)"""
    model: MixedModel
    shown: Flags
    """(effect,) whether patients differ enough in it for a column."""

    def residuals(self, visits: Visits, coding: Coding) -> Array:
        """From a typical patient's outcome; NaN where unknown."""
        expected = products.design(self.factors(coding.predictors(visits)), self.terms) @ self.model.slopes
        return np.where(visits.actions < 0, np.nan, coding.outcomes(visits)[:, self.outcome] - expected)

    def __call__(self, visits: Visits, coding: Coding) -> tuple[Belief, Belief]:
        """Before each row, and after it."""
        steps = visits.steps
        after = self.model.filtered(self.loadings[visits.actions], self.residuals(visits, coding), steps)
        covariances = running.before(after.covariances, steps, self.model.covariance)
        return Belief(running.before(after.means, steps), covariances), after

    def unit(self, coding: Coding) -> float:
        """From the outcome as it is modelled to the table's units. One that is warped has none."""
        is_plain = self.outcome < len(coding.gain) and not coding.warps[1, self.outcome]
        return float(1 / coding.gain[self.outcome]) if is_plain else 1.0


class Memory(NamedTuple):
    coding: Coding
    traits: tuple[Trait, ...]
    summaries: tuple[Summary, ...]
    columns: tuple[StateColumn, ...]
    """The traits' shown effects, and then the summaries."""

    @property
    def _reward(self) -> int:
        """Its place among the signals."""
        n_actions, n_doses = self.coding.doses.shape
        return len(self.coding.mean) + n_doses + n_actions * (n_actions > 2)

    @property
    def reads_actions(self) -> bool:
        return bool(self.traits) or any(
            len(self.coding.mean) <= s.signal < self._reward for s in self.summaries
        )

    @property
    def reads_rewards(self) -> bool:
        by_traits = any(trait.outcome == len(self.coding.mean) for trait in self.traits)
        return by_traits or any(summary.signal == self._reward for summary in self.summaries)

    def __call__(self, visits: Visits) -> tuple[Array, Array]:
        """(row, column) before each row, and after it."""
        signals, n_inputs = self.coding.signals(visits), len(self.coding.mean)
        parts: list[Any] = [
            [belief.means[:, trait.shown] * trait.unit(self.coding) for belief in trait(visits, self.coding)]
            for trait in self.traits
        ]
        parts += [summary(visits, signals, summary.signal < n_inputs) for summary in self.summaries]
        now, following = (np.column_stack(own) for own in zip(*parts, strict=True))
        return now, following

    def added_to(self, data: Transitions, visits: Visits) -> Transitions:
        """`visits` are the rows of `data`, which has no found columns yet. The stage stays last."""
        place, columns = len(data.schema.columns) - data.schema.has_stages, data.schema.columns
        now, following = self(visits)
        following[np.isnan(data.next_states[:, 0])] = np.nan
        return replace(
            data,
            schema=replace(data.schema, columns=(*columns[:place], *self.columns, *columns[place:])),
            states=np.insert(data.states, [place], now, axis=1),
            next_states=np.insert(data.next_states, [place], following, axis=1),
        )

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...], schema: Schema) -> Memory:
        """Of its first three fields, as nested tuples."""
        coding, traits, summaries = Coding(*plain[0]), [], (Summary(*one) for one in plain[2])
        for outcome, factors, terms, loadings, model, shown in plain[1]:
            traits.append(
                Trait(outcome, products.Factors(*factors), terms, loadings, MixedModel(*model), shown)
            )
        return cls(coding, tuple(traits), tuple(summaries), tuple(filter(is_found, schema.columns)))


def is_found(column: StateColumn) -> bool:
    return column.derivation is not None and column.derivation[0] == FOUND


def given_columns(schema: Schema) -> Flags:
    return np.array([not is_found(column) for column in schema.columns])


def without_found(schema: Schema) -> Schema:
    return replace(schema, columns=tuple(column for column in schema.columns if not is_found(column)))


def forgetting(data: Transitions) -> Transitions:
    """Without any model's found columns."""
    if (given := given_columns(data.schema)).all():
        return data
    states, following = data.states[:, given], data.next_states[:, given]
    return replace(data, schema=without_found(data.schema), states=states, next_states=following)


def effect_names(trait: Trait, coding: Coding, schema: Schema) -> list[str]:
    signals = coding.signal_names(schema)
    outcome = f"next {signals[trait.outcome]}" if trait.outcome < len(coding.mean) else signals[-1]
    responses = doses(schema, "")[1] or [f"pattern {number} of the actions" for number in (1, 2)]
    names = [f"level of {outcome}", *(f"response of {outcome} to {one}" for one in responses)]
    return names[: trait.loadings.shape[1]]


def found_column(found: Found, *, scaled_within_groups: bool = False) -> StateColumn:
    """The brackets keep its name apart from those of the user's table."""
    kind, what = found.kind, found.what
    if isinstance(kind, int):
        name = f"{what}, {kind} visits earlier" if kind > 1 else f"{what}, last visit"
    else:
        name = f"own {what}" if kind == "own" else f"{what}, {kind}"
    return StateColumn(
        f"({name})", scaled_within_groups=scaled_within_groups, derivation=(FOUND, None, tuple(found))
    )
