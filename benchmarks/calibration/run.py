"""Fit every cell to its data sets. Each result is one line of a file, so a stopped run resumes."""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed
from tqdm import tqdm

import nested_q as nq

from .cells import PROBLEMS, Cell
from .measure import measure

KEYS = ["problem", "approximator", "variant"]


def trial(cell: Cell, seed: int) -> dict[str, object]:
    problem, start = PROBLEMS[cell.problem], time.perf_counter()
    data = problem.sample(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = cell.model(seed).fit(data)
    return asdict(cell) | {
        "seed": seed,
        "seconds": time.perf_counter() - start,
        "converged": model.converged_,
        "warned": any(warning.category is nq.NearTieWarning for warning in caught),
        "records": measure(model, problem, data, seed),
    }


def _finished(path: Path) -> list[dict]:
    # A line that was cut off has no newline.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def as_table(trials: list[dict]) -> pd.DataFrame:
    """One line per fit, group and quantity."""
    return pd.json_normalize(
        trials, "records", [*KEYS, "seed", "seconds", "converged", "warned"]
    ).infer_objects()


def read(path: Path) -> pd.DataFrame:
    return as_table(_finished(path))


def run(cells: Sequence[Cell], path: Path, first_seed: int, share: float, jobs: int) -> None:
    finished = _finished(path)
    done = {tuple(line[key] for key in (*KEYS, "seed")) for line in finished}
    # All cells advance at the same pace, so that a run that is stopped early can still be read.
    wanted = [(n / cell.data_sets, cell, first_seed + n) for cell in cells for n in range(cell.data_sets)]
    wanted.sort(key=lambda task: task[0])
    tasks = [
        (cell, seed) for part, cell, seed in wanted if part < share and (*astuple(cell), seed) not in done
    ]
    results = Parallel(jobs, return_as="generator_unordered")(delayed(trial)(*task) for task in tasks)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", buffering=1) as stream:
        stream.truncate(path.read_bytes().rfind(b"\n") + 1)
        for result in tqdm(results, total=len(tasks), disable=None):
            stream.write(json.dumps(result) + "\n")
