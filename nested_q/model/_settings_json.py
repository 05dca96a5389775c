"""Settings and labels as JSON. Only listed classes are ever built from a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn import compose, kernel_approximation, pipeline, preprocessing
from sklearn.base import BaseEstimator, clone

from .. import approximators
from .._dynamics.factored import FactoredModel
from .._utils.classes import APPROXIMATORS
from ..approximators._given_network import without_redrawn_values
from ..approximators._paper_network import PaperNetwork
from ..errors import ModelFileError
from ._stack import Stack

_BASES = (
    compose.ColumnTransformer,
    kernel_approximation.Nystroem,
    kernel_approximation.RBFSampler,
    pipeline.FeatureUnion,
    pipeline.Pipeline,
    preprocessing.KBinsDiscretizer,
    preprocessing.MinMaxScaler,
    preprocessing.PolynomialFeatures,
    preprocessing.QuantileTransformer,
    preprocessing.SplineTransformer,
    preprocessing.StandardScaler,
)
DISTRIBUTIONS = {
    "Chi2": ("df",),
    "Exponential": ("rate",),
    "FisherSnedecor": ("df1", "df2"),
    "Gamma": ("concentration", "rate"),
    "HalfCauchy": ("scale",),
    "HalfNormal": ("scale",),
    "InverseGamma": ("concentration", "rate"),
    "LogNormal": ("loc", "scale"),
    "Weibull": ("scale", "concentration"),
}
"""Those that suit a scale, and their arguments."""
_PASSING_DEFAULTS = {
    "force_int_remainder_cols": (True, "deprecated"),
    "handle_missing": ("error",),
    "quantile_method": ("warn", "averaged_inverted_cdf"),
}
"""Of arguments that only some versions of scikit-learn have. Files of format 1 hold every default."""


def encode(value: Any) -> Any:
    """Whatever JSON has no type for becomes an object with one key, which names the type."""
    match value:
        case np.generic():
            return encode(value.item())
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [encode(item) for item in value]
        case tuple():
            return {"tuple": encode(list(value))}
        case dict():
            return {"dict": [encode([key, item]) for key, item in value.items()]}
        case np.ndarray():
            return {"array": encode(value.tolist())}
        case pd.Interval():
            return {"interval": encode([value.left, value.right, value.closed])}
        case torch.nn.Module():
            from ._modules_json import (
                encode_module,
            )  # GPyTorch is slow to import.

            return {"torch": encode_module(value)}
        case torch.distributions.Distribution():
            return {"distribution": _encode_distribution(value)}
        case BaseEstimator():
            settings = value.get_params(deep=False)
            _refuse_cache(settings)
            if not type(value).__module__.startswith("nested_q."):
                settings = _without_defaults(type(value), settings)
            return {"estimator": [type(value).__name__, encode(settings)]}
    raise ModelFileError(
        f"A model file holds no code, so it cannot hold the setting {value!r}. Use numbers, text, torch "
        "modules and scikit-learn estimators, or wrap it in a class of your own, for load(classes=...)."
    )


def decode(value: Any, classes: Sequence[type]) -> Any:
    match value:
        case list():
            return [decode(item, classes) for item in value]
        case {"tuple": items}:
            return tuple(decode(items, classes))
        case {"dict": items}:
            return dict(decode(items, classes))
        case {"array": items}:
            return np.array(decode(items, classes))
        case {"interval": items}:
            return pd.Interval(*items)
        case {"torch": encoded}:
            from ._modules_json import decode_module

            return decode_module(encoded, classes)
        case {"distribution": [name, arguments, is_double]}:
            return build_distribution(name, arguments, torch.float64 if is_double else torch.float32)
        case {"estimator": [name, encoded]}:
            settings = decode(encoded, classes)
            _refuse_cache(settings)
            return _build(_find_class(name, classes), settings)
    return value


def fingerprint(settings: Mapping[str, Any]) -> Any:
    """Equal for settings that give the same fit, though each run builds a network with new weights."""
    settings = dict(settings)
    for name, value in settings.items():
        network = getattr(value, "network", None)
        if isinstance(network, torch.nn.Module) and isinstance(value, approximators.BayesianNeural):
            settings[name] = clone(value).set_params(network=without_redrawn_values(network))
    return encode(settings)


def _encode_distribution(distribution: torch.distributions.Distribution) -> list[Any]:
    import pyro.distributions

    name = type(distribution).__name__
    standard = [getattr(library, name, None) for library in (torch.distributions, pyro.distributions)]
    if (
        name not in DISTRIBUTIONS
        or type(distribution) not in standard
        or distribution.batch_shape.numel() != 1
    ):
        raise ModelFileError(
            f"A model file cannot hold the distribution {distribution!r}. Use one of Pyro's "
            f"{', '.join(DISTRIBUTIONS)}, with a single number for each argument."
        )
    arguments = [getattr(distribution, argument) for argument in DISTRIBUTIONS[name]]
    return [name, [argument.item() for argument in arguments], arguments[0].dtype == torch.float64]


def build_distribution(name: str, arguments: list[float], dtype: torch.dtype) -> Any:
    import pyro.distributions

    if name not in DISTRIBUTIONS:
        raise ModelFileError(f"It uses the distribution {name}, which this version does not build.")
    return getattr(pyro.distributions, name)(*torch.tensor(arguments, dtype=dtype, device="cpu"))


def _without_defaults(kind: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Another version of the class's library may not know them."""
    defaults = {name: repr(argument.default) for name, argument in signature(kind).parameters.items()}
    return {name: value for name, value in settings.items() if repr(value) != defaults.get(name)}


def _build(kind: type, settings: dict[str, Any]) -> Any:
    known = signature(kind).parameters
    for name, value in settings.items():
        if name not in known and value not in _PASSING_DEFAULTS.get(name, ()):
            raise ModelFileError(
                f"It uses {kind.__name__}({name}={value!r}), which the installed version of "
                f"{kind.__module__.partition('.')[0]} does not have. Install the version that wrote it."
            )
    return kind(**{name: value for name, value in settings.items() if name in known})


def _refuse_cache(settings: dict[str, Any]) -> None:
    # A pipeline's cache folder is read with pickle.
    if settings.get("memory") is not None:
        raise ModelFileError("A model file cannot hold a pipeline with a cache. Set memory=None.")


def _find_class(name: str, classes: Sequence[type]) -> type:
    for known in (*classes, *_BASES, PaperNetwork, FactoredModel, Stack):
        if known.__name__ == name:
            return known
    if name in APPROXIMATORS.values():
        return getattr(approximators, name)
    raise ModelFileError(f"The model uses the class {name}. Pass it in: load(path, classes=[{name}]).")
