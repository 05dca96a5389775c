"""Logged decisions, checked and ready to fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from .._tables.actions import ActionColumn, learn_actions
from .._tables.columns import complete, flags, listed, numbers, pick, pick_each, plain, refuse
from .._tables.labels import find, identities, labels
from .._tables.schema import Schema, StateColumn
from .._tables.times import check_steps, times
from .._utils.arrays import Array, Codes, Flags
from .._utils.html import captioned
from ..errors import DataError
from ._splits import Splitter

MAX_GROUPS = 200


@dataclass(frozen=True, eq=False, repr=False)
class Transitions:
    """Rows of (state, action, reward, next state), in episode and time order.

    Build it with `from_frame` or `from_arrays`. Actions, groups, episodes, subjects and
    categorical states are held as codes; `action_labels` and `group_labels` give their meaning.
    """

    schema: Schema
    states: Array
    actions: Codes
    rewards: Array
    next_states: Array
    """NaN in rows that are terminal or have no next state."""
    terminals: Flags
    groups: Codes
    episodes: Codes
    subjects: Codes
    imputed: Codes
    """How many values of each row were imputed."""
    index: pd.Index
    """Each row's label in the table that it came from."""
    positions: Codes
    """Each row's position there."""

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        episode: Hashable,
        time: Hashable,
        state: Sequence[Hashable] | str,
        action: Hashable | Sequence[Hashable],
        reward: Hashable,
        group: Hashable | None = None,
        background: Any = None,
        terminal: Hashable | None = None,
        next_state: Sequence[Hashable] | str | None = None,
        subject: Hashable | None = None,
        categorical: Sequence[Hashable] | str = (),
        impute: str | None = None,
    ) -> Transitions:
        """Read a long table with one row per decision, in any order.

        Args:
            episode, time: Together they identify a row; time orders an episode.
            state: What was known before the action. Text and boolean columns are categories.
            action: The decision. With several columns it is their combination, labelled by a tuple.
            reward: What followed it.
            group, background: The group column, and the label of the group that the others borrow from.
            terminal: True where no value follows. An episode that ends otherwise is truncated.
            next_state: One column per state column. By default, the episode's next row.
            subject: The person behind several episodes, who is then kept whole in splits.
            categorical: State columns to treat as categories whatever they hold.
            impute: "median" fills a missing state with its column's median or commonest category.
        """
        if not isinstance(frame, pd.DataFrame):
            raise DataError(f"Expected a pandas DataFrame, not {type(frame).__name__}.")
        if not len(frame):
            raise DataError("The table has no rows.")
        names, following = _as_list(state), None if next_state is None else _as_list(next_state)
        categorical = _as_list(categorical)
        outcomes = {column.name: "action" for column in pick_each(frame, action, "action")}
        _check_options(names, following, categorical, impute, outcomes | {reward: "reward"})

        episodes, when = identities(pick(frame, episode)), times(pick(frame, time))
        order = np.lexsort((when, episodes))
        frame, episodes, when = frame.iloc[order], episodes[order], when[order]
        continues = np.r_[episodes[1:] == episodes[:-1], False]
        check_steps(frame[time], when, continues, episode, links_rows=following is None)
        group_labels = _group_labels(frame, group, background)
        groups = Schema((), (), group_labels, group).group_codes(None, frame)
        subjects = episodes if subject is None else identities(pick(frame, subject))
        for name, ids in ((group, groups), (subject, subjects)):
            if name is not None:
                changes = np.r_[False, continues[:-1] & (np.diff(ids) != 0)]
                remedy = f"Correct it, or give each stretch its own id in {episode!r}."
                refuse(frame[name], changes, "the value changes to {} within an episode", remedy)
        terminals = np.zeros(len(frame), bool) if terminal is None else flags(pick(frame, terminal))
        if terminal is not None:
            remedy = f"Mark only the last row, or give later rows a new id in {episode!r}."
            refuse(
                frame[terminal], terminals & continues, "the row is terminal but its episode goes on", remedy
            )

        explicit = (
            [None] * len(names)
            if following is None
            else [pick(frame, name)[~terminals] for name in following]
        )
        decisions = pick_each(frame, action, "action")
        action_labels, actions = learn_actions(decisions)
        schema = Schema(
            columns=tuple(
                StateColumn.learn(pick(frame, name), also, name in categorical, impute is not None)
                for name, also in zip(names, explicit, strict=True)
            ),
            actions=action_labels,
            groups=group_labels,
            group_column=group,
            action_columns=tuple(map(ActionColumn.learn, decisions)),
        )
        states = schema.parse(frame)
        imputed = frame[names].isna().to_numpy().sum(1)
        next_states = np.full_like(states, np.nan)
        if following is None:
            next_states[continues] = states[1:][continues[:-1]]
        else:
            missing = frame[following].isna().to_numpy()
            known = ~terminals & (continues | ~missing.all(1))
            for position, (column, name) in enumerate(zip(schema.columns, following, strict=True)):
                next_states[known, position] = column.parse(frame[name][known])
            imputed = imputed + missing.sum(1) * known
        return cls(
            schema=schema,
            states=states,
            actions=actions,
            rewards=numbers(complete(pick(frame, reward))),
            next_states=next_states,
            terminals=terminals,
            groups=groups,
            episodes=episodes,
            subjects=subjects,
            imputed=imputed,
            index=frame.index,
            positions=order,
        )

    @classmethod
    def from_arrays(
        cls,
        *,
        states: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_states: ArrayLike,
        terminals: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        episodes: ArrayLike | None = None,
        background: Any = None,
        subjects: ArrayLike | None = None,
        categorical: Sequence[Hashable] | str = (),
        impute: str | None = None,
    ) -> Transitions:
        """Take one transition per row; a row need not start where the one before it ended.

        State columns are named x0, x1, ... unless `states` is a frame. Without `episodes`, every
        row is its own episode. `actions` may have several columns, as an array or a frame. The other
        arguments are those of `from_frame`.
        """
        now, later = _state_frame(states, "states"), _state_frame(next_states, "next_states")
        if later.shape != now.shape:
            raise DataError(
                f"states has shape {now.shape} but next_states has {later.shape}. They must match."
            )
        if isinstance(states, pd.DataFrame) and set(later.columns) == set(now.columns):
            later = later[now.columns]
        later.columns = [f"next_states[{name}]" for name in now.columns]
        position = np.arange(len(now))
        vectors = {
            "rewards": rewards,
            "terminals": terminals,
            "groups": groups,
            "episodes": position if episodes is None else episodes,
            "subjects": subjects,
            "(position)": position,
        }
        given = [_vector(values, name, len(now)) for name, values in vectors.items() if values is not None]
        decisions = _action_frame(actions, len(now))
        data = cls.from_frame(
            pd.concat([now, later, decisions, *given], axis=1),
            episode="episodes",
            time="(position)",
            state=list(now.columns),
            next_state=list(later.columns),
            action=list(decisions.columns),
            reward="rewards",
            terminal=None if terminals is None else "terminals",
            group=None if groups is None else "groups",
            subject=None if subjects is None else "subjects",
            background=background,
            categorical=categorical,
            impute=impute,
        )
        if episodes is None:
            remedy = "Fill it in, mark the row as terminal, or give episodes if it is a truncated last row."
            refuse(later.iloc[:, 0], ~data.usable, "the next state is missing", remedy)
        return data

    @classmethod
    def from_minari(cls, datasets: Any, *, background: Any = None) -> Transitions:
        """Take a Minari dataset or the id of a local one, or a mapping from group labels to those."""
        from ._minari import arrays

        return cls.from_arrays(**arrays(datasets), background=background)

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Transitions of {listed(self.schema.names)}\n{self.summary().to_string()}"

    def _repr_html_(self) -> str:
        return captioned(f"Transitions of {listed(self.schema.names)}", self.summary())

    @property
    def action_labels(self) -> tuple[Any, ...]:
        return self.schema.actions

    @property
    def group_labels(self) -> tuple[Any, ...]:
        """The background first, then the others in sorted order."""
        return self.schema.groups

    @property
    def usable(self) -> Flags:
        """Rows with a Bellman target: all but the last rows of truncated episodes with no next state."""
        return self.terminals | ~np.isnan(self.next_states[:, 0])

    @property
    def starts(self) -> Flags:
        """The first row of each episode."""
        return np.r_[True, self.episodes[1:] != self.episodes[:-1]]

    def action_counts(self) -> pd.DataFrame:
        """Usable rows by group and action."""
        counts = np.zeros((len(self.group_labels), len(self.action_labels)), dtype=np.int64)
        np.add.at(counts, (self.groups, self.actions), self.usable)
        return pd.DataFrame(counts, index=list(self.group_labels), columns=list(self.action_labels))

    def summary(self) -> pd.DataFrame:
        """Per group: episodes, how they ended, rows used and left out, and values imputed."""
        ends = np.roll(self.starts, -1)
        counted = {
            "episodes": ends,
            "terminal": self.terminals,
            "truncated": ends & ~self.terminals,
            "rows_used": self.usable,
            "rows_left_out": ~self.usable,
            "imputed": self.imputed,
        }
        totals = {
            name: np.bincount(self.groups, rows, len(self.group_labels)) for name, rows in counted.items()
        }
        return pd.DataFrame(totals, index=pd.Index(self.group_labels, name="group")).astype(int)

    def split(self, test_size: float = 0.25, *, seed: int = 0) -> tuple[Transitions, Transitions]:
        """A training and a test part. Subjects stay whole, and each part has some of every group."""
        held = splitter(self).held_out(test_size, seed)
        return take(self, ~held), take(self, held)

    def folds(self, n_folds: int = 5, *, seed: int = 0) -> Iterator[tuple[Transitions, Transitions]]:
        """Training and test parts for cross-validation, split as in `split`."""
        return ((take(self, ~held), take(self, held)) for held in splitter(self).folds(n_folds, seed))


def take(data: Transitions, rows: NDArray[Any] | slice) -> Transitions:
    return replace(data, **{f.name: getattr(data, f.name)[rows] for f in fields(data) if f.name != "schema"})


def splitter(data: Transitions) -> Splitter:
    return Splitter(data.groups, data.subjects, data.group_labels)


def _as_list(names: Sequence[Hashable] | str) -> list[Hashable]:
    return [names] if isinstance(names, str) else list(names)


def _check_options(
    state: list[Hashable],
    next_state: list[Hashable] | None,
    categorical: Sequence[Hashable],
    impute: str | None,
    outcomes: dict[Hashable, str],
) -> None:
    if not state:
        raise DataError("The state has no columns. Name at least one.")
    if repeated := [name for name, count in Counter(state).items() if count > 1]:
        raise DataError(f"Column {repeated[0]!r} is in the state twice. Name it once.")
    for name, role in outcomes.items():
        if name in state:
            raise DataError(
                f"Column {name!r} is both the {role} and a state. A state is known before the action."
            )
    if next_state is not None and len(next_state) != len(state):
        raise DataError(
            f"The state has {len(state)} columns but the next state {len(next_state)}. Name one for each."
        )
    if strangers := [name for name in categorical if name not in state]:
        raise DataError(f"Column {strangers[0]!r} is listed as categorical but is not in the state.")
    if impute not in (None, "median"):
        raise ValueError(f"impute must be None or 'median', not {impute!r}.")


def _group_labels(frame: pd.DataFrame, group: Hashable | None, background: Any) -> tuple[Any, ...]:
    if group is None and background is None:
        return ("all",)
    if group is None:
        raise DataError(f"The background is {background!r}, but no groups are given. Name the group column.")
    found = labels(complete(pick(frame, group)), MAX_GROUPS, "Merge the small groups.")
    if background is None and len(found) == 1:
        return found
    if (first := find(plain(background), found)) is None:
        raise DataError(
            f"No row of column {group!r} has the background label {background!r}. "
            f"Set background to one of {listed(found)}."
        )
    return tuple(sorted(found, key=lambda label: label != found[first]))


def _state_frame(states: Any, name: str) -> pd.DataFrame:
    if isinstance(states, pd.DataFrame):
        return states.reset_index(drop=True)
    array = np.array(states, dtype=object) if isinstance(states, list | tuple) else np.asarray(states)
    if array.ndim not in (1, 2):
        raise DataError(f"{name} must have shape (rows, columns), not {array.shape}.")
    return pd.DataFrame(array).infer_objects().add_prefix("x")


def _action_frame(actions: Any, length: int) -> pd.DataFrame:
    if isinstance(actions, pd.DataFrame):
        columns = dict(actions.items())
    else:
        array = np.array(actions, dtype=object) if isinstance(actions, list | tuple) else np.asarray(actions)
        if array.ndim == 1 and len(array) and isinstance(array[0], tuple):
            array = np.array(array.tolist(), dtype=object)
        columns = dict(enumerate(array.T)) if array.ndim == 2 else {0: actions}
    names = ["actions"] if len(columns) == 1 else [f"actions[{name}]" for name in columns]
    return pd.concat(map(_vector, columns.values(), names, [length] * len(names)), axis=1)


def _vector(values: Any, name: str, length: int) -> pd.Series:
    if np.shape(values) not in ((length,), (length, 1)):
        raise DataError(
            f"{name} has shape {np.shape(values)}, but there are {length} states. Give one value each."
        )
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        return pd.Series(pd.Categorical(values), name=name)
    array = np.array(values, dtype=object) if isinstance(values, list | tuple) else np.asarray(values)
    return pd.Series(array.ravel(), name=name).infer_objects()
