"""Clinical problems whose structure, and not only their noise, comes from a seed."""

from .problem import GeneratedProblem

__all__ = ["GeneratedProblem"]
