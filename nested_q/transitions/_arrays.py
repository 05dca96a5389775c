"""From one array for each part of a transition to a table."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd

from .._tables.frames import aligned, as_pandas, has_index, positions
from .._utils.messages import outside
from ..errors import DataError, DataWarning
from ._roles import check_width

_ROLES = {"rewards": "reward", "terminals": "terminal", "subjects": "subject"}


def table(arrays: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """From the arrays of `from_arrays`, a frame and the arguments of `from_frame` that name its columns."""
    given = {name: as_pandas(values) for name, values in arrays.items() if values is not None}
    index = next(
        (values.index for name, values in given.items() if has_index(values) and name != "next_states"), None
    )
    if index is not None:
        given = {name: _in_order(values, index, name) for name, values in given.items()}
    is_named = all(isinstance(given[name], pd.DataFrame) for name in ("states", "next_states"))
    now, later = (_state_frame(given.pop(name), name) for name in ("states", "next_states"))
    if later.shape != now.shape:
        raise DataError(f"states has shape {now.shape} but next_states has {later.shape}. They must match.")
    if set(later.columns) == set(now.columns):
        later = later[now.columns]
    elif is_named and any(
        a != b and b in now.columns for a, b in zip(now.columns, later.columns, strict=True)
    ):
        raise DataError(
            "states and next_states share some column names, but in other places. Give them the same names."
        )
    later.columns = [f"next_states[{name}]" for name in now.columns]
    decisions, steps = _label_frame(given.pop("actions"), "actions", len(now)), np.arange(len(now))
    groups = _group_frame(given.pop("groups"), len(now)) if "groups" in given else pd.DataFrame()
    vectors = {"episodes": steps, **given, "(step)": steps}
    columns = [_vector(values, name, len(now)) for name, values in vectors.items()]
    frame = pd.concat([now, later, decisions, *columns, *(own for _, own in groups.items())], axis=1)
    roles = {role: name for name, role in _ROLES.items() if name in given}
    return frame.set_axis(positions(len(now)) if index is None else index), roles | {
        "episode": "episodes",
        "time": "(step)",
        "state": list(now.columns),
        "next_state": list(later.columns),
        "action": list(decisions.columns),
        "group": list(groups.columns) or None,
    }


def _in_order(values: Any, index: pd.Index, name: str) -> Any:
    """Other rows altogether, as in frame[:-1] and frame[1:], can only be meant by position."""
    if not has_index(values) or len(values) != len(index):
        return values
    if values.index.equals(index) or set(values.index) == set(index):
        return aligned(values, index, name)
    if name != "next_states":
        warnings.warn(
            f"The index of {name} holds other rows than that of the states, so they are matched by position. "
            "If that is meant, give an array.",
            DataWarning,
            stacklevel=outside(),
        )
    return values


def _array(values: Any) -> Any:
    """A list keeps the type of each item."""
    return np.array(values, dtype=object) if isinstance(values, list | tuple) else np.asarray(values)


def _state_frame(states: Any, name: str) -> pd.DataFrame:
    if isinstance(states, pd.DataFrame):
        check_width(states.shape[1])
        return states.reset_index(drop=True)
    if (array := _array(states)).ndim not in (1, 2):
        raise DataError(f"{name} must have shape (rows, columns), not {array.shape}.")
    check_width(array[:1].size)
    return pd.DataFrame(array).infer_objects().add_prefix("x")


def _label_frame(given: Any, name: str, length: int) -> pd.DataFrame:
    if isinstance(given, pd.DataFrame):
        columns = dict(given.items())
    else:
        array = _array(given)
        if array.ndim == 1 and len(array) and isinstance(array[0], tuple):
            array = _array(array.tolist())
        columns = dict(enumerate(array.T)) if array.ndim == 2 else {0: given}
    names = [name] if len(columns) == 1 else [f"{name}[{column}]" for column in columns]
    return pd.concat(map(_vector, columns.values(), names, [length] * len(names)), axis=1)


def _group_frame(given: Any, length: int) -> pd.DataFrame:
    """Several columns of a frame keep their names, by which `background` and predictions refer to them."""
    frame = _label_frame(given, "groups", length)
    return (
        frame.set_axis(given.columns, axis=1) if frame.shape[1] > 1 and hasattr(given, "columns") else frame
    )


def _vector(values: Any, name: str, length: int) -> pd.Series:
    if np.shape(values) not in ((length,), (length, 1)):
        raise DataError(
            f"{name} has shape {np.shape(values)}, but there are {length} states. Give one value each."
        )
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        return pd.Series(pd.Categorical(values), name=name)
    return pd.Series(_array(values).ravel(), name=name).infer_objects()
