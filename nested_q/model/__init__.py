"""The estimator: its settings, the course of a fit, and its file."""

from ._estimator import NFQI, Progress, load
from ._stack import Stack

__all__ = ["NFQI", "Progress", "Stack", "load"]
