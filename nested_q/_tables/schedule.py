"""Which visit of a study each row is."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes
from .columns import plain
from .protocol import Protocol
from .times import warn_of_uneven_gaps

_MOST_VISIT_TIMES = 1000


def learn_schedule(
    protocol: Protocol, column: pd.Series, when: Array, steps: Codes
) -> tuple[Protocol, Codes]:
    """The protocol with what places a new row in the study, and each row's visit, counted from 0.

    The rows are in episode and time order, and `when` is what `times` made of the column.
    """
    if protocol.time_unit is None:
        warn_of_uneven_gaps(column, when, steps > 0, links_rows=not protocol.next_state)
    first = np.unique(steps, return_index=True)[1]
    labels = tuple(map(plain, column.iloc[first[: _MOST_VISIT_TIMES + 1]]))
    is_schedule = (when == when[first][steps]).all() and len(first) <= _MOST_VISIT_TIMES
    if is_schedule and all(isinstance(one, int | float | str) for one in labels):
        protocol = replace(protocol, visit_times=labels)
    return protocol, steps
