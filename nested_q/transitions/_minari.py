"""Minari datasets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from .._utils.extras import optional
from ..errors import DataError


def _episodes(group: Any, dataset: Any) -> Iterator[tuple[Any, ...]]:
    space = dataset.observation_space
    if not isinstance(dataset.action_space, spaces.Discrete):
        raise DataError(
            f"The actions of group {group!r} must be Discrete, not {dataset.action_space}. Bin them."
        )
    for episode in dataset.iterate_episodes():
        observed, steps = episode.observations, len(episode.rewards)
        if isinstance(space, spaces.Tuple | spaces.Dict):
            observed = [
                spaces.flatten(space, one) for one in iterate(batch_space(space, steps + 1), observed)
            ]
        states = np.reshape(observed, (steps + 1, -1))
        groups = np.full(steps, group, dtype=object)
        yield states[:-1], states[1:], episode.actions, episode.rewards, episode.terminations, groups


def arrays(datasets: Any) -> dict[str, Any]:
    """The arguments of `from_arrays`."""
    minari = optional("minari", "minari")
    named = datasets if isinstance(datasets, Mapping) else {"all": datasets}
    loaded = {
        group: minari.load_dataset(one) if isinstance(one, str) else one for group, one in named.items()
    }
    episodes = [episode for group, dataset in loaded.items() for episode in _episodes(group, dataset)]
    if len({episode[0].shape[1] for episode in episodes}) != 1:
        raise DataError("The datasets must hold episodes, with observations of the same size.")
    names = ("states", "next_states", "actions", "rewards", "terminals", "groups")
    found: dict[str, Any] = dict(zip(names, map(np.concatenate, zip(*episodes, strict=True)), strict=True))
    is_discrete = all(isinstance(one.observation_space, spaces.Discrete) for one in loaded.values())
    return found | {
        "episodes": np.repeat(np.arange(len(episodes)), [len(episode[0]) for episode in episodes]),
        "categorical": ["x0"] if is_discrete else [],
        # An environment says where it ends, and has no codes for missing values.
        "last_rows": "truncated",
        "real": ["actions", "rewards", *(f"x{column}" for column in range(found["states"].shape[1]))],
    }
