"""What a learned policy is set beside: named regimes, and the best treatment that is the same for all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..model import NFQI
from ..model._estimator import fitted
from ..ope._assessment import conclude
from ..ope._crossfit import CrossFit, Valued
from ..ope._policies import as_function, is_unfitted
from ..ope._regimes import Regime, embedded
from ..transitions import Transitions
from ..transitions._episodes import sampled_rows

POLICY = "the learned policy"
_MOST_CONSTANT = 4
"""Of a long log's actions, that are valued as the only one. Each costs as much as a verdict."""
_FIGURES = ("value", "gain", "difference", "lead")


def named(regimes: Mapping[str, Any] | None) -> dict[str, Any]:
    """A label, or a list of rules, stands for its `Regime`."""
    if regimes is not None and not (
        isinstance(regimes, Mapping) and all(isinstance(name, str) for name in regimes)
    ):
        raise ValueError("regimes must map names to regimes, as in {'at once': Regime('treat')}.")
    policies = {
        name: as_function(one if callable(one) or isinstance(one, NFQI) else Regime(one))
        for name, one in (regimes or {}).items()
    }
    if any(map(is_unfitted, policies.values())):
        raise ValueError("A regime is fixed. Give a model that is yet to be fitted under candidates.")
    return policies


def fixed_treatments(model: NFQI, data: Transitions) -> dict[str, Regime]:
    """A short study's embedded regimes. Else each action always, or the few that the model rates best."""
    fit, logged = fitted(model).locate_logged(data)
    rows = sampled_rows(fit.view(data))
    states, groups = logged.values[rows], logged.groups[rows]
    means, permitted = fit.mean(states, groups), fit.q.permitted(states, groups)
    losses = (means - means.max(1, keepdims=True)).mean(0, where=permitted | ~permitted.any(0))
    best = [action for action in np.argsort(-losses) if permitted[:, action].any()][:_MOST_CONSTANT]
    labels = [data.action_labels[action] for action in sorted(best)]
    return embedded(data) or {f"always {data.schema.action_name(label)}": Regime(label) for label in labels}


def table(crossfit: CrossFit, policy: Valued, regimes: Mapping[str, Valued], level: float) -> pd.DataFrame:
    """Each one's value, its gain over usual care, its difference from the first, and the policy's lead."""
    first, lines, blank = next(iter(regimes.values())), [], (np.nan,) * 3
    for name, own in {**regimes, POLICY: policy}.items():
        differences, leads = (
            {} if one is other else crossfit.gains(one, other) for one, other in ((own, first), (policy, own))
        )
        for code, gain in crossfit.gains(own).items():
            paired = (found[code].difference(level) if found else blank for found in (differences, leads))
            figures = np.concatenate([gain.value(level), gain.difference(level), *paired])
            lines.append((code, name, *figures, not gain.lack))
    ends = [f"{name}{end}" for name in _FIGURES for end in ("", "_lower", "_upper")]
    found = pd.DataFrame(lines, columns=["group", "regime", *ends, "supported"])
    found = found.sort_values("group", kind="stable", ignore_index=True)
    return found.assign(group=[crossfit.data.group_labels[code] for code in found["group"]])


def curves(
    crossfit: CrossFit, policy: Valued, regimes: Mapping[str, Valued], level: float
) -> pd.DataFrame | None:
    """Of the policy, usual care and each regime, in the groups whose logs support it."""
    if not crossfit.data.schema.protocol.survival:
        return None
    parts = []
    for name, own in {POLICY: policy, **regimes}.items():
        found = conclude(crossfit, [own], [], level)
        assert found.curves is not None
        is_usual = found.curves["policy"] == found.question.baseline
        supported = found.curves["group"].isin(
            found.verdict["group"][found.verdict["supported"].astype(bool)]
        )
        parts += [
            found.curves[~is_usual & supported].assign(policy=name),
            found.curves[is_usual & (own is policy)],
        ]
    return pd.concat(parts, ignore_index=True)
