"""Time and peak memory as the rows grow, with 61 features and 100 draws."""

import time
import warnings

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

import nested_q as nq
from nested_q._utils.classes import approximator

from ..processes import in_new_process

_FEATURES, _ACTIONS, _DRAWS, _STEPS = 61, 3, 100, 20
_DOSES = np.array([0.0, 0.5, 1.0])
_FOREGROUND = 0.2
_BASIS = {"linear": 1 + _FEATURES, "gp": 1 + nq.approximators.GaussianProcess().inducing_points}


def sample(rows: int, seed: int) -> nq.Transitions:
    """Random doses move the first feature, which pays near 0; the second adds to the reward."""
    rng, episodes = np.random.default_rng(seed), rows // _STEPS
    groups, actions = (
        np.arange(episodes) < _FOREGROUND * episodes,
        rng.integers(_ACTIONS, size=(episodes, _STEPS)),
    )
    states = rng.standard_normal((episodes, _STEPS + 1, _FEATURES), np.float32)
    for step in range(_STEPS):
        states[:, step + 1] = 0.8 * states[:, step] + 0.6 * states[:, step + 1]
        states[:, step + 1, 0] += (1 + 0.5 * groups) * _DOSES[actions[:, step]] - 0.5
    return nq.Transitions.from_arrays(
        states=states[:, :-1].reshape(rows, -1),
        next_states=states[:, 1:].reshape(rows, -1),
        actions=actions.ravel(),
        rewards=(0.3 * states[:, :-1, 1] - np.abs(states[:, 1:, 0])).ravel(),
        groups=groups.repeat(_STEPS).astype(int),
        episodes=np.arange(episodes).repeat(_STEPS),
        background=0,
    )


def product_rate() -> float:
    """torch's best operations a second, on square float32 matrices."""
    matrix, times = torch.ones(2048, 2048), []
    for _ in range(6):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(times)


def _fit(name: str, rows: int, seed: int, device: str) -> dict:
    warnings.simplefilter("ignore", nq.FitWarning)
    model, ends = nq.NFQI(approximator(name), draws=_DRAWS, seed=seed, device=device), []
    model.fit(sample(400, seed), callbacks=[lambda _: True])  # Loads libraries and kernels.
    data, start = sample(rows, seed), time.perf_counter()
    model.fit(data, callbacks=[lambda _: ends.append(time.perf_counter())])
    found = {
        "seconds": time.perf_counter() - start,
        "iterations": len(model.history_),
        "ms each": 1000 * np.median(np.diff(ends)),
        "converged": model.converged_,
        "mean value": model.history_["value"].iloc[-1],
    }
    if device == "cuda":
        found["GPU GB"] = torch.cuda.max_memory_allocated() / 1e9
    elif name in _BASIS:
        # One product with the rows' features, and one for each action and component at the next states.
        operations = 2 * rows * _DRAWS * _BASIS[name] * (1 + _ACTIONS * (1 + _FOREGROUND))
        found["product rate"] = rate = product_rate()
        found["share of it"] = operations / np.median(np.diff(ends)) / rate
    return found


def trial(name: str, rows: int, seed: int, device: str) -> dict:
    found = in_new_process(_fit, name, rows, seed, device)
    tqdm.write(f"{name}, {rows:,} rows, {device}: {found['seconds']:.1f} s")
    return found


def table(results: list[dict]) -> pd.DataFrame:
    fits = pd.DataFrame(results).drop(columns="seed").set_index(["name", "device", "rows"]).sort_index()
    fits["growth"] = fits["seconds"] / fits.groupby(["name", "device"])["seconds"].shift()
    return fits.round(2).reset_index()
