"""Trials with one row for each patient."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from .._tables.columns import listed, numbers, pick, refuse
from .._tables.frames import as_frame
from .._tables.spelling import as_numbers, blanked, without_markers
from .._tables.state import holds_categories
from .._utils.arrays import Array, Codes, Flags
from .._utils.messages import outside
from ..approximators._checks import require_choice
from ..errors import DataError, DataWarning
from ._codes import likely_codes, refuse_codes

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame

_MADE = ("episode", "stage", "action", "reward", "terminal")
_NOT_YET = "(not yet)"


def wide_to_long(
    frame: IntoFrame,
    *,
    action: Sequence[Hashable],
    reward: Sequence[Hashable | None] | str,
    state: Mapping[Hashable, Sequence[Hashable | None]] | None = None,
    blank: str | None = None,
) -> pd.DataFrame:
    """One row for each decision, with the columns episode, stage, action, reward and terminal.

    Columns that are not named are repeated at every stage. Patients whose later actions are missing end
    early, and their last decision gets the later rewards, undiscounted.

    Args:
        action: A column for each stage, such as ["a1", "a2"].
        reward: Likewise, with None for a stage that has none; or one column, for the last stage.
        state: New columns, each with what was known before each stage, such as {"response": [None, "o1"]}.
            None becomes 0, or a category of its own.
        blank: What the blank rewards of a patient who ended early mean. "dropout": they are unknown, so the
            episode is truncated. "end": nothing followed, so they count as 0. None takes dropout where the
            table shows it, and otherwise refuses.
    """
    if blank is not None:
        require_choice("blank", blank, ("dropout", "end"))
    wide = as_frame(frame)
    actions = [action] if isinstance(action, str) else list(action)
    rewards = [*[None] * (len(actions) - 1), reward] if isinstance(reward, str) else list(reward)
    state = dict(state or {})
    for name, sources in {"reward": rewards, **state}.items():
        if isinstance(sources, str) or len(sources) != len(actions) or all(one is None for one in sources):
            raise DataError(
                f"{name!r} needs a column or None for each of the {len(actions)} stages, not {sources!r}."
            )
    used = {one for sources in (actions, rewards, *state.values()) for one in sources if one is not None}
    decisions = [_decisions(pick(wide, name)) for name in actions]
    decided = np.column_stack([column.notna() for column in decisions])
    others = wide.loc[:, ~wide.columns.isin(used)]
    if taken := [
        name for name in (*_MADE, *state) if name in others.columns or (name in state and name in _MADE)
    ]:
        raise DataError(f"The long table would have two columns {taken[0]!r}. Rename one.")
    for stage, column in enumerate(decisions):
        is_gap = ~decided[:, stage] & (decided[:, stage:].any(1) | (stage == 0))
        refuse(column, is_gap, "the action is missing", "Only a patient's last stages may go without one.")
    last = decided.sum(1) - 1
    gains, ends = _gains(wide, rewards, last, blank)

    def known(sources: Sequence[Hashable | None], stage: int) -> pd.Series | str | int:
        if sources[stage] is not None:
            return pick(wide, sources[stage])
        return _NOT_YET if any(holds_categories(pick(wide, one)) for one in sources if one is not None) else 0

    stages = []
    for stage, column in enumerate(decisions):
        made = dict(
            zip(
                _MADE,
                (np.arange(len(wide)), stage + 1, column, gains[:, stage], (last == stage) & ends),
                strict=True,
            )
        )
        columns = made | {new: known(sources, stage) for new, sources in state.items()}
        stages.append(pd.concat([pd.DataFrame(columns, wide.index), others], axis=1)[decided[:, stage]])
    return pd.concat(stages).sort_values(["episode", "stage"], ignore_index=True)


def _decisions(column: pd.Series) -> pd.Series:
    """Numbers that are text only because some are missing must match those of the other stages."""
    cells = without_markers(blanked(column, [""]))
    return as_numbers(cells) if cells.count() < column.count() and cells.dtype != "category" else cells


def _gains(
    wide: pd.DataFrame, rewards: Sequence[Hashable | None], last: Codes, blank: str | None
) -> tuple[Array, Flags]:
    """(patient, stage) rewards, and whether each patient's last decision is terminal."""
    given = {stage: without_markers(pick(wide, one)) for stage, one in enumerate(rewards) if one is not None}
    gains, patients = np.zeros((len(wide), len(rewards))), np.arange(len(wide))
    for stage, column in given.items():
        gains[:, stage] = numbers(column)
    skipped = np.where(np.arange(len(rewards)) > last[:, None], gains, 0)
    is_blank, later = np.isnan(skipped).any(1), np.nansum(skipped, axis=1)
    is_dropout = is_blank & (blank != "end")
    if blank is None and is_blank.any():
        _check_dropouts(wide, given, np.isnan(skipped), last)
    own = gains[patients, last]
    totals = np.where(is_dropout, own, own + later)
    for stage, column in given.items():
        # Once a code is part of a sum, from_frame cannot find it.
        hidden = gains[(stage >= last) & ~is_dropout & (totals != gains[:, stage]), stage]
        codes = np.intersect1d(likely_codes(gains[:, stage], codes_only=True), hidden)
        remedy = "If that means missing, make it blank. If it is real, add up the patient's rewards yourself."
        refuse_codes(column, gains[:, stage], codes, remedy)
    gains[patients, last] = totals
    return gains, ~is_dropout & ~np.isnan(totals)


def _check_dropouts(wide: pd.DataFrame, given: dict[int, pd.Series], blanks: Flags, last: Codes) -> None:
    """`blanks` are the (patient, stage) rewards that are blank after a patient's last decision."""
    is_blank, name = blanks.any(1), given[int(blanks.any(0).argmax())].name
    whose = f"Column {name!r} is blank after some patients' last action"
    # Responders have nothing more to show only where they had a reward already, and none of them has more.
    may_have_ended = (last >= min(given)) & ~np.isin(last, last[~is_blank])
    if (is_doubtful := is_blank & (may_have_ended | ~blanks[:, max(given)])).any():
        raise DataError(
            f"{whose}: row {listed(wide.index[is_doubtful], 3)}. They may have dropped out, or finished, as "
            "responders do. Give blank='dropout' (--blank dropout) to truncate their episodes, or "
            "blank='end' if nothing followed. If there are both, write 0 in the blanks of those who finished."
        )
    warnings.warn(
        f"{whose}: row {listed(wide.index[is_blank], 3)}. These {is_blank.sum():,} count as dropouts, whose "
        "episodes are truncated. If a blank stands for an outcome, such as death, fill it in. "
        "blank='dropout' (--blank dropout) silences this.",
        DataWarning,
        stacklevel=outside(),
    )
