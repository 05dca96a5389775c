"""The kinds of NumPy array that the packages pass around."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Codes = NDArray[np.int64]
Flags = NDArray[np.bool_]

_MOST_INDICATED = 16
"""Groups or actions that get an input of their own: the commonest."""


def commonest(codes: Codes) -> Array:
    """(row, code) indicators."""
    return (codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:_MOST_INDICATED]).astype(float)
