"""What one fit gets right and wrong about a problem's Q*."""

from __future__ import annotations

from itertools import combinations

import numpy as np

import nested_q as nq
from nested_q.posterior import Draws

from .problems import GAMMA, Array, Problem

LEVELS = (50, 80, 90, 95)
_ROLLOUTS, _ROLLOUT_STEPS = 48, 40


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


def regret(model: nq.NFQI, problem: Problem, group: int, seed: int) -> float:
    """V* − V of the policy from the start: the discounted sum of what each of its actions gives up."""
    rng = np.random.default_rng(seed)
    states, total = problem.start(_ROLLOUTS, rng), 0.0
    # With one state variable, the policy is looked up on a grid instead of predicted at every step.
    grid = np.arange(10.0) if problem.categorical else np.linspace(0, 10, 501)
    table = model.predict(grid, group) if states.shape[1] == 1 else None
    for step in range(_ROLLOUT_STEPS):
        actions = model.predict(states, group) if table is None else table[np.abs(states - grid).argmin(1)]
        q = problem.optimal_q(states, group)
        total += GAMMA**step * (q.max(1) - q[np.arange(len(q)), actions]).mean()
        states, _ = problem.step(states, actions, group, rng)
    return float(total)


def measure(model: nq.NFQI, problem: Problem, data: nq.Transitions, seed: int) -> list[dict[str, object]]:
    """One record for each group and quantity."""
    states, logged, records = problem.queries(), data.schema.decode(data.states[::5]), []
    for group in range(len(problem.episodes)):
        q, truth = model.posterior(states, group), problem.optimal_q(states, group)
        own = _accuracy(q, truth) | {"regret": regret(model, problem, group, seed)}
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
