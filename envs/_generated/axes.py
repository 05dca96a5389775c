"""The ways in which problems differ. A family is one level of one axis."""

from __future__ import annotations

from typing import Any

import numpy as np

AXES: dict[str, tuple[Any, ...]] = {
    "columns": ("1 to 3", "4 to 8", "9 to 30"),
    "extras": ("none", "idle", "correlated", "skewed"),
    "kinds": ("continuous", "few-valued", "mixed", "cumulative dose"),
    "form": ("linear", "smooth", "cut points", "products"),
    "steps": ("1", "2 to 4", "5 to 10", "11 to 30"),
    "endings": ("planned", "unmarked", "several plans", "overstays", "death or discharge", "dropout"),
    "time": ("steady", "first visit", "drift"),
    "outcome": ("each step", "at the end", "yes or no", "rare", "far from zero"),
    "habit": ("randomized", "linear", "nonlinear", "nearly deterministic", "started once"),
    "actions": ("2", "3 to 6", "8 to 25", "two columns"),
    "effect": ("none", "small", "large", "harmful where rare"),
    "foreground": ("alike", "one rule", "differs widely"),
    "patients": ("alike", "own level", "own response"),
    "episodes": (150, 500, 2000),
}


def draw_levels(seed: int, fixed: dict[str, Any]) -> dict[str, Any]:
    """Each axis has a stream of its own, so fixing one, or adding one at the end, changes no other."""
    for axis, level in fixed.items():
        if axis not in AXES:
            raise ValueError(f"There is no axis {axis!r}. The axes are {', '.join(AXES)}.")
        if level not in AXES[axis]:
            raise ValueError(f"{axis} must be one of {', '.join(map(repr, AXES[axis]))}, not {level!r}.")
    return {
        axis: fixed.get(axis, levels[np.random.default_rng([seed, 0, number]).integers(len(levels))])
        for number, (axis, levels) in enumerate(AXES.items())
    }


def count(level: str, rng: np.random.Generator) -> int:
    """A number in a range such as "4 to 8"."""
    low, _, high = level.partition(" to ")
    return int(rng.integers(int(low), int(high or low) + 1))
