"""python -m benchmarks.growth"""

import time
import warnings
from pathlib import Path

import click
import numpy as np
import pandas as pd

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS, approximator

from .processes import in_new_process

_ROWS, _STEPS = 4000, 5
_BASE = (3, 2)
_SIZES = (_BASE, (25, 2), (3, 20), (50, 2), (3, 200))
"""(actions, groups)"""


def sample(actions: int, groups: int, seed: int, rows: int = _ROWS) -> nq.Transitions:
    """The same states for any size. The best dose follows the level, and each group has its own offset."""
    rng, episodes = np.random.default_rng(seed), np.arange(rows) // _STEPS
    level, age, noise = rng.normal(size=(3, rows))
    dose, group = rng.permutation(np.arange(rows) % actions), episodes % groups
    reward = rng.normal(0, 0.2, groups)[group] - (level - dose / actions) ** 2 + 0.3 * noise
    frame = pd.DataFrame({"episode": episodes, "time": np.arange(rows) % _STEPS, "level": level, "age": age})
    frame = frame.assign(action=[f"drug {one}" for one in dose], group=group, reward=reward)
    roles = {role: role for role in ("episode", "time", "action", "reward", "group")}
    return nq.Transitions.from_frame(frame, state=["level", "age"], background=0, **roles)


def _fit(name: str, actions: int, groups: int, seed: int) -> dict:
    warnings.simplefilter("ignore")
    model = nq.NFQI(approximator(name), seed=seed, device="cpu")
    model.fit(sample(2, 1, seed, 50), callbacks=[lambda _: True])  # Loads libraries and kernels.
    data, start = sample(actions, groups, seed), time.process_time()
    model.fit(data)
    return {
        "seconds": time.process_time() - start,
        "iterations": len(model.history_),
        "converged": model.converged_,
    }


def trial(name: str, actions: int, groups: int, seed: int) -> dict:
    return in_new_process(_fit, name, actions, groups, seed)


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1000, help="Seeds below 1000 are for tuning.")
@click.option("--folder", type=Path, default="build/studies", help="Empty it after changing the code.")
def main(seed: int, folder: Path) -> None:
    """CPU time and peak memory as the actions or the groups grow. Set OMP_NUM_THREADS=1."""
    tasks = [
        {"name": name, "actions": actions, "groups": groups, "seed": seed}
        for actions, groups in _SIZES
        for name in APPROXIMATORS
    ]
    fits = pd.DataFrame(run(trial, tasks, folder / "growth.jsonl", 1)).drop(columns="seed")
    fits["growth"] = fits["seconds"] / fits.groupby("name")["seconds"].transform("first")
    click.echo(fits.round(2).to_markdown(index=False))


if __name__ == "__main__":
    main()
