"""The file of item ids and codes. items.toml explains its fields."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..errors import DataError

DEFAULT = Path(__file__).with_name("items.toml")
Positive = Annotated[float, Meta(gt=0)]
Prefix = Annotated[str, Meta(pattern="^[0-9A-Z]+$")]


class _Entry(Struct, forbid_unknown_fields=True, frozen=True):
    def __post_init__(self) -> None:
        for name in ("unless_comment", "medication", "orders", "oral_route", "oral_product", "not_given"):
            try:
                re.compile(getattr(self, name, None) or "")
            except re.error as error:
                raise ValueError(f"{name} is not a regular expression: {error}") from error


class Converted(_Entry, frozen=True):
    item: int
    scale: float = 1.0
    offset: float = 0.0


class Measurement(_Entry, frozen=True):
    range: tuple[float, float]
    default: float
    labs: frozenset[int] = frozenset()
    chart: frozenset[int] = frozenset()
    converted: tuple[Converted, ...] = ()
    from_inputs: bool = False
    """The patient's weight, as the stay's first input records it."""
    unless_comment: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.range[0] <= self.default <= self.range[1]:
            raise ValueError("The default must lie within the range")


class Dose(_Entry, frozen=True):
    unit: str
    units: dict[str, Positive]
    most: Positive
    inputs: frozenset[int] = frozenset()
    medication: str | None = None


class Treatment(_Entry, frozen=True):
    inputs: frozenset[int] = frozenset()
    procedures: frozenset[int] = frozenset()
    orders: str | None = None
    unless_diluent: bool = False


class Diagnosis(_Entry, frozen=True):
    icd9: tuple[Prefix, ...] = ()
    icd10: tuple[Prefix, ...] = ()
    arises_in_hospital: bool = False


class Items(_Entry, frozen=True):
    renal: str
    lookback_hours: Annotated[float, Meta(ge=0)]
    oral_route: str
    oral_product: str
    not_given: str
    measurements: dict[str, Measurement]
    doses: dict[str, Dose]
    diagnoses: dict[str, Diagnosis]
    treatments: dict[str, Treatment] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for section, name in (
            ("measurements", "potassium"),
            ("doses", "potassium_iv"),
            ("doses", "potassium_oral"),
            ("diagnoses", self.renal),
        ):
            if name not in getattr(self, section):
                raise ValueError(f"[{section}] needs an entry {name!r}")
        if shared := self.doses.keys() & self.treatments.keys():
            raise ValueError(f"{min(shared)!r} is both a dose and a treatment")


def read_items(path: str | os.PathLike[str] | None) -> Items:
    try:
        return msgspec.toml.decode(Path(path or DEFAULT).read_text(encoding="utf-8-sig"), type=Items)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot use the items in {path}: {error}") from error
