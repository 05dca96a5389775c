"""Q for groups that were never logged: other combinations of the known levels, and new levels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import numpy as np

from .._tables.columns import listed
from .._tables.groups import Grouping
from .._tables.labels import folded
from .._tables.schema import Schema
from .._tables.units import Units
from .._utils.arrays import Array
from ..errors import DataError
from .constraints import Mask
from .qfunction import QFunction
from .schemes import Phase

_FEWEST_DEGREES = 3
"""Of freedom. With fewer, a new level's draws would have no variance."""


def new_level_weights(n_levels: int, n_draws: int, rng: np.random.Generator) -> Array:
    """(level, draw) weights that mix the known levels' terms into those of a new level.

    Given K draws u_k from a centred normal prior, Σ z_k u_k / √K has their covariance, and the factor
    √(K / χ²_K) allows for the error of a scale that is known from K levels. The u_k are posterior draws,
    so that this needs nothing of the function class. Pairs of draws have opposite signs, so that the mean
    is nearly a typical level's.

    References:
        Gelman et al. (2013), Bayesian Data Analysis, 3rd edition, sections 3.2 and 5.4.
    """
    pairs, degrees = -(-n_draws // 2), max(n_levels, _FEWEST_DEGREES)
    weights = rng.standard_normal((n_levels, pairs)) * np.sqrt(
        degrees / rng.chisquare(degrees, pairs) / n_levels
    )
    return np.stack([weights, -weights], axis=2).reshape(n_levels, -1)[:, :n_draws]


def _generator(seed: int | None, column: int, level: Any) -> np.random.Generator:
    """The same for a level in every call and process, however it is spelled."""
    text = str(int(level) if isinstance(level, float) and level.is_integer() else folded(level))
    digest = blake2b(text.encode(), digest_size=8).digest()
    return np.random.default_rng([seed or 0, column, int.from_bytes(digest)])


def _serving(phase: Phase, grouping: Grouping, added: range, n_draws: int, seed: int | None) -> Phase:
    if not phase.level_components:
        return replace(
            phase, components_of=phase.components_of | dict.fromkeys(added, phase.components_of[0])
        )
    components_of, mixtures = dict(phase.components_of), dict(phase.mixtures)
    for group in added:
        components_of[group], mixtures[group] = (0,) * phase.shared, {}
        for column, part in enumerate(grouping.parts(grouping.labels[group])):
            components, level = phase.level_components[column], grouping.levels[group, column]
            if level >= 0 and components[level]:
                components_of[group] += (int(components[level]),)
            elif level < 0 and part is not None:
                known = components[components > 0].tolist()
                weights = new_level_weights(len(known), n_draws, _generator(seed, column, part))
                mixtures[group] |= zip(known, weights, strict=True)
    return replace(phase, components_of=components_of, mixtures=mixtures)


def _require_a_prior(schema: Schema, added: range, scheme: str) -> None:
    grouping, scaled = schema.grouping, [c.name for c in schema.columns if c.scaled_within_groups]
    for group in added:
        label = grouping.labels[group]
        if scheme == "separate":
            subject = (
                "a typical level"
                if label == grouping.background
                else f"group {label!r}, which was not logged"
            )
            raise DataError(
                f"scheme='separate' shares nothing, so it has no Q for {subject}. Use scheme='joint'."
            )
        if scaled and label != grouping.background:
            raise DataError(
                f"Group {label!r} was not logged, so its scale of {listed(scaled)} is unknown. "
                "Convert that column to one unit yourself, and fit without scale_within_groups."
            )
        for column, level in zip(grouping.columns, grouping.levels[group], strict=True):
            if level < 0 and len(column.levels) == 1:
                raise DataError(
                    f"The model has seen only {column.levels[0]!r}, so it cannot tell how a new group such "
                    f"as {label!r} would differ. Fit it on several groups."
                )


def serving(q: QFunction, schema: Schema, settings: Mapping[str, Any]) -> QFunction:
    """The same Q, for a schema that has further groups at its end."""
    added, grouping = range(len(q.supported), len(schema.groups)), replace(q.grouping, labels=schema.groups)
    _require_a_prior(schema, added, settings["scheme"])
    rows = [(0, len(added)), (0, 0)]
    return replace(
        q,
        grouping=grouping,
        units=Units(np.pad(q.units.slope, rows, constant_values=1), np.pad(q.units.shift, rows)),
        phases=[
            (_serving(phase, grouping, added, q.n_draws, settings["seed"]), fit) for phase, fit in q.phases
        ],
        supported=np.r_[q.supported, np.tile(q.supported.any(0), (len(added), 1))],
        mask=Mask(settings["forbid"], schema),
        stages=[serving(stage, schema, settings) for stage in q.stages],
    )
