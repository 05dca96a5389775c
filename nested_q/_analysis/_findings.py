"""The parts of an analysis that its report reads, and its answers in words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._tables.labels import as_text
from ..comparison import Comparison
from ..comparison._choice import Choice
from ..comparison._rules import DifferentRules
from ..ope import Assessment
from ..transitions import Transitions

_MOST_NAMED = 4
_VERDICTS = {
    "better": "is better than",
    "worse": "is worse than",
    "cannot tell": "is not shown to differ from",
}


class Findings(NamedTuple):
    """Text stands for a part that could not be done, and says why."""

    data: Transitions
    choice: Choice
    assessment: Assessment
    of_rule: Assessment
    over_fixed: Assessment
    """The policy against the best fixed treatment."""
    rule_over_fixed: Assessment
    best_fixed: str
    fixed_verdict: pd.DataFrame
    """That treatment against usual care."""
    regimes: pd.DataFrame
    curves: pd.DataFrame | None
    balance: pd.DataFrame
    comparison: Comparison | str
    groups: DifferentRules | str
    settings: dict[str, Any]
    """Those of `analyze`."""

    @property
    def is_trial(self) -> bool:
        return self.assessment.question.is_randomized

    @property
    def leading(self) -> tuple[Assessment, Assessment]:
        """Of the policy and of the rule. A trial's usual care is a coin flip, which is no fair comparator."""
        return (self.over_fixed, self.rule_over_fixed) if self.is_trial else (self.assessment, self.of_rule)

    @property
    def risks(self) -> pd.DataFrame | None:
        both = [self.assessment, self.over_fixed][:: -1 if self.is_trial else 1]
        parts = [one.risks.assign(against=one.question.baseline) for one in both if one.risks is not None]
        return pd.concat(parts, ignore_index=True) if parts else None

    def regime_texts(self, lines: pd.DataFrame) -> dict[str, list[str]]:
        """The columns of some lines of `regimes`, in the outcome's own sign."""
        outcome, usual = self.assessment.question[:2]

        def texts(name: str, write: Callable[..., str], counts: Any) -> list[str]:
            triples = lines[[name, f"{name}_lower", f"{name}_upper"]].to_numpy(float)
            return [
                write(*one) if is_shown and not np.isnan(one[0]) else ""
                for one, is_shown in zip(triples, counts, strict=True)
            ]

        own = lines["supported"]
        first, policy = (
            own & own.groupby(lines["group"], sort=False).transform(end) for end in ("first", "last")
        )
        return {
            "Regime": lines["regime"].tolist(),
            "Value": [text or "not supported" for text in texts("value", outcome.with_interval, own)],
            f"Less {usual}": texts("gain", outcome.difference, own),
            "Less the first regime": texts("difference", outcome.difference, first),
            "The policy less it": texts("lead", outcome.difference, policy),
        }

    @property
    def recommendations(self) -> list[str]:
        """For each line of the verdict. Only a gain that held-out patients show is a reason for change."""
        otherwise = "no one treatment over the others" if self.is_trial else "no change from usual care"
        tables = *(one.verdict for one in reversed(self.leading)), self.fixed_verdict
        advice = "the rule", "the full policy", f"one treatment for all: {self.best_fixed}"
        is_better = [(table["verdict"] == "better").to_numpy() for table in tables]
        return np.select(is_better, advice, otherwise).tolist()

    @property
    def abstract(self) -> list[str]:
        data, (policy, _) = self.data, self.leading
        patients, outcome = len(np.unique(data.subjects)), self.assessment.question.outcome
        design = "a randomized trial" if self.is_trial else "an observational study"
        decisions = "" if data.schema.protocol.is_single else f", with {len(data):,} decisions"
        sentences = [
            f"We learned a treatment policy from {design} of {patients:,} patients{decisions}, and "
            f"judged it on patients who had no part in choosing it. The outcome is the {outcome.name}.",
            outcome.caveat,
        ]
        lines = policy.verdict.assign(advice=self.recommendations, place=range(len(policy.verdict)))
        for line in lines.nlargest(_MOST_NAMED, "episodes").sort_index().itertuples():
            whose = f"In group {as_text(line.group)} ({line.episodes:,}), the" if len(lines) > 1 else "The"
            if not line.supported:
                sentences.append(
                    f"{whose} data cannot support an estimate against {policy.question.baseline}."
                )
                continue
            finding = f"{_VERDICTS[line.verdict]} {policy.question.baseline}"
            sentences.append(f"{whose} policy {finding}: {policy.question.figures(line)}.")
            fixed = self.over_fixed.verdict.iloc[line.place]
            if not self.is_trial and fixed["supported"]:
                difference = outcome.difference(*fixed[["gain", "lower", "upper"]])
                sentences.append(
                    f"It {_VERDICTS[fixed['verdict']]} {self.over_fixed.question.baseline}: {difference}."
                )
            sentences.append(f"We recommend {line.advice}.")
        if len(lines) > _MOST_NAMED:
            sentences.append(f"The other {len(lines) - _MOST_NAMED} groups are in the tables.")
        if not self.is_trial:
            sentences.append("These estimates assume that the state holds all that drove the decisions.")
        return list(filter(None, sentences))
