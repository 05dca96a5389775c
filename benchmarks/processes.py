"""Peak memory belongs to a process, so each measurement gets its own."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def peak_gigabytes(process: int | str = "self") -> float:
    """Linux only. getrusage would report the parent's peak where that is higher."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) * 1024 / 1e9


def _measured(work: Callable[..., dict], *arguments: object) -> dict:
    return work(*arguments) | {"peak GB": peak_gigabytes()}


def in_new_process(work: Callable[..., dict], *arguments: object) -> dict:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, *arguments).result()
