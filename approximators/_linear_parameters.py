"""A fitted linear model's coefficients and variance components, by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._actions import PARTS
from ._coding import Coding
from ._gaussian.description import by_draw, scale_parameters
from ._gaussian.terms import StateTerms
from .base import Parameter

Array = NDArray[np.float64]


class Description(NamedTuple):
    """What it takes to name the parameters. Files of format 1 have none."""

    coding: Coding
    terms: StateTerms
    exchangeable: dict[str, list[int]]
    """Each such factor's components."""


class Labels(NamedTuple):
    columns: Sequence[str]
    actions: Sequence[object]
    components: Sequence[object]


def _by_draw(by_sample: Array, state: Mapping[str, Array]) -> Array:
    return by_draw(by_sample, state["coefficients"].shape[1])


def as_fitted(
    state: Mapping[str, Array], terms: StateTerms, labels: Labels
) -> dict[str, dict[str, Parameter]]:
    """By ArviZ group. Coefficients apply to the centred columns, or standardized inputs."""
    per_column = np.r_[1.0, state["gain"]]
    coefficients = np.moveaxis(state["coefficients"] * per_column, 0, 1)[None]
    axes = {"action": labels.actions, "feature": ["intercept", *labels.columns]}
    posterior = {"shared": Parameter(coefficients[:, :, 0], axes)}
    posterior |= scale_parameters(state, coefficients.shape[1], terms, labels.components)
    if len(labels.components) > 1:
        posterior["deviation"] = Parameter(
            coefficients[:, :, 1:], {"foreground": labels.components[1:], **axes}
        )
    if "nuts_prior" not in state:
        return {"posterior": posterior}
    chains = {
        "scale": Parameter(state["nuts_prior"], posterior["scale"].axes),
        "noise": Parameter(state["nuts_noise"], {"group": labels.components}),
    }
    groups = {"posterior": posterior, "regression": chains}
    if "nuts_diverging" in state:
        groups["regression_stats"] = {"diverging": Parameter(state["nuts_diverging"], {})}
    return groups


def in_data_units(
    state: Mapping[str, Array], description: Description, labels: Labels, are_inputs: bool
) -> dict[str, Parameter]:
    """Slopes per unit of each column, and intercepts where all columns are 0.

    Args:
        are_inputs: Whether the columns are the standardized inputs, and not a formula's or a basis's.
    """
    coding, terms, exchangeable = description
    slope, zero = state["gain"], -state["column_mean"] * state["gain"]
    if are_inputs:
        slope = slope * coding.inverse_scale
        zero = zero - slope * coding.mean
    features = {"feature": ["intercept", *labels.columns]}
    convert = np.diag(np.r_[1.0, slope])
    convert[0, 1:] = zero
    coefficients = np.moveaxis(state["coefficients"] @ convert.T, 0, 1)[None]
    components = ["shared", *map(str, labels.components[1:])]
    found = {
        "coefficient": Parameter(
            coefficients, {"component": components, "action": labels.actions, **features}
        )
    }

    pooled = {level for levels in exchangeable.values() for level in levels}
    sources = {components[c]: c for c in range(1, len(components)) if c not in pooled}
    sources |= {name: levels[0] for name, levels in exchangeable.items()}
    if not sources:
        return found
    parts = ["all actions", *(PARTS[code] for code in state["action_parts"])]
    scales = state["prior"][:, list(sources.values())].reshape(
        len(state["prior"]), len(sources), len(parts), -1
    )
    scales = scales[..., terms.of_features(len(convert))]
    # The coefficients are independent about the origin, and so correlated about the data's zero.
    loadings = scales * np.r_[1.0, zero - state["origin"]]
    level = np.linalg.norm(loadings, axis=-1, keepdims=True)
    axes = {"source": list(sources), "part": parts, **features}
    found["sd"] = Parameter(_by_draw(np.concatenate([level, scales[..., 1:] * slope], axis=-1), state), axes)
    if exchangeable and len(slope):
        correlations = (loadings[..., 1:] / level.clip(1e-300))[:, -len(exchangeable) :, 0] * (slope > 0)
        axes = {"factor": list(exchangeable), "slope": list(labels.columns)}
        found["correlation"] = Parameter(_by_draw(correlations, state), axes)
    return found
