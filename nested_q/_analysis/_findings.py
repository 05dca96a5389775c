"""The parts of an analysis that its report reads."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..comparison import Comparison
from ..comparison._choice import Choice
from ..comparison._rules import DifferentRules
from ..ope import Assessment
from ..transitions import Transitions


class Findings(NamedTuple):
    """Text stands for a part that could not be done, and says why."""

    data: Transitions
    choice: Choice
    assessment: Assessment
    comparison: Comparison | str
    groups: DifferentRules | str
    settings: dict[str, Any]
    """Those of `analyze`."""
