"""A MkDocs hook that turns GitHub's math syntax into MathML, which browsers draw without scripts."""

import html
import re

from latex2mathml.converter import convert

_MATH = {
    "block": re.compile(r'<pre><code class="language-math">(.*?)</code></pre>', re.DOTALL),
    "inline": re.compile(r"\$<code>([^<]*)</code>\$"),
}


def on_page_content(page_html: str, **_: object) -> str:
    for display, pattern in _MATH.items():
        parts = pattern.split(page_html)
        parts[1::2] = [convert(html.unescape(latex), display=display) for latex in parts[1::2]]
        page_html = "".join(parts)
    return page_html
