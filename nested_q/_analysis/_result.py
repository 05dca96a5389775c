"""What an analysis found."""

from __future__ import annotations

import os
from dataclasses import dataclass
from textwrap import fill

import pandas as pd

from .._rules.leaves import words
from .._utils.html import preformatted
from ..comparison import Comparison
from ..comparison._rules import DifferentRules
from ..model import NFQI
from ..model._estimator import fitted
from ._findings import Findings


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """What `analyze` found. It prints as an abstract, its verdicts, its regimes and its rule."""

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

    @property
    def fixed_verdict(self) -> pd.DataFrame:
        """The policy's verdict against the best fixed treatment, which is the worth of personalizing."""
        return self._findings.over_fixed.verdict

    @property
    def best_fixed(self) -> str:
        """That treatment's name in `regimes`."""
        return self._findings.best_fixed

    @property
    def regimes(self) -> pd.DataFrame:
        """For each group and regime, with intervals: its `value`, its `gain` over usual care, its
        `difference` from the first regime, and the learned policy's `lead` over it."""
        return self._findings.regimes

    @property
    def curves(self) -> pd.DataFrame | None:
        """For a `Survival` outcome: the risk by each time under each of those and usual care, with bands."""
        return self._findings.curves

    @property
    def risks(self) -> pd.DataFrame | None:
        """For a `Survival` outcome: the policy's risk difference and ratio by `until`, against usual care and
        against the best fixed treatment."""
        return self._findings.risks

    def __repr__(self) -> str:
        found, fit = self._findings, fitted(self.rule)
        (policy, of_rule), outcome = found.leading, found.assessment.question.outcome
        by_group = [
            f"{line.group}: {line.verdict}"
            + (f", {outcome.difference(line.gain, line.lower, line.upper)}" if line.supported else "")
            for line in of_rule.verdict.itertuples()
        ]
        regimes = pd.DataFrame({"group": found.regimes["group"], **found.regime_texts(found.regimes)})
        parts = [
            fill(" ".join(found.abstract), 100),
            str(policy),
            f"Regimes\n{regimes.to_string(index=False)}" if len(regimes) else "",
            "\n".join([f"The rule against {of_rule.question.baseline}", *by_group]),
            words(fit.leaves, fit.schema, fit.settings["gamma"]),
            found.choice.account,
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        return preformatted(repr(self))

    def report(self, path: str | os.PathLike[str], *, export: str | os.PathLike[str] | None = None) -> None:
        """Write one self-contained HTML page.

        Args:
            export: A folder, which also gets the page's tables as CSV and its pictures as SVG.
        """
        from ._page import write

        write(path, self._findings, self.rule, self.notes, export)
