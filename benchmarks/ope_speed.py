"""python -m benchmarks.ope_speed: estimates with bootstrap intervals, beside scope-rl on the same arrays."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import nested_q as nq
from nested_q.ope import _bootstrap, _estimators
from nested_q.ope._log import Log

from .peers.environments import python_of, script

_EPISODES, _STEPS, _ACTIONS, _GAMMA = 10_000, 40, 4, 0.9
_REPLICATES = 10_000
"""scope-rl's default."""
_REPEATS = 5


def policy(states: np.ndarray, groups: object) -> np.ndarray:
    return np.where(np.arange(_ACTIONS) == (states > 0), 0.34, 0.22)


def from_arrays(name: str, data: nq.Transitions, arrays: dict) -> tuple[float, ...]:
    """Given Q, as scope-rl is. `evaluate` takes none: it fits its own."""
    log = Log(data, _STEPS, _GAMMA, arrays["policy"], arrays["policy"])
    episodes = log.episodes(arrays["propensities"])
    if name == "pdis":
        statistic = _estimators.per_decision(episodes)
    else:
        control = log.control(log.taken(arrays["q"]), np.einsum("ra,ra->r", arrays["q"], log.policy))
        statistic = _estimators.doubly_robust(episodes, control)
    (replicates,) = _bootstrap.replicate([statistic], log.subjects, np.random.default_rng(0), _REPLICATES)
    return statistic.value, *_bootstrap.interval(statistic.value, replicates, 0.9, _EPISODES)


def timed(work: Callable[[], tuple[float, ...]]) -> dict:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        value, lower, upper = work()
        times.append(time.perf_counter() - start)
    return {"seconds": np.median(times), "value": value, "lower": lower, "upper": upper}


def main() -> None:
    rng, rows = np.random.default_rng(0), _EPISODES * _STEPS
    states, actions = rng.normal(size=(rows, 1)), rng.integers(_ACTIONS, size=rows)
    means = 1.0 * (np.arange(_ACTIONS) == (states > 0))
    arrays = {
        "actions": actions,
        "rewards": rng.normal(means[np.arange(rows), actions]),
        "propensities": np.full(rows, 1 / _ACTIONS),
        "policy": policy(states, None),
        "q": means + 3,
    }
    data = nq.Transitions.from_arrays(
        states=states,
        actions=actions,
        rewards=arrays["rewards"],
        next_states=np.roll(states, -1),
        terminals=np.arange(rows) % _STEPS == _STEPS - 1,
        episodes=np.arange(rows) // _STEPS,
    )
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "arrays.npz", steps=_STEPS, gamma=_GAMMA, **arrays)
        command = [python_of("scope-rl"), script("time_scope_rl.py"), path, str(_REPLICATES), str(_REPEATS)]
        peer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    lines = {}
    for name, theirs in peer.items():
        ours = timed(partial(from_arrays, name, data, arrays))
        np.testing.assert_allclose(ours["value"], theirs["value"], rtol=1e-9)
        lines[f"{name}, scope-rl"] = theirs
        lines[f"{name}, nested-q"] = ours | {"times faster": theirs["seconds"] / ours["seconds"]}
    whole = partial(nq.ope.evaluate, data, policy, arrays["propensities"], estimators="pdis")
    lines["pdis, all of evaluate"] = timed(lambda: whole().loc[0, ["value", "lower", "upper"]])
    print(pd.DataFrame(lines).T.to_markdown(floatfmt=".4g"))


if __name__ == "__main__":
    main()
