"""Checks of the estimator's settings, alone and against the data."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from .._dynamics.sources import step_regression
from .._fqi.backups import MAXIMA, Maximum
from .._fqi.ranges import Range, range_of
from .._fqi.schemes import BORROWING, SCHEMES
from .._fqi.stages import rows_of
from .._patients.memory import Memory
from .._patients.visits import Visits
from ..approximators._backfitting import as_approximator
from ..approximators._checks import check_draws, check_gamma, require_choice, require_counts, require_number
from ..errors import DataError
from ..transitions import Transitions
from ..transitions._checks import check_data, check_stages, require_transitions
from ..transitions._clock import Clock, timed
from ..transitions._discount import default_gamma
from ..transitions._stages import staged
from ..transitions._time_effects import examined
from ._terms import require_varying_terms


def maximum(settings: Mapping[str, Any]) -> Maximum:
    """A model's draws come from one coherent posterior, in which choosing by their mean brings no bias."""
    is_of_policy = (
        as_approximator(settings["approximator"]).draws_are_of_one_policy and settings["backup"] == "debiased"
    )
    return Maximum("recommended" if is_of_policy else settings["backup"], float(settings["pessimism"]))


def known_range(data: Transitions, settings: Mapping[str, Any]) -> Range:
    """A pessimistic Q is no mean of returns, and may lie below them all."""
    if settings["pessimism"]:
        return Range(None if settings["q_range"] is None else tuple(settings["q_range"]), None)
    return range_of(data, settings["gamma"], settings["q_range"])


def with_discount(settings: Mapping[str, Any], data: Transitions) -> dict[str, Any]:
    require_transitions(data)
    given = settings["gamma"]
    return {**settings, "gamma": default_gamma(data, settings["horizon"]) if given is None else given}


def takes_history(settings: Mapping[str, Any]) -> bool:
    """Whether the classes can take columns that the user has not named."""
    given = (settings[name] for name in ("approximator", "dynamics"))
    return all(as_approximator(one).takes_more_inputs for one in given if one is not None)


def as_fitted(
    data: Transitions, settings: Mapping[str, Any], memory: Memory | None = None
) -> tuple[Transitions, Clock | None]:
    """Checked, and with the found columns and the stage or the visit, where the fit has a use for those."""
    if memory:
        data = memory.added_to(examined(data), Visits.of(data))
    data = checked_data(data, settings)
    if settings["horizon"]:
        return data, None
    clock = Clock.learn(data := timed(data, settings["gamma"]), settings["gamma"])
    # Clipped targets and the link are of all of Q, so the regression fits all.
    is_clipped = settings["q_range"] is not None and np.isfinite(settings["q_range"]).any()
    if clock and (is_clipped or known_range(data, settings).link):
        clock = clock._replace(levels=0 * clock.levels)
    return clock.held_data(data) if clock else data, clock


def checked_data(data: Transitions, settings: Mapping[str, Any]) -> Transitions:
    require_transitions(data)
    horizon, each_group = settings["horizon"], settings["scheme"] not in BORROWING
    check_stages(data, horizon)
    data = staged(data, horizon)
    check_data(data, 0 if horizon else settings["gamma"], each_group)
    for name in ("approximator", "dynamics"):
        require_varying_terms(settings[name], data)
    for stage in range(1, 1 + horizon) if horizon and each_group else ():
        for label in set(data.group_labels) - {
            data.group_labels[g] for g in data.groups[rows_of(data, stage)]
        }:
            raise DataError(
                f"Group {label!r} has no rows in stage {stage}. Use scheme='joint', which borrows."
            )
    return data


def check_settings(settings: Mapping[str, Any]) -> None:
    as_approximator(settings["approximator"])
    step_regression(settings)
    if settings["horizon"] is not None:
        require_counts(horizon=settings["horizon"])
    for name in ("share_stages", "find_history"):
        if not isinstance(settings[name], bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {settings[name]!r}.")
    if settings["find_history"] and not takes_history(settings):
        raise ValueError(
            "find_history=True adds columns, which a formula, a basis, or a kernel, network or regressor "
            "of your own would not know. Name the history yourself, with lags=."
        )
    if settings["share_stages"] and settings["horizon"] is None:
        raise ValueError("share_stages needs stages. Give their number as horizon.")
    if not isinstance(settings["support"], bool | np.bool_ | None):
        require_number("support", settings["support"], "True, False or a probability", 0, 1, closed="left")
    if settings["gamma"] is not None:
        check_gamma(settings["gamma"])
    require_number("tol", settings["tol"], "a positive number", 0, closed="right")
    deviations = "a number of standard deviations from 0"
    require_number("pessimism", settings["pessimism"], deviations, 0, closed="left")
    require_choice("scheme", settings["scheme"], tuple(SCHEMES))
    require_choice("perturbation", settings["perturbation"], ("row", "episode"))
    require_choice("backup", settings["backup"], tuple(MAXIMA))
    if settings["draws"] is not None:
        check_draws(settings["draws"])
    require_counts(
        **{name: settings[name] for name in ("max_iter", "rule_depth") if settings[name] is not None}
    )
    if settings["seed"] is not None:
        require_number("seed", settings["seed"], "None or a whole number from 0", 0, kind=Integral)
    if (q_range := settings["q_range"]) is not None and not (
        np.shape(q_range) == (2,) and q_range[0] < q_range[1]
    ):
        raise ValueError(f"q_range must be (low, high) with low < high, not {q_range!r}.")
