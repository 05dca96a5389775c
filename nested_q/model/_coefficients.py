"""A linear model's coefficients and variance components, as one table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from .._fqi.qfunction import QFunction
from .._patients.memory import Memory, effect_names
from .._tables.labels import label_array, position_of
from ..approximators._checks import check_level
from ..approximators.base import Parameter
from ..posterior import Draws
from ._fitted import Fitted

_PLACES: dict[str, Callable[..., tuple]] = {
    "coefficient": lambda component, action, feature: (component, action, feature),
    "sd": lambda source, part, feature: (source, part, feature),
    "correlation": lambda factor, slope: (factor, "all actions", f"intercept, {slope}"),
    "noise": lambda group: (str(group), "all actions", "residual"),
}
"""From a parameter's axes to the table's group, action and term."""
_FIGURES = ["mean", "sd", "lower", "upper"]
_DRAWS = 4000


def _lines(parameters: Mapping[str, Parameter], method: str, level: float) -> pd.DataFrame:
    labels, columns = [], []
    for name, place in _PLACES.items():
        if name in parameters:
            draws, axes = parameters[name]
            draws = draws.reshape(draws.shape[0] * draws.shape[1], -1)
            is_kept = np.count_nonzero(draws, axis=0) > 0  # Terms that do not vary are left out.
            if name == "noise":  # So are groups that have the shared noise level.
                is_kept[1:] = ~np.isclose(draws[:, 1:], draws[:, :1], rtol=1e-9, atol=0).all(0)
            every = pd.MultiIndex.from_product(
                [pd.Index(a, dtype=object, tupleize_cols=False) for a in axes.values()]
            )
            labels += [(name, *place(*at)) for at in every[is_kept]]
            columns.append(draws[:, is_kept])
    found = Draws(np.hstack(columns), pd.RangeIndex(len(labels)), method).summary(level)
    table = pd.DataFrame(labels, columns=["parameter", "group", "action", "term"])
    table[_FIGURES], table.attrs = found[_FIGURES], found.attrs
    # It follows from a mode, so its draws do not show how uncertain it is.
    table.loc[table["parameter"] == "correlation", _FIGURES[1:]] = np.nan
    return table


def _of_phases(q: QFunction, fit: Fitted, level: float, baseline: int | None) -> pd.DataFrame:
    tables = {}
    for phase, approximator in q.phases:
        labels = q.scaler.names, fit.schema.actions, phase.component_labels(q.grouping)
        parameters = approximator.parameters(*labels).get("posterior", {})
        if "coefficient" not in parameters:
            raise ValueError(
                "This model's file does not hold the coefficients' units. Fit it again, or use to_arviz()."
                if "shared" in parameters
                else f"{type(approximator).__name__} has no coefficients. HierarchicalLinear has."
            )
        if baseline is not None:
            draws, axes = parameters["coefficient"]
            others = np.arange(draws.shape[-2])[:, None] != baseline
            parameters["coefficient"] = Parameter(draws - others * draws[..., [baseline], :], axes)
        tables[phase.name] = _lines(parameters, fit.method, level)
    table = pd.concat(tables, names=["phase"]).reset_index("phase", drop=len(tables) == 1)
    return table.reset_index(drop=True)


def _of_patients(fit: Fitted, memory: Memory, level: float) -> pd.DataFrame:
    """The variance components of the outcomes, and not of Q. The mean is the maximum-likelihood estimate."""
    lines, rng, ends = [], np.random.default_rng(0), [(1 - level) / 2, (1 + level) / 2]
    for trait in memory.traits:
        names, unit = effect_names(trait, memory.coding, fit.plain_schema), trait.unit(memory.coding)
        covariances, noise = trait.model.draws(_DRAWS, rng)
        covariances, noise = np.r_[trait.model.covariance[None], covariances], np.r_[trait.model.noise, noise]
        spreads = np.sqrt(covariances.diagonal(0, 1, 2))
        found = {("sd", name): unit * own for name, own in zip(names, spreads.T, strict=True)}
        for i, j in combinations(range(len(names)), 2):
            products = spreads[:, i] * spreads[:, j] + 1e-300
            found["correlation", f"{names[i]}, {names[j]}"] = covariances[:, i, j] / products
        found["noise", names[0].replace("level", "residual", 1)] = unit * noise
        lines += [
            (parameter, "patient", "all actions", term, own[0], own[1:].std(), *np.quantile(own[1:], ends))
            for (parameter, term), own in found.items()
        ]
    return pd.DataFrame(lines, columns=["parameter", "group", "action", "term", *_FIGURES])


def coefficient_table(fit: Fitted, level: float, baseline: Any) -> pd.DataFrame:
    check_level(level)
    baseline = None if baseline is None else position_of(baseline, fit.schema.actions, "action")
    if not (fit.memory and fit.memory.traits):
        return _of_q(fit, level, baseline)
    patients = _of_patients(fit, fit.memory, level)
    if not any(name.endswith("shared") for name in fit.q.parameters(fit.schema.actions).get("posterior", ())):
        return patients
    table = pd.concat([of_q := _of_q(fit, level, baseline), patients], ignore_index=True)
    table.attrs = of_q.attrs
    return table


def _of_q(fit: Fitted, level: float, baseline: int | None) -> pd.DataFrame:
    """A stage has lines only for the actions that it offers, and none without the baseline."""
    if not fit.q.stages:
        return _of_phases(fit.q, fit, level, baseline)
    tables: dict[int | str, pd.DataFrame] = (
        {"all": _of_phases(fit.q, fit, level, baseline)} if fit.q.phases else {}
    )
    for number, q in enumerate(fit.q.stages, 1):
        if baseline is not None and not q.supported[:, baseline].any():
            continue
        table, absent = (
            _of_phases(q, fit, level, baseline),
            label_array(fit.schema.actions)[~q.supported.any(0)],
        )
        tables[number] = table[~table["action"].isin(absent.tolist())]
    return pd.concat(tables, names=["stage"]).reset_index("stage").reset_index(drop=True)
