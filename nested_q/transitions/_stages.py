"""A row's stage: its visit in the study's schedule, as a last column of the state."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._tables.columns import numbers, pick, refuse
from .._tables.labels import one_each
from .._tables.schema import Schema
from .._tables.state import StateColumn
from .._tables.visits import read_visits
from .._utils.arrays import Array, Codes
from ..approximators._coding import STAGE
from ._checks import check_visits
from ._transitions import Transitions, take

_HAS_STAGES = "This model has a Q for each stage."
_USES_VISIT = (
    "This model uses the visit, since in its log that predicted the action, the reward or the ending."
)


def _next_visits(data: Transitions) -> Codes:
    """Of the next states: the next row's, which is further on after a missed visit."""
    ahead, own = np.roll(data.visits, -1), slice(len(data.schema.own_columns))
    skips = ~np.roll(data.starts, -1) & (ahead > data.visits + 1)
    # Next states from columns of their own may be those of the visits that have no row.
    are_rows = np.array_equal(data.next_states[skips, own], data.states[np.roll(skips, 1), own])
    return np.where(skips & are_rows, ahead, data.visits + 1)


def with_stages(data: Transitions) -> Transitions:
    """Of whole episodes. A part of the result still knows its stages."""
    if data.schema.has_stages:
        return data
    return replace(
        data,
        schema=replace(data.schema, columns=(*data.schema.columns, StateColumn(STAGE))),
        states=np.c_[data.states, data.visits + 1.0],
        next_states=np.c_[data.next_states, _next_visits(data) + 1 + 0 * data.next_states[:, 0]],
    )


def staged(data: Transitions, horizon: int | None) -> Transitions:
    """As a model with this horizon sees them: an episode ends with its last row within the stages."""
    if horizon is None:
        return data
    check_visits(data, horizon)
    data = with_stages(data)
    data = take(data, data.states[:, -1] <= horizon)
    ends = data.terminals | (data.states[:, -1] == horizon) | (data.next_states[:, -1] > horizon)
    return replace(data, terminals=ends, next_states=np.where(ends[:, None], np.nan, data.next_states))


def without_stages(schema: Schema) -> Schema:
    return replace(schema, columns=schema.columns[:-1]) if schema.has_stages else schema


def unstaged(data: Transitions) -> Transitions:
    """The inverse of `with_stages`."""
    own = slice(len((schema := without_stages(data.schema)).columns))
    return replace(data, schema=schema, states=data.states[:, own], next_states=data.next_states[:, own])


def constants_by_stage(data: Transitions) -> Array:
    """(stage, column) the value of each column that has only one in that stage, and else NaN."""
    by_stage = pd.DataFrame(data.states).groupby(data.states[:, -1])
    return by_stage.min().where(by_stage.min() == by_stage.max()).to_numpy()


def at_stages(frame: pd.DataFrame, schema: Schema, constants: Array | None, stage: Any) -> pd.DataFrame:
    """New rows, with their stages. A column that is constant in a stage may be blank there, or absent.

    Without `constants` the model has no last stage, and takes the visit as one more input.
    """
    horizon = np.inf if constants is None else len(constants)
    if stage is not None:
        given = one_each(stage, frame.index, "stage")
    elif STAGE in frame.columns:
        given = pick(frame, STAGE)
    else:
        visits = read_visits(frame, schema.protocol, _USES_VISIT if constants is None else _HAS_STAGES)
        given = pd.Series(visits + 1, frame.index, name=schema.protocol.time)
        if (is_beyond := visits >= horizon).any():
            remedy = f"It comes after the model's last stage, {horizon}. Leave such rows out."
            refuse(frame[schema.protocol.time], is_beyond, "{} is the time of no stage", remedy)
    values = numbers(given)
    is_known = (values >= 1) & (values <= horizon) & (values % 1 == 0)
    known = "whole numbers from 1" if constants is None else f"1 to {horizon}"
    remedy = f"The model has stages {known}, one for each visit."
    refuse(pd.Series(values, frame.index, name=given.name), ~is_known, "the stage would be {}", remedy)
    stages: Codes = values.astype(np.int64)
    frame = frame.copy(deep=False)
    frame[STAGE] = stages
    if constants is None:
        return frame
    for column, own in zip(schema.columns[:-1], constants[stages - 1].T, strict=False):
        is_constant, is_absent = ~np.isnan(own), column.name not in frame.columns
        if is_constant.all() if is_absent else is_constant.any() and column.fill is None:
            labels = (
                own
                if column.levels is None
                else np.array(column.levels, object)[np.nan_to_num(own).astype(int)]
            )
            cells = pd.Series(np.nan, frame.index) if is_absent else column.cells(pick(frame, column.name))
            frame[column.name] = np.where(cells.isna() & is_constant, labels, cells.astype(object))
    return frame
