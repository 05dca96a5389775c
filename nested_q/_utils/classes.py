"""The function classes by their short names. None is imported until it is asked for."""

from typing import Any

from .. import approximators

APPROXIMATORS = {
    "linear": "HierarchicalLinear",
    "neural": "BayesianNeural",
    "gp": "GaussianProcess",
    "forest": "RandomForest",
}


def approximator(name: str) -> Any:
    """With its default settings."""
    return getattr(approximators, APPROXIMATORS[name])()
