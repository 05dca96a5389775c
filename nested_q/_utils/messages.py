"""Numbers in messages, and the line that a warning points to."""

import inspect
import math
import re
from traceback import walk_stack


def without_numbers(message: object) -> str:
    return re.sub(r"-?\d[\d.e+-]*", "", str(message))


def with_interval(value: float, lower: float, upper: float) -> str:
    """All to the decimals that give the interval's width two digits."""
    if not 0 < upper - lower < math.inf:
        return f"{value:.3g}"
    decimals = max(0, 1 - math.floor(math.log10(upper - lower)))
    return "{} ({} to {})".format(*(f"{one:z.{decimals}f}" for one in (value, lower, upper)))


def outside() -> int:
    """The `stacklevel` of the first caller that is not in this package."""
    frames = enumerate(walk_stack(inspect.currentframe()))
    return next(
        (n for n, (frame, _) in frames if not frame.f_globals.get("__name__", "").startswith("nested_q.")), 1
    )
