"""Checks of the estimator's settings that need no data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from .._factored.model import FactoredModel
from .._fqi.backups import MAXIMA, Maximum
from .._fqi.schemes import SCHEMES
from ..approximators._backfitting import as_approximator
from ..approximators._checks import check_draws, check_gamma, require_choice, require_counts, require_number


def maximum(settings: Mapping[str, Any]) -> Maximum:
    """A model's draws come from one coherent posterior, in which choosing by their mean brings no bias."""
    is_of_policy = isinstance(settings["approximator"], FactoredModel) and settings["backup"] == "debiased"
    return Maximum("recommended" if is_of_policy else settings["backup"], float(settings["pessimism"]))


def check_settings(settings: Mapping[str, Any]) -> None:
    as_approximator(settings["approximator"])
    if settings["dynamics"] is not None:
        as_approximator(settings["dynamics"], "dynamics")
    if isinstance(settings["approximator"], FactoredModel):
        require_choice("With FactoredModel, scheme", settings["scheme"], FactoredModel.SCHEMES)
        if settings["dynamics"] is not None:
            raise ValueError("FactoredModel learns the dynamics itself. Use dynamics=None.")
    if not isinstance(settings["support"], bool | np.bool_ | None):
        require_number("support", settings["support"], "True, False or a probability", 0, 1, closed="left")
    check_gamma(settings["gamma"])
    require_number("tol", settings["tol"], "a positive number", 0, closed="right")
    deviations = "a number of standard deviations from 0"
    require_number("pessimism", settings["pessimism"], deviations, 0, closed="left")
    require_choice("scheme", settings["scheme"], tuple(SCHEMES))
    require_choice("perturbation", settings["perturbation"], ("row", "episode"))
    require_choice("backup", settings["backup"], tuple(MAXIMA))
    if settings["draws"] is not None:
        check_draws(settings["draws"])
    if settings["max_iter"] is not None:
        require_counts(max_iter=settings["max_iter"])
    if settings["seed"] is not None:
        require_number("seed", settings["seed"], "None or a whole number from 0", 0, kind=Integral)
    if (q_range := settings["q_range"]) is not None and not (
        np.shape(q_range) == (2,) and -math.inf < q_range[0] < q_range[1] < math.inf
    ):
        raise ValueError(f"q_range must be finite (low, high) with low < high, not {q_range!r}.")
