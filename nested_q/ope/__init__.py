"""Off-policy evaluation: what a policy would have earned, from logs of another."""

from ._assessment import Assessment, assess
from ._evaluation import evaluate
from ._markov import check_markov
from ._policies import Policy

__all__ = ["Assessment", "Policy", "assess", "check_markov", "evaluate"]
