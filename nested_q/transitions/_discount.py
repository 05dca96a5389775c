"""The discount that every function takes where none is given."""

from __future__ import annotations

import numpy as np

from ..errors import DataError
from ._checks import check_data
from ._plans import has_last_visit
from ._transitions import Transitions

_OPEN_ENDED = 0.9
"""It looks about ten steps ahead."""
_STANDS_OUT = 2.0
"""How much further than the other rewards the last ones lie from the others' mean. Set by hand."""


def default_gamma(data: Transitions, horizon: int | None = None) -> float:
    """1 where the study has an end. Discounting there would reward whatever brings the outcome sooner."""
    if horizon is not None or data.schema.protocol.survival:
        return 1.0
    try:
        check_data(data, gamma=1)
    except DataError:
        return _OPEN_ENDED
    has_end = data.terminals[data.usable].all() or has_last_visit(data) or _has_final_outcome(data)
    return 1.0 if has_end else _OPEN_ENDED


def _has_final_outcome(data: Transitions) -> bool:
    """Where all episodes end alike, as at a death or a goal, only a discount tells sooner from later."""
    last, others = data.rewards[data.terminals], data.rewards[~data.terminals]
    if not np.ptp(last):
        return False
    if not others.any():
        return True
    stands_out = np.mean((last - others.mean()) ** 2) > _STANDS_OUT**2 * others.var()
    return bool(stands_out and len(last) > data.starts.sum() / 2)
