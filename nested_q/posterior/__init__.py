"""Joint draws of Q, and the intervals, contrasts and decisions derived from them."""

from .._utils.arrays import Array as Array
from ..approximators._checks import check_level as check_level
from ._draws import RULES, Draws, Interval, Posterior

__all__ = ["RULES", "Draws", "Interval", "Posterior"]
