"""A table of potassium decisions, and the account of how it was made."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..transitions import Transitions

GROUPS = ("non-renal", "renal")


class Flow:
    def __init__(self) -> None:
        self._lines: list[tuple[str, str, int]] = []

    def add(self, item: str, what: str, count: Any) -> None:
        if count:
            self._lines.append((item, what, int(count)))

    def add_kept(self, table: pd.DataFrame) -> None:
        stays = table.drop_duplicates("stay_id")
        self.add("stays", "kept", len(stays))
        self.add("stays", "of them renal", (stays["group"] == GROUPS[1]).sum())
        self.add("steps", "kept", len(table))
        for action, count in table["action"].value_counts().items():
            self.add("steps", f"of them {action}", count)

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self._lines, columns=["item", "what", "count"])

    def __str__(self) -> str:
        return _described(self.frame())


def _described(flow: pd.DataFrame) -> str:
    lines = (
        f"{item}: " + "; ".join(f"{count:,} {what}" for _, what, count in own.itertuples(index=False))
        for item, own in flow.groupby("item", sort=False)
    )
    return "\n".join(textwrap.fill(line, 110, subsequent_indent="    ") for line in lines)


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    table: pd.DataFrame
    """One row for each six hours of a stay. `attrs["roles"]` holds its arguments for `from_frame`."""
    flow: pd.DataFrame
    """What was kept, left out, capped and imputed, as `item`, `what` and `count`."""
    source: str

    def transitions(self, **changes: Any) -> Transitions:
        """Splits keep patients whole. `changes` replace arguments of `from_frame`, such as `state`."""
        return Transitions.from_frame(self.table, **self.table.attrs["roles"] | changes)

    def __repr__(self) -> str:
        patients, state = self.table["subject_id"].nunique(), self.table.attrs["roles"]["state"]
        return f"{self.source}: {patients:,} patients, {len(state)} state columns\n{_described(self.flow)}"


def with_roles(table: pd.DataFrame, state: list[str]) -> pd.DataFrame:
    table.attrs["roles"] = {
        "episode": "stay_id",
        "subject": "subject_id",
        "time": "step",
        "state": state,
        # The reader has already left out or capped what lies beyond each item's range.
        "real": [*state, "reward"],
        "background": next(group for group in GROUPS if (table["group"] == group).any()),
        **{name: name for name in ("action", "reward", "terminal", "group")},
    }
    return table
