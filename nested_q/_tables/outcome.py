"""What a study's outcome is, and how its figures read in its own sign, name and units."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from ..approximators._checks import require_number


@dataclass(frozen=True)
class Survival:
    """A censored time to an event, to give as `reward=`. Its value is the restricted mean up to `until`.

    Args:
        time: The column with the time of the event or of censoring, counted from the first decision. In a
            table of visits it is the same in all of a patient's rows, or is each row's stop time.
        event: The column that flags the event; or a column and its code for it, as in {"status": 2}.
        until: The end of follow-up that counts, in the units of `time`.
        competing: Likewise, an event that rules out the first. Such a patient counts as never having it, so
            the risk is a cumulative incidence. Where both are flagged, `event` came first.
        risk: Take the risk of the event by `until` as the outcome, in place of the restricted mean.
    """

    time: Hashable
    event: Hashable | Mapping[Hashable, Any]
    until: float
    _: KW_ONLY
    competing: Hashable | Mapping[Hashable, Any] | None = None
    risk: bool = False

    def __post_init__(self) -> None:
        require_number("until", self.until, "a positive time", 0, math.inf, closed="neither")
        for given in (self.event, self.competing):
            if isinstance(given, Mapping) and len(given) != 1:
                raise ValueError(f"An event is a column, or one column and its code, not {given!r}.")
        if not isinstance(self.risk, bool | np.bool_):
            raise ValueError(f"risk must be True or False, not {self.risk!r}.")


def event_name(event: Any) -> str:
    return (
        ", ".join(f"{name} = {code}" for name, code in event.items())
        if isinstance(event, Mapping)
        else str(event)
    )


def _decimals(width: float) -> int:
    """Those that give an interval's width two digits."""
    return max(0, 1 - math.floor(math.log10(width)))


class Outcome(NamedTuple):
    """Rewards, Q and gains are higher for the better. This turns them back into what the table holds."""

    name: str
    """Of its mean, as in "risk of death"."""
    sign: int = 1
    is_share: bool = False
    caveat: str = ""

    def own(self, value: Any, *ends: Any) -> tuple[Any, ...]:
        """A value and the ends of any interval, in the outcome's own sign."""
        return tuple(0 + self.sign * one for one in (value, *ends[:: self.sign]))

    def _texts(self, figures: tuple[float, ...], width: float) -> list[str]:
        scale = 100 if self.is_share else 1
        style = f"z,.{_decimals(scale * width)}f" if 0 < width < math.inf else "z.3g"
        return [format(scale * one, style).replace("-", "−") for one in self.own(*figures)]

    def level(self, value: float, width: float) -> str:
        """To the digits that an interval of this width bears."""
        return self._texts((value,), width)[0] + ("%" if self.is_share else "")

    def with_interval(self, value: float, lower: float, upper: float) -> str:
        value_text, low, high = self._texts((value, lower, upper), upper - lower)
        value_text += "%" if self.is_share else ""
        return f"{value_text} ({low} to {high})" if upper > lower else value_text

    def difference(self, value: float, lower: float, upper: float, level: float | None = None) -> str:
        """With a `level`, the interval is named and has no brackets."""
        value_text, low, high = self._texts((value, lower, upper), upper - lower)
        value_text = (
            ("+" if self.sign * value > 0 else "") + value_text + (" points" if self.is_share else "")
        )
        if not upper > lower:
            return value_text
        return (
            f"{value_text} ({low} to {high})"
            if level is None
            else f"{value_text}, {100 * level:g}% interval {low} to {high}"
        )


def of_survival(survival: Survival) -> Outcome:
    event, end, caveat = event_name(survival.event), f"time {survival.until:,g}", ""
    if str(survival.time).lower() in ("hours", "days", "weeks", "months", "years"):
        end = f"{survival.until:,g} {survival.time}"
    if survival.competing is not None:
        caveat = (
            f"A patient whose competing event ({event_name(survival.competing)}) comes first counts as never "
            f"having the event ({event}). So a treatment can look better by causing the competing event."
        )
    if survival.risk:
        return Outcome(
            f"{'cumulative incidence' if caveat else 'risk'} of {event} by {end}", -1, True, caveat
        )
    return Outcome(
        f"restricted mean {f'time without {event}' if caveat else 'survival'} up to {end}", caveat=caveat
    )
