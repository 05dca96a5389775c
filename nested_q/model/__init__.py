"""The estimator: its settings, the course of a fit, and its file."""

from ._estimator import NFQI, Progress, load

__all__ = ["NFQI", "Progress", "load"]
