"""HTML from plain text, which always stays text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

import pandas as pd

from .._tables.labels import as_text
from .._utils.messages import with_interval


def tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def answer(headline: str, detail: str = "") -> str:
    return f'<p class="answer">{tag("strong", headline)} {escape(detail)}</p>'


def items(lines: Iterable[str]) -> str:
    return f"<ul>{''.join(tag('li', line) for line in lines)}</ul>"


def terms(meanings: Mapping[str, Any]) -> str:
    return f"<dl>{''.join(tag('dt', name) + tag('dd', str(text)) for name, text in meanings.items())}</dl>"


def table(columns: Mapping[str, Iterable[Any]], kind: str = "") -> str:
    """It scrolls sideways on a narrow screen."""
    head = "".join(tag("th", name) for name in columns)
    rows = ("".join(tag("td", as_text(cell)) for cell in row) for row in zip(*columns.values(), strict=True))
    body = "".join(f"<tr>{row}</tr>" for row in (head, *rows))
    return f'<div><table class="{kind}">{body}</table></div>'


def percents(shares: Iterable[float]) -> list[str]:
    return ["" if pd.isna(share) else f"{share:.0%}" for share in shares]


def figures(values: Iterable[float]) -> list[str]:
    return ["" if pd.isna(value) else f"{value:.3g}" for value in values]


def intervals(lines: pd.DataFrame, *names: str) -> list[str]:
    """Of the columns with an estimate and its two ends. No line breaks within one."""
    triples = lines[list(names)].to_numpy(float)
    return ["" if pd.isna(one[0]) else with_interval(*one).replace(" ", "\xa0") for one in triples]
