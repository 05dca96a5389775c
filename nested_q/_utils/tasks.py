"""Named tasks that run in parallel, keep their warnings, and resume where they stopped."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from joblib import Parallel, delayed
from tqdm import tqdm

from ..errors import NearTieWarning
from .messages import without_numbers
from .parallel import alone

Note = tuple[type[Warning], str]


class Done(NamedTuple):
    result: Any
    notes: list[Note]


def recorded(task: Callable[[], Any]) -> Done:
    """A worker's warnings would be lost, and a resumed run would not give them again."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", NearTieWarning)  # It is about a model's own intervals.
        result = task()
    ours = [one for one in caught if one.category.__module__ == NearTieWarning.__module__]
    return Done(result, [(one.category, str(one.message)) for one in ours])


def _named(name: Any, task: Callable[[], Any]) -> tuple[Any, Done]:
    return name, recorded(task)


def run(
    tasks: Mapping[Any, Callable[[], Any]], n_jobs: int | None, progress: bool | None, saved: Any = None
) -> dict[Any, Done]:
    """`saved` is a checkpoint, which gets all that is done after each task."""
    done: dict[Any, Done] = (saved and saved.read()) or {}
    calls = [delayed(alone)(_named, name, task) for name, task in tasks.items() if name not in done]
    hidden = None if progress is None else not progress
    with warnings.catch_warnings():
        # joblib replaces a worker whose memory has grown, which loses nothing.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        results = Parallel(n_jobs, return_as="generator_unordered")(calls) if calls else ()
        for name, outcome in tqdm(results, "Fits", len(calls), leave=False, disable=hidden):
            done[name] = outcome
            if saved:
                saved.write(done)
    return done


def once(name: Any, task: Callable[[], Any], saved: Any = None) -> Done:
    """Like `run`, for one task that is parallel itself, and so must stay in this process."""
    done: dict[Any, Done] = (saved and saved.read()) or {}
    if name not in done:
        done[name] = recorded(task)
        if saved:
            saved.write(done)
    return done[name]


def distinct(whole: Iterable[Note], of_folds: Iterable[Note]) -> list[Note]:
    """Of those that differ only in their numbers, the first."""
    notes: dict[str, Note] = {}
    for start, some in (("", whole), ("In a fold's fit: ", of_folds)):
        for kind, text in some:
            notes.setdefault(without_numbers(text), (kind, start + text))
    return list(notes.values())
