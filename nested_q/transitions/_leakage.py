"""Whether the state gives the action away, as it does when it holds the dose that the action set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._tables.columns import listed
from .._tables.labels import label_array
from .._tables.schema import Scaler
from .._utils.arrays import Array, Codes, Flags
from ._transitions import Transitions, take

_SEARCHED_ROWS = 2048
"""Enough to hold 20 rows of an action that 1% take."""
_CHECKED_ROWS = 32_768
"""Enough to know a share of exceptions of 2% within a twentieth."""
_EXCEPTIONS = 0.04
"""Per independent row on the smaller side of a cut. With two equally common actions that is 2% of all rows,
below the 2.5% that an ε-greedy log with ε = 0.05 has."""
_FEWEST = round(1 / _EXCEPTIONS)
_ROWS_PER_INPUT = 10
"""With fewer, a fitted sum of the inputs could separate the actions by chance. The usual rule of thumb."""


class Cut(NamedTuple):
    """A threshold on a weighted sum of the scaled inputs."""

    weights: Array
    threshold: float


def leak(data: Transitions, wanted: Callable[[Codes], Array | Flags]) -> str | None:
    """A warning's text, if a cut through the states leaves each action on one side only.

    Doses that merely follow the state overlap with their neighbours, so no such cut exists for them.

    Args:
        wanted: From rows to (row, action) weights of the actions whose outcome is asked about there.
            A cut that these keep to is harmless, as where each stage of a trial offers other treatments.
    """
    scopes = [("", np.arange(len(data)))]
    if len(data.group_labels) > 1:
        scopes += [
            (f" in group {label!r}", np.flatnonzero(data.groups == group))
            for group, label in enumerate(data.group_labels)
        ]
    rng = np.random.default_rng(0)
    for where, rows in (scope for scope in scopes if len(scope[1]) >= 2 * _FEWEST):
        # A group's share of the search is its share of the rows, so that many groups cost no more than two.
        searched = max(_SEARCHED_ROWS * len(rows) // len(data), _SEARCHED_ROWS // 8)
        sample = rng.choice(rows, min(len(rows), searched), replace=False)
        rows = np.sort(rng.choice(rows, min(len(rows), _CHECKED_ROWS), replace=False))
        scaler = Scaler.learn(data.schema.columns, data.states[sample])
        for cut in _promising_cuts(scaler(data.states[sample]), data.actions[sample]):
            part = take(data, rows)
            is_above = scaler(part.states) @ cut.weights > cut.threshold
            if (goes_above := _separated(part, is_above)) is not None:
                across = np.sum(wanted(rows) * (goes_above != is_above[:, None]), axis=1)
                if across.sum() > _EXCEPTIONS * min(is_above.sum(), np.sum(~is_above)):
                    return _describe(part, cut, is_above, goes_above, where)
    return None


def _promising_cuts(inputs: Array, actions: Codes) -> Iterator[Cut]:
    """Along single inputs, and then along each action's least-squares score; the best of each first."""
    n, directions = len(inputs), [np.eye(inputs.shape[1])]
    if n >= _ROWS_PER_INPUT * inputs.shape[1]:
        directions.append(np.linalg.lstsq(inputs, 1.0 * (actions[:, None] == np.unique(actions)))[0])
    # As a threshold passes an action's rows, its exceptions grow up to its median and then shrink.
    steps = np.concatenate([np.sign(size - 1 - 2 * np.arange(size)) for size in np.bincount(actions)])
    smaller_side = np.minimum(np.arange(1, n), np.arange(n - 1, 0, -1))
    for weights in directions:
        scores = weights.T @ inputs.T
        order = scores.argsort(1)
        scores, changes = np.take_along_axis(scores, order, 1), np.empty_like(order)
        np.put_along_axis(changes, actions.astype(np.uint8)[order].argsort(1, kind="stable"), steps, 1)
        rates = (changes.cumsum(1)[:, :-1] + 1) / smaller_side
        rates[np.diff(scores) < 1e-9] = np.inf
        for line in rates.min(1).argsort()[:3]:
            if rates[line, best := rates[line].argmin()] < 2 * _EXCEPTIONS:
                yield Cut(weights[:, line], scores[line, best : best + 2].mean())


def _separated(data: Transitions, is_above: Flags) -> Flags | None:
    """For each action, whether it belongs above the cut; None if too many rows are exceptions."""
    below, above = (
        np.bincount(data.actions[side], minlength=len(data.action_labels)) for side in (~is_above, is_above)
    )
    exceptions = np.minimum(below, above).sum()
    # A run of rows on one side counts once: a treatment that is seldom changed follows the last one too.
    runs = np.bincount(is_above[data.starts | (is_above != np.roll(is_above, 1))], minlength=2)
    return above > below if exceptions + 2 * np.sqrt(exceptions) + 1 <= _EXCEPTIONS * runs.min() else None


def _describe(data: Transitions, cut: Cut, is_above: Flags, goes_above: Flags, where: str) -> str:
    owners = [column.name for column in data.schema.input_columns]
    sizes = np.abs(cut.weights)
    names = list(dict.fromkeys(owners[i] for i in np.argsort(-sizes) if sizes[i] > sizes.max() / 10))
    is_logged = np.bincount(data.actions, minlength=len(goes_above)) > 0
    fewer = min(goes_above & is_logged, ~goes_above & is_logged, key=np.sum)
    return (
        f"The state gives the action away{where}: in {np.mean(goes_above[data.actions] == is_above):.0%} of "
        f"rows, {listed(names, 4)} tell{'s' * (len(names) == 1)} whether the action is "
        f"{'one of ' * int(fewer.sum() > 1)}{listed(label_array(data.action_labels)[fewer])}. Actions are "
        "then never compared in like states, so their effects are unknown, however narrow the intervals. "
        "If that was recorded after the decision, such as the dose given, use the previous step's value. "
        "If a rule set the action, state it with NFQI(forbid=...)."
    )
