"""What can make an evaluation mislead."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .._patients.memory import without_found
from .._tables.columns import listed
from .._tables.labels import find
from .._utils.arrays import Array
from .._utils.messages import outside
from ..errors import DataError, EvaluationWarning, OverlapWarning
from ..model._estimator import fitted
from ..transitions import Transitions
from ..transitions._episodes import steps_of
from ..transitions._fingerprints import shared_episodes
from ..transitions._leakage import leak
from ..transitions._stages import with_stages
from ._behavior import Behavior
from ._estimators import Episodes
from ._log import Log
from ._misreading import misreading
from ._policies import Policy, is_unfitted
from ._regimes import Regime

_ENOUGH_EPISODES = 30
"""The usual rule of thumb for a normal interval on a mean."""
_ENOUGH_SHARE = 0.02
"""Of the episodes. Set by hand."""
_UNSUPPORTED = 0.01
"""The mean probability of impossible actions that is worth a warning. Set by hand."""


def warn(message: str, kind: type[Warning] = EvaluationWarning) -> None:
    warnings.warn(message, kind, stacklevel=outside())


def training_episodes(policy: Any, data: Transitions) -> str:
    """The start of a warning, if it is a model that was fitted on some of these episodes."""
    if not isinstance(policy, Policy) or is_unfitted(policy):
        return ""
    fit = fitted(policy.model)
    data = with_stages(data) if fit.schema.has_stages else data
    states = without_found(fit.schema).parse(data.schema.decode(data.states, data.index))
    codes = np.array([find(label, fit.schema.actions) or 0 for label in data.action_labels])
    shared = shared_episodes(fit.trained_on, states, replace(data, actions=codes[data.actions]))
    return f"The policy was fitted on at least {shared} of these {data.starts.sum()} episodes" * bool(shared)


def of_training_episodes(policy: Any, data: Transitions) -> None:
    if start := training_episodes(policy, data):
        warn(
            f"{start}, so its value is overstated. Use nq.ope.assess (--verdict on the command line), "
            "or fit on one part of data.split() and evaluate on the other."
        )


def of_regimes(policies: Iterable[Any], data: Transitions) -> None:
    for note in dict.fromkeys(
        note for one in policies if isinstance(one, Regime) for note in one.changes(data)
    ):
        warn(note)


def of_leak(log: Log) -> None:
    if message := leak(log.data, lambda rows: log.policy[rows]):
        warn(message, OverlapWarning)


def of_wrong_propensities(log: Log, behavior: Behavior) -> None:
    """These are refused, since they can reverse every estimate that uses them."""
    if behavior.source != "estimated" and (message := misreading(log.data, behavior)):
        raise DataError(message)


def of_short_horizon(data: Transitions, horizon: int) -> None:
    if beyond := np.sum(steps_of(data) >= horizon):
        warn(
            f"The values are for a horizon of {horizon} step{'s' * (horizon > 1)}, the shortest truncated "
            f"episode; {beyond:,} of {len(data):,} rows come later. To let a model fill in truncated "
            "episodes, pass extrapolate=True (--extrapolate). Naming the horizon silences this."
        )


def of_poor_overlap(label: Any, log: Log, episodes: Episodes, behavior: Array | None) -> bool:
    """Of one group's products of step weights. Returns whether it warned."""
    sizes, n = episodes.effective_sizes, len(episodes.rewards)
    is_poor = sizes < max(min(_ENOUGH_EPISODES, n / 2), _ENOUGH_SHARE * n)
    # Weights average 1. Much less means that the episodes which the policy would follow are missing.
    is_poor |= episodes.weights.mean(0) < 0.5
    if is_poor[-1]:
        shorter = f"use horizon={is_poor.argmax()}, " if is_poor.argmax() else ""
        warn(
            f"Poor overlap in group {label!r}: its {n} episodes count as {sizes[-1]:.1f} for this policy, "
            f"and their mean weight is {episodes.weights[:, -1].mean():.2g} where 1 is expected. "
            "Estimates from products of step weights are unreliable and their intervals too narrow, and fqe "
            f"and dr rest on their model. For firmer ground, read drl, {shorter}evaluate a policy closer "
            "to the logged one, such as Policy(model, 'keep', usual=...), or collect more varied decisions.",
            OverlapWarning,
        )
    is_logged = np.bincount(log.data.actions, minlength=log.policy.shape[1]) > 0
    unsupported = (log.policy * ~(is_logged & (True if behavior is None else behavior > 0))).mean(0)
    if unsupported.sum() > _UNSUPPORTED:
        actions = listed(np.fromiter(log.data.action_labels, dtype=object)[unsupported > 0])
        warn(
            f"In group {label!r} the policy takes {actions} where the logging policy never does "
            f"({unsupported.sum():.0%} of its decisions). No estimator can know what follows: "
            "rule those actions out, for example with NFQI(forbid=...).",
            OverlapWarning,
        )
    return bool(is_poor[-1] or unsupported.sum() > _UNSUPPORTED)


def of_lacking_support(label: Any, lack: str) -> None:
    if lack:
        warn(
            f"The log cannot support drl in group {label!r}: {lack}. Evaluate a policy closer to the logged "
            "one, such as that of NFQI(support=True), or collect more varied decisions.",
            OverlapWarning,
        )


def of_too_few_subjects(label: Any, undefined: list[str]) -> None:
    lost = f"{listed(undefined)}: undefined, and reported as NaN" if undefined else "It has no intervals"
    warn(
        f"Group {label!r} has too few episodes or subjects to fit on some and evaluate on others. {lost}. "
        "Merge it with another group, or leave it out."
    )


def of_undefined(label: Any, undefined: list[str]) -> None:
    if undefined:
        warn(
            f"{listed(undefined)} in group {label!r}: undefined, and reported as NaN. By some step "
            "no episode has followed the policy, or a weight is too large to hold. Shorten the horizon.",
            OverlapWarning,
        )


def of_fit(cautions: list[str]) -> None:
    for caution in cautions:
        warn(caution)
