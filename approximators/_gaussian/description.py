"""The priors in words, and the scales by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution

from .._blocks import block_size
from ..base import Parameter
from . import priors
from .terms import StateTerms, term_names


def _written(prior: Distribution) -> str:
    values = [getattr(prior, name, None) for name in prior.arg_constraints]
    if not values or any(value is None for value in values):
        return repr(prior)
    return f"{type(prior).__name__}({', '.join(f'{float(value):g}' for value in values)})"  # type: ignore[arg-type]


def describe_priors(stated: priors.Priors | None) -> dict[str, str]:
    priors.check_priors(stated)
    slab = f"HalfNormal({priors.GROUP_PRIOR:g} u)"
    return {
        "u": "the standard deviation of the regression's targets",
        "coefficients": "Normal(0, the scale of their term)",
        "shared level": f"Normal(the targets' mean, {priors.INTERCEPT_SCALE:g} u)",
        "shared_scale": f"HalfNormal({priors.SHARED_PRIOR:g} u)",
        "group_scale": (
            f"{slab}; or, for a foreground group, with probability {priors.ALIKE_PER_TERM:.2g}^terms,\n"
            f"HalfCauchy({priors.SPIKE_LEVEL:g} u) for its level "
            f"and HalfCauchy({priors.SPIKE:g} u) for the rest"
        ),
        "noise": f"HalfNormal({priors.NOISE_PRIOR:g} u)",
        "noise_ratio": f"LogNormal(0, {priors.NOISE_RATIO_PRIOR:g})",
    } | {name: _written(prior) for name, prior in (stated or {}).items()}


def by_draw(by_sample: NDArray[np.float64], draws: int) -> NDArray[np.float64]:
    """As one chain."""
    return by_sample[None, np.arange(draws) // block_size(draws, len(by_sample))]


def scale_parameters(
    state: Mapping[str, Any], draws: int, terms: StateTerms, components: Sequence[object]
) -> dict[str, Parameter]:
    """From the samples of the scales in a class's state, as arrays."""
    axes = {
        "component": ["shared", *map(str, components[1:])],
        "term": term_names(terms.names, state["action_parts"].astype(int)),
    }
    return {
        "scale": Parameter(by_draw(state["prior"], draws), axes),
        "noise": Parameter(by_draw(state["noise"], draws), {"group": components}),
    }


def scales_alone(
    state: Mapping[str, Tensor], draws: int, components: Sequence[object]
) -> dict[str, dict[str, Parameter]]:
    """For a class whose coefficients mean nothing by themselves. A file may not hold the scales."""
    if "action_parts" not in state:
        return {}
    arrays = {name: state[name].cpu().numpy() for name in ("action_parts", "prior", "noise")}
    return {"posterior": scale_parameters(arrays, draws, StateTerms(), components)}
