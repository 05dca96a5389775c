"""Trials with one row for each patient."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from .._tables.columns import holds_categories, numbers, pick, refuse
from ..errors import DataError

_MADE = ("episode", "stage", "action", "reward", "terminal")
_NOT_YET = "(not yet)"


def wide_to_long(
    frame: pd.DataFrame,
    *,
    action: Sequence[Hashable],
    reward: Sequence[Hashable | None] | str,
    state: Mapping[Hashable, Sequence[Hashable | None]] | None = None,
) -> pd.DataFrame:
    """One row for each decision, with the columns episode, stage, action, reward and terminal.

    Columns that are not named are repeated at every stage. Patients whose later actions are missing end
    early, and their last decision gets the later rewards, undiscounted.

    Args:
        action: A column for each stage, such as ["a1", "a2"].
        reward: Likewise, with None for a stage that has none; or one column, for the last stage.
        state: New columns, each with what was known before each stage, such as {"response": [None, "o1"]}.
            None becomes 0, or a category of its own.
    """
    actions = [action] if isinstance(action, str) else list(action)
    rewards = [*[None] * (len(actions) - 1), reward] if isinstance(reward, str) else list(reward)
    state = dict(state or {})
    for name, sources in {"reward": rewards, **state}.items():
        if isinstance(sources, str) or len(sources) != len(actions) or all(one is None for one in sources):
            raise DataError(
                f"{name!r} needs a column or None for each of the {len(actions)} stages, not {sources!r}."
            )
    used = {one for sources in (actions, rewards, *state.values()) for one in sources if one is not None}
    decided = np.column_stack([pick(frame, name).notna() for name in actions])
    others = frame.loc[:, ~frame.columns.isin(used)]
    if taken := [
        name for name in (*_MADE, *state) if name in others.columns or (name in state and name in _MADE)
    ]:
        raise DataError(f"The long table would have two columns {taken[0]!r}. Rename one.")
    for stage, name in enumerate(actions):
        is_gap = ~decided[:, stage] & (decided[:, stage:].any(1) | (stage == 0))
        refuse(
            frame[name], is_gap, "the action is missing", "Only a patient's last stages may go without one."
        )
    gains = np.column_stack(
        [np.zeros(len(frame)) if one is None else numbers(pick(frame, one)) for one in rewards]
    )
    last = decided.sum(1) - 1
    # The final outcome is needed from everyone; the rewards of stages that were skipped are not.
    skipped = np.where(decided, 0, np.c_[np.nan_to_num(gains[:, :-1]), gains[:, -1]])
    if np.count_nonzero([one is not None for one in rewards]) > 1:
        skipped = np.nan_to_num(skipped)
    gains[np.arange(len(frame)), last] += skipped.sum(1)

    def known(sources: Sequence[Hashable | None], stage: int) -> pd.Series | str | int:
        if sources[stage] is not None:
            return pick(frame, sources[stage])
        return (
            _NOT_YET if any(holds_categories(pick(frame, one)) for one in sources if one is not None) else 0
        )

    stages = []
    for stage, name in enumerate(actions):
        made = dict(
            zip(
                _MADE,
                (np.arange(len(frame)), stage + 1, frame[name], gains[:, stage], last == stage),
                strict=True,
            )
        )
        columns = made | {new: known(sources, stage) for new, sources in state.items()}
        stages.append(pd.concat([pd.DataFrame(columns, frame.index), others], axis=1)[decided[:, stage]])
    return pd.concat(stages).sort_values(["episode", "stage"], ignore_index=True)
