"""What is checked before and after a fit."""

from __future__ import annotations

import math
import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from . import _bellman
from ._columns import listed
from .errors import DataError, FitWarning, NearTieWarning
from .posterior import Posterior
from .transitions import Transitions

_CHECKED_ROWS = 4096
_RANGE_SLACK = 0.1


def warn(message: str, kind: type[FitWarning] = FitWarning) -> None:
    warnings.warn(message, kind, stacklevel=4)


def require_transitions(data: object) -> None:
    if not isinstance(data, Transitions):
        raise DataError(f"Expected Transitions, not {type(data).__name__}. See Transitions.from_frame.")


def check_data(data: Transitions, gamma: float) -> None:
    require_transitions(data)
    for label, counts in zip(data.group_labels, data.summary().itertuples(), strict=True):
        if not counts.rows_used:
            raise DataError(
                f"Group {label!r} has no row that is terminal or has a next state. "
                "If its episodes end after one step, mark those rows as terminal."
            )
        if gamma == 1 and not counts.terminal:
            raise DataError(
                f"gamma = 1 needs episodes that end, and no row of group {label!r} is terminal. "
                "Name the terminal column, or use gamma < 1."
            )


def warn_of_unseen_actions(data: Transitions, supported: NDArray[np.bool_]) -> None:
    seen, actions = data.action_counts().to_numpy() > 0, np.array(data.action_labels, dtype=object)
    for group, label in enumerate(data.group_labels):
        for unseen, consequence in (
            (~seen[group] & supported[group], "Its Q there is borrowed from the other groups."),
            (~supported[group], "With no data behind it, it is never recommended there."),
        ):
            if unseen.any():
                warn(f"Action {listed(actions[unseen])} is never seen in group {label!r}. {consequence}")


def warn_of_few_subjects(data: Transitions, few: NDArray[np.bool_]) -> None:
    if few.any():
        warn(
            f"Group {listed(np.array(data.group_labels, dtype=object)[few])} has too few episodes or "
            "subjects to perturb them whole, so its rows count as independent. "
            "Its intervals may be too narrow."
        )


def warn_if_unconverged(history: pd.DataFrame, tol: float) -> None:
    for last in history[history["chosen"]].itertuples():
        if not last.converged and not last.stopped:
            warn(
                f"The {last.phase} fit has not converged after {last.iteration} iterations (error "
                f"{last.error:.2g}, tolerance {tol:g}). If history_ shows the error falling, raise max_iter; "
                "if not, set q_range, lower gamma or try another approximator."
            )


def warn_of_cut_rollouts(history: pd.DataFrame) -> None:
    if "cut" in history and (share := history.loc[history["chosen"], "cut"].max()) > 0.5:
        warn(
            f"{share:.0%} of the policy's trials in the learned dynamics were cut short, where they left the "
            "data or the model was unsure. Their scores say little: compare with a fit without dynamics."
        )


def checked_rows(data: Transitions) -> NDArray[np.int64]:
    """Evenly spaced rows from every group."""
    by_group = [np.flatnonzero(data.groups == group) for group in range(len(data.group_labels))]
    return np.concatenate([rows[:: -(-len(rows) * len(by_group) // _CHECKED_ROWS)] for rows in by_group])


def warn_if_out_of_range(q: Posterior, data: Transitions, gamma: float) -> None:
    steps = math.inf if gamma == 1 else 1 / (1 - gamma)
    if gamma == 1 and data.terminals.sum() == data.starts.sum():
        steps = np.bincount(data.episodes).max()
    low, high = _bellman.attainable(data.rewards.min(), data.rewards.max(), steps, bool(data.terminals.any()))
    span = high - low if 0 < high - low < math.inf else np.abs(data.rewards).max()
    slack, mean = _RANGE_SLACK * span + 1e-12, q.mean[q.allowed]
    if not low - slack <= mean.min() <= mean.max() <= high + slack:
        warn(
            f"Q reaches from {mean.min():.3g} to {mean.max():.3g} at logged states, but the rewards allow "
            f"only {low:.3g} to {high:.3g}. The approximator is extrapolating: set q_range, or try another."
        )


def warn_of_near_ties(q: Posterior, groups: NDArray[np.int64], data: Transitions, gamma: float) -> None:
    if gamma == 0 or data.terminals[data.usable].all():
        return  # No maximum enters a target.
    shares = np.bincount(groups, q.prob_best.max(1) < 0.9) / np.bincount(groups)
    tied = [
        f"{share:.0%} of the states of group {label!r}"
        for share, label in zip(shares, data.group_labels, strict=True)
        if share > 0.5
    ]
    if tied:
        warn(
            f"Near-ties: no action is best with probability 0.9 in {' and '.join(tied)}. Noise then "
            "biases the level of Q; the default backup corrects for that only roughly, and widens the "
            "intervals. Contrasts between actions are little affected.",
            NearTieWarning,
        )
