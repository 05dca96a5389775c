"""Checks of arguments, for the function classes and every package above them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from sklearn.utils import check_scalar


def require_number(
    name: str,
    value: Any,
    wanted: str,
    low: float,
    high: float = math.inf,
    *,
    closed: str = "both",
    kind: type = Real,
    verb: str = "be",
) -> None:
    """scikit-learn's check, with NaN refused, and always a ValueError that says what is `wanted`."""
    try:
        if math.isnan(check_scalar(value, name, kind, min_val=low, max_val=high, include_boundaries=closed)):
            raise ValueError
    except (TypeError, ValueError):
        raise ValueError(f"{name} must {verb} {wanted}, not {value!r}.") from None


def require_counts(**settings: object) -> None:
    """Refuse any setting that is not a whole number of at least 1."""
    for name, value in settings.items():
        counted = str(value) if isinstance(value, bool) else value  # To Python, True is a whole number.
        require_number(name, counted, "a whole number of at least 1", 1, kind=Integral)


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_share(name: str, value: object) -> None:
    require_number(name, value, "between 0 and 1", 0, 1, closed="neither", verb="lie")


def check_level(level: float) -> None:
    require_number("level", level, "between 0 and 1, such as 0.9", 0, 1, closed="neither", verb="lie")


def check_gamma(gamma: object) -> None:
    require_number("gamma", gamma, "a number from 0 to 1", 0, 1)


def check_draws(draws: object) -> None:
    require_number("draws", draws, "at least 2, and whole: one draw has no spread", 2, kind=Integral)
