"""Tables that say less than a long log does: one row a patient, or a time to an event as the outcome."""

from __future__ import annotations

from dataclasses import astuple, replace
from typing import Any

import numpy as np
import pandas as pd

from .._tables.columns import pick_each, plain, refuse
from .._tables.outcome import Survival
from .._tables.protocol import episode_codes
from ..errors import DataError
from . import _follow_up, _long
from ._censoring import adjusted
from ._roles import Roles

_ROW, _TIME = "(row)", "(time)"


def _with_keys(frame: pd.DataFrame, roles: Roles) -> tuple[pd.DataFrame, Roles]:
    """Without an episode each row is a patient, and without a time each patient has one row."""
    if roles.episode is None:
        if roles.time is not None:
            raise DataError(
                f"Name the episode whose rows {roles.time!r} orders. For single decisions, give neither."
            )
        frame, roles = frame.assign(**{_ROW: np.arange(len(frame))}), replace(roles, episode=_ROW)
    if roles.time is None:
        keys = pick_each(frame, roles.episode, "episode")
        remedy = "Name the time column that orders an episode's rows."
        refuse(keys[0], pd.Series(episode_codes(keys)).duplicated(), "{} has several rows", remedy)
        if roles.lags or roles.impute == "carry" or roles.time_unit is not None:
            raise DataError("lags, time_unit and impute='carry' need visits. Name the episode and the time.")
        frame, roles = frame.assign(**{_TIME: 0}), replace(roles, time=_TIME)
    return frame, roles


def _of_survival(frame: pd.DataFrame, roles: Roles) -> dict[str, Any]:
    survival = roles.reward
    found = _follow_up.stretches(frame, roles, survival)
    kept = np.flatnonzero(found.start < survival.until)
    fields = _long.arrays(*_follow_up.as_rewards(frame.iloc[kept], roles, found.at(kept)))
    fields["positions"] = kept[fields["positions"]]
    fields |= adjusted(survival, found.at(fields["positions"]), fields)
    protocol = replace(
        fields["schema"].protocol,
        **{name: getattr(roles, name) for name in ("terminal", "last_rows", "time_unit")},
        real=tuple(roles.real),
        reward=survival.time,
        missing_rewards=roles.missing_in(survival.time),
        survival=plain(astuple(survival)),
        open_to_history=False,  # At the bedside, no column would hold the earlier rows' rewards.
    )
    return fields | {"schema": replace(fields["schema"], protocol=protocol)}


def arrays(frame: pd.DataFrame, roles: Roles) -> dict[str, Any]:
    """The fields of `Transitions`."""
    if not len(frame):
        raise DataError("The table has no rows.")
    fields = (_of_survival if isinstance(roles.reward, Survival) else _long.arrays)(*_with_keys(frame, roles))
    schema, rewards, terminals = fields["schema"], fields["rewards"], fields["terminals"]
    protocol = replace(
        schema.protocol,
        episode=() if roles.episode is None else schema.protocol.episode,
        time=roles.time,
        is_single=bool(terminals.all()),
        is_yes_or_no=bool(
            np.isin(-rewards if roles.minimize else rewards, (0, 1)).all() and not rewards[~terminals].any()
        ),
        rows_set_aside=len(frame) - len(np.unique(fields["positions"])),
    )
    return fields | {"schema": replace(schema, protocol=protocol)}
