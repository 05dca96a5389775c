"""The warnings that a finished fit gives."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from .._fqi.perturbation import few_subjects
from .._fqi.ranges import return_range
from .._fqi.stages import rows_of
from .._tables.columns import listed
from .._tables.groups import Grouping
from .._utils.arrays import Codes, Flags
from ..errors import FitWarning, NearTieWarning, SupportWarning
from ..posterior import Posterior
from ..transitions import Transitions
from ..transitions._episodes import sampled_rows
from ..transitions._leakage import leak
from ..transitions._transitions import take
from ._carryover import missed_effect
from ._fitted import Fitted

_RANGE_SLACK = 0.3
"""The share of the range by which a smooth fit may overshoot it without a warning. Set by hand."""
_OUTLYING = 0.01
"""The share of Q at either end that may lie further out, as at the log's most extreme states. Set by hand."""
_MOST_NAMED = 4
_UNSUPPORTED_SHARE = 0.1
"""A few outlying states lack support in any table. Set by hand."""


def warn(message: str, kind: type[FitWarning] = FitWarning) -> None:
    warnings.warn(message, kind, stacklevel=5)


def diagnose(fit: Fitted, data: Transitions, given: Transitions) -> None:
    """`data` is what the fit made of `given`."""
    settings, rows = fit.settings, sampled_rows(data)
    warn_of_unseen_actions(data, fit.q.grouping, fit.q.supported)
    if fit.q.stages:
        warn_of_stages(fit, data, given)
    warn_of_leak(fit, data)
    warn_if_unconverged(fit.history, settings["tol"])
    warn_of_cut_rollouts(fit.history)
    if settings["perturbation"] == "episode":
        warn_of_few_subjects(data, fit.q.grouping)
    logged = fit.posterior(data.states[rows], data.groups[rows], data.index[rows])
    warn_if_out_of_range(logged, data, settings["gamma"])
    warn_of_near_ties(logged, data.groups[rows], data, settings["gamma"])
    if settings["support"] is None:
        supported = fit.marks(data.states[rows], data.groups[rows], logged.recommend())["supported"]
        warn_of_lacking_support(~supported.to_numpy(), data.groups[rows], data)
    warn_of_unclear_gain(fit)


def _named_levels(grouping: Grouping) -> Iterator[tuple[int, int]]:
    """The column and level of all that are not exchangeable. Those are meant to be small, and to borrow."""
    for place, column in enumerate(grouping.columns):
        yield from ((place, level) for level in range(len(column.levels)) if column.has_background)


def warn_of_unseen_actions(data: Transitions, grouping: Grouping, supported: Flags) -> None:
    seen, actions = data.action_counts().to_numpy() > 0, np.fromiter(data.action_labels, dtype=object)
    for column, level in _named_levels(grouping):
        own = grouping.levels[:, column] == level
        if (borrowed := ~seen[own].any(0) & supported[own].any(0)).any():
            warn(
                f"Action {listed(actions[borrowed])} is never seen in group "
                f"{grouping.describe(column, level)!r}. Its Q there is borrowed from the other groups."
            )
    if (unlogged := ~supported.any(0)).any():
        warn(f"Action {listed(actions[unlogged])} is never seen, and so is never recommended.")
    for label, unsupported in zip(data.group_labels, ~supported & ~unlogged, strict=True):
        if unsupported.any():
            warn(
                f"Action {listed(actions[unsupported])} is never seen in group {label!r}. "
                "With no data behind it, it is never recommended there."
            )


def warn_of_stages(fit: Fitted, data: Transitions, given: Transitions) -> None:
    horizon, grouping = len(fit.q.stages), fit.q.grouping
    if beyond := len(given) - len(data):
        warn(
            f"{beyond:,} of {len(given):,} rows come after stage {horizon}, and are left out with their "
            "rewards. To count them, raise the horizon."
        )
    if not given.terminals.any() and (short := np.sum(~data.usable)):
        warn(
            f"{short:,} episodes end before stage {horizon} and no row is terminal, so they count as "
            "dropouts, whose last rewards are left out. If they were not randomized again, name the terminal "
            "column."
        )
    if message := missed_effect(fit, data):
        warn(message)
    actions, anywhere = np.fromiter(data.action_labels, dtype=object), data.action_counts().to_numpy() > 0
    for column, level in _named_levels(grouping):
        own = grouping.levels[:, column] == level
        for number, stage in enumerate(fit.q.stages, 1):
            seen = take(data, rows_of(data, number)).action_counts().to_numpy()[own].any(0)
            if (borrowed := anywhere[own].any(0) & ~seen & stage.supported[own].any(0)).any():
                warn(
                    f"Action {listed(actions[borrowed])} is never seen in stage {number} of group "
                    f"{grouping.describe(column, level)!r}. Its Q there is borrowed from the other groups."
                )


def warn_of_leak(fit: Fitted, data: Transitions) -> None:
    if message := leak(data, lambda rows: fit.q.permitted(data.states[rows], data.groups[rows])):
        warn(message)


def warn_of_few_subjects(data: Transitions, grouping: Grouping) -> None:
    is_few = few_subjects(data, grouping)
    if few := [grouping.describe(c, level) for c, level in _named_levels(grouping) if is_few[c][level]]:
        warn(
            f"Group {listed(few)} has too few episodes or "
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


def warn_if_out_of_range(q: Posterior, data: Transitions, gamma: float) -> None:
    """For rewards that are measurements, and so give Q no bounds."""
    low, high = return_range(data, gamma)
    span = high - low if 0 < high - low < math.inf else np.abs(data.rewards).max()
    slack, mean = _RANGE_SLACK * span + 1e-12, q.mean[q.allowed]
    least, most = np.quantile(mean, [_OUTLYING, 1 - _OUTLYING])
    if not low - slack <= least <= most <= high + slack:
        warn(
            f"Q reaches from {mean.min():.3g} to {mean.max():.3g} at logged states, but the rewards allow "
            f"only {low:.3g} to {high:.3g}. The approximator is extrapolating: set q_range, or try another."
        )


def _where(holds: Flags, groups: Codes, data: Transitions, least: float, summed_up: str) -> str:
    """The groups in more than the `least` share of whose states something holds, in words."""
    shares = np.bincount(groups, holds) / np.bincount(groups)
    named = [
        f"{share:.0%} of the states of group {label!r}"
        for share, label in zip(shares, data.group_labels, strict=True)
        if share > least
    ]
    if len(named) > _MOST_NAMED:
        return f"{summed_up} of {len(named)} of the {len(shares)} groups"
    return " and ".join(named)


def warn_of_lacking_support(lacks: Flags, groups: Codes, data: Transitions) -> None:
    if where := _where(lacks, groups, data, _UNSUPPORTED_SHARE, f"{lacks.mean():.0%} of all states, those"):
        warn(
            f"The recommended action lacks support in {where}: few or no similar rows took it, so its Q is "
            "extrapolated. Set support=True (--support) to keep to the log, or False to accept this.",
            SupportWarning,
        )


def warn_of_unclear_gain(fit: Fitted) -> None:
    if fit.deferral:
        warn(
            f"{fit.deferral} The policy's labels are marked as deferred: they keep to common actions, as far "
            "as the model rates that no worse than usual care. To lift that, collect more episodes or give "
            "support a number, such as 0.01.",
            SupportWarning,
        )


def warn_of_near_ties(q: Posterior, groups: Codes, data: Transitions, gamma: float) -> None:
    if gamma == 0 or data.terminals[data.usable].all():
        return  # No maximum enters a target.
    if tied := _where(q.prob_best.max(1) < 0.9, groups, data, 0.5, "most states"):
        warn(
            f"Near-ties: no action is best with probability 0.9 in {tied}. Noise then "
            "biases the level of Q; the default backup corrects for that only roughly, and widens the "
            "intervals. Contrasts between actions are little affected.",
            NearTieWarning,
        )
