"""The terms of a nested regression: a part of the action basis times a term of the state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._actions import PARTS
from ..base import Design


class StateTerms(NamedTuple):
    """The runs of features that each have a scale of their own, and how each may vary.

    Term 0 is the constant. In the whole model, term t of part p is number p·len(names) + t.
    """

    names: tuple[str, ...] = ("intercept", "state")
    starts: tuple[int, ...] = (0, 1)
    """Each one's first feature."""
    by_group: tuple[bool, ...] = (True, True)
    by_action: tuple[bool, ...] = (True, True)

    def of_features(self, n_features: int) -> NDArray[np.int64]:
        return np.searchsorted(self.starts, np.arange(n_features), side="right") - 1

    def is_fitted(self, design: Design) -> NDArray[np.bool_]:
        """(component, term of the whole model)"""
        basis = design.action_basis
        fitted = np.zeros((design.n_components, basis.n_parts, len(self.names)), dtype=bool)
        fitted[not design.shared :, basis.whole_parts] = True
        fitted[1:] &= self.by_group
        fitted[:, 1:] &= self.by_action
        return fitted.reshape(design.n_components, -1)


def term_names(state_terms: Sequence[str], codes: NDArray[np.int64]) -> list[str]:
    """Of the whole model, whose action basis has the parts with these codes."""
    parts = [PARTS[code] for code in codes]
    return [*state_terms, *(n for part in parts for n in (part, *(f"{t}:{part}" for t in state_terms[1:])))]
