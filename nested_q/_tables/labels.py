"""Labels: the values of actions, groups and categories, and their codes."""

from __future__ import annotations

import unicodedata
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_list_like

from .._utils.arrays import Array, Codes
from .._utils.messages import outside
from ..errors import DataError, DataWarning
from .columns import as_flag, complete, listed, plain, refuse
from .frames import aligned
from .spelling import NUMBER, are_padded, as_number, same_number, spellings, twins


def folded(label: Any) -> Any:
    """Text without its letter case and spacing. Fixed-width exports pad with NUL."""
    if not isinstance(label, str):
        return label
    return " ".join(unicodedata.normalize("NFKC", label).casefold().replace("\0", " ").split())


def _meanings(labels: Sequence[Any]) -> list[Any]:
    """What must be equal for two labels to be one. Among flags alone, yes, TRUE and 1 are."""
    flags = [as_flag(label) for label in labels]
    return [folded(label) for label in labels] if None in flags else flags


def sort_key(label: Any) -> tuple[str, Any]:
    if isinstance(label, tuple):
        return ("tuple", tuple(map(sort_key, label)))
    return ("" if isinstance(label, int | float) else type(label).__name__, label)


def identities(column: pd.Series) -> Codes:
    """Codes that depend neither on the order of the rows, nor on whether numbers were read as text."""
    if column.dtype.kind in "iuf":
        return pd.factorize(complete(column), sort=True)[0]
    first_seen, values = pd.factorize(complete(column))
    ids = values.tolist()
    keys: list[Any] = [sort_key(plain(value)) for value in ids]
    if all(isinstance(value, str) for value in ids):
        if len(set(map(folded, ids))) < len(ids):
            alike = Counter(map(folded, ids)).most_common(1)[0][0]
            warnings.warn(
                f"Column {column.name!r} has ids that differ only in case or spaces, such as "
                f"{listed(id for id in ids if folded(id) == alike)}. They count as different.",
                DataWarning,
                stacklevel=outside(),
            )
        if all(value.isdecimal() for value in ids):
            keys = [(int(value), value) for value in ids]
    return np.argsort(sorted(range(len(ids)), key=keys.__getitem__))[first_seen]


def _warn_of_look_alikes(name: Hashable, chosen: Sequence[Any]) -> None:
    spelled = spellings(pd.Series(chosen, dtype=object))
    is_number = spelled.str.fullmatch(NUMBER)
    stems = spelled.where(is_number, spelled.map(folded).astype(str).str.strip(" .,;:!?'\""))
    is_twin = spelled.isin(() if are_padded(spelled) else twins(spelled[is_number]))
    if len(alike := stems.index[stems.duplicated(keep=False) | is_twin]):
        warnings.warn(
            f"Column {name!r} has labels that look alike, and count as different: {listed(alike)}. "
            "If they mean the same, correct them.",
            DataWarning,
            stacklevel=outside(),
        )


def labels(column: pd.Series, most: int, remedy: str) -> tuple[Any, ...]:
    """The distinct values, sorted. Spellings merge into the commonest, except in a pandas Categorical."""
    counts = {plain(label): count for label, count in column.value_counts().items() if count}
    distinct = sorted(counts, key=lambda label: (-counts[label], str(label)))
    by_meaning: dict[Any, list[Any]] = {}
    is_exact = isinstance(column.dtype, pd.CategoricalDtype)
    for label, meaning in zip(distinct, distinct if is_exact else _meanings(distinct), strict=True):
        by_meaning.setdefault(meaning, []).append(label)
    if len(by_meaning) > most:
        raise DataError(
            f"Column {column.name!r} has {len(by_meaning)} distinct values; the limit is {most}. {remedy}"
        )
    for label in distinct:
        if not isinstance(label, str | int | float | pd.Interval):
            refuse(column, column == label, "{} cannot be a label", "Convert the column to text or numbers.")
        if isinstance(label, float) and np.isinf(label):
            refuse(column, column == label, "the value is infinite", "Replace it with a finite label.")
    if merged := [listed(found) for found in by_meaning.values() if len(found) > 1]:
        warnings.warn(
            f"Column {column.name!r} spells a label in several ways, which were merged: {'; '.join(merged)}.",
            DataWarning,
            stacklevel=2,
        )
    chosen = [first for first, *_ in by_meaning.values()]
    if not is_exact:
        _warn_of_look_alikes(column.name, chosen)
    if merged and all(isinstance(meaning, bool) for meaning in by_meaning):
        chosen = list(by_meaning)
    return tuple(sorted(chosen, key=sort_key))


def are_combinations(known: Sequence[Any]) -> bool:
    return len(known) > 0 and isinstance(known[0], tuple)


def is_one_label(given: Any, known: Sequence[Any]) -> bool:
    """A tuple is one label among combinations, and several anywhere else."""
    if isinstance(given, tuple) and are_combinations(known):
        return not any(map(is_list_like, given))
    return not is_list_like(given)


def as_text(label: Any) -> str:
    """As it is typed on the command line."""
    return ",".join(map(str, label)) if isinstance(label, tuple) else str(label)


def find(label: Any, known: Sequence[Any]) -> int | None:
    """The position of the label itself, or else of the only one that means the same."""
    if label in known:
        return known.index(label)
    if are_combinations(known):
        levels = [list(dict.fromkeys(parts)) for parts in zip(*known, strict=True)]
        if not isinstance(label, tuple) or len(label) != len(levels):
            return None
        found = zip(levels, map(find, label, levels), strict=True)
        label = tuple(None if position is None else own[position] for own, position in found)
        return known.index(label) if label in known else None
    *meanings, own = _meanings([*known, label])
    if own in meanings or pd.isna(number := as_number(label)):
        return meanings.index(own) if meanings.count(own) == 1 else None
    # A number may come as text or in single precision, but two texts must agree in their spelling.
    is_text = isinstance(label, str)
    values = [np.nan if is_text and isinstance(other, str) else as_number(other) for other in known]
    matches = np.flatnonzero(same_number(np.array(values, dtype=float), number))
    return int(matches[0]) if len(matches) == 1 else None


def codes(column: pd.Series, known: Sequence[Any]) -> Array:
    """Positions in `known`, with NaN where a value is missing."""
    first_seen, values = pd.factorize(column)
    found = np.array([*(find(plain(value), known) for value in values), None], dtype=float)[first_seen]
    refuse(column, np.isnan(found) & (first_seen >= 0), "{} is unknown", f"Use one of {listed(known)}.")
    return found


def label_array(known: Sequence[Any]) -> NDArray[Any]:
    """An array of labels that keeps each one's type."""
    if are_combinations(known):
        return np.fromiter(known, dtype=object)
    return np.array(known, dtype=None if len({type(label) for label in known}) == 1 else object)


def stacked(tables: Sequence[pd.DataFrame], keys: Iterable[Any], names: list[str]) -> pd.DataFrame:
    """One below the other, each under its label. pandas would spread a tuple over several levels."""
    table = pd.concat(tables, keys=range(len(tables)), names=names)
    index = cast("pd.MultiIndex", table.index)
    levels = [pd.Index(list(keys), tupleize_cols=False), *index.levels[1:]]
    return table.set_axis(pd.MultiIndex(levels, index.codes, names=index.names))


def one_each(given: Any, index: pd.Index, name: Hashable, known: Sequence[Any] = ()) -> pd.Series:
    """One label, or one per row, as a column."""
    if is_one_label(given, known):
        return pd.Series([given] * len(index), index, dtype=object, name=name)
    given = aligned(given, index, str(name))
    if len(given) != len(index):
        raise DataError(
            f"There are {len(index)} states but {len(given)} {name} labels. Give one, or one each."
        )
    rows = given.to_numpy(dtype=object) if isinstance(given, pd.DataFrame) else given
    each = [(tuple(row) if len(row) > 1 else row[0]) if is_list_like(row) else row for row in rows]
    return pd.Series(each, index, dtype=object, name=name)


def position_of(label: Any, known: Iterable[Any], what: str) -> int:
    known = [plain(item) for item in known]
    if not is_one_label(label, known) or (position := find(plain(label), known)) is None:
        raise DataError(f"There is no {what} {label!r}. Use one of {listed(known)}.")
    return position
