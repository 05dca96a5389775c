"""The priors, in words."""

from __future__ import annotations

from torch.distributions import Distribution

from . import priors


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
