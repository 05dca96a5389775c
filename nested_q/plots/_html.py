"""A report as one HTML page, with no scripts and no outside files."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Callable, Iterable
from html import escape

from matplotlib.figure import Figure

from .._utils.files import replacing

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .55rem; text-align: right; border-bottom: 1px solid #e4e4e4 }
tr > :first-child { text-align: left }
img { width: 29rem; max-width: 100%; margin-top: 1rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3rem 1rem }
dt { font-weight: 600 }
dd { margin: 0; min-width: 0 }
p, li, dd, h3 { overflow-wrap: anywhere }
.answer { padding: .5rem .8rem; border-left: 4px solid #0072b2; background: #f3f7fa }
.rules td:first-child { min-width: 13rem }
</style>"""


def picture(draw: Callable[..., object], height: float = 3.4) -> str:
    """`draw` takes `ax=`, and the title that it sets is the alternative text."""
    figure, stream = Figure(figsize=(5, height), layout="constrained"), io.BytesIO()
    draw(ax=(ax := figure.subplots()))
    figure.savefig(stream, format="png", dpi=160)
    encoded = base64.b64encode(stream.getvalue()).decode()
    return f'<img alt="{escape(ax.get_title())}" src="data:image/png;base64,{encoded}">'


def write_page(path: str | os.PathLike[str], title: str, parts: Iterable[str]) -> None:
    text = "\n".join([_HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>", *parts])
    with replacing(path) as stream:
        stream.write(text.encode())
