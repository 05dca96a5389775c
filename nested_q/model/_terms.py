"""Whether each term of a formula varies. One regression cannot tell, since it may see one stage or group."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import pandas as pd

from ..approximators._coding import Column
from ..errors import DataError, FitWarning
from ..transitions import Transitions
from ._stack import Stack


def require_varying_terms(approximator: Any, data: Transitions) -> None:
    """A part of the subjects may lack a rare value by chance, as a fold does, so there it only warns."""
    for member in approximator.classes() if isinstance(approximator, Stack) else ():
        require_varying_terms(member, data)
    approximator = getattr(approximator, "regression", approximator)
    if not isinstance(getattr(approximator, "formula", None), str):
        return
    from ..approximators._formula import FormulaColumns  # Formulaic and Pyro are slow to import.
    from ..approximators.linear import HierarchicalLinear

    if not isinstance(approximator, HierarchicalLinear):
        return
    columns = [Column.of(column.name, column.levels) for column in data.schema.columns]
    states = pd.DataFrame(
        {
            name: values if levels is None else pd.Categorical.from_codes(values.astype(int), levels)
            for (name, levels), values in zip(columns, data.states[data.usable].T, strict=True)
        }
    )
    found = FormulaColumns(approximator.formula, columns, states, data.subjects[data.usable]).constant_terms
    if found:
        problem = f"The formula's {', '.join(found)} is the same in every row"
        if np.bincount(data.subjects).all():
            raise DataError(f"{problem}, so it can have no effect. Correct it, or leave it out.")
        warnings.warn(
            f"{problem} of this part of the data, so it has no effect. Fit on more subjects, or drop it.",
            FitWarning,
            stacklevel=4,
        )
