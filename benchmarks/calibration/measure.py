"""What one fit gets right and wrong about a problem's Q*."""

from __future__ import annotations

import time
import warnings
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

import nested_q as nq
from nested_q.posterior import Draws

from ..problems import Array, Problem
from .cells import PROBLEMS, Cell

LEVELS = (50, 80, 90, 95)
KEYS = ["problem", "approximator", "variant"]


def _accuracy(estimate: Draws, truth: Array) -> dict[str, float]:
    error = estimate.mean - truth
    figures = {"bias": error.mean(), "mse": (error**2).mean()}
    for level in LEVELS:
        lower, upper = estimate.interval(level / 100)
        figures[f"cover{level}"] = ((lower <= truth) & (truth <= upper)).mean()
        figures[f"width{level}"] = (upper - lower).mean()
    lower, upper = estimate.interval(0.9, simultaneous=True)
    figures["band90"] = ((lower <= truth) & (truth <= upper)).all()
    return {name: float(value) for name, value in figures.items()}


def _contrasts(q: nq.Posterior, truth: Array) -> tuple[Draws, Array]:
    first, second = map(list, zip(*combinations(range(len(q.actions)), 2), strict=True))
    draws = Draws(q.draws[:, :, first] - q.draws[:, :, second], q.index, q.method)
    return draws, truth[:, first] - truth[:, second]


def measure(model: nq.NFQI, problem: Problem, data: nq.Transitions, seed: int) -> list[dict[str, object]]:
    """One record for each group and quantity."""
    states, logged, records = problem.queries(), data.schema.decode(data.states[::5]), []
    for group in range(len(problem.episodes)):
        q, truth = model.posterior(states, group), problem.optimal_q(states, group)
        own = _accuracy(q, truth) | {
            "regret": problem.regret(partial(model.predict, group=group), group, seed)
        }
        own["no_event"] = float(not data.rewards[data.groups == group].any())
        if not problem.categorical:
            far = model.posterior(states[:1] - 5 * data.states.std(0), group)
            own["far_width90"] = float(np.diff(far.interval(0.9), axis=0).mean())
        by_quantity = {"q": own, "contrast": _accuracy(*_contrasts(q, truth))}
        if group:
            difference = _accuracy(
                model.group_difference(states, group), truth - problem.optimal_q(states, 0)
            )
            agreement = np.mean(model.predict(logged, group) == model.predict(logged, 0))
            by_quantity["difference"] = difference | {"agreement": float(agreement)}
        records += [{"group": group, "quantity": name, **figures} for name, figures in by_quantity.items()]
    return records


def trial(problem: str, approximator: str, variant: str, seed: int) -> dict[str, object]:
    data, start = PROBLEMS[problem].sample(seed), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = Cell(problem, approximator, variant).model(seed).fit(data)
    return {
        "seconds": time.perf_counter() - start,
        "converged": model.converged_,
        "warned": any(warning.category is nq.NearTieWarning for warning in caught),
        "records": measure(model, PROBLEMS[problem], data, seed),
    }


def as_table(trials: list[dict]) -> pd.DataFrame:
    """One line per fit, group and quantity."""
    return pd.json_normalize(
        trials, "records", [*KEYS, "seed", "seconds", "converged", "warned"]
    ).infer_objects()
