"""What a fit leaves behind. Other packages work on this, so that `NFQI` shows users nothing more."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from .._fqi.backups import Maximum
from .._fqi.qfunction import QFunction, chunks
from .._fqi.ranges import Bounds, held_within
from .._fqi.unlogged import serving
from .._patients.memory import Memory, given_columns, without_found
from .._rules.leaves import Leaf, narrow
from .._tables.columns import listed
from .._tables.frames import positions
from .._tables.groups import Grouping
from .._tables.labels import codes, is_one_label, label_array
from .._tables.schema import Schema
from .._utils.arrays import Array, Codes, Flags
from .._utils.estimands import estimand
from ..approximators._backfitting import as_approximator
from ..approximators._coding import STAGE
from ..errors import DataError, DataWarning
from ..posterior import Draws, Posterior
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._clock import Clock
from ..transitions._episodes import discounts_of
from ..transitions._fingerprints import Fingerprints
from ..transitions._stages import at_stages, staged, with_stages, without_stages
from ._bedside import Past, read_past, recalling
from ._settings import maximum

_RULED_OUT = 0.05
"""The chance of being best, below which an action is clearly not."""


class States(NamedTuple):
    """In the model's codes."""

    values: Array
    groups: Codes
    labels: pd.Index


@dataclass(frozen=True)
class Fitted:
    settings: dict[str, Any]
    """At the time of the fit, which a later `set_params` must not change."""
    schema: Schema
    q: QFunction
    history: pd.DataFrame
    dynamics_error: pd.DataFrame | None
    trained_on: Fingerprints
    leaves: tuple[Leaf, ...] = ()
    """With `rule_depth`, they decide which action is allowed."""
    clock: Clock | None = None
    """What `q` leaves out, where time matters and there is no horizon."""
    memory: Memory | None = None
    """Of the columns that `find_history=True` has found."""
    worth: Array | None = None
    """(step, trait) what a unit of each outcome adds to the return, where patients' responses differ."""
    bounds: Bounds | None = None
    """That no draw leaves."""
    past: Past | None = None
    """Of the rows that `locate` has just read."""

    @property
    def plain_schema(self) -> Schema:
        """As the user's table has it: without the found columns and the stage."""
        return without_stages(without_found(self.schema))

    @property
    def maximum(self) -> Maximum:
        return maximum(self.settings)

    @property
    def method(self) -> str:
        settings, recursion = self.settings, f"a {self.maximum.description} Bellman recursion per draw"
        draws = as_approximator(settings["approximator"]).method
        return f"{draws}, {recursion}, perturbed by {settings['perturbation']}"

    @property
    def discount(self) -> str:
        """In words; none for a single decision, or for survival."""
        protocol, gamma = self.schema.protocol, self.settings["gamma"]
        return "" if protocol.is_single or (protocol.survival and gamma == 1) else f"{gamma:g}"

    @property
    def use_of_time(self) -> str:
        if not (self.clock and self.schema.has_stages):
            return ""
        return (
            f"Q depends on the visit, which predicts {' and '.join(self.schema.protocol.time_predicts or ())}"
        )

    @property
    def deferring(self) -> Flags:
        """For each group, whether the fit looked for a clear gain over usual care, and found none."""
        ratios = np.zeros(1) if self.q.support is None else self.q.support.least_ratios
        return np.r_[ratios, ratios.max()].take(np.arange(len(self.schema.groups)), mode="clip") > 0

    @property
    def deferral(self) -> str:
        if not self.deferring.any():
            return ""
        whose = (
            ""
            if self.deferring.all()
            else f" in group {listed(compress(self.schema.groups, self.deferring))}"
        )
        return f"The log shows no clear gain over usual care{whose}, so no change is recommended."

    @property
    def use_of_history(self) -> str:
        names = ", ".join(str(column.name) for column in self.memory.columns) if self.memory else ""
        return names and f"The state recalls each patient's earlier rows, as {names}"

    def _serving(self, grouping: Grouping) -> Fitted:
        if grouping is self.schema.grouping:
            return self
        schema = replace(self.schema, grouping=grouping)
        return replace(self, schema=schema, q=serving(self.q, schema, self.settings))

    def locate(
        self, states: Any, group: Any, new_groups: bool = False, stage: Any = None
    ) -> tuple[Fitted, States]:
        """The states, with the fit to ask about them: this one, with codes for any unlogged groups."""
        grouping = self.schema.grouping
        if self.memory:
            states = self._as_frame(states)
            if not all(column.name in states.columns for column in self.memory.columns):
                return self._locate_patients(self.memory, states, group, new_groups, stage)
        if self.schema.has_stages:
            states = without_stages(self.schema).as_frame(states)
            if self.clock and stage is None and not self._tells_visit(states):
                stage = self._stand_in_visit(self.clock, states, group, new_groups)
            states = at_stages(states, self.schema, self.q.constants, stage)
        if self.schema.is_parsed(states) and group is not None and is_one_label(group, grouping.labels):
            grouping, code = grouping.including([grouping.one(group, new_groups)])
            return self._serving(grouping), States(states, code.repeat(len(states)), positions(len(states)))
        frame = self.schema.as_frame(states)
        grouping, groups = grouping.read(group, frame, new_groups)
        values = self.schema.parse(frame, groups)
        if self.clock and self.schema.has_stages:
            values = self.clock.held(values)
        return self._serving(grouping), States(values, groups, frame.index)

    def _as_frame(self, states: Any) -> pd.DataFrame:
        """An array may have the found columns too."""
        whole = without_stages(self.schema)
        is_whole = isinstance(states, np.ndarray) and states.shape[1:] == (len(whole.columns),)
        return (whole if is_whole else self.plain_schema).as_frame(states)

    def _locate_patients(
        self, memory: Memory, frame: pd.DataFrame, group: Any, new_groups: bool, stage: Any
    ) -> tuple[Fitted, States]:
        schema = self.plain_schema
        if self.schema.has_stages and (stage is not None or not self.clock or self._tells_visit(frame)):
            constants = None if self.q.constants is None else self.q.constants[:, given_columns(self.schema)]
            frame = at_stages(frame, without_found(self.schema), constants, stage)
        groups = schema.grouping.read(group, frame, new_groups)[1]
        past = read_past(frame, schema.parse(frame, groups), groups, schema, memory)
        found = dict(zip((str(column.name) for column in memory.columns), past.values.T, strict=True))
        fit, located = self.locate(frame.assign(**found), group, new_groups)
        return replace(fit, past=past), located

    def _tells_visit(self, frame: pd.DataFrame) -> bool:
        return bool({self.schema.protocol.time, STAGE} & set(frame.columns))

    def _stand_in_visit(self, clock: Clock, states: pd.DataFrame, group: Any, new_groups: bool) -> int:
        """The middle one, for states that come with no time, if the visit leaves their best action alone."""
        middle, *others = (int(clock.times[place]) for place in (len(clock.times) // 2, 0, -1))

        def draws(visit: int) -> Iterator[Posterior]:
            fit, located = self.locate(states, group, new_groups, visit)
            return (q for _, q in fit.posterior_chunks(located))

        remedy = f"Add the column {self.schema.protocol.time!r}, or give stage= (--stage), counted from 1."
        for visit in others if len(states) else ():
            for usual, other in zip(draws(middle), draws(visit), strict=True):
                chosen = usual.recommend()[:, None] == other.actions
                if (other.prob_best[chosen] < _RULED_OUT).any():
                    raise DataError(
                        f"{self.use_of_time}, and so does the best action in some of these states. Say "
                        f"which stage each is of. {remedy}"
                    )
        warnings.warn(
            f"{self.use_of_time}. These states have none, and are taken to be at visit {middle}. {remedy}",
            DataWarning,
            stacklevel=4,
        )
        return middle

    def recalling(self, data: Transitions) -> Transitions:
        """With the found columns, which need whole episodes or their first rows, and the logged rewards."""
        return recalling(data, self.plain_schema, self.memory) if self.memory else data

    def view(self, data: Transitions) -> Transitions:
        """With the found columns and the stage, where the model takes those, and no row beyond a horizon."""
        data = self.recalling(data)
        if self.clock and self.schema.has_stages:
            return self.clock.held_data(with_stages(data))
        return staged(data, self.settings["horizon"])

    def locate_logged(self, data: Transitions) -> tuple[Fitted, States]:
        """Data from another table may have other codes. Rows beyond a horizon are left out."""
        require_transitions(data)
        data = self.view(data)
        if data.schema == self.schema:
            return self, States(data.states, data.groups, data.index)
        groups = data.schema.grouping.decode(data.groups, data.index)
        return self.locate(data.schema.decode(data.states, data.index), groups)

    def with_background(self) -> Fitted:
        """Able to take `in_background` even where that is no logged group, as a typical level is not."""
        return self._serving(self.schema.grouping.including([self.schema.grouping.background])[0])

    def in_background(self, states: States) -> States:
        """The same states, as the background has them: a column scaled within groups keeps its z-score."""
        grouping = self.schema.grouping
        if grouping.background not in grouping.labels:
            raise DataError(f"This needs a background group. Name one for {listed(grouping.names)}.")
        values = self.q.units.to_background(states.values, states.groups)
        return States(
            values, np.full_like(states.groups, grouping.labels.index(grouping.background)), states.labels
        )

    def draws(self, states: Array, groups: Codes) -> torch.Tensor:
        q = self.q(states, groups)
        if self.clock:
            q += self.q.tensor(self.clock(states))[:, None]
        return q if self.bounds is None else held_within(q, self.bounds)

    def mean(self, states: Array, groups: Codes) -> Array:
        """(state, action) over the draws, which are never held for all states at once."""
        parts = (self.draws(states[own], groups[own]).mean(0) for own in chunks(len(states)))
        return np.concatenate([part.cpu().numpy() for part in parts])

    def residuals(self, data: Transitions) -> Array:
        """(row,) of the posterior mean's Bellman equation, for usable rows in the model's codes."""
        targets, goes_on = data.rewards.astype(float), ~data.terminals
        if goes_on.any():
            states, groups = data.next_states[goes_on], data.groups[goes_on]
            values = np.where(self.q.allowed(states, groups), self.mean(states, groups), -np.inf).max(1)
            targets[goes_on] += discounts_of(data, self.settings["gamma"])[goes_on] * values
        return targets - self.mean(data.states, data.groups)[range(len(data)), data.actions]

    def values(self, states: Array, groups: Codes) -> Array:
        """(draw, state) values, as the loop takes them."""
        allowed = self.q.tensor(self.q.allowed(states, groups))
        return self.maximum(self.draws(states, groups), allowed).cpu().numpy()

    def options(self, states: Array, groups: Codes) -> tuple[Flags, Array | None]:
        """(state, action) what is allowed, which for a rule is one action; and usual care's probabilities."""
        care = self.q.usual_care(states, groups) if self.q.support else None
        allowed = self.q.allowed(states, groups, care=care)
        if self.leaves:
            allowed = narrow(self.leaves, self.q, states, groups, allowed)
        return allowed, None if care is None else care.propensities

    def posterior(self, states: Array, groups: Codes, index: pd.Index) -> Posterior:
        draws, actions = self.draws(states, groups).cpu().numpy(), label_array(self.schema.actions)
        return Posterior(draws, index, self.method, actions, *self.options(states, groups))

    def posterior_chunks(self, states: States) -> Iterator[tuple[slice, Posterior]]:
        for rows in chunks(max(1, len(states.labels))):
            yield rows, self.posterior(states.values[rows], states.groups[rows], states.labels[rows])

    def marks(self, states: Array, groups: Codes, recommended: NDArray[Any]) -> pd.DataFrame:
        """What the log says of each state's recommended action."""
        care, chosen = self.q.usual_care(states, groups), codes(pd.Series(recommended), self.schema.actions)
        taken = np.arange(len(chosen)), chosen.astype(np.int64)
        supported = care.supported[taken]
        deferred = self.deferring[groups] | (~supported & (self.q.least_propensity is not None))
        return pd.DataFrame(
            {"propensity": care.propensities[taken], "supported": supported, "deferred": deferred}
        )

    def summary(self, logged: States, starts: Array, level: float) -> pd.DataFrame:
        """`starts` has the weight of each episode's first row, and else 0."""
        states, groups, _ = logged
        recommended = np.concatenate([q.recommend() for _, q in self.posterior_chunks(logged)])
        present = np.unique(groups)
        values = np.zeros((self.q.n_draws, len(present)))
        for column, group in enumerate(present):
            first = np.flatnonzero(starts * (groups == group))
            for rows in (first[chunk] for chunk in chunks(len(first))):
                values[:, column] += (
                    self.values(states[rows], groups[rows]) @ starts[rows] / starts[first].sum()
                )
        index = self.schema.grouping.index(present)
        lower, upper = interval = Draws(values, index, self.method).interval(level)
        table = pd.DataFrame({"value": values.mean(0), "lower": lower, "upper": upper}, index=index)
        chosen = codes(pd.Series(recommended), self.schema.actions)
        for code, action in enumerate(self.schema.actions):
            table[f"share {action}"] = [np.mean(chosen[groups == group] == code) for group in present]
        policy = "the recommended policy" if self.maximum.kind == "recommended" else "the optimal policy"
        if self.settings["pessimism"]:
            policy = "the pessimistic policy"
        if self.q.least_propensity is not None:
            policy += " within the support"
        table.attrs = estimand(
            policy,
            self.settings["gamma"],
            self.settings["horizon"] or math.inf,
            self.schema.protocol.is_single,
        )
        table.attrs["interval"] = interval.description
        return table
