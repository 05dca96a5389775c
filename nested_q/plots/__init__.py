"""Plots. Each draws on `ax`, or on a new figure, and returns the axes, or a list of several.

`q_bands`, `contrast` and `policy` sweep columns over the range that `group` has in `data`. The other
columns take the value given in `at`, or else the group's median or commonest category.
"""

from ._checks import usual_care
from ._model import contrast, contrasts, convergence, patient, policy, q_bands
from ._results import calibration, comparison, evaluation, shap

__all__ = [
    "calibration",
    "comparison",
    "contrast",
    "contrasts",
    "convergence",
    "evaluation",
    "patient",
    "policy",
    "q_bands",
    "shap",
    "usual_care",
]
