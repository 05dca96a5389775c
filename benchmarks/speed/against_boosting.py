"""Each class's whole posterior beside the point estimate of boosted FQI, on generated problems."""

import time
import warnings
from collections.abc import Iterator
from itertools import count

import pandas as pd

import nested_q as nq
from nested_q._utils.classes import APPROXIMATORS, approximator
from nested_q.envs import GeneratedProblem

from ..boosted_fqi import BoostedFQI

_ROWS = range(7000, 14_000)
_PEER = "boosted FQI"


def seeds(first: int) -> Iterator[int]:
    return (seed for seed in count(first) if len(GeneratedProblem(seed).log()) in _ROWS)


def trial(seed: int) -> dict:
    warnings.simplefilter("ignore")
    problem = GeneratedProblem(seed)
    log, found = problem.log(), {}
    for name in (_PEER, *APPROXIMATORS):
        kind = None if name == _PEER else approximator(name)  # Its import is not timed.
        start = time.process_time()
        if kind is None:
            BoostedFQI(problem, log)
        else:
            nq.NFQI(kind, device="cpu").fit(nq.Transitions.from_frame(log, **problem.roles))
        found[name] = time.process_time() - start
    return found


def table(results: list[dict]) -> pd.DataFrame:
    seconds = pd.DataFrame(results).set_index("seed")
    ratios = seconds.div(seconds[_PEER], axis=0)
    return pd.DataFrame({"median CPU-seconds": seconds.median(), "median ratio": ratios.median()}).round(1)
