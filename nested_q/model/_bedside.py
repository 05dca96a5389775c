"""From a patient's rows so far to the columns that a model has found."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._patients.memory import Memory, forgetting
from .._patients.visits import Visits
from .._tables.columns import listed, numbers, pick
from .._tables.labels import codes, find
from .._tables.protocol import Course
from .._tables.schema import Schema
from .._tables.state import StateColumn
from .._tables.visits import History
from .._utils.arrays import Array, Codes, Flags
from ..errors import DataError, DataWarning
from ..transitions import Transitions
from ..transitions._stages import unstaged


class Past(NamedTuple):
    """What is known of each row of a frame."""

    values: Array
    """(row, found column)"""
    steps: Codes
    """The earlier rows behind those values."""
    patients: Codes
    """−1 where the row is not known to be a patient's present visit, and so stands for a typical one's."""
    covariances: list[Array]
    """For each trait, (row, effect, effect)."""


def _course(frame: pd.DataFrame, schema: Schema) -> tuple[Course, Flags, str]:
    """A patient's past starts anew after a visit that has no row. With those rows, and what they lack."""
    try:
        course, lacks = History(frame, schema.protocol).with_gaps()
    except DataError as error:
        return Course.apart(len(frame)), np.ones(len(frame), bool), str(error).strip()
    stretches = ((course.steps == 0) | lacks[course.order]).cumsum()
    return (
        course._replace(steps=Course.in_order(stretches).steps),
        lacks,
        "Give each patient's rows from the first on.",
    )


def _earlier(frame: pd.DataFrame, name: object, has_next: Flags) -> pd.Series:
    """Blank in a patient's latest row, whose own action and reward are never read."""
    cells = pick(frame, name) if name in frame.columns else pd.Series(np.nan, frame.index, name=name)
    return cells.astype(object).where(has_next)


def _actions(frame: pd.DataFrame, schema: Schema, has_next: Flags) -> Codes:
    first, *others = columns = [_earlier(frame, one.name, has_next) for one in schema.action_columns]
    if others:
        is_known = np.all([one.notna() for one in columns], axis=0)
        first = pd.Series(list(zip(*columns, strict=True)), frame.index, object, "action").where(is_known)
    return np.nan_to_num(codes(first, schema.actions), nan=-1).astype(np.int64)


def read_past(frame: pd.DataFrame, states: Array, groups: Codes, schema: Schema, memory: Memory) -> Past:
    """`states` are the frame's, by `schema`, which has neither the found columns nor the stage."""
    (course, lacks, remedy), protocol = _course(frame, schema), schema.protocol
    (order, steps), has_next = course, np.roll(course.steps, -1) > 0
    frame, states = frame.iloc[order], states[order]
    paid = StateColumn(protocol.reward, missing=protocol.missing_rewards)
    rewards = np.full(len(frame), np.nan)
    if memory.reads_rewards:
        rewards = (
            numbers(paid.cells(_earlier(frame, protocol.reward, has_next).infer_objects()))
            * (-1) ** protocol.minimize
        )
    actions = _actions(frame, schema, has_next & memory.reads_actions)
    following = np.where(has_next[:, None], np.roll(states, -1, axis=0), np.nan)
    visits = Visits(schema.columns, states, following, actions, rewards, groups[order], steps)

    needed = [one.name for one in schema.action_columns] * memory.reads_actions
    needed += [paid.name] * memory.reads_rewards
    is_blank = has_next & ((actions < 0) & memory.reads_actions | np.isnan(rewards) & memory.reads_rewards)
    for rows, text in (
        (lacks, f"rows come without them, and are answered for a typical patient of the group. {remedy}"),
        (is_blank, f"earlier rows have no {listed(needed)}, and count for less. Fill those in."),
    ):
        if rows.any():
            warnings.warn(f"This model recalls earlier visits. {rows.sum():,} {text}", DataWarning, 5)
    patients = np.where(lacks, -1, course.unsorted((steps == 0).cumsum() - 1))
    covariances = [course.unsorted(trait(visits, memory.coding)[0].covariances) for trait in memory.traits]
    return Past(course.unsorted(memory(visits)[0]), course.unsorted(steps), patients, covariances)


def logged_visits(data: Transitions, schema: Schema) -> Visits:
    """In the codes of `schema`, which may be of another table. It has no found columns, and no stage."""
    data = unstaged(forgetting(data))
    own, states, following = data.schema, data.states, data.next_states
    visits = Visits.of(data)._replace(columns=schema.columns)
    if own == schema:
        return visits
    has_next, reached = ~np.isnan(following[:, 0]), np.full((len(data), len(schema.columns)), np.nan)
    reached[has_next] = schema.parse(own.decode(following[has_next], data.index[has_next]))

    def places(labels: tuple[object, ...], known: tuple[object, ...], otherwise: int) -> Codes:
        return np.array([otherwise if (at := find(label, known)) is None else at for label in labels])

    return visits._replace(
        states=schema.parse(own.decode(states, data.index)),
        next_states=reached,
        actions=places(own.actions, schema.actions, -1)[data.actions],
        groups=places(own.groups, schema.groups, len(schema.groups))[data.groups],
    )


def recalling(data: Transitions, schema: Schema, memory: Memory) -> Transitions:
    """Whole episodes, or their first rows, with this memory's columns. `schema` is as for `logged_visits`."""
    if memory.columns[0] in data.schema.columns:
        return data
    return memory.added_to(forgetting(data), logged_visits(data, schema))
