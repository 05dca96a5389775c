"""Value labels, which name a column's codes. Some are amounts, and others say why there is none."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError
from .columns import listed
from .labels import folded
from .spelling import as_number

# All set by hand, from the conventions of surveys and case report forms.
_CUSTOMARY = re.compile(r"9|9+[5-9]|7{2,}|8{2,}")
_NO_ANSWER = re.compile(
    r"refus|declined? to|prefer not|(?:n.?t|not) (?:know|remember|recall|say|sure)|unknown|unsure|missing"
    r"|\b(?:no|not|non).?(?:answer|applic|ask|assess|avail|ascert|data|done|evalu|measured|record|stated)"
    r"|skip|inappl|lost to|^(?:dk|n/?a)$|weiss nicht|keine angabe|verweigert|unbekannt|ne sai[st] pas"
    r"|no sabe|no contesta|não sabe|non sa\b|weet niet"
)
"""Only for a code that adjoins the scale, as 6 does 1 to 5, where nothing else can tell."""
_ANCHORS = ((0, 10), (1, 10), (0, 100))
"""Rating scales that label their ends alone."""
_WIDE_GAP = 0.25
"""As a share of the range of the unlabelled values."""


def _shown(code: Any) -> str:
    return code if isinstance(code, str) else f"{code:.15g}"


def declared(texts: Mapping[Any, str], missing: Collection[Any]) -> dict[Any, str]:
    """The labelled codes that `missing` names, by their label or by themselves."""
    words, numbers = {folded(str(one)) for one in missing}, set(map(as_number, missing))
    return {
        code: text
        for code, text in texts.items()
        if words & {folded(text), folded(code)} or (pd.notna(as_number(code)) and as_number(code) in numbers)
    }


def _beyond_a_gap(scale: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """The values outside the even run that holds the unlabelled ones, or else the first code from 0 on."""
    if len(plain):
        start, widest = plain[0], max(1, _WIDE_GAP * np.ptp(plain), *np.diff(plain))
    else:
        first = min(int(np.searchsorted(scale, 0)), len(scale) - 2)
        start, widest = scale[first], scale[first + 1] - scale[first]
    runs = np.cumsum(np.diff(scale, prepend=scale[0]) > 1.5 * widest)
    return scale[runs != runs[scale == start]]


def off_scale(column: pd.Series, texts: Mapping[Any, str]) -> list[Any]:
    """The column's labelled codes that may be no amount, by their place, their digits or their words."""
    seen = {code: as_number(code) for code in column.dropna().unique().tolist()}
    labelled = {number for number in map(as_number, texts) if np.isfinite(number)}
    plain = np.unique([number for number in seen.values() if np.isfinite(number) and number not in labelled])
    scale = np.union1d(plain, list(labelled))
    apart = set(_beyond_a_gap(scale, plain)) if len(scale) > 2 else set()
    for low, high in _ANCHORS:
        if {low, high} <= labelled and len(plain) and low < plain[0] and plain[-1] < high:
            apart = {number for number in apart if not low <= number <= high}

    def is_doubtful(number: float, text: str) -> bool:
        if number < 0:
            # A scale that reaches below 0 is symmetric, or has unlabelled values there.
            is_customary = scale[-1] > 0 and scale[0] != -scale[-1] and not (plain < 0).any()
        else:
            is_customary = bool(_CUSTOMARY.fullmatch(_shown(number))) and number + 1 not in labelled
        # Of two labels, "refused" is the event itself.
        says_so = (len(scale) != 2 or len(plain) > 0) and _NO_ANSWER.search(folded(text))
        return bool(number in apart or is_customary or says_so)

    return sorted(
        code
        for code, number in seen.items()
        if code in texts and number in labelled and is_doubtful(number, texts[code])
    )


def as_amounts(column: pd.Series, texts: Mapping[Any, str]) -> pd.Series:
    if doubtful := off_scale(column, texts):
        name, shown = column.name, [f"{_shown(code)} = {texts[code]}" for code in doubtful]
        flags = " ".join(f'--missing "{name}={_shown(code)}"' for code in doubtful)
        raise DataError(
            f"Column {name!r} is used as a number, but {column.isin(doubtful).sum():,} of its rows hold the "
            f"labelled code {listed(shown)}, which may be no amount. If that means missing, give {flags}. "
            f'If every code is an amount, give --real "{name}".'
        )
    return column


def as_categories(column: pd.Series, texts: Mapping[Any, str]) -> pd.Series:
    """Labels in place of their codes, in the codes' order."""
    shown = {code: texts.get(code, _shown(code)) for code in sorted(column.dropna().unique().tolist())}
    return column.map(shown).astype(pd.CategoricalDtype(list(dict.fromkeys(shown.values())), ordered=True))


def with_words(column: pd.Series, texts: Mapping[Any, str]) -> pd.Series:
    """For a copy that keeps no labels: a doubtful code becomes its label, so that it stays no number."""
    words = {code: texts[code] for code in off_scale(column, texts)}
    return column.astype(object).replace(words) if words else column
