"""Joint draws of Q, and the intervals, contrasts and decisions derived from them."""

from ._draws import Draws, Interval, Posterior

__all__ = ["Draws", "Interval", "Posterior"]
