"""What an analysis found."""

from __future__ import annotations

import os
from dataclasses import dataclass

import pandas as pd

from .._rules.leaves import words
from .._utils.html import preformatted
from .._utils.messages import with_interval
from ..comparison import Comparison
from ..comparison._rules import DifferentRules
from ..model import NFQI
from ..model._estimator import fitted
from ._findings import Findings


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """What `analyze` found. It prints as its recommendation, its verdicts and its rule."""

    model: NFQI
    """Fitted to all the data."""
    verdict: pd.DataFrame
    """One line per group, as `ope.assess` gives it."""
    rule: NFQI
    """The same model with `rule_depth`: it prints in words, predicts and is saved."""
    rule_verdict: pd.DataFrame
    notes: list[str]
    """The warnings."""
    _findings: Findings

    @property
    def markov(self) -> pd.DataFrame:
        """As `ope.check_markov` gives it."""
        return self._findings.assessment.markov

    @property
    def comparison(self) -> Comparison | None:
        """None where the data are too few."""
        return None if isinstance(found := self._findings.comparison, str) else found

    @property
    def different_rules(self) -> DifferentRules | None:
        """None where the question does not arise, as with one group."""
        return None if isinstance(found := self._findings.groups, str) else found

    def __repr__(self) -> str:
        of_rule = [
            f"{line.group}: {line.verdict}"
            + f", gain {with_interval(line.gain, line.lower, line.upper)}" * bool(line.supported)
            for line in self.rule_verdict.itertuples()
        ]
        found, fit = self._findings, fitted(self.rule)
        advice = zip(self.verdict["group"], found.recommendations(self.rule_verdict), strict=True)
        parts = [
            "\n".join(["Recommended", *(f"{group}: {text}" for group, text in advice)]),
            found.choice.account,
            str(found.assessment),
            words(fit.leaves, fit.schema),
            "\n".join(["The rule against usual care", *of_rule]),
        ]
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return preformatted(repr(self))

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        from ._page import write

        write(path, self._findings, self.rule, self.rule_verdict, self.notes)
