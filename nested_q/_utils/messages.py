"""Numbers in messages."""

import math
import re


def without_numbers(message: object) -> str:
    return re.sub(r"-?\d[\d.e+-]*", "", str(message))


def with_interval(value: float, lower: float, upper: float) -> str:
    """All to the decimals that give the interval's width two digits."""
    if not 0 < upper - lower < math.inf:
        return f"{value:.3g}"
    decimals = max(0, 1 - math.floor(math.log10(upper - lower)))
    return "{} ({} to {})".format(*(f"{one:z.{decimals}f}" for one in (value, lower, upper)))
