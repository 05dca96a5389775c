"""States for a plot: some columns sweep over their range while the others stay fixed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._tables.labels import is_one_label, label_array, position_of
from .._utils.arrays import Array, Codes
from ..errors import DataError
from ..model import NFQI
from ..model._estimator import fitted
from ..posterior import Posterior
from ..transitions import Transitions
from ..transitions._stages import without_stages

_POINTS = 41
_TAIL = 0.01
"""The share of a column's values at each end that the sweep leaves out."""


@dataclass(frozen=True)
class Sweep:
    name: Hashable
    positions: Array
    """Numbers, or the codes of categories."""
    levels: tuple[Any, ...] | None


@dataclass(frozen=True)
class Grid:
    sweeps: list[Sweep]
    q: Posterior
    """At every combination of the sweeps; the first varies fastest."""
    group: Any
    fixed: dict[Hashable, Any]
    logged: Array
    """The group's logged values of the swept columns."""
    offered: Codes
    """The actions of the stage."""


def sweep(
    model: NFQI,
    data: Transitions,
    names: Sequence[Hashable],
    group: Any,
    at: Mapping[Hashable, Any] | None,
    stage: int | None,
) -> Grid:
    """Other columns take the value in `at`, or else the group's median or commonest category."""
    fit, (states, groups, _) = fitted(model).locate_logged(data)
    schema, at = without_stages(fit.schema), dict(at or {})
    if fit.schema.has_stages:
        last = len(fit.q.stages) or int(states[:, -1].max())
        if (stage := stage if fit.q.stages or stage is not None else 1) not in range(1, last + 1):
            raise DataError(f"A plot shows one stage. Give stage= from 1 to {last}.")
        states, groups = states[states[:, -1] == stage, :-1], groups[states[:, -1] == stage]
    swept = [position_of(name, schema.names, "state column") for name in names]
    given = [position_of(name, schema.names, "state column") for name in at]
    if len({*swept, *given}) < len(swept) + len(given):
        raise DataError("A column can be on one axis or in `at`, but not in two of those places.")
    if not is_one_label(group, schema.groups):
        raise DataError("A plot shows one group. Give one label.")
    grouping, (code,) = schema.grouping.read(group, pd.DataFrame(index=[0]))
    label = grouping.labels[code]
    # A typical level stands for all of its column's.
    levels = grouping.levels[code]
    own = states[((grouping.levels == levels) | (levels < 0)).all(1)[groups]]
    if not len(own):
        raise DataError(f"The data have no row of group {label!r} to take ranges from.")

    sweeps = []
    for position in swept:
        column, values = schema.columns[position], own[:, position]
        positions = _range(values) if column.levels is None else np.arange(float(len(column.levels)))
        sweeps.append(Sweep(column.name, positions, column.levels))
    fixed = {
        column.name: at.get(column.name, _typical(values, column.levels))
        for column, values in zip(schema.columns, own.T, strict=True)
        if column.name not in names
    }
    meshes = np.meshgrid(*(one.positions for one in sweeps))
    varied = {
        one.name: mesh.ravel() if one.levels is None else label_array(one.levels)[mesh.ravel().astype(int)]
        for one, mesh in zip(sweeps, meshes, strict=True)
    }
    q = model.posterior(pd.DataFrame(varied | fixed), label, stage=stage)
    if stage is None or not fit.schema.has_stages:
        return Grid(sweeps, q, label, fixed, own[:, swept], np.arange(len(schema.actions)))
    varying = np.array(schema.names, object)[np.ptp(states, axis=0) > 0]
    fixed = {name: value for name, value in fixed.items() if name in varying}
    offered = np.flatnonzero((fit.q.stages[stage - 1] if fit.q.stages else fit.q).supported.any(0))
    return Grid(sweeps, q, f"{label}, stage {stage}", fixed, own[:, swept], offered)


def _range(values: Array) -> Array:
    """The values themselves where they are few, or else even steps; without outliers if any range is left."""
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL], method="inverted_cdf")
    distinct = np.unique(values if low == high else values.clip(low, high))
    return distinct if len(distinct) <= _POINTS else np.linspace(distinct[0], distinct[-1], _POINTS)


def _typical(values: Array, levels: tuple[Any, ...] | None) -> Any:
    return float(np.median(values)) if levels is None else levels[np.bincount(values.astype(int)).argmax()]
