"""Joint draws of Q, and the intervals, contrasts and decisions derived from them."""

from ._draws import RULES, Draws, Interval, Posterior

__all__ = ["RULES", "Draws", "Interval", "Posterior"]
