"""Seeds, for work whose parts must share one."""

import numpy as np


def drawn(seed: int | None) -> int:
    """None gives a new one each time."""
    return int(np.random.default_rng().integers(2**31)) if seed is None else seed
