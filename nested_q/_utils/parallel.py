"""Fits in other processes, here or on a Dask cluster. joblib does the scheduling."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from joblib import parallel_config

from .extras import optional

_ONE_AT_A_TIME = threading.RLock()


def alone(task: Callable[..., Any], *arguments: Any) -> Any:
    """Warning filters and Pyro's handlers belong to a whole process, so its threads take turns.

    A nested joblib call, such as scikit-learn's, stays in this thread. On Dask it would hand the worker's
    slot to a task that waits for the lock, and never get it back.
    """
    with _ONE_AT_A_TIME, parallel_config("sequential"):
        return task(*arguments)


@contextmanager
def on_cluster(address: str) -> Iterator[None]:
    with optional("distributed", "dask").Client(address), parallel_config("dask"):
        yield
