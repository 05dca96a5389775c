"""The state terms of a linear model, written as a formula in the user's own columns."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor, Term
from formulaic.transforms import basis_spline, stateful_transform
from formulaic.utils.code import sanitize_variable_names
from numpy.typing import NDArray

from ._coding import STAGE, TIME_LEFT, Coding
from ._gaussian.terms import StateTerms

Terms = str | Sequence[str]

_ADDED = (TIME_LEFT, STAGE)
"""Columns that the user did not give, and that every formula gets."""
_NUMPY = "abs arctan clip cos exp expm1 log log10 log1p log2 maximum minimum pi sign sin sqrt square tanh"
_CONTRASTS = "diff helmert poly sum treatment"
_PLAIN = "C I bs cc center cr cs exp log log10 log2 poly scale standardize Diff Helmert Poly Sum Treatment"
_FUNCTIONS = {
    prefix + name
    for prefix, names in (("", _PLAIN), ("np.", _NUMPY), ("contr.", _CONTRASTS))
    for name in names.split()
}
"""Formulaic evaluates Python, and a formula can come from a model file. So it may call only these."""
_SYNTAX = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
    *(ast.Call, ast.keyword, ast.Constant, ast.List, ast.Tuple, ast.Load),
)


@stateful_transform
def _spline(x: Any, *arguments: Any, _state: Any = None, **options: Any) -> Any:
    """Next states can lie beyond all logged ones, where formulaic's default is to refuse."""
    return basis_spline(x, *arguments, _state=_state, **({"extrapolation": "clip"} | options))


def parse(setting: str, text: Terms) -> list[Term]:
    """The intercept first."""
    if isinstance(text, list | tuple) and all(isinstance(term, str) for term in text):
        text = " + ".join(["1", *text])
    if not isinstance(text, str):
        raise ValueError(f"{setting} must be text, such as 'age * urine', not {text!r}.")
    hint = "Give only the state's terms: the reward, the action and the groups come from the transitions."
    try:
        formula = Formula(text)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"Cannot read {setting}={text!r}: {str(error).splitlines()[0]} {hint}") from None
    if not isinstance(formula, SimpleFormula):
        raise ValueError(f"{setting}={text!r} has more than one part. {hint}")
    if "1" not in map(str, formula):
        raise ValueError(
            f"{setting}={text!r} drops the intercept, which Q always has. Leave out the 0 or −1."
        )
    return list(formula)


def _check_factor(factor: Factor, coding: Coding) -> None:
    levels = {column.name: column.levels for column in coding.columns}
    aliases: dict[str, str] = {}

    def check_column(name: str) -> None:
        if name not in levels:
            close = "".join(f" Did you mean {one!r}?" for one in get_close_matches(name, levels, 1))
            raise ValueError(
                f"The formula names {name!r}, but the state has {', '.join(map(repr, levels))}.{close}"
            )

    def check(node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in _FUNCTIONS:
            return None
        if isinstance(node, ast.Name):
            return check_column(aliases.get(node.id, node.id))
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else None
        if not isinstance(node, _SYNTAX) or called not in (None, *_FUNCTIONS):
            raise ValueError(
                f"A formula runs no code of its own, so it cannot hold {ast.unparse(node)!r}. Make that a "
                f"column of the table, or use arithmetic, comparisons and {', '.join(sorted(_FUNCTIONS))}."
            )
        for child in ast.iter_child_nodes(node):
            check(child)
        if isinstance(node, ast.Call) and called == "C":
            name = "".join(map(ast.unparse, node.args[:1]))
            if levels.get(aliases.get(name, name)) is None:
                raise ValueError(f"{factor.expr} needs a column of categories. List it under `categorical`.")
        return None

    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        check_column(factor.expr)
    elif factor.eval_method is Factor.EvalMethod.PYTHON:
        code: str = sanitize_variable_names(factor.expr, {}, aliases)
        check(ast.parse(code.strip(), mode="eval").body)


class FormulaColumns:
    """From inputs to the columns of the formula's model matrix, less its intercept.

    Knots and centres are learned from `rows`. Without a formula, each column of the state is a term.
    """

    def __init__(self, formula: str | None, coding: Coding, rows: NDArray[np.float64]) -> None:
        def alone(name: str) -> Term:
            return Term([Factor(name, eval_method=Factor.EvalMethod.LOOKUP)])

        self._coding, every = coding, [alone(column.name) for column in coding.columns]
        terms = parse("formula", "1" if formula is None else formula)
        terms += [t for t in every if t not in terms and (formula is None or t in map(alone, _ADDED))]
        for term in terms:
            for factor in term.factors:
                _check_factor(factor, coding)
        self._spec = self._matrix(SimpleFormula(terms), rows, output="numpy", na_action="ignore").model_spec
        self.names = list(self._spec.column_names[1:])

    def _matrix(self, spec: Any, inputs: NDArray[np.float64], **options: str) -> Any:
        try:
            with np.errstate(all="ignore"):
                return spec.get_model_matrix(self._coding.decode(inputs), context={"bs": _spline}, **options)
        except FormulaicError as error:
            raise ValueError(f"The formula fails on these states. {error}") from None

    def __call__(self, inputs: NDArray[np.float64]) -> NDArray[np.float64]:
        if not len(inputs):
            return np.empty((0, len(self.names)))
        columns = np.asarray(self._matrix(self._spec, inputs), dtype=float)[:, 1:]
        for row, column in np.argwhere(~np.isfinite(columns))[:1]:
            state = self._coding.decode(inputs[[row]]).astype(object).iloc[0].to_dict()
            raise ValueError(
                f"The formula's {self.names[column]} is not a finite number at the state {state}."
            )
        return columns

    def terms(self, by_group: Terms | None, by_action: Terms | None) -> StateTerms:
        columns = {term: own for term, own in self._spec.term_indices.items() if len(own)}

        def varies(setting: str, text: Terms | None) -> tuple[bool, ...]:
            chosen = list(columns) if text is None else parse(setting, text)
            if unknown := [str(term) for term in chosen if term not in self._spec.terms]:
                raise ValueError(
                    f"{setting} names {', '.join(unknown)}, but the terms are {', '.join(map(str, columns))}."
                )
            return tuple(term in chosen or str(term) in _ADDED for term in columns)

        return StateTerms(
            ("intercept", *map(str, list(columns)[1:])),
            tuple(own[0] for own in columns.values()),
            varies("by_group", by_group),
            varies("by_action", by_action),
        )
