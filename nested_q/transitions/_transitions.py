"""Logged decisions, checked and ready to fit."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from .._tables.columns import as_list, listed, refuse
from .._tables.frames import as_frame
from .._tables.outcome import Survival
from .._tables.schema import Schema
from .._utils.arrays import Array, Codes, Flags
from .._utils.html import captioned
from . import _arrays, _study
from ._roles import Roles
from ._splits import Splitter

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame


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
    visits: Codes
    """Each row's visit in the study's schedule, from 0."""
    imputed: Codes
    """How many values of each row were imputed."""
    index: pd.Index
    """Each row's label in the table that it came from."""
    positions: Codes
    """Each row's position there."""
    weights: Array | None = None
    """Survey times censoring weights, which average 1 in each group. Frequency weights repeat episodes."""
    elapsed: Array | None = None
    """The time until the next decision, in `time_unit`."""
    chances: NDArray[np.void] | None = None
    """The table's columns that could hold propensities, by name, for `behavior=` to name one."""
    times: NDArray[Any] | None = None
    """As the table has them."""
    # The rest are for a `Survival` outcome.
    completions: Array | None = None
    """0 where follow-up is censored before the next decision, and else 1 over the chance that it is not."""
    events: NDArray[np.float32] | None = None
    """(row, cause × time) whether the event came after this decision and by each time of a curve. In the
    last decisions these and the rewards are estimates, which allow for censoring."""
    fates: Codes | None = None
    """How each row's stretch of follow-up ended."""

    @classmethod
    def from_frame(
        cls,
        frame: IntoFrame,
        *,
        episode: Hashable | Sequence[Hashable] | None = None,
        time: Hashable | None = None,
        state: Sequence[Hashable] | str,
        action: Hashable | Sequence[Hashable],
        reward: Hashable | Survival,
        group: Hashable | Sequence[Hashable] | None = None,
        background: Any = None,
        terminal: Hashable | None = None,
        next_state: Sequence[Hashable] | str | None = None,
        subject: Hashable | None = None,
        categorical: Sequence[Hashable] | str = (),
        impute: str | None = None,
        missing: Sequence[Any] | Mapping[Hashable, Any] = (),
        real: Sequence[Hashable] | str = (),
        scale_within_groups: Sequence[Hashable] | str = (),
        date_format: str | None = None,
        # The study's design, which docs/data.md describes.
        last_rows: str | None = None,
        lags: int | Mapping[Hashable, int | str | Sequence[int | str]] | None = None,
        time_unit: float | str | timedelta | None = None,
        weight: Hashable | Mapping[str, Hashable] | None = None,
        minimize: bool = False,
        actions: Sequence[Any] | None = None,
        available: Hashable | Mapping[Any, Hashable] | None = None,
    ) -> Transitions:
        """Read a long table, of pandas, polars or Arrow, with one row per decision, in any order.

        The arguments name the columns (`episode` to `subject`), say how to read their cells (`categorical` to
        `date_format`), and describe the study's design (from `last_rows` on).

        Args:
            episode, time: Together they identify a row; time orders an episode, whose key may be a list.
                A table with one row for each patient needs neither.
            state: What was known before the action. Words and booleans are categories.
            action: The decision. With several columns it is their combination, labelled by a tuple.
            reward: What followed it. A dropout's last row may go without; so may all rows but the last.
                Or a `Survival`, for a censored time to an event.
            group: The group column. With several, each level of each has a term of its own, and a group
                is their combination, labelled by a tuple.
            background: The level that the others borrow from. Without one, the levels are exchangeable.
                For several columns: a mapping by column, a list, or a level of the first that has it.
            terminal: True where no value follows. Other last rows are read by `last_rows`.
            next_state: One column per state column. By default, the episode's next row.
            subject: The person behind several episodes, who is then kept whole in splits.
            categorical: State columns to treat as categories whatever they hold.
            impute: "median" fills a missing state with its group's median or commonest category. "carry"
                first takes the episode's last value, and adds an indicator of what was missing.
            missing: Values that mean missing in the state and the reward, such as [-999], or those of
                each column, such as {"k": [-999, "hemolysed"]}. The model remembers them.
            real: State, action or reward columns whose values are all meant, even those that look like codes
                for missing, which are otherwise refused.
            scale_within_groups: State columns whose scale differs by group, as two drugs' doses do. Groups
                then borrow from each other at equal z-scores. All that you give and see stays in your units.
            date_format: Of `time`, such as "%d/%m/%y", where it is in doubt.
            last_rows: What the last rows are that `terminal` does not mark: "terminal" or "truncated". By
                default they are terminal if they hold an outcome, or if each episode is a single decision.
            lags: Add history to the state: this many earlier states and actions; or, by column, a number of
                earlier values and their "mean", "sum", "min" or "max", as in {"dose": 2, "clean": "mean"}.
            time_unit: Discount by gamma for each such stretch of `time`, such as 7 or "7 days", and not for
                each row. "step" accepts uneven gaps as they are.
            weight: Columns by their kind, "survey", "frequency" or "censoring", as in {"frequency": "n"}.
                A column alone holds survey weights, and is refused if they could be counts.
            minimize: The outcome is a harm. The reward is then its negative, as are Q and all values.
            actions: All the labels that there are. Any other is refused.
            available: The column that lists the actions which each row could take, as in "wait|treat"; or, by
                action, a column of flags.
        """
        roles = Roles(
            episode=episode,
            time=time,
            state=as_list(state),
            action=action,
            reward=reward,
            group=group,
            background=background,
            terminal=terminal,
            last_rows=last_rows,
            next_state=None if next_state is None else as_list(next_state),
            subject=subject,
            categorical=as_list(categorical),
            impute=impute,
            missing=() if missing is None else missing,
            real=as_list(real),
            scale_within_groups=as_list(scale_within_groups),
            date_format=date_format,
            lags=lags,
            time_unit=time_unit,
            weight=weight,
            minimize=minimize,
            actions=actions,
            available=available,
        )
        arrays = _study.arrays(table := as_frame(frame), roles)
        return cls(**arrays, chances=_chances(table, arrays["positions"]))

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
        missing: Sequence[Any] | Mapping[Hashable, Any] = (),
        real: Sequence[Hashable] | str = (),
        scale_within_groups: Sequence[Hashable] | str = (),
        last_rows: str | None = None,
    ) -> Transitions:
        """Take one transition per row; a row need not start where the one before it ended.

        State columns are named x0, x1, ... unless `states` is a frame. Without `episodes`, every
        row is its own episode. `actions` and `groups` may have several columns, as an array or a frame.
        pandas objects are matched by their index. The other arguments are those of `from_frame`.
        """
        frame, roles = _arrays.table(
            {
                "states": states,
                "next_states": next_states,
                "actions": actions,
                "rewards": rewards,
                "terminals": terminals,
                "groups": groups,
                "episodes": episodes,
                "subjects": subjects,
            }
        )
        data = cls.from_frame(
            frame,
            **roles,
            background=background,
            categorical=categorical,
            impute=impute,
            missing=missing,
            real=real,
            scale_within_groups=scale_within_groups,
            last_rows=last_rows,
        )
        if episodes is None:
            remedy = "Fill it in, mark the row as terminal, or give episodes if it is a truncated last row."
            refuse(frame[roles["next_state"][0]], ~data.usable, "the next state is missing", remedy)
        return data

    @classmethod
    def from_minari(cls, datasets: Any, *, background: Any = None) -> Transitions:
        """Take a Minari dataset or the id of a local one, or a mapping from group labels to those."""
        from ._minari import arrays

        return cls.from_arrays(**arrays(datasets), background=background)

    def __len__(self) -> int:
        return len(self.rewards)

    def _caption(self) -> str:
        notes = (f"{name}: {text}" for name, text in self.schema.protocol.describe().items())
        return "; ".join([f"Transitions of {listed(self.schema.names)}", *notes])

    def __repr__(self) -> str:
        return f"{self._caption()}\n{self.summary().to_string()}"

    def _repr_html_(self) -> str:
        return captioned(self._caption(), self.summary())

    @property
    def action_labels(self) -> tuple[Any, ...]:
        return self.schema.actions

    @property
    def group_labels(self) -> tuple[Any, ...]:
        """Any background first, then the others in sorted order; tuples if there are several columns."""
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
        groups = self.schema.grouping.index()
        groups = groups.set_names([None] * groups.nlevels)
        return pd.DataFrame(counts, index=groups, columns=list(self.action_labels))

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
        return pd.DataFrame(totals, index=self.schema.grouping.index()).astype(int)

    def split(self, test_size: float = 0.25, *, seed: int = 0) -> tuple[Transitions, Transitions]:
        """A training and a test part. Subjects stay whole, and each part has some of every group.

        Among exchangeable levels or combinations, a group with one subject is all in the training part.
        """
        held = splitter(self).held_out(test_size, seed)
        return take(self, ~held), take(self, held)

    def folds(self, n_folds: int = 5, *, seed: int = 0) -> Iterator[tuple[Transitions, Transitions]]:
        """Training and test parts for cross-validation, split as in `split`."""
        return ((take(self, ~held), take(self, held)) for held in splitter(self).folds(n_folds, seed))


def _chances(table: pd.DataFrame, positions: Codes) -> NDArray[np.void] | None:
    numeric = table.select_dtypes("number", exclude=["timedelta", "complex"]).items()
    columns = {
        name: column.to_numpy(float, na_value=np.nan)[positions]
        for name, column in numeric
        if name and isinstance(name, str) and column.count() and column.min() > 0 and column.max() <= 1 + 1e-9
    }
    return np.rec.fromarrays(list(columns.values()), [(name, float) for name in columns]) if columns else None


def take(data: Transitions, rows: NDArray[Any] | slice) -> Transitions:
    by_row = {f.name: getattr(data, f.name) for f in fields(data) if f.name != "schema"}
    return replace(data, **{name: values[rows] for name, values in by_row.items() if values is not None})


def splitter(data: Transitions) -> Splitter:
    """Exchangeable levels and combinations are often small, and are not asked to fill every part."""
    first, *others = data.schema.grouping.columns
    return Splitter(data.groups, data.subjects, data.group_labels, bool(others) or not first.has_background)
