"""The peer of the verdict: cross-fitted AIPW, with boosting for the propensities and for each step's Q."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import nested_q as nq
from nested_q.transitions._episodes import products_before, steps_of

_BOOSTING = {"max_iter": 40, "max_leaf_nodes": 8, "l2_regularization": 1.0, "random_state": 0}
_LEAST_CHANCE = 0.01


def _chances(inputs: np.ndarray, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Of each row's own label."""
    if len(set(labels[train])) < 2:
        return np.ones(len(labels))
    model = HistGradientBoostingClassifier(**_BOOSTING, early_stopping=False).fit(
        inputs[train], labels[train]
    )
    return (model.predict_proba(inputs) * (labels[:, None] == model.classes_)).sum(1).clip(_LEAST_CHANCE)


def _scores(data: nq.Transitions, policy: np.ndarray, gamma: float, train: np.ndarray) -> np.ndarray:
    """(row,) parts of the episodes' scores, less usual care's return. Dropout is weighted for in both."""
    steps, has_next, flags = steps_of(data), ~np.roll(data.starts, -1), np.eye(policy.shape[1])
    inputs, goes_on = np.c_[data.states, data.groups, steps], ~data.terminals & (steps < steps.max())
    stay = np.where(goes_on, _chances(np.c_[inputs, data.actions], has_next, train & goes_on), 1)
    values, residuals, is_known = np.zeros(len(data)), np.zeros(len(data)), has_next | ~goes_on
    for step in reversed(range(steps.max() + 1)):
        rows = np.flatnonzero(steps == step)
        targets = (data.rewards + gamma * has_next * np.roll(values, -1))[rows]
        used = (train & is_known)[rows]
        design = np.c_[inputs[rows], flags[data.actions[rows]]]
        model = HistGradientBoostingRegressor(**_BOOSTING) if used.sum() > 1 else DummyRegressor()
        model.fit(*((design[used], targets[used]) if used.any() else (design, 0 * targets)))
        asked, actions = policy[rows].nonzero()
        q = model.predict(np.c_[inputs[rows][asked], flags[actions]])
        values[rows] = np.bincount(asked, q * policy[rows][asked, actions])
        residuals[rows] = (targets - model.predict(design)) * (is_known / stay)[rows]
    ratios = policy[range(len(data)), data.actions] / _chances(inputs, data.actions, train)
    corrections = products_before(data, gamma * ratios / stay) * ratios * residuals
    return data.starts * values + corrections - products_before(data, gamma / stay) * data.rewards


def plain_aipw(data: nq.Transitions, policy: Callable, gamma: float, level: float = 0.9) -> pd.DataFrame:
    """By group, the gain over usual care with its interval, from two folds."""
    chances = policy(data.states, np.array(data.group_labels)[data.groups])
    episodes = data.starts.cumsum() - 1
    half = episodes % 2 == 0
    scores = np.where(half, _scores(data, chances, gamma, ~half), _scores(data, chances, gamma, half))
    by_group = pd.Series(np.bincount(episodes, scores)).groupby(
        np.array(data.group_labels)[data.groups[data.starts]]
    )
    gain, margin = by_group.mean(), by_group.sem() * stats.t.ppf((1 + level) / 2, by_group.size() - 1)
    return pd.DataFrame({"gain": gain, "lower": gain - margin, "upper": gain + margin}).rename_axis("group")
