"""The state terms of a linear model, written as a formula in the user's own columns."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS, stateful_transform

from ._coding import STAGE, TIME_LEFT, Column
from ._formula_text import ALIAS, Terms, alias, check_factor, parse, shown
from ._gaussian.terms import StateTerms
from ._stand_ins import Array, Codes, margin

_ADDED = (alias(TIME_LEFT), alias(STAGE))
"""Columns that the user did not give, and that every formula gets."""
_SPLINES = ("bs", "cc", "cr", "cs")


def _transform(name: str, subjects: Codes | None) -> Callable[..., Any]:
    """Formulaic's. Given the rows' subjects, it learns knots from summaries, and takes a constant column."""

    def apply(x: Any, *arguments: Any, _state: Any = None, **options: Any) -> Any:
        if name == "bs":
            # Next states can lie beyond all logged ones, where formulaic's default is to refuse.
            options = {"extrapolation": "clip"} | options
        if subjects is not None and not _state:
            values = np.asarray(x, dtype=float)
            _state["distinct"] = len(np.unique(values))
            if _state["distinct"] > 1 and not np.isfinite(values).all():
                return values  # The caller says at which state.
            if _state["distinct"] > 1 and name in _SPLINES:
                TRANSFORMS[name](margin(values.ravel(), subjects), *arguments, _state=_state, **options)
        if _state.get("distinct") == 1:
            return np.zeros(len(x))
        if name == "poly" and "distinct" in _state:
            degree = arguments[0] if arguments else options.pop("degree", 1)
            arguments = (min(degree, _state["distinct"] - 1), *arguments[1:])
        if isinstance(_state.get("constraints"), list):
            _state["constraints"] = np.array(_state["constraints"])
        return TRANSFORMS[name](x, *arguments, _state=_state, **options)

    return stateful_transform(apply)


def _transforms(subjects: Codes | None) -> dict[str, Callable[..., Any]]:
    return {name: _transform(name, subjects) for name in (*_SPLINES, "poly", "scale", "standardize")}


_LEARNED = _transforms(None)
"""Not an instance's own, since a checkpoint could not pickle them."""


def _with_whole_keys(mapping: dict[str, Any]) -> dict[int | str, Any]:
    """JSON makes text of them."""
    return {int(key) if key.isdecimal() else key: value for key, value in mapping.items()}


class FormulaColumns:
    """From states to the columns of the formula's model matrix, less its intercept.

    Without a formula, each column of the state is a term.

    Args:
        states: Those that knots and centres are learned from.
        subjects: Theirs. Without them, knots are the states' own quantiles, as in files that hold states.
        learned: That of an earlier instance, which takes the place of learning.
    """

    def __init__(
        self,
        formula: str | None,
        columns: Sequence[Column],
        states: pd.DataFrame,
        subjects: Codes | None = None,
        learned: str = "[{}, []]",
    ) -> None:
        def alone(name: str) -> Term:
            return Term([Factor(name, eval_method=Factor.EvalMethod.LOOKUP)])

        self._names = [column.name for column in columns]
        terms = parse("formula", "1" if formula is None else formula, self._names)
        every = [alone(alias(name)) for name in self._names]
        terms += [t for t in every if t not in terms and (formula is None or str(t) in _ADDED)]
        for term in terms:
            for factor in term.factors:
                check_factor(factor, columns)
            if term.degree and not ALIAS.search(str(term)):
                raise ValueError(f"The formula's {term} names no column, so it cannot vary. Leave it out.")
        known, self._undefined = json.loads(learned, object_hook=_with_whole_keys)
        options = {"output": "numpy", "na_action": "ignore", "transform_state": known}
        matrix = self._matrix(SimpleFormula(terms), states, _transforms(subjects), **options)
        self._spec, values = matrix.model_spec, np.asarray(matrix, dtype=float)
        self.names = [shown(name) for name in self._spec.column_names[1:]]
        self.constant_terms: list[str] = []
        """The user's that do not vary over these states."""
        if subjects is None:
            return
        constants = {name.encode().hex() for name in self._names if states[name].nunique() == 1}
        for term, own in list(self._spec.term_indices.items())[1:]:
            block = values[:, own]
            # Such as the logarithm of a column that is 0 throughout one stage.
            is_undefined = constants & set(ALIAS.findall(str(term))) and not np.isfinite(block).any()
            self._undefined += own if is_undefined else []
            if str(term) not in _ADDED and (
                is_undefined or np.allclose(block, block[:1], rtol=1e-12, atol=0)
            ):
                self.constant_terms.append(shown(term))

    @property
    def learned(self) -> str:
        """The knots, centres and scales."""
        return json.dumps(
            [self._spec.transform_state, self._undefined], default=lambda one: one.tolist(), sort_keys=True
        )

    def _matrix(self, spec: Any, states: pd.DataFrame, context: dict[str, Any], **options: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return spec.get_model_matrix(states.rename(columns=alias), context=context, **options)
        except FormulaicError as error:
            raise ValueError(f"The formula fails on these states. {shown(error)}") from None

    def __call__(self, states: pd.DataFrame) -> Array:
        if not len(states):
            return np.empty((0, len(self.names)))
        columns = np.array(self._matrix(self._spec, states, _LEARNED), dtype=float)
        columns[:, self._undefined] = 0
        for row, column in np.argwhere(~np.isfinite(columns))[:1]:
            state = states.astype(object).iloc[row].to_dict()
            raise ValueError(
                f"The formula's {self.names[column - 1]} is not a finite number at the state {state}."
            )
        return columns[:, 1:]

    def terms(self, by_group: Terms | None, by_action: Terms | None) -> StateTerms:
        columns = {term: own for term, own in self._spec.term_indices.items() if len(own)}

        def varies(setting: str, text: Terms | None) -> tuple[bool, ...]:
            chosen = list(columns) if text is None else parse(setting, text, self._names)
            if unknown := [shown(term) for term in chosen if term not in self._spec.terms]:
                known = ", ".join(map(shown, columns))
                raise ValueError(f"{setting} names {', '.join(unknown)}, but the terms are {known}.")
            return tuple(term in chosen or str(term) in _ADDED for term in columns)

        return StateTerms(
            ("intercept", *map(shown, list(columns)[1:])),
            tuple(own[0] for own in columns.values()),
            varies("by_group", by_group),
            varies("by_action", by_action),
        )
