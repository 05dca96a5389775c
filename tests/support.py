"""Small problems with independent answers, shared by the tests."""

import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import nested_q as nq
from nested_q.approximators import BayesianNeural, Design, GaussianProcess, HierarchicalLinear, RandomForest
from nested_q.approximators._resampling import tune_and_refit

ROOT = Path(__file__).parents[1]
STATES, ACTIONS, GAMMA = 4, 2, 0.8

QUICK = {
    "linear": HierarchicalLinear(),
    "gp": GaussianProcess(inducing_points=24),
    "forest": RandomForest(trees_per_draw=3),
    "neural": BayesianNeural((12,), (6,), bodies=2, steps=40),
}

COLUMNS = {
    "episode": "patient",
    "time": "week",
    "state": ["level", "site"],
    "action": "dose",
    "reward": "outcome",
    "group": "kidney",
    "background": "typical",
    "terminal": "left",
}


def trial_table(patients=40, seed=0):
    """Ragged episodes where "high" pays at low levels, and more so in the renal group."""
    rng, rows = np.random.default_rng(seed), []
    for patient in range(patients):
        renal, length = patient % 4 == 0, rng.integers(1, 9)
        for week in range(length):
            level, dose = rng.normal(), str(rng.choice(["none", "low", "high"]))
            rows.append(
                {
                    "patient": f"p{patient}",
                    "week": week,
                    "kidney": "renal" if renal else "typical",
                    "level": level,
                    "site": ["north", "south", "west"][patient % 3],
                    "dose": dose,
                    "outcome": (dose == "high") * (renal - level) + rng.normal(0, 0.3),
                    "left": week == length - 1 and patient % 3 > 0,
                }
            )
    return pd.DataFrame(rows)


def trial(frame=None, **changes):
    return nq.Transitions.from_frame(trial_table() if frame is None else frame, **(COLUMNS | changes))


def tabular(n_groups=2, repeats=(30, 10, 10)):
    """Each cell has a reward and two equally likely next states; state 0 under action 0 ends."""
    rng = np.random.default_rng(0)
    rewards = rng.uniform(0, 1, (n_groups, STATES, ACTIONS))
    moves = rng.integers(STATES, size=(n_groups, STATES, ACTIONS, 2))
    rows = [
        (g, s, a, moves[g, s, a, branch])
        for g, s, a, branch in itertools.product(range(n_groups), range(STATES), range(ACTIONS), range(2))
        for _ in range(repeats[g])
    ]
    g, s, a, following = np.array(rows).T
    return nq.Transitions.from_arrays(
        states=s,
        actions=a,
        rewards=rewards[g, s, a],
        next_states=following,
        terminals=(s == 0) & (a == 0),
        groups=g,
        background=0,
        categorical="x0",
    )


def value_iteration(data, groups, allowed=True):
    """Q* of the empirical process on the rows of these groups."""
    rows = np.isin(data.groups, groups)
    cell = (data.states[rows, 0].astype(int), data.actions[rows])
    following = np.nan_to_num(data.next_states[rows, 0]).astype(int)
    counts, q = np.zeros((STATES, ACTIONS)), np.zeros((STATES, ACTIONS))
    np.add.at(counts, cell, 1)
    for _ in range(200):
        sums = np.zeros_like(q)
        np.add.at(
            sums,
            cell,
            data.rewards[rows]
            + GAMMA * ~data.terminals[rows] * np.where(allowed, q, -np.inf).max(1)[following],
        )
        q = sums / counts
    return q


def posterior(draws, allowed=True):
    draws = np.asarray(draws, dtype=float)
    actions = np.array(["a", "b", "c"][: draws.shape[2]])
    return nq.Posterior(
        draws, pd.RangeIndex(draws.shape[1]), "test", actions, np.broadcast_to(allowed, draws.shape[1:])
    )


def regression_design(inputs, actions, groups, draws, seed=0):
    """For rows that are already sorted by group, then action."""
    counts = np.zeros((groups.max() + 1, actions.max() + 1), dtype=int)
    np.add.at(counts, (groups, actions), 1)
    noise = np.random.default_rng(seed).standard_normal((draws, len(inputs)))
    return Design(
        inputs=torch.tensor(inputs),
        actions=torch.tensor(actions),
        counts=counts,
        weights=torch.ones(len(inputs)).double(),
        clusters=np.arange(len(inputs)),
        noise=torch.tensor(noise),
        twicing=torch.zeros(draws).double(),
    )


def cells(sizes, n_actions):
    """Groups and actions of sorted rows, from each group's rows per action."""
    return np.divmod(np.repeat(np.arange(len(sizes) * n_actions), np.repeat(sizes, n_actions)), n_actions)


@torch.no_grad()
def regress(approximator, design, targets, refits=1):
    targets = torch.tensor(targets).expand(design.n_draws, -1)
    approximator.prepare(design, np.random.default_rng(0))
    tune_and_refit(approximator, targets, approximator.tunings, refits)
    return approximator


def examples(page):
    """The Python blocks of a page, as one program."""
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
