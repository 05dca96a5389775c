"""A whole study in one call: the choice of a model, its verdict, a rule in words, and the report."""

from ._analyze import analyze
from ._result import Analysis

__all__ = ["Analysis", "analyze"]
