"""The lines of `evaluate`'s table, from products of step weights or from marginal density ratios."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..transitions import Transitions
from . import _behavior, _fqe, _warnings
from ._behavior import Behavior
from ._controls import Model
from ._crossfit import CrossFit, Valued, subject_folds
from ._groups import BY_WEIGHTS, WITH_FQE, Group
from ._log import Log
from ._policies import PolicyLike

Lines = dict[tuple[int, str], dict[str, Any]]
"""By a group's code and an estimator's name."""


class Models(NamedTuple):
    fqe: _fqe.Settings
    device: torch.device
    potential: Callable[..., Model]
    potential_share: float | None


def by_step_weights(
    log: Log, logging: Behavior, names: Sequence[str], models: Models, level: float, seed: int
) -> Lines:
    probabilities = logging.probabilities
    if probabilities is None and "mrdr" in names:
        # Only its variance depends on the other actions' propensities, so estimates of them will do.
        probabilities = _behavior.estimate(log, seed)
    fqe = None
    if with_fqe := [name for name in names if name in (*WITH_FQE, "magic")]:
        fqe = _fqe.cross_fit(log, models.fqe, models.device, seed)
        _warnings.of_fit(fqe.cautions)

    lines = {}
    for code in np.unique(log.data.groups).tolist():
        rows, label = log.data.groups == code, log.data.group_labels[code]
        with np.errstate(over="ignore", invalid="ignore"):  # What overflows is reported as undefined.
            group = Group(log[rows], logging.propensities[rows], seed)
            statistics = {name: BY_WEIGHTS[name](group.episodes) for name in names if name in BY_WEIGHTS}
            if "scope" in names:
                statistics["scope"] = group.scope(models.potential, models.potential_share)
            if probabilities is not None and "mrdr" in names:
                statistics["mrdr"] = group.mrdr(probabilities[rows])
            estimates = group.bootstrapped(statistics)
            if fqe is not None:
                estimates |= group.with_fqe(with_fqe, fqe.of(rows, rows[log.ends]))
            own = {name: group.line(estimates[name], level) for name in names}
        undefined, is_supported = [name for name in names if np.isnan(estimates[name].value)], False
        if log.is_alone[rows].any() or (fqe is not None and np.isnan(fqe.q[0, rows]).any()):
            _warnings.of_too_few_subjects(label, undefined)
        else:
            known = None if logging.probabilities is None else logging.probabilities[rows]
            is_supported = not _warnings.of_poor_overlap(label, group.log, group.episodes, known)
            _warnings.of_undefined(label, undefined)
        for name, line in own.items():
            lines[code, name] = line | {"supported": is_supported and name not in undefined}
    return lines


def by_density_ratios(
    data: Transitions, policy: PolicyLike, log: Log, behavior: Any, level: float, seed: int
) -> Lines:
    """`data` has the rows of `log` and any later ones, with their own endings and labels."""
    tests = subject_folds(data, 3, None, seed)
    crossfit = CrossFit(data, tests, [policy], log.gamma, log.horizon, seed, behavior)
    gains, lines = crossfit.gains(Valued([crossfit.terms(number, policy) for number in crossfit.numbers])), {}
    for code in np.unique(data.groups).tolist():
        gain, label = gains.get(code), data.group_labels[code]
        value = difference = (math.nan,) * 3
        if gain is None:
            _warnings.of_too_few_subjects(label, ["drl"])
        else:
            value, difference = gain.value(level), gain.difference(level)
            _warnings.of_lacking_support(label, gain.lack)
        lines[code, "drl"] = {
            **dict(zip(("value", "lower", "upper"), value, strict=True)),
            "ess": math.nan if gain is None else gain.effective_episodes,
            "logged": value[0] - difference[0],
            **dict(zip(("difference", "difference_lower", "difference_upper"), difference, strict=True)),
            "episodes": np.sum(data.starts & (data.groups == code)),
            "interval": f"{100 * level:g}% t by subject, with the model's doubt",
            "supported": gain is not None and not gain.lack,
        }
    return lines
