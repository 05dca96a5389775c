"""A column of the state: whether it holds numbers or categories, and what stands in for a missing value."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from .._utils.arrays import Array, Codes
from .._utils.messages import outside
from ..approximators._sharing import FEWEST_SUBJECTS
from ..errors import DataError, DataWarning
from .columns import are_flags, complete, listed, numbers, refuse
from .labels import codes, labels
from .spelling import NUMBER, WHOLE, are_padded, blanked, holds_text, spellings, twins, without_markers

MAX_LEVELS = 500
_FEW = 8
"""So few values, such as '10 mg', make fine categories; more of them are a measurement. Set by hand."""
_MANY = 50
"""More categories than this are rarely meant. Set by hand."""
_NUMBER_WITH_UNIT = r"^[<>≤≥=~ ]*[$€£]?[-+−]?\d[\d.,]*\s*(\D*)$"
_MISSING_STATE = "Fill it in, or build the transitions with impute='median' or 'carry' (--impute)."
_IF_CODES = "If they are codes, list the column under `categorical`."


def holds_categories(column: pd.Series, missing: Sequence[Any] = ()) -> bool:
    """The one rule for a state's type. Text that is partly a measurement is refused.

    Words, booleans and pandas categoricals are categories. Numbers held as text are numbers, unless their
    spelling marks them as codes, or they are a few whole numbers with no other reason to be text.
    """
    if not holds_text(column):
        return types.infer_dtype(column) in ("categorical", "boolean", "interval")
    cells = without_markers(blanked(column, missing))
    spelled = spellings(cells)
    is_number = spelled.str.fullmatch(NUMBER)
    if not is_number.all():
        if not are_flags(cells):
            _refuse_measurements(cells, spelled, is_number)
        return True
    if len(spelled) > _FEW:
        return are_padded(spelled)
    is_text_on_purpose = cells.count() == column.count() and spelled.str.fullmatch(WHOLE).all()
    return bool(are_padded(spelled) or twins(spelled) or is_text_on_purpose)


def _refuse_measurements(column: pd.Series, spelled: pd.Series, is_number: pd.Series) -> None:
    is_word = column.isin(spelled.index[~is_number])
    units = spelled.str.extract(_NUMBER_WITH_UNIT, expand=False)
    is_measured = units.notna().mean() > 0.5 and units.value_counts().max() > _FEW
    if is_word.sum() < column.count() / 2 or (is_measured and is_number.sum() > _FEW):
        remedy = "Correct it, declare it under `missing`, or list the column under `categorical`."
        refuse(column, is_word, "{} is not a number, though other values of the column are", remedy)
    if is_measured:
        remedy = "Write plain numbers with decimal points, or list the column under `categorical`."
        is_text = column.isin(spelled.index[~is_number & units.notna()])
        refuse(column, is_text, "{} is a number written as text", remedy)


def _order(column: pd.Series, levels: Sequence[Any]) -> tuple[int, ...]:
    """Empty unless the column's type puts all the levels in an order."""
    if not isinstance(column.dtype, pd.CategoricalDtype) or not column.dtype.ordered:
        return ()
    code_of = {level: code for code, level in enumerate(levels)}
    order = tuple(code_of[label] for label in column.dtype.categories.tolist() if label in code_of)
    return order if len(order) == len(levels) else ()


def _check_doubtful_type(column: pd.Series, learned: StateColumn) -> None:
    if learned.levels is not None:
        spelled = spellings(pd.Series(learned.levels, dtype=object))
        numeric = spelled[spelled.str.fullmatch(NUMBER)]
        doubt = (
            f"counts as {len(spelled)} categories, such as {listed(learned.levels[:3])}. "
            f"If they are measurements, convert them to plain numbers. {_IF_CODES}"
        )
        is_padded = are_padded(numeric)
        if len(numeric) > _FEW and not is_padded and not numeric.str.fullmatch(WHOLE).all():
            raise DataError(f"Column {column.name!r} {doubt}")
        if len(spelled) <= _MANY and not (is_padded and len(numeric) > _FEW):
            return
    elif not holds_text(column):
        return
    elif alike := twins(spellings(cells := learned.cells(column))):
        doubt = f"is read as numbers, which makes {listed(alike[:2])} the same. {_IF_CODES}"
    elif cells.count() == column.count():
        doubt = f"holds numbers as text, which are read as numbers. {_IF_CODES} If not, convert it."
    else:
        return
    warnings.warn(f"Column {column.name!r} {doubt}", DataWarning, stacklevel=outside())


@dataclass(frozen=True)
class StateColumn:
    name: Hashable
    levels: tuple[Any, ...] | None = None
    """The categories, or None for a number."""
    fill: float | None = None
    """What stands in for a missing value (a category's code), or None to refuse it."""
    group_fills: tuple[float, ...] = ()
    """Each group's own, which goes before `fill`."""
    missing: tuple[Any, ...] = ()
    """Values that mean missing."""
    scaled_within_groups: bool = False
    derivation: tuple[str, Hashable, Any] | None = None
    """Where it is made from the table's own columns: how, from which, and with what argument."""
    order: tuple[int, ...] = field(default=(), compare=False)
    """Of ordered categories, their codes from the lowest to the highest."""

    def typed(self, column: pd.Series, also: pd.Series | None, categorical: bool) -> StateColumn:
        """With its levels. `also` is the explicit next state, which may hold some that no state does."""
        learned = self
        if categorical or holds_categories(column, self.missing):
            both = column if also is None else pd.concat([column.astype(object), also.astype(object)])
            both = blanked(both, self.missing).rename(self.name)
            remedy = "If it holds numbers, convert it; otherwise merge rare categories."
            learned = replace(self, levels=labels(both, MAX_LEVELS, remedy))
            learned = replace(learned, order=_order(column, learned.levels or ()))
        if learned.levels is not None and self.scaled_within_groups:
            raise DataError(f"Column {self.name!r} holds categories, which cannot be scaled within groups.")
        if not categorical:
            _check_doubtful_type(column, learned)
        return learned

    def imputing(
        self, column: pd.Series, groups: Codes, subjects: Codes, group_labels: Sequence[Any]
    ) -> StateColumn:
        """With each group's median, or its commonest category."""
        cells = self.cells(column)
        is_seen = cells.notna().to_numpy()
        if not is_seen.any():
            raise DataError(f"Column {self.name!r} is empty in every row. Leave it out of the state.")

        def typical(values: Array) -> float:
            return float(
                np.median(values) if self.levels is None else np.bincount(values.astype(int)).argmax()
            )

        seen = self.parse(cells[is_seen])
        pooled = typical(seen)
        own = pd.Series(seen).groupby(groups[is_seen]).agg(lambda v: typical(v.to_numpy()))
        if empty := [label for group, label in enumerate(group_labels) if group not in own.index]:
            warnings.warn(
                f"Column {self.name!r} is empty in every row of group {listed(empty)}, and is filled there "
                "from the other groups. If it does not apply there, fill it yourself or leave it out.",
                DataWarning,
                stacklevel=outside(),
            )
        sizes = pd.Series(subjects[is_seen]).groupby(groups[is_seen]).nunique()
        # A model file keeps these values. A tiny table has no larger group to borrow from.
        if sizes.max() >= FEWEST_SUBJECTS and len(few := sizes.index[sizes < FEWEST_SUBJECTS]):
            own = own.drop(few)
            if len(filled := few.intersection(pd.Index(groups[~is_seen]).unique())):
                warnings.warn(
                    f"Column {self.name!r} is known for under {FEWEST_SUBJECTS} subjects of group "
                    f"{listed(group_labels[group] for group in filled)}, and is filled there from all "
                    "groups. If it differs there, fill it yourself.",
                    DataWarning,
                    stacklevel=outside(),
                )
        fills = own.reindex(range(len(group_labels)), fill_value=pooled)
        return replace(self, fill=pooled, group_fills=tuple(fills.tolist()))

    def cells(self, column: pd.Series) -> pd.Series:
        """With NaN for all that means missing."""
        cells = blanked(column, self.missing)
        return without_markers(cells) if self.levels is None else cells

    def parse(self, column: pd.Series, groups: Codes | None = None) -> Array:
        cells = self.cells(column)
        if self.levels is None and cells.dtype == np.float16:
            cells = cells.astype(str).astype(float)  # As it prints: 5.1 is held as 5.1016.
        values = numbers(cells) if self.levels is None else codes(cells, self.levels)
        if self.fill is None:
            complete(cells, _MISSING_STATE)
            return values
        # A group that was never logged has none of its own.
        fills = np.array([*self.group_fills, self.fill])
        fill = self.fill if groups is None else fills.take(groups, mode="clip")
        return np.where(np.isnan(values), fill, values)

    @property
    def indicated(self) -> range:
        """The levels that get an indicator; one is enough for two levels."""
        return range(len(self.levels) == 2, len(self.levels)) if self.levels else range(0)
