"""Torch modules, and so GPyTorch's kernels, as JSON.

A module is what a library class's constructor builds from its required arguments, and how it differs from
that. A user's class starts from the library class that it extends, so its own constructor never runs.
"""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Callable, Sequence
from inspect import Parameter, ismethod, signature
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor, nn

from ..approximators._modules import copy_module
from ..errors import ModelFileError

_CLASSES: dict[str, type] = {
    f"{library.__name__}.{name}": kind
    for library in (nn.modules.linear, nn, gpytorch.kernels, gpytorch.constraints, gpytorch.priors)
    for name, kind in vars(library).items()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and not issubclass(kind, nn.DataParallel)
} | {"gpytorch.Module": gpytorch.Module}
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    f"{library.__name__}.{name}": getattr(library, name)
    for library, names in (
        (torch, ("cos", "exp", "log", "relu", "sigmoid", "sin", "tanh")),
        (nn.functional, ("elu", "gelu", "leaky_relu", "relu", "sigmoid", "silu", "softplus", "tanh")),
        (gpytorch.utils.transforms, ("inv_sigmoid", "inv_softplus")),
    )
    for name in names
}
_NAMES = {known: name for name, known in (_CLASSES | _FUNCTIONS).items()}
_BOOKKEEPING = frozenset(vars(gpytorch.Module()))
_MEMBERS = ("parameters", "buffers", "modules")


class _Unstorable(Exception):
    """Says what, and what to do about it."""


def encode_module(module: nn.Module) -> Any:
    """Refuses a module that would not come back the same."""
    try:
        writer = _Writer()
        encoded = writer.value(module)
        again = _Writer().value(decode_module(encoded, [*writer.classes.values()]))
        if json.dumps(again) != json.dumps(encoded):
            raise _Unstorable("it would not load as it is. Build it from standard layers or kernels")
    except (_Unstorable, RecursionError) as error:
        reason = error if isinstance(error, _Unstorable) else "it contains itself. Remove that reference"
        raise ModelFileError(f"A model file cannot hold this {type(module).__name__}: {reason}.") from None
    return encoded


def decode_module(encoded: Any, classes: Sequence[type]) -> nn.Module:
    return _Reader(classes).value(encoded)


def _members(module: nn.Module, kind: str) -> dict[str, Any]:
    """Torch's own iterators skip those that are None or repeated."""
    return vars(module)[f"_{kind}"]


def _construct(kind: type, base: Any, arguments: dict[str, Any]) -> Any:
    module: Any = object.__new__(kind)
    with torch.random.fork_rng(devices=[]):
        base.__init__(module, **arguments)
    return module


def _starting_point(module: nn.Module) -> tuple[type, dict[str, Any], nn.Module]:
    """The nearest library class whose required arguments the module keeps, those, and what they build."""
    for base in (base for base in type(module).__mro__ if base in _NAMES):
        required = [
            name
            for name, argument in list(signature(base.__init__).parameters.items())[1:]  # type: ignore[misc]
            if argument.default is Parameter.empty and argument.kind is Parameter.POSITIONAL_OR_KEYWORD
        ]
        if all(hasattr(module, name) for name in required):
            arguments = {name: getattr(module, name) for name in required}
            try:
                return base, arguments, _construct(type(module), base, arguments)
            except (TypeError, ValueError, RuntimeError, AttributeError, AssertionError):
                continue  # The constructor needs more than these; a plainer class may do.
    raise _Unstorable(
        f"{type(module).__name__} cannot be rebuilt without its constructor. Use standard layers"
    )


def _is_left_as_built(value: Any, built: Any) -> bool:
    """What is no data, such as a prior's transforms, follows from the constructor's arguments."""
    if ismethod(value) and ismethod(built):
        return value.__func__ is built.__func__
    try:
        expected = _Writer().value(built)
    except _Unstorable:
        return value is built or (type(value) is type(built) and not callable(value))
    return _Writer().value(value) == expected


def _prior_targets(module: nn.Module) -> dict[str, str]:
    """GPyTorch ties a prior to its parameter by a function, for which the parameter's name must stand in."""
    if not (priors := vars(module).get("_priors")):
        return {}
    moved, targets = copy_module(module), {name: name.removesuffix("_prior") for name in priors}
    for parameter in moved.parameters():
        parameter.data = parameter.data + 0.37  # Different functions can agree at 0 or 1.
    for name, (_, closure, _) in priors.items():
        named = getattr(moved, targets[name], None)
        if not (isinstance(named, Tensor) and named.equal(closure(moved))):
            raise _Unstorable(f"its {name} applies through a function. Register a prior on `x` as 'x_prior'")
    return targets


class _Writer:
    def __init__(self) -> None:
        self.classes: dict[str, type] = {}
        self._seen: dict[int, tuple[int, object]] = {}

    def value(self, value: Any) -> Any:
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        match value:
            case nn.Parameter() | nn.Module():  # These can be tied.
                encoded = self._tensor(value) if isinstance(value, Tensor) else self._module(value)
                self._seen[id(value)] = len(self._seen), value
                return encoded
            case Tensor():
                return self._tensor(value)
            case np.ndarray():
                return {"array": _pack(value)}
            case np.generic():
                return self.value(value.item())
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (list, tuple, torch.Size):
            return {kind.__name__.lower(): [self.value(item) for item in value]}
        if kind is dict:
            return {"dict": [[self.value(key), self.value(item)] for key, item in value.items()]}
        if any(value is function for function in _FUNCTIONS.values()):
            return {"function": _NAMES[value]}
        raise _Unstorable(
            f"{getattr(value, '__qualname__', kind.__name__)} is not data. Keep to numbers, text, tensors "
            "and modules, and put code in a method of your own class, which load(classes=...) takes"
        )

    def _tensor(self, tensor: Tensor) -> Any:
        if nn.parameter.is_lazy(tensor):
            return {"lazy": tensor.requires_grad if isinstance(tensor, nn.Parameter) else "buffer"}
        try:
            packed = _pack(tensor.detach().cpu().numpy())
        except TypeError:
            raise _Unstorable(f"NumPy has no {tensor.layout} {tensor.dtype}. Use dense float32") from None
        return (
            {"parameter": [packed, tensor.requires_grad]}
            if isinstance(tensor, nn.Parameter)
            else {"tensor": packed}
        )

    def _name(self, kind: type) -> str:
        if kind in _NAMES:
            return _NAMES[kind]
        if kind.__module__.startswith(("torch.", "gpytorch.")):
            raise _Unstorable(
                f"{kind.__name__} is not among the classes that loading builds. Use standard layers"
            )
        if self.classes.setdefault(kind.__name__, kind) is not kind:
            raise _Unstorable(f"two of its classes are called {kind.__name__}. Rename one")
        return kind.__name__

    def _module(self, module: nn.Module) -> Any:
        name = self._name(type(module))
        base, arguments, built = _starting_point(module)
        own, usual = vars(module), vars(built)
        if any(len(own[key]) > len(usual[key]) for key in ("_forward_hooks", "_forward_pre_hooks")):
            raise _Unstorable(
                f"its {name} has a hook, which is code. Move that into a `forward` of your own class"
            )
        parts = {"arguments": arguments} | {kind: _members(module, kind) for kind in _MEMBERS}
        parts["modules"] = {
            key: child
            for key, child in parts["modules"].items()
            if child is None or child is not _members(built, "modules").get(key)
        }
        parts["attributes"] = {
            key: value
            for key, value in sorted(own.items())
            if key not in _BOOKKEEPING and not (key in usual and _is_left_as_built(value, usual[key]))
        }
        parts["priors"] = _prior_targets(module)
        encoded = {
            part: {key: self.value(item) for key, item in items.items()}
            for part, items in parts.items()
            if items
        }
        return {"module": {"class": name, "base": _NAMES[base], **encoded}}


class _Reader:
    def __init__(self, classes: Sequence[type]) -> None:
        self._classes = {kind.__name__: kind for kind in classes if issubclass(kind, nn.Module)} | _CLASSES
        self._seen: list[Any] = []

    def value(self, encoded: Any) -> Any:
        value: Any
        match encoded:
            case {"same": number}:
                return self._seen[number]
            case {"list": items}:
                return [self.value(item) for item in items]
            case {"tuple": items}:
                return tuple(self.value(item) for item in items)
            case {"size": items}:
                return torch.Size(items)
            case {"dict": items}:
                return {self.value(key): self.value(item) for key, item in items}
            case {"array": packed}:
                return _unpack(packed)
            case {"function": name}:
                return _FUNCTIONS[name]
            case {"tensor": packed}:
                return torch.as_tensor(_unpack(packed), device="cpu")
            case {"parameter": [packed, is_free]}:
                value = nn.Parameter(torch.as_tensor(_unpack(packed), device="cpu"), is_free)
            case {"lazy": "buffer"}:
                return nn.UninitializedBuffer()
            case {"lazy": is_free}:
                value = nn.UninitializedParameter(is_free)
            case {"module": record}:
                value = self._module(record)
            case _:
                return encoded
        self._seen.append(value)
        return value

    def _module(self, record: dict[str, Any]) -> nn.Module:
        if (name := record["class"]) not in self._classes:
            if "." in name:
                raise ModelFileError(
                    f"It uses {name}, which is not installed. Install the version that wrote it."
                )
            raise ModelFileError(
                f"The model uses the class {name}. Pass it in: load(path, classes=[{name}])."
            )
        kind, base = self._classes[name], _CLASSES[record["base"]]
        if not issubclass(kind, base):
            raise ModelFileError(f"When it was saved, its class {name} extended {record['base']}.")
        arguments, parameters, buffers, modules, attributes, priors = (
            {key: self.value(item) for key, item in record.get(part, {}).items()}
            for part in ("arguments", *_MEMBERS, "attributes", "priors")
        )
        module = _construct(kind, base, arguments)
        for key in (*parameters, *buffers, *modules):
            vars(module).pop(key, None)  # It would hide the member.
        vars(module).update(attributes)
        for members, values in zip(_MEMBERS, (parameters, buffers, modules), strict=True):
            # In the stored order, which a network's flat weights follow.
            own = _members(module, members)
            for key, member in values.items():
                own.pop(key, None)
                own[key] = member
        if isinstance(module, gpytorch.Module) and not isinstance(module, gpytorch.priors.Prior):
            # `register_constraint` would reset the parameter to the constraint's initial value.
            _members(module, "constraints").update(
                {
                    key: child
                    for key, child in modules.items()
                    if isinstance(child, gpytorch.constraints.Interval)
                }
            )
        for key, target in priors.items():
            module.register_prior(key, getattr(module, key), target)
        return module


def _pack(array: np.ndarray) -> str:
    if array.dtype.hasobject:
        raise _Unstorable("an array of objects is not data. Use an array of numbers")
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return base64.b64encode(stream.getvalue()).decode()


def _unpack(packed: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(packed)), allow_pickle=False)
