"""From a formula's text to its terms, in which each column goes by an alias.

Formulaic evaluates Python, where a column's own name may be a keyword, hide a function, or lose its
punctuation.
"""

from __future__ import annotations

import ast
import keyword
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term

from ._coding import Column

Terms = str | Sequence[str]

_NUMPY = "abs arctan clip cos exp expm1 log log10 log1p log2 maximum minimum pi sign sin sqrt square tanh"
_CONTRASTS = "diff helmert poly sum treatment"
_LEARNED = "bs cc center cr cs poly scale standardize"
_PLAIN = f"C I exp log log10 log2 Diff Helmert Poly Sum Treatment {_LEARNED}"
_FUNCTIONS = {
    prefix + name
    for prefix, names in (("", _PLAIN), ("np.", _NUMPY), ("contr.", _CONTRASTS))
    for name in names.split()
}
"""A formula can come from a model file, so it may call only these."""
_SYNTAX = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
    *(ast.Call, ast.keyword, ast.Constant, ast.List, ast.Tuple, ast.Load),
)
ALIAS = re.compile(r"_column_([0-9a-f]*)_")
_WORD = r"(?<![\w.])(?![\d.]+(?:[eE][-+]?\d+)?(?![\w.]))[\w.]+(?![\w.]|\s*\(|\s*=(?!=))"
"""One that is no number, function or argument's name."""


def alias(name: str) -> str:
    return f"_column_{name.encode().hex()}_"


def shown(aliased: object) -> str:
    """With the columns' own names, between backticks where a call needs them."""
    text = str(aliased)

    def restored(found: re.Match[str]) -> str:
        name, before = bytes.fromhex(found[1]).decode(), text[: found.start()]
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        return name if is_plain or before.count("(") == before.count(")") else f"`{name}`"

    return ALIAS.sub(restored, text)


def _aliased(setting: str, text: Terms, names: Collection[str] | None) -> str:
    """Without `names`, every word counts as a column. A caret before a number is a power, as in R."""
    if isinstance(text, list | tuple) and all(isinstance(term, str) for term in text):
        text = " + ".join(["1", *text])
    if not isinstance(text, str):
        raise ValueError(f"{setting} must be text, such as 'age * urine', not {text!r}.")

    def replaced(found: re.Match[str]) -> str:
        if found["quoted"] is not None:
            return f" {alias(found['quoted'])} "
        if (word := found["word"]) and (
            word not in ("True", "False", "None") if names is None else word in names
        ):
            return alias(word)
        return "**" if found[0] == "^" else found[0]

    quoted = "|".join([*(re.escape(name) for name in names or () if "`" in name), "[^`]*"])
    pattern = rf"""`(?P<quoted>{quoted})`|'[^']*'|"[^"]*"|%in%|\^(?=[\s(-]*[\d.])|(?P<word>{_WORD})"""
    return re.sub(pattern, replaced, text)


def parse(setting: str, text: Terms, names: Collection[str] | None = None) -> list[Term]:
    """The intercept first."""
    aliased = _aliased(setting, text, names)
    hint = (
        "Give only the state's terms: the reward, the action and the groups come from the transitions. "
        "Arithmetic goes inside I(), as in I(x**2)."
    )
    try:
        formula = Formula(aliased)
    except (FormulaicError, SyntaxError, TypeError) as error:
        cause = shown(error).splitlines()[0]
        raise ValueError(f"Cannot read {setting}={text!r}: {cause} {hint}") from None
    if not isinstance(formula, SimpleFormula):
        raise ValueError(f"{setting}={text!r} has more than one part. {hint}")
    if "1" not in map(str, formula):
        raise ValueError(
            f"{setting}={text!r} drops the intercept, which Q always has. Leave out the 0 or −1."
        )
    return list(formula)


def _vanishing(node: ASTNode) -> Iterator[tuple[str, str]]:
    """What this operation loses, and the arithmetic that was probably meant."""
    symbol = node.operator.symbol
    if symbol in "+~":
        return
    *others, right = ([term for term in side.to_terms() if term.degree] for side in node.args)
    left = others[0] if others else []
    if symbol == "-":
        for term in (term for term in right if term not in left):
            yield (
                f"- {term} removes a term that is not there",
                f"I({left[-1]} - {term})" if left else f"I(-{term})",
            )
    elif symbol in ("**", "^"):
        if len(left) == 1 and (power := str([*node.args][1])) != "1":
            product = str(left[0]) if left[0].degree == 1 else f"({'*'.join(map(str, left[0].factors))})"
            yield f"{product}**{power} is just {left[0]}", f"I({product}**{power})"
    elif 1 in (len(left), len(right)):
        first, second = ({one for term in side for one in term.factors} for side in (left, right))
        for factor in (one for one in sorted(first & second) if Term([one]).degree):
            yield f"{factor} crossed with itself is just {factor}", f"I({factor}**2)"


def refuse_misreadings(setting: str, text: Terms, names: Collection[str]) -> None:
    """Of a formula that formulaic would fit, but not as it reads."""
    terms = parse(setting, text, names)
    nodes = [DefaultFormulaParser().get_ast(_aliased(setting, text, names))]
    while nodes:
        if isinstance(node := nodes.pop(), ASTNode):
            for loss, meant in _vanishing(node):
                raise ValueError(
                    f"In {setting}={text!r}, {shown(loss)}. For arithmetic, write {shown(meant)}."
                )
            nodes += node.args
    for factor in (one for term in terms for one in term.factors):
        # Formulaic remembers what it learned for only one of two equal calls.
        calls = Counter(
            ast.unparse(call)
            for call in (ast.walk(_code(factor)) if factor.eval_method is Factor.EvalMethod.PYTHON else ())
            if isinstance(call, ast.Call) and ast.unparse(call.func) in _LEARNED.split()
        )
        for call in (call for call, count in calls.items() if count > 1):
            raise ValueError(
                f"{shown(factor)} may hold {shown(call)} only once. Write a power, or separate terms."
            )


def _code(factor: Factor) -> ast.expr:
    return ast.parse(factor.expr, mode="eval").body


def check_factor(factor: Factor, columns: Sequence[Column]) -> None:
    """That it names only these columns, and runs no code."""
    levels = {alias(column.name): column.levels for column in columns}

    def check_column(name: str) -> None:
        if name not in levels:
            name, known = shown(name), [column.name for column in columns]
            close = "".join(f" Did you mean {one!r}?" for one in get_close_matches(name, known, 1))
            raise ValueError(
                f"The formula names {name!r}, but the state has {', '.join(map(repr, known))}.{close}"
            )

    def check(node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in _FUNCTIONS:
            return None
        if isinstance(node, ast.Name):
            return check_column(node.id)
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else None
        if not isinstance(node, _SYNTAX) or called not in (None, *_FUNCTIONS):
            raise ValueError(
                f"A formula runs no code of its own, so it cannot hold {shown(ast.unparse(node))!r}. Make "
                "that a column of the table, or use arithmetic, comparisons and "
                f"{', '.join(sorted(_FUNCTIONS))}."
            )
        for child in ast.iter_child_nodes(node):
            check(child)
        if isinstance(node, ast.Call) and called == "C":
            name = "".join(map(ast.unparse, node.args[:1]))
            if levels.get(name) is None:
                raise ValueError(
                    f"{shown(factor)} needs a column of categories. List it under `categorical`."
                )
        return None

    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        check_column(factor.expr)
    elif factor.eval_method is Factor.EvalMethod.PYTHON:
        check(_code(factor))
