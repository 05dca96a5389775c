"""Tables as HTML, for notebooks and reports. Every label is escaped."""

from __future__ import annotations

import math
from html import escape

import pandas as pd

# Without these classes Jupyter would typeset a label such as $x$.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def rounded(table: pd.DataFrame) -> pd.DataFrame:
    """Each column of figures to the decimals that give its typical value three digits."""
    sizes = table.drop(columns=["row", "action"], errors="ignore").select_dtypes("float").abs()
    typical = sizes.where((sizes > 0) & (sizes < math.inf)).median().dropna()
    return table.round({name: max(0, 2 - math.floor(math.log10(size))) for name, size in typical.items()})


def captioned(caption: str, table: pd.DataFrame, *, most_rows: int | None = 30) -> str:
    labelled = any(name is not None for name in table.index.names)
    body = rounded(table).to_html(border=0, na_rep="", max_rows=most_rows, index=labelled, index_names=False)
    return f'<div class="{_NO_MATH}"><p>{escape(caption)}</p>{body}</div>'


def preformatted(text: str) -> str:
    return f'<pre class="{_NO_MATH}" style="white-space: pre-wrap">{escape(text)}</pre>'
