"""python -m benchmarks.new_groups"""

import itertools
import warnings
from pathlib import Path

import click
import numpy as np
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS, approximator

from .study import study_command

_STATES, _GAMMA, _LEVEL = 4, 0.7, 0.9
_ROWS_PER_SITE, _NEW_SITES, _DATA_SETS = 40, 500, 12


def _rewards(shared: np.ndarray, n_sites: int, rng: np.random.Generator) -> np.ndarray:
    """(site, state, action). A site has its own level, and its own effect of the treatment."""
    level, effect = rng.normal(0, 0.3, (2, n_sites, 1, 1))
    return shared + level + effect * np.arange(2)


def _optimal_q(rewards: np.ndarray, moves: np.ndarray) -> np.ndarray:
    q = np.zeros_like(rewards)
    for _ in range(100):
        q = rewards + _GAMMA * np.einsum("sat,kt->ksa", moves, q.max(2))
    return q


def trial(name: str, sites: int, seed: int) -> dict:
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    shared, moves = rng.normal(0, 0.5, (_STATES, 2)), rng.dirichlet(np.ones(_STATES), (_STATES, 2))
    site = np.arange(sites).repeat(_ROWS_PER_SITE)
    state, action = rng.integers(_STATES, size=len(site)), rng.integers(2, size=len(site))
    data = nq.Transitions.from_arrays(
        states=state,
        actions=action,
        rewards=rng.normal(_rewards(shared, sites, rng)[site, state, action], 0.5),
        next_states=rng.multinomial(1, moves[state, action]).argmax(1),
        groups=site,
        categorical="x0",
    )
    model = nq.NFQI(approximator(name), gamma=_GAMMA, seed=seed, device="cpu").fit(data)
    q, truth = (
        model.posterior(range(_STATES), "new", new_groups=True),
        _optimal_q(_rewards(shared, _NEW_SITES, rng), moves),
    )
    figures = {}
    for quantity, draws, values in (("Q", q, truth), ("contrast", q.contrast(1, 0), np.diff(truth)[..., 0])):
        lower, upper = draws.interval(_LEVEL)
        figures[quantity] = np.mean((lower <= values) & (values <= upper))
        ideal = np.diff(np.quantile(values, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2], axis=0), axis=0)
        figures[f"{quantity} width"] = np.mean((upper - lower) / ideal)
    return figures


@study_command
def main(first_seed: int, share: float, jobs: int, folder: Path) -> None:
    """How often 90% intervals hold the exact Q* of sites that were never logged, and their width as a
    multiple of the range that holds 90% of the sites."""
    tasks = [
        {"name": name, "sites": sites, "seed": first_seed + number}
        for number, name, sites in itertools.product(range(round(share * _DATA_SETS)), APPROXIMATORS, (4, 16))
    ]
    fits = pd.DataFrame(run(trial, tasks, folder / "new_groups.jsonl", jobs))
    figures = dict.fromkeys(["Q", "contrast"], ("mean", "sem")) | dict.fromkeys(
        ["Q width", "contrast width"], "mean"
    )
    click.echo(fits.groupby(["name", "sites"], sort=False).agg(figures).round(3).to_string())


if __name__ == "__main__":
    main()
