"""A second device for machines without a GPU: tensors that say "meta", and keep their numbers on the CPU.

Like CUDA's, they cannot be read by NumPy, or be mixed with arrays on the CPU.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CPU, AWAY = torch.device("cpu"), torch.device("meta")
aten = torch.ops.aten
_TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
_GENERATOR = torch.Generator


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        with torch._C._DisableTorchDispatch():
            layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
            remote = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=AWAY, **layout)
        remote.held = held
        return remote

    def __repr__(self):
        return f"Remote({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _held(value):
    return value.held if isinstance(value, Remote) else value


def _run(operation, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    is_away = any(isinstance(one, Remote) for one in tensors)
    if is_away and operation is not aten.copy_.default:
        checked = [args[0], *args[2:]] if operation in _TAKE_HOST_INDICES else tensors
        at_home = [one for one in checked if type(one) is torch.Tensor and one.ndim]
        if at_home:
            raise RuntimeError(f"{operation} mixes devices.")
    if kwargs.get("device") is not None:
        is_away, kwargs = kwargs["device"] == AWAY, kwargs | {"device": CPU}
    given = {id(_held(one)): one for one in tensors}
    result = operation(*tree_map(_held, args), **tree_map(_held, kwargs))

    def placed(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in given:
            return Remote(value) if is_away else value
        if isinstance(own := given[id(value)], Remote) and own.shape != value.shape:  # As by `unsqueeze_`.
            with torch.utils._mode_utils.no_dispatch():
                own.as_strided_(value.shape, value.stride(), value.storage_offset())
        return own

    return tree_map(placed, result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Transfers(TorchFunctionMode):
    """These calls do not reach the dispatcher with their numbers."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            own, *args = args
            function, kwargs = torch.tensor, {"dtype": own.dtype, "device": own.device} | kwargs
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") in (AWAY, "meta"):
            is_tensor = isinstance(args[0], torch.Tensor)
            return function(*args, **kwargs | {"device": None if is_tensor else CPU}).to(AWAY)
        if function is torch.Tensor.tolist:
            return args[0].cpu().tolist()
        if function == torch.Tensor.data.__set__ and isinstance(args[0], Remote):
            args[0].held = args[1].held
        return function(*args, **kwargs)


@contextmanager
def _modes():
    with _Transfers(), _Factories():
        yield


class _Generator(_GENERATOR):
    def __new__(cls, device=None):
        return _GENERATOR(CPU)


@contextmanager
def second_device():
    """Its name. Torch's modes hold for one thread, so a pool's work stays in this one."""
    with (
        _modes(),
        patch("torch.Generator", _Generator),
        patch.object(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused"),
        patch.object(ThreadPoolExecutor, "map", lambda _, *work: map(*work)),
    ):
        yield AWAY.type
