"""Running a user's torch module, with the module and torch's random state left as they were."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import nn


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy. Torch's own fails on the buffers of a lazy batch norm."""
    lazy = [buffer for buffer in module.buffers() if nn.parameter.is_lazy(buffer)]
    return deepcopy(module, {id(buffer): nn.UninitializedBuffer() for buffer in lazy})


def working_copy(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """In evaluation mode, where a row's output depends neither on chance nor on the other rows.

    It is on the CPU, to be tried there: on a GPU, one index out of range disables CUDA for the whole process.
    """
    return copy_module(module).to("cpu", dtype).eval()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Lazy modules draw their values from torch's global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def blaming(setting: str, n_inputs: int) -> Iterator[None]:
    """A module's own errors name neither the setting nor the width that it is given."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"{setting} cannot take the states as (row, {n_inputs}) inputs, one for each numeric column and "
            f"each indicator of a category ({type(error).__name__}: {error})"
        ) from error
