"""Off-policy evaluation: what a policy would have earned, from logs of another."""

from ._evaluation import evaluate
from ._policies import Policy

__all__ = ["Policy", "evaluate"]
