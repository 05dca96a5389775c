"""Running a Pyro model without touching what belongs to the whole process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

HANDLERS = threading.RLock()
"""Pyro has one stack of handlers, so threads take turns."""


def trace(model: Callable[[], object], values: Mapping[str, Tensor]) -> poutine.Trace:
    """One run of the model, with these sites' values given."""
    with HANDLERS:
        return poutine.trace(poutine.condition(model, dict(values))).get_trace()


@contextmanager
def seeded(rng: np.random.Generator) -> Iterator[None]:
    """Pyro samples from torch's global generator on the CPU, which this seeds and then puts back."""
    with HANDLERS, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**62)))
        yield
