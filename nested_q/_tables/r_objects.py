"""R's data frames. The library parses the file, and a column gets its meaning from its class here.

Converting the whole file would fail on any object that the library does not know, used or not.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .._utils.extras import optional

_SECONDS = {"secs": 1, "mins": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_MARKED_ENCODINGS = {1 << 3: "utf-8", 1 << 2: "cp1252"}
"""By a string's flag. R on Windows marks cp1252 as Latin-1."""
_S4 = 1 << 4


def _pairs(node: Any) -> Iterator[tuple[Any, Any]]:
    """The tags and values of a pairlist."""
    while node is not None and node.info.type.name == "LIST":
        value, following = node.value
        yield (node.tag.referenced_object or node.tag).value, value.referenced_object or value
        node = following


class RObject:
    """A parsed object, with the encoding of the strings that state none."""

    def __init__(self, node: Any, encoding: str) -> None:
        self._node, self._encoding = node, encoding
        self._attributes = {tag.value: value for tag, value in _pairs(node.attributes)}

    @classmethod
    def all_in(cls, path: Path, encoding: str | None) -> dict[str, RObject]:
        """By name. An .rds file holds one object, which has none."""
        rdata = optional("rdata", "formats")
        try:
            with warnings.catch_warnings(action="ignore"):  # Of the ending, which the content makes plain.
                parsed = rdata.parser.parse_file(path)
        except (ValueError, KeyError, NotImplementedError) as error:
            raise ValueError(
                f"it is damaged, or holds an R object that only R can read ({error}). "
                "Save the data frame alone, with saveRDS."
            ) from error
        top = cls(parsed.object, encoding or parsed.extra.encoding or "utf-8")
        named = {top._text(tag): cls(value, top._encoding) for tag, value in _pairs(parsed.object)}
        return named or {path.stem: top}

    def _text(self, char: Any) -> Any:
        marked = (name for flag, name in _MARKED_ENCODINGS.items() if char.info.gp & flag)
        return None if char.value is None else char.value.decode(next(marked, self._encoding))

    def _attribute(self, name: str) -> RObject | None:
        node = self._attributes.get(name.encode())
        return None if node is None else RObject(node, self._encoding)

    def _listed(self, name: str) -> list[Any]:
        return [] if (attribute := self._attribute(name)) is None else attribute._values().tolist()

    def _values(self) -> pd.Series:
        kind, values = self._node.info.type.name, self._node.value
        if kind == "STR":
            return pd.Series(list(map(self._text, values)), dtype=object)
        if kind not in ("LGL", "INT", "REAL") or self._node.info.gp & _S4:
            raise ValueError("it is no plain vector. Convert it in R to numbers, text or dates.")
        if "integer64" in self._listed("class"):
            values = np.ma.masked_equal(values.view(np.int64), np.iinfo(np.int64).min)
        elif kind == "REAL":
            values = np.where(np.isnan(values), np.nan, values)  # Arithmetic on R's NA makes NumPy warn.
        column = pd.Series(np.ma.getdata(values))
        return column.convert_dtypes().mask(values.mask) if np.ma.is_masked(values) else column

    def columns(self) -> list[tuple[str, RObject]] | None:
        """None unless it is a data frame, as tibbles and data.tables are."""
        if self._node.info.type.name != "VEC" or "data.frame" not in self._listed("class"):
            return None
        columns = [RObject(node, self._encoding) for node in self._node.value]
        return list(zip(self._listed("names"), columns, strict=True))

    def value_labels(self) -> dict[Any, str]:
        """As the packages haven and foreign keep them."""
        codes = self._attribute("labels") or self._attribute("value.labels")
        return {} if codes is None else dict(zip(codes._values(), codes._listed("names"), strict=False))

    def column(self, is_time: bool) -> pd.Series:
        """A duration is a number in its own units, as a length of stay is, unless it is the time."""
        values, classes = self._values(), self._listed("class")
        if np.prod(self._listed("dim")[1:]) > 1:
            raise ValueError("it is a matrix. Give each of its columns a name of its own in R.")
        if "factor" in classes:
            levels = pd.Series(self._listed("levels"), dtype=object)
            labels = values.map(levels.set_axis(levels.index + 1))
            return labels.astype(pd.CategoricalDtype(levels.dropna().unique(), "ordered" in classes))
        if "Date" in classes:
            return _durations(values, "days") + np.datetime64(0, "us")
        if "POSIXct" in classes:
            moments, zone = _durations(values, "secs") + np.datetime64(0, "us"), self._listed("tzone")[:1]
            return moments.dt.tz_localize("UTC").dt.tz_convert(zone[0]) if any(zone) else moments
        if is_time and ("difftime" in classes or "ITime" in classes):
            return _durations(values, *self._listed("units") or ["secs"])
        is_missing = values.isin(self._listed("na_values"))
        if bounds := self._listed("na_range"):
            is_missing |= values.between(*bounds).fillna(False)
        return values.mask(is_missing)


def _durations(values: pd.Series, unit: str) -> pd.Series:
    """In microseconds, which reach the year 9999."""
    ticks = values.to_numpy(float, na_value=np.nan) * _SECONDS[unit] * 1e6
    return pd.Series(np.where(np.isfinite(ticks), ticks.round(), np.nan).astype("timedelta64[us]"))
