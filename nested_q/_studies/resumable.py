"""Run a study's trials in parallel. Each result is one line of a file, so a stopped run resumes."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from joblib import Parallel, delayed
from tqdm import tqdm

from .._utils.parallel import alone


def _line(trial: Callable[..., dict], task: dict) -> str:
    return json.dumps(task | trial(**task)) + "\n"


def _read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(trial: Callable[..., dict], tasks: Sequence[dict], path: Path, jobs: int) -> list[dict]:
    """Each task's arguments, joined with what `trial` returns for them."""

    def key(line: dict) -> tuple:
        return tuple(line[name] for name in tasks[0])

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", buffering=1) as stream, warnings.catch_warnings():
        # joblib replaces a worker whose heap has grown, between two tasks. Nothing is lost.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        stream.truncate(path.read_bytes().rfind(b"\n") + 1)  # A line that was cut off has no newline.
        done = set(map(key, _read(path)))
        calls = [delayed(alone)(_line, trial, task) for task in tasks if key(task) not in done]
        for line in tqdm(
            Parallel(jobs, return_as="generator_unordered")(calls), total=len(calls), disable=None
        ):
            stream.write(line)
    results = {key(line): line for line in _read(path)}
    return [results[key(task)] for task in tasks]
