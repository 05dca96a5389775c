"""The model file: a zip of one JSON manifest and NumPy arrays. docs/model-file.md has the format."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from .._fqi.constraints import Mask
from .._fqi.qfunction import QFunction
from .._fqi.schemes import as_fitted, phases
from .._patients.memory import Memory
from .._rules.leaves import Leaf
from .._tables.actions import ActionColumn
from .._tables.groups import GroupColumn, Grouping
from .._tables.protocol import Protocol
from .._tables.schema import Scaler, Schema
from .._tables.state import StateColumn
from .._tables.units import Units
from .._usual_care.support import Support, least_propensity
from .._utils.files import replacing
from ..approximators._logistic import restored
from ..errors import ModelFileError
from ..transitions._clock import Clock
from ..transitions._fingerprints import of_whole_table
from ._fitted import Fitted
from ._migrations import VERSION, migrate
from ._settings_json import decode, encode

FORMAT = "nested-q model"
_MANIFEST = "manifest.json"
MAX_UNPACKED = 8 * 10**9
_MAX_MANIFEST = 10**8


def _check_size(manifest: int, total: int) -> None:
    """zipfile unpacks no more than a member declares."""
    for what, size, most in (("manifest", manifest, _MAX_MANIFEST), ("contents", total, MAX_UNPACKED)):
        if size > most:
            raise ModelFileError(
                f"The model's {what} would unpack to {size / 1e9:.3g} GB; the limit is {most / 1e9:g} GB. "
                "A real model this large needs fewer draws or trees."
            )


def _typical(q: QFunction) -> tuple[np.ndarray, np.ndarray]:
    """One arbitrary state for each group, and the groups."""
    columns, groups = q.scaler.columns, np.arange(len(q.supported))
    inputs = np.cumsum([0] + [1 if column.levels is None else len(column.indicated) for column in columns])
    typical = q.scaler.mean + 0.37 / np.where(q.scaler.inverse_scale > 0, q.scaler.inverse_scale, 1)
    state = [typical[i] if column.levels is None else 0 for column, i in zip(columns, inputs, strict=False)]
    return np.tile(np.array(state, dtype=float), (len(groups), 1)), groups


def _probe(q: QFunction) -> np.ndarray:
    """Mean Q at those, by which a load proves that it rebuilt the same Q."""
    parts = [replace(q, stages=[]), *q.stages]
    return np.concatenate([part(*_typical(part)).mean(0).cpu().numpy() for part in parts])


def _arrays(q: QFunction) -> dict[str, np.ndarray]:
    """What a stage has of its own, too."""
    arrays = {"mean": q.scaler.mean, "gain": q.scaler.inverse_scale, "supported": q.supported}
    for number, (_, approximator) in enumerate(q.phases):
        try:
            state = approximator.get_state()
        except NotImplementedError as error:
            raise ModelFileError(str(error)) from None
        arrays |= {f"{number}/{name}": value.cpu().numpy() for name, value in state.items()}
    for number, stage in enumerate(q.stages, 1):
        arrays |= {f"stage{number}/{name}": array for name, array in _arrays(stage).items()}
    return arrays if q.constants is None else arrays | {"constants": q.constants}


def write(path: str | os.PathLike[str], fit: Fitted) -> None:
    settings, schema, q, dynamics_error = fit.settings, fit.schema, fit.q, fit.dynamics_error
    arrays = _arrays(q) | {"slope": q.units.slope, "shift": q.units.shift, "probe": _probe(q)}
    if fit.clock:
        arrays |= {f"clock/{name}": np.asarray(part) for name, part in fit.clock._asdict().items()}
    arrays["trained_on"] = of_whole_table(fit.trained_on)
    if q.support is not None:
        arrays |= {f"support/{name}": array for name, array in q.support.arrays().items()}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": version("nested-q"),
        "settings": encode({**settings, "device": str(settings["device"])}),
        "columns": encode([astuple(column) for column in schema.columns]),
        "actions": encode(schema.actions),
        "action_columns": encode([astuple(column) for column in schema.action_columns]),
        "groups": encode(schema.groups),
        "group_columns": encode([astuple(column) for column in schema.grouping.columns]),
        "protocol": encode(asdict(schema.protocol)),
        "ignores_background": q.grouping != schema.grouping,
        "draws": q.n_draws,
        "leaves": encode(fit.leaves),
        "memory": encode(fit.memory and fit.memory[:3]),
        "worth": encode(fit.worth),
        "bounds": encode(fit.bounds),
        "history": fit.history.to_dict("list"),
        "dynamics_error": None if dynamics_error is None else encode(dynamics_error.to_dict("list")),
        "arrays": list(arrays),
    }
    text = json.dumps(manifest, indent=1)
    _check_size(len(text), len(text) + sum(array.nbytes + 1024 for array in arrays.values()))
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: str | os.PathLike[str], device: torch.device, classes: Sequence[type]) -> Fitted:
    with Path(path).open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                return _read(archive, device, classes)
        except ModelFileError as error:
            raise ModelFileError(f"Cannot load {path}: {error}") from None
        except Exception as error:
            # Damage can surface as nearly any exception, from zipfile to torch.
            raise ModelFileError(
                f"Cannot load {path}: it is damaged, or is not a nested-q model "
                f"({type(error).__name__}: {error})."
            ) from error


def _folder(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _read(archive: zipfile.ZipFile, device: torch.device, classes: Sequence[type]) -> Fitted:
    _check_size(archive.getinfo(_MANIFEST).file_size, sum(one.file_size for one in archive.infolist()))
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != FORMAT:
        raise ModelFileError("It is not a nested-q model.")
    if manifest["version"] > VERSION:
        raise ModelFileError(
            f"It has format version {manifest['version']}, newer than the {VERSION} read here. "
            "Upgrade nested-q."
        )
    # Reading a member whole makes zipfile verify its checksum.
    arrays = {
        name: np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
        for name in dict.fromkeys(manifest["arrays"])
    }
    manifest = {name: decode(value, classes) for name, value in manifest.items()}
    migrate(manifest, arrays)
    schema = Schema(
        columns=tuple(StateColumn(*column) for column in manifest["columns"]),
        actions=manifest["actions"],
        grouping=Grouping(tuple(GroupColumn(*one) for one in manifest["group_columns"]), manifest["groups"]),
        action_columns=tuple(ActionColumn(*column) for column in manifest["action_columns"]),
        protocol=Protocol(**manifest["protocol"]),
    )
    settings, units = manifest["settings"], Units(arrays["slope"], arrays["shift"])
    # The probe below does not read these.
    trained_on = arrays["trained_on"]
    if any(len(column.group_fills) not in (0, len(schema.groups)) for column in schema.columns):
        raise ModelFileError("Its values for imputation are damaged.")
    if trained_on.dtype != np.uint64:
        raise ModelFileError("Its record of the training episodes is damaged.")
    grouping = as_fitted(schema.grouping, settings["scheme"], manifest["ignores_background"])
    mask, horizon = Mask(settings["forbid"], schema), settings["horizon"]

    def function(own: dict[str, np.ndarray], has_phases: bool = True) -> QFunction:
        fitted_phases, supported = [], own["supported"]
        if supported.dtype != bool or supported.shape != (len(schema.groups), len(schema.actions)):
            raise ModelFileError("Its table of supported actions is damaged.")
        for number, phase in enumerate(phases(settings["scheme"], grouping) if has_phases else ()):
            state = _folder(own, f"{number}/")
            tensors = {name: torch.as_tensor(one, device=device) for name, one in state.items()}
            fitted_phases.append((phase, restored(settings["approximator"], tensors)))
        scaler = Scaler(schema.columns, own["mean"], own["gain"])
        return QFunction(grouping, units, scaler, fitted_phases, supported, mask, manifest["draws"], device)

    q = function(arrays, has_phases=not horizon or settings["share_stages"])
    if horizon:
        stages = [function(_folder(arrays, f"stage{number}/")) for number in range(1, horizon + 1)]
        q = replace(q, stages=stages, constants=arrays["constants"].reshape(horizon, len(schema.columns)))
    if (support := _folder(arrays, "support/")) or settings["support"] is not None:
        least = least_propensity(settings["support"])
        q = replace(q, support=Support.from_arrays(support), least_propensity=least)
        q.usual_care(*_typical(q))  # Raises if the arrays do not fit together.
    expected = arrays["probe"]
    if not np.allclose(_probe(q), expected, rtol=0, atol=1e-4 * np.abs(expected).max(), equal_nan=True):
        raise ModelFileError(
            "It no longer predicts what it did when saved. Has a class that it uses changed?"
        )
    errors, history = manifest["dynamics_error"], pd.DataFrame(manifest["history"])
    if not history["chosen"].any():
        raise ModelFileError("Its history is damaged.")
    leaves = tuple(map(Leaf.from_plain, manifest["leaves"]))
    if bool(leaves) != bool(settings["rule_depth"]):
        raise ModelFileError("Its rule is damaged.")
    clock = None
    if parts := _folder(arrays, "clock/"):
        clock = Clock(int(parts["column"]), parts["times"], parts["levels"])
    memory = manifest["memory"] and Memory.from_plain(manifest["memory"], schema)
    errors = errors and pd.DataFrame(errors)
    others = leaves, clock, memory, manifest["worth"], manifest["bounds"]
    return Fitted(settings, schema, q, history, errors, trained_on, *others)
