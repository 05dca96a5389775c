"""Tables as HTML, for notebooks and reports. Every label is escaped."""

from __future__ import annotations

from html import escape

import pandas as pd

# Without these classes Jupyter would typeset a label such as $x$.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def captioned(caption: str, table: pd.DataFrame, *, most_rows: int | None = 30) -> str:
    body = table.to_html(
        border=0,
        float_format="{:.3g}".format,
        na_rep="",
        max_rows=most_rows,
        index=any(name is not None for name in table.index.names),
    )
    return f'<div class="{_NO_MATH}"><p>{escape(caption)}</p>{body}</div>'
