"""Tables as HTML, for notebooks and reports. Every label is escaped."""

from __future__ import annotations

import math

import jinja2
import pandas as pd

# Here and not in `_report`, since the classes that show themselves in a notebook lie below that package.
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nested_q", "_report/templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def rounded(table: pd.DataFrame) -> pd.DataFrame:
    """Each column of figures to the decimals that give its typical value three digits."""
    sizes = table.drop(columns=["row", "action"], errors="ignore").select_dtypes("float").abs()
    typical = sizes.where((sizes > 0) & (sizes < math.inf)).median().dropna()
    return table.round({name: max(0, 2 - math.floor(math.log10(size))) for name, size in typical.items()})


def captioned(caption: str, table: pd.DataFrame, *, most_rows: int | None = 30) -> str:
    labelled = any(name is not None for name in table.index.names)
    body = rounded(table).to_html(border=0, na_rep="", max_rows=most_rows, index=labelled, index_names=False)
    return TEMPLATES.get_template("captioned.html").render(caption=caption, body=body)


def preformatted(text: str) -> str:
    return TEMPLATES.get_template("preformatted.html").render(text=text)
