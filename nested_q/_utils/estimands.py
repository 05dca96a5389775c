"""One wording for what a value is a value of, so that two that cannot be compared never look alike."""

from __future__ import annotations

import math
from typing import Any


def estimand(policy: str, gamma: float, horizon: float = math.inf, is_single: bool = False) -> dict[str, Any]:
    """For a table's `attrs`."""
    steps = (
        "an endless horizon" if math.isinf(horizon) else f"a horizon of {horizon} step{'s' * (horizon > 1)}"
    )
    return {
        "value": f"Mean reward of {policy.rstrip(',')}"
        if is_single
        else f"Mean discounted return of {policy} over {steps}, gamma {gamma:g}",
        "gamma": float(gamma),
        "horizon": horizon,
    }
