"""A group's gain, as a verdict with its reason."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from .._tables.columns import listed
from .._tables.outcome import Outcome
from ..transitions import Transitions
from ._gains import Gain
from ._markov import MEANINGFUL

_SHOWN = ["verdict", "gain", "lower", "upper", "value", "baseline", "episodes", "ess"]
_ENDS = ["value_lower", "value_upper", "baseline_lower", "baseline_upper"]
_COLUMNS = [
    "group",
    *_SHOWN,
    "supported",
    "modelled",
    "episodes_needed",
    "odds_ratio",
    "reason",
    "agreement",
    *_ENDS,
]
_UNDECIDED = "cannot tell"
_TOO_FEW: dict[str, Any] = {
    "verdict": _UNDECIDED,
    "supported": False,
    "reason": "Too few subjects are left to fit on some and evaluate on others. Merge some groups.",
}
_POWER = 0.8
_NOTABLY_MODELLED, _NOTABLY_APART = 0.02, 0.3
"""Shares of the decisions."""
_MOST_MULTIPLE = 100
"""Of the episodes. A gain that would need more is too ill known for a count to mean anything."""


class Question(NamedTuple):
    outcome: Outcome
    baseline: str
    level: float
    is_randomized: bool

    def figures(self, line: Any) -> str:
        """Of a line of the table."""
        value, baseline = (
            self.outcome.level(one, line.upper - line.lower) for one in (line.value, line.baseline)
        )
        difference = self.outcome.difference(line.gain, line.lower, line.upper, self.level)
        return f"{value} against {baseline} (difference {difference})"


def _episodes_needed(gain: Gain, level: float) -> float:
    """To two digits, if the gain is as estimated."""
    (difference, _, upper), episodes = gain.difference(level), len(gain.subjects)
    detectable = (upper - difference) * (1 + stats.norm.ppf(_POWER) / stats.norm.ppf((1 + level) / 2))
    if not abs(difference) * math.sqrt(_MOST_MULTIPLE) > detectable:
        return math.inf
    return float(f"{max(episodes * (detectable / difference) ** 2, gain.episodes_for_support):.2g}")


def _line(gain: Gain, markov: pd.DataFrame, question: Question) -> dict[str, Any]:
    outcome, baseline, level, is_randomized = question
    markov = markov[:0] if is_randomized else markov  # Nothing can confound a trial.
    (difference, lower, upper), own, other = gain.difference(level), gain.value(level), gain.baseline(level)
    line: dict[str, Any] = {"verdict": _UNDECIDED, "gain": difference, "lower": lower, "upper": upper}
    line |= {
        "value": own.value,
        "baseline": other.value,
        **dict(zip(_ENDS, (*own[1:], *other[1:]), strict=True)),
    }
    line |= {"ess": gain.effective_episodes, "agreement": gain.agreement}
    line |= {"supported": not gain.lack, "modelled": gain.modelled}
    # The wider the interval, the less of it the same bias is.
    helping = markov["column"][markov["helps"]]
    confounding = markov["column"][markov["bias"] * math.sqrt(gain.effective_rows) > MEANINGFUL]
    figures = question.figures(SimpleNamespace(**line))
    reasons = [f"The {outcome.name} under the policy, against {baseline}, is {figures}."]
    if gain.is_constant:
        reason = "Every episode has the same total reward, so no effect can show. Check the reward."
        return line | {"supported": False, "reason": reason}
    if gain.lack:
        reasons = [f"The log cannot support an estimate: {gain.lack}."]
    if math.isinf(gain.episodes_for_support):
        remedy = (
            "No number of such episodes would settle it. Keep the policy to the log, as support=True does."
        )
        return line | {"episodes_needed": math.inf, "reason": f"{reasons[0]} {remedy}"}
    if gain.lack or not (lower > 0 or upper < 0):
        needed = line["episodes_needed"] = _episodes_needed(gain, level)
        most = _MOST_MULTIPLE * len(gain.subjects)
        count = f"about {needed:,.0f}" if math.isfinite(needed) else f"over {most:,}"
        reasons.append(f"If the gain is as estimated, {count} episodes of this group would settle it.")
    else:
        odds_ratio = line["odds_ratio"] = gain.tipping_odds_ratio(level)
        if confounding.empty:
            line["verdict"] = "better" if lower > 0 else "worse"
        if math.isfinite(odds_ratio) and not is_randomized:
            reasons.append(f"A hidden confounder with an odds ratio of {odds_ratio:.2f} could undo that.")
    if gain.modelled > _NOTABLY_MODELLED:
        reasons.append(
            f"Few rows are like {gain.modelled:.0%} of the decisions, so the interval allows for any outcome."
        )
    if gain.is_unbalanced:
        reasons.append(
            "The action could still be predicted after weighting, so the weights were balanced further, "
            "and the estimate leans on Q. Give behavior= or other learners= if you can."
        )
    if 1 - gain.agreement > _NOTABLY_APART:
        reasons.append(
            f"The policy is unsettled: fits without a fold differ from it in {1 - gain.agreement:.0%} of the "
            "decisions. The interval holds for it too."
        )
    if len(confounding):
        reasons.append(
            f"But the history of {listed(confounding)} predicts both the action and what follows, so the "
            "estimate is confounded, however many episodes there are. Add that history, with lags= (--lags)."
        )
    elif len(helping):
        reasons.append(
            f"The history of {listed(helping)} says more than the state, but would hardly bias this."
        )
    return line | {"reason": " ".join(reasons)}


def table(
    data: Transitions, gains: Mapping[int, Gain], markov: pd.DataFrame, question: Question
) -> pd.DataFrame:
    lines = [
        (_line(gains[code], markov, question) if code in gains else _TOO_FEW)
        | {"group": data.group_labels[code], "episodes": np.sum(data.starts & (data.groups == code))}
        for code in np.unique(data.groups).tolist()
    ]
    return pd.DataFrame(lines, columns=_COLUMNS)
