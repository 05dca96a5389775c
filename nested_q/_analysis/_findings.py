"""The parts of an analysis that its report reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import pandas as pd

from ..comparison import Comparison
from ..comparison._choice import Choice
from ..comparison._rules import DifferentRules
from ..ope import Assessment
from ..transitions import Transitions

NO_CHANGE = "no change from usual care"


class Findings(NamedTuple):
    """Text stands for a part that could not be done, and says why."""

    data: Transitions
    choice: Choice
    assessment: Assessment
    comparison: Comparison | str
    groups: DifferentRules | str
    settings: dict[str, Any]
    """Those of `analyze`."""

    def recommendations(self, of_rule: pd.DataFrame) -> list[str]:
        """For each line of the verdict. Only a gain that held-out patients show is a reason for change."""
        return [
            "the rule" if rule == "better" else "the full policy" if policy == "better" else NO_CHANGE
            for policy, rule in zip(self.assessment.verdict["verdict"], of_rule["verdict"], strict=True)
        ]
