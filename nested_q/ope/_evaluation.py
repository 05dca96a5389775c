"""`evaluate`: its settings, and the order of its work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from .._fqi.resources import resolve_device
from .._utils.estimands import estimand
from .._utils.seeds import drawn
from ..approximators._checks import check_gamma, check_level, require_choice, require_share
from ..approximators.base import Approximator
from ..errors import DataError
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from . import _behavior, _fqe, _warnings
from ._controls import linear_potential
from ._lines import Lines, Models, by_density_ratios, by_step_weights
from ._log import choose_horizon, within
from ._neural_potential import neural_potential
from ._policies import PolicyLike, as_function, for_stages, gamma_of, is_unfitted, query_log

ESTIMATORS = ("is", "pdis", "wis", "pdwis", "fqe", "dr", "wdr", "mrdr", "magic", "scope", "drl")
_CAN_EXTRAPOLATE = ("fqe", "dr", "wdr", "magic", "drl")
"""Not MRDR: its Q is fitted for low variance, which leaves its level free."""
_POTENTIALS = {"linear": linear_potential, "neural": neural_potential}


def evaluate(
    data: Transitions,
    policy: PolicyLike,
    behavior: Any = None,
    gamma: float | None = None,
    horizon: int | None = None,
    estimators: Sequence[str] | str | None = None,
    level: float = 0.9,
    seed: int | None = 0,
    *,
    approximator: Approximator | BaseEstimator | None = None,
    draws: int | None = None,
    extrapolate: bool = False,
    potential: str = "linear",
    potential_share: float | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Estimate a policy's mean discounted return in each group. docs/evaluation.md describes the columns.

    Args:
        policy: A fitted model, a `Policy`, or a function from states and groups to (row, action)
            probabilities. It gets unscaled states in the state's column order, and your group labels.
        behavior: The logging policy, in any of those forms; or the logged propensities, for the logged
            action or for each, in the order of the table's rows; or the name of the table's column of them.
            None estimates it, as does a scikit-learn classifier.
        gamma: The discount; None takes the policy's model's, or else `NFQI`'s default for this table
            and horizon.
        horizon: The steps that count. None takes the shortest truncated episode, or else the longest episode,
            within the model's stages if it has any.
        estimators: Of is, pdis, wis, pdwis, fqe, dr, wdr, mrdr, magic, scope and drl; None takes all that
            apply.
        approximator: The class behind fqe, dr, wdr and magic; None takes `GaussianProcess()`.
        draws: Of its posterior; None takes its default.
        extrapolate: Let the model fill in episodes that are truncated before the horizon, whose default
            is then the longest episode. The estimates inherit that model's bias.
        potential: SCOPE's potential, "linear" or "neural".
        potential_share: Fit it on this share of the episodes (the paper has 0.35) and average over the
            rest; None cross-fits it, and averages over all.
        device: Where FQE is fitted.
    """
    require_transitions(data)
    if data.completions is not None:
        raise DataError(
            "Only assess (--verdict) allows for follow-up that is censored between two decisions."
        )
    function = as_function(policy)
    if is_unfitted(function):
        raise NotFittedError("This model is not fitted yet. Fit it, or let nq.ope.assess fit it on folds.")
    gamma = gamma_of(function, data, horizon) if gamma is None else gamma
    seed = drawn(seed)
    _check_settings(gamma, level, potential, potential_share)
    fqe_settings, fqe_device = _fqe.Settings.checked(approximator, draws), resolve_device(device)
    data, most = for_stages(data, [function, behavior], horizon)
    steps = choose_horizon(data if horizon or not most else within(data, most), horizon, extrapolate)
    log = query_log(function, within(data, steps), steps, float(gamma))
    names = _names(estimators, bool(log.is_open.any()))
    _warnings.of_training_episodes(function, data)
    _warnings.of_regimes([function], data)
    if horizon is None:
        _warnings.of_short_horizon(within(data, most) if most else data, steps)
    _warnings.of_leak(log)

    logging = None if behavior is None else _behavior.read(behavior, data, log, seed)
    if logging is not None:
        _warnings.of_wrong_propensities(log, logging)
    lines: Lines = {}
    if stepwise := [name for name in names if name != "drl"]:
        models = Models(fqe_settings, fqe_device, _POTENTIALS[potential], potential_share)
        lines |= by_step_weights(
            log, logging or _behavior.read(None, data, log, seed), stepwise, models, level, seed
        )
    if "drl" in names:
        lines |= by_density_ratios(data, function, log, behavior, level, seed)
    table = pd.DataFrame(
        {"group": data.group_labels[code], "estimator": name, **lines[code, name]}
        for code in np.unique(data.groups).tolist()
        for name in names
    ).assign(horizon=steps, gamma=float(gamma), behavior="estimated" if logging is None else logging.source)
    table["supported"] = table.pop("supported")
    table.attrs = estimand("the evaluated policy", gamma, steps, data.schema.protocol.is_single)
    return table


def _check_settings(gamma: Any, level: float, potential: str, potential_share: float | None) -> None:
    check_gamma(gamma)
    check_level(level)
    require_choice("potential", potential, tuple(_POTENTIALS))
    if potential_share is not None:
        require_share("potential_share", potential_share)


def _names(estimators: Sequence[str] | str | None, extrapolates: bool) -> list[str]:
    possible = _CAN_EXTRAPOLATE if extrapolates else ESTIMATORS
    if estimators is None:
        return list(possible)
    names = [estimators] if isinstance(estimators, str) else list(dict.fromkeys(estimators))
    for name in names or [""]:
        require_choice("An estimator", name, ESTIMATORS)
        if name not in possible:
            raise ValueError(
                f"{name!r} has no model to fill in truncated episodes with. "
                f"Use {', '.join(possible)}, or leave out extrapolate."
            )
    return names
