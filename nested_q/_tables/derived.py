"""From a table's own columns to the state, which may have further ones that are derived from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pandas as pd

from .._utils.arrays import Array, Codes
from .availability import OFFERING, offered
from .columns import pick
from .history import carried, recalled
from .protocol import Course
from .state import StateColumn
from .visits import Need


def missing_indicator(name: Hashable) -> StateColumn:
    return StateColumn(f"{name}_missing", (False, True), derivation=("missing", name, None))


def read_states(
    columns: Sequence[StateColumn],
    frame: pd.DataFrame,
    groups: Codes | None,
    carries: bool,
    course: Callable[[Need], Course],
) -> Array:
    """(row, column). A derived column that the frame has is taken as it is.

    Args:
        course: Asked only where a row needs others.
    """
    values: dict[Hashable, Array] = {}
    blanks: dict[Hashable, Array] = {}
    for column in columns:
        name = column.name
        if column.derivation is None or name in frame.columns:
            cells = pick(frame, name)
            if carries and column.derivation is None:
                blanks[name] = (cells := column.cells(cells)).isna().to_numpy(dtype=float)
                if blanks[name].any():
                    why = f"Column {name!r} has blanks, which take the patient's last value."
                    rows = course(Need(why, blanks[name] > 0))
                    cells = carried(cells.iloc[rows.order], rows.steps).iloc[rows.order.argsort()]
            values[name] = column.parse(cells, groups)
        elif (kind := column.derivation[0]) in OFFERING:
            values[name] = offered(column, frame, columns)
        elif kind == "missing":
            values[name] = blanks[column.derivation[1]]
        else:
            rows = course(Need(f"The state has {name!r}, which recalls earlier rows.", True))
            source = column.derivation[1]
            state = {source: values[source][rows.order]} if source in values else {}
            needed = frame.loc[:, frame.columns.isin([source])] if source in frame.columns else frame
            values[name] = rows.unsorted(recalled(column, needed.iloc[rows.order], state, rows.steps)[0])
    return np.column_stack(list(values.values()))
