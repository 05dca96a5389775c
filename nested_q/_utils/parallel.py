"""Fits in other processes, here or on a Dask cluster. joblib does the scheduling."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .extras import optional

_ONE_AT_A_TIME = threading.RLock()


def alone(task: Callable[..., Any], *arguments: Any) -> Any:
    """Warning filters and Pyro's handlers belong to a whole process, so its threads take turns."""
    with _ONE_AT_A_TIME:
        return task(*arguments)


@contextmanager
def on_cluster(address: str) -> Iterator[None]:
    from joblib import parallel_config

    with optional("distributed", "dask").Client(address), parallel_config("dask"):
        yield
