"""Everything that differs between ArviZ 0.23 (InferenceData) and 1.x (xarray.DataTree)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .._tables.columns import plain
from ..approximators.base import Parameter


def _coordinate(labels: Iterable[Any]) -> NDArray[Any]:
    """netCDF holds numbers, times or text, one kind to an axis. Any other labels become their text."""
    index = pd.Index(given := [plain(label) for label in labels], tupleize_cols=False)
    if (values := index.to_numpy()).dtype.kind in "biufMm":
        return values
    texts = list(map(str, given))
    # 1 and "1" stay two labels.
    return np.array(texts if len(set(texts)) == len(set(given)) else list(map(repr, given)), dtype=str)


def _dataset(parameters: Mapping[str, Parameter], attrs: Mapping[str, str]) -> Any:
    import xarray

    arrays = {}
    for name, (draws, axes) in parameters.items():
        sampled = zip(
            ("chain", "draw"), draws.shape[: draws.ndim - len(axes)], strict=False
        )  # Data have none.
        coords: dict[str, Any] = {axis: np.arange(size) for axis, size in sampled}
        coords |= {axis: _coordinate(labels) for axis, labels in axes.items()}
        arrays[name] = xarray.DataArray(draws, coords=coords, dims=list(coords))
    return xarray.Dataset(arrays, attrs=dict(attrs))


def export(groups: Mapping[str, Mapping[str, Parameter]], attrs: Mapping[str, str]) -> Any:
    import arviz
    import xarray

    datasets = {name: _dataset(parameters, attrs) for name, parameters in groups.items()}
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def chain_diagnostics(parameters: Mapping[str, Parameter]) -> pd.DataFrame:
    """R-hat and effective sample sizes of every sampled scalar; fixed ones are left out."""
    import arviz

    lines = {}
    for name, (draws, axes) in parameters.items():
        for position in np.ndindex(draws.shape[2:]):
            chains = _dataset({"x": Parameter(draws[:, :, *position], {})}, {})
            if np.ptp(chains["x"].values) > 0:
                where = ", ".join(str(labels[i]) for labels, i in zip(axes.values(), position, strict=True))
                lines[f"{name}[{where}]"] = {
                    "r_hat": float(arviz.rhat(chains)["x"]),
                    "ess_bulk": float(arviz.ess(chains, method="bulk")["x"]),
                }
    return pd.DataFrame.from_dict(lines, orient="index")
