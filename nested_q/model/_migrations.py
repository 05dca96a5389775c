"""Old model files, brought to today's format one version at a time, before any class reads its state."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from scipy.linalg import block_diag

from .._utils.arrays import Array
from ..approximators._coding import as_tensor, from_tensor

Manifest = dict[str, Any]
"""With its values decoded."""
Arrays = dict[str, np.ndarray]


def _folders(arrays: Arrays, first: str, *others: str) -> list[str]:
    """Those that hold arrays of all these names."""
    folders = [name.removesuffix(first) for name in arrays if name.endswith(f"/{first}")]
    return [one for one in folders if all(one + name in arrays for name in others)]


def _networks(arrays: Arrays) -> list[str]:
    """The folders that hold a `BayesianNeural`."""
    return [one for one in _folders(arrays, "body_0") if {f"{one}last_0", f"{one}last_1"} & arrays.keys()]


def _side_by_side(bodies: list[Array], n_inputs: int, hidden: list[int], n_outputs: int) -> Array:
    """The (member, weight) parameters of one network whose hidden units are those of all the bodies."""
    shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise([n_inputs, *hidden])]
    ends, members = np.cumsum([n_inputs, *map(np.prod, shapes)]), []
    for own in np.stack(bodies, axis=1).astype(float):
        gates, *flats, _ = np.split(own, ends, axis=1)
        first, *later = (flat.reshape(-1, *shape) for flat, shape in zip(flats, shapes, strict=True))
        first[:, 1:] *= gates[:, :, None]
        parts = [np.ones(n_inputs), np.hstack(list(first))]
        for layer in later:  # A weight is divided by the root of its fan-in, which has grown.
            parts += [layer[:, 0], block_diag(*layer[:, 1:]) * len(bodies) ** 0.5]
        unused_output = np.zeros((len(bodies) * hidden[-1] + 1) * n_outputs)
        members.append(np.concatenate([*parts, unused_output], axis=None))
    return np.stack(members)


def _join_networks(arrays: Arrays, prefix: str, hidden: list[int]) -> int:
    """Format 1 had a network, and a scaling of its units, for each group. Gives how many are now one."""
    n_draws, n_inputs, n_actions, n_components = arrays.pop(f"{prefix}sizes").tolist()
    n_groups, n_heads = n_components - 1, 1 + n_actions
    arrays[f"{prefix}shape"] = np.array(
        [n_draws, n_inputs, n_heads, n_heads * n_groups][: 3 + bool(n_groups)]
    )
    if not n_groups:
        return 0
    bodies = [arrays.pop(f"{prefix}body_{k}") for k in range(1, n_components)]
    arrays[f"{prefix}body_1"] = _side_by_side(bodies, n_inputs, hidden, n_heads * n_groups)
    n_shared = arrays[f"{prefix}mean_1"].shape[2] - hidden[-1]
    n_members, width = len(bodies[0]), n_shared + n_groups * hidden[-1]
    for k in (k for k in range(n_components) if f"{prefix}last_{k}" in arrays):
        old, mean, gain = (arrays.pop(f"{prefix}{name}_{k}") for name in ("last", "mean", "gain"))
        slopes, own = old[..., 1:] * gain[:, None], n_shared + max(0, k - 1) * hidden[-1]
        arrays[f"{prefix}last_{k}"] = new = np.zeros((*old.shape[:3], 1 + width))
        new[..., 0] = old[..., 0] - (slopes * mean[:, None]).sum(3)
        new[..., 1 + np.r_[:n_shared, own : own + slopes.shape[3] - n_shared]] = slopes
    arrays[f"{prefix}mean_1"] = np.zeros((n_members, 1, width))
    arrays[f"{prefix}gain_1"] = np.ones((n_members, 1, 1))
    return n_groups


def _from_1(manifest: Manifest, arrays: Arrays) -> None:
    settings, groups = manifest["settings"], manifest["groups"]
    settings |= {"support": None, "horizon": None, "share_stages": False, "rule_depth": None}
    manifest |= {
        "group_columns": [(manifest["group_column"], groups)],
        "ignores_background": False,
        "action_columns": [(None,)],
        "protocol": {},
        "leaves": [],
    }
    shape = len(groups), len(manifest["columns"])
    arrays |= {"slope": np.ones(shape), "shift": np.zeros(shape), "trained_on": arrays["trained_on"][None]}
    for prefix in _folders(arrays, "column_mean", "gain", "coefficients", "prior"):
        # A linear model had plain actions only, and one gain for all its columns.
        arrays[f"{prefix}action_parts"] = np.array([-1])
        arrays[f"{prefix}gain"] = np.full(len(arrays[f"{prefix}column_mean"]), arrays[f"{prefix}gain"])
    approximator = settings["approximator"]
    joined = [_join_networks(arrays, prefix, list(approximator.group_hidden)) for prefix in _networks(arrays)]
    if (most := max(joined, default=0)) > 1:
        approximator.set_params(group_hidden=tuple(most * width for width in approximator.group_hidden))


def _in_place_of_rows(rows: Array, description: np.ndarray | None, linear: Any) -> Arrays:
    """Format 2 kept logged rows, from which a linear model learned its columns again at each load."""
    if description is None or getattr(linear, "basis", True) is not None:
        # With each row as a cell of its own and the last two as the bounds, `stand_in_rows` gives them back.
        cells, margins = rows[:-2], np.r_[rows[-2:-1], np.sort(rows[:-2], axis=0), rows[-1:]]
        return {"basis_margins": margins, "basis_centres": cells, "basis_sizes": np.ones(len(cells), int)}
    # These are slow to import.
    from ..approximators._formula import FormulaColumns
    from ..approximators._linear_parameters import Description

    coding = cast("Description", from_tensor(torch.as_tensor(description, device="cpu"), Description)).coding
    learned = FormulaColumns(linear.formula, coding.columns, coding.decode(rows)).learned
    return {"formula": as_tensor(learned, torch.device("cpu")).cpu().numpy()}


def _from_2(manifest: Manifest, arrays: Arrays) -> None:
    manifest["settings"]["find_history"] = False
    manifest |= {"memory": None, "worth": None, "bounds": manifest["settings"]["q_range"]}
    if "support/centres" in arrays:
        arrays["support/cells"] = arrays.pop("support/centres")
        arrays["support/common"] = np.array(1.0)
        # Its habit was the trees alone.
        logit = {name: np.zeros(0) for name in ("column", "cut", "slope", "shift", "gain", "terms", "slopes")}
        arrays |= {f"support/{name}": part for name, part in (logit | {"exponents": np.eye(2)[0]}).items()}
    for prefix in _networks(arrays):
        last = len(arrays[f"{prefix}shape"]) - 3
        arrays |= {prefix + name: arrays.pop(f"{prefix}{name}_{last}") for name in ("mean", "gain")}
        if f"{prefix}bounds" in arrays:  # Only the network had a link, and it kept no scales.
            arrays[f"{prefix}logistic"] = np.r_[arrays.pop(f"{prefix}bounds"), 1.0]
    for prefix in _folders(arrays, "basis_rows", "basis_seed"):
        rows, description = arrays.pop(f"{prefix}basis_rows"), arrays.get(f"{prefix}description")
        state = _in_place_of_rows(rows, description, manifest["settings"]["approximator"])
        arrays |= {prefix + name: array for name, array in state.items()}


_FROM = {1: _from_1, 2: _from_2}
VERSION = 1 + max(_FROM)


def migrate(manifest: Manifest, arrays: Arrays) -> None:
    """In place."""
    for version in range(manifest["version"], VERSION):
        _FROM[version](manifest, arrays)
