"""Numbers that stand for a missing value, told from those of an honest long tail."""

from __future__ import annotations

import re
from itertools import product

import numpy as np
import pandas as pd

from .._tables.columns import listed
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError

_CODE = re.compile(r"-?(?:9|99+(?:\.9+)?|99+[6-8]|7{3,}|8{3,}|3276[78]|214748364[78])|65535|4294967295|-1")
_LESSER_CODE = re.compile(r"-?(?:7|8|77|88|9[6-8])")
"""These are common as real values too."""
# All set by hand, so that lognormal, Pareto and count columns, doses and terminal bonuses pass.
_MOST_CODES = 4
"""Distinct values at each end of a column."""
_CHANCE_OF_CODE, _CHANCE_OF_OTHER = 1e-3, 1e-5
_APART, _FAR, _ABSURD = 4, 10, 1000
"""Gaps to the other values, in units of their range."""
_RARE = 0.01
_FEWEST_VALUES = 8
"""Fewer distinct values have no range to speak of."""
_TAIL = 0.1
"""The share of the rows from which a tail's weight is estimated."""
_HEAP = 5
"""A code amid real values is this many times as common as its neighbours."""


def _spelled(value: float) -> str:
    """Single precision leaves 999.9 as 999.900024."""
    return f"{value:.10g}" if value % 1 == 0 else f"{value:.7g}"


def _is_code(value: float) -> bool:
    return abs(value) > 1e18 or bool(_CODE.fullmatch(_spelled(value)))


def _tail_chance(value: float, rest: Array, counts: Codes, step: float) -> float:
    """That a row beyond the rest lies as far as `value`, under a Pareto tail with Hill's index."""
    above = counts[::-1].cumsum()
    n = min(int(above.searchsorted(max(_TAIL * above[-1], 5))) + 1, len(rest) - 1)
    # Measured from the other end, a long tail there would make this one look short.
    origin = min(rest[counts.cumsum().searchsorted(_TAIL * above[-1])], rest[-n - 1]) - step
    weight = np.average(np.log((rest[-n:] - origin) / (rest[-n - 1] - origin)), weights=counts[-n:])
    return float(((rest[-1] - origin) / (value - origin)) ** (1 / max(weight, 1e-9)))


def _are_foreign(values: Array, counts: Codes, n: int, sign: int, codes_only: bool) -> bool:
    """Whether the last n values are no part of the rest. They rise if `sign` is 1, and else fall."""
    far, gap, span = values[-n:], abs(values[-n] - values[-n - 1]), abs(values[-n - 1] - values[0])
    # A saturation of 99 is no code among values of 95 and 96.
    are_codes = gap >= abs(far[0]) / 5 and all(
        _is_code(value) or _LESSER_CODE.fullmatch(_spelled(value)) for value in far
    )
    if not are_codes and gap <= _FAR * span:
        return False
    rest = sign * values[:-n]
    step = np.diff(rest).min()
    chance = _tail_chance(sign * far[0], rest, counts[:-n], step)
    # A -1 is an ordinary cost, and in a state it stands out only among values that cannot be negative.
    if are_codes and not (-1 in far and (codes_only or values[:-n].min() < 0)):
        is_scale = len(rest) >= _FEWEST_VALUES or (np.diff(rest) == 1).all()
        if gap >= 2 * step and (gap > _APART * span or (is_scale and any(map(_is_code, far)))):
            # A tail would also fill the values in between, and would not stop at a common one.
            return bool(chance * (step / gap) ** counts[-n:].max() / counts[-n - 1] < _CHANCE_OF_CODE)
    if codes_only or len(rest) < _FEWEST_VALUES or chance > _CHANCE_OF_OTHER:
        return False
    is_rare = counts[-n:].sum() <= max(1, _RARE * counts.sum())
    return bool(gap > _FAR * span if is_rare else gap > _ABSURD * span and far.all())


def _at_the_ends(distinct: Array, counts: Codes, codes_only: bool) -> Array:
    size = len(distinct)
    for below, above in sorted(product(range(_MOST_CODES + 1), repeat=2), key=sum, reverse=True):
        upper, lower = slice(below, None), slice(size - above - 1, None, -1)
        if (
            size - below - above >= 2
            and (not above or _are_foreign(distinct[upper], counts[upper], above, 1, codes_only))
            and (not below or _are_foreign(distinct[lower], counts[lower], below, -1, codes_only))
        ):
            return np.r_[distinct[:below], distinct[size - above :]]
    return distinct[:0]


def _heaps(distinct: Array, counts: Codes) -> Array:
    """Such as 9999 among costs that go higher."""
    places = np.flatnonzero(np.isin(np.abs(distinct), 10.0 ** np.arange(3, 10) - 1))
    is_heap = [counts[i] >= _HEAP * np.sort(counts[max(0, i - 3) : i + 4])[-2:][0] for i in places]
    return distinct[places[is_heap]] if len(distinct) >= _FEWEST_VALUES else distinct[:0]


def likely_codes(values: Array, codes_only: bool = False) -> Array:
    """Unless `codes_only`, also a -1, and any few values so far from the rest that they flatten a fit."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    return np.union1d(_at_the_ends(distinct, counts, codes_only), _heaps(distinct, counts))


def likely_codes_in_rewards(rewards: Array, is_last: Flags) -> Array:
    """Last rows may have a scale of their own. There 99 may be a bonus of 100, less a step's cost."""
    found = np.union1d(
        likely_codes(rewards, codes_only=True), likely_codes(rewards[is_last], codes_only=True)
    )
    steps = np.unique(rewards[~is_last])
    is_bonus = np.isin(np.abs(found[:, None] - steps), 10.0 ** np.arange(1, 10)).any(1)
    return found[~is_bonus | np.isin(found, steps)]


def refuse_codes(column: pd.Series, values: Array, codes: Array, remedy: str | None = None) -> None:
    """`values` are those of the column, as numbers."""
    if not len(codes):
        return
    name, is_code, shown = column.name, np.isin(values, codes), [_spelled(code) for code in codes]
    flags = " ".join(f"--missing '{name}={code}'" for code in shown)
    remedy = remedy or (
        f"If that means missing, declare it: missing={{{name!r}: [{', '.join(shown)}]}} ({flags}). "
        f"If it is an error, correct it. If it is real, give real=[{name!r}] (--real '{name}')."
    )
    raise DataError(
        f"Column {name!r} holds {' and '.join(shown)} in row {listed(column.index[is_code].unique(), 5)}, "
        f"which does not fit its other values, {np.nanmin(values[~is_code]):.4g} to "
        f"{np.nanmax(values[~is_code]):.4g}, and would distort the fit. {remedy}"
    )
