"""Usual care's probabilities: a product of several models' own, with exponents that held-out rows set.

The exponents stack the models, and calibrate them too: a sum above 1 sharpens models that were too timid.

References:
    van der Laan, Polley and Hubbard (2007), Super learner, Stat. Appl. Genet. Mol. Biol. 6(1).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier

from .._utils.arrays import Array, Codes, Flags
from .._utils.learners import fitted_copy
from .logit import Logit, softmax
from .sample import Sample
from .trees import HonestTrees

_PARTS = 3
_MOST_ROWS = 20_000
"""For a classifier, and for the exponents."""
_LEAST = 1e-4
"""A model's probability. Beneath it, one model's mistake would overrule all others."""
_MOST_BOOSTED = 4
"""Actions. Beside a forest, boosting took 5 times as long with 8 of them, and 20 times with 25."""
_FEWEST_ROWS = 600
"""Below which neither added to the other models, on generated problems."""


def _logs(chances: Array) -> Array:
    return np.log(chances + _LEAST).astype(np.float32)


def _pooled(logs: Array, exponents: Array, available: Flags) -> Array:
    """From (model, row, action) logarithms."""
    return softmax(np.where(available, np.tensordot(exponents, logs, 1), -np.inf))


def _exponents(logs: Array, sample: Sample) -> Array:
    every = slice(None, None, 1 + len(sample.actions) // _MOST_ROWS)
    logs, sample = logs[:, every].astype(float), sample.take(every)
    taken, even = (range(len(sample.actions)), sample.actions), np.full(len(logs), 1 / len(logs))

    def loss(exponents: Array) -> tuple[float, Array]:
        chances = _pooled(logs, exponents, sample.available)
        misfit = -sample.weights @ np.log(chances[taken] + 1e-300)
        chances[taken] -= 1
        slopes = np.tensordot(logs, chances * sample.weights[:, None], 2)
        # A weak prior settles models that agree.
        return misfit + np.sum((exponents - even) ** 2), slopes + 2 * (exponents - even)

    return minimize(loss, even, jac=True, bounds=[(0, 2)] * len(logs)).x


class Habit(NamedTuple):
    """The models that a file can hold."""

    trees: HonestTrees
    logit: Logit
    exponents: Array

    @classmethod
    def learn(cls, sample: Sample, rng: np.random.Generator) -> tuple[Habit, Array]:
        """With each model's (model, row, action) log probabilities, from fits without the row's subject."""
        (trees, by_trees), parts = HonestTrees.learn(sample, rng), sample.parts(_PARTS, rng)
        logit, by_logit = Logit.learn(sample, parts, rng), np.empty_like(by_trees)
        for part in np.unique(parts):
            rows = parts == part
            by_logit[rows] = _pooled(
                logit(sample.features[rows], part)[None], np.ones(1), sample.available[rows]
            )
        logs = _logs(np.stack([by_trees, by_logit]))
        return cls(trees, logit, _exponents(logs, sample)), logs

    def __call__(self, features: Array, available: Flags) -> Array:
        by_trees = self.trees(features)
        if not self.exponents[1]:
            return by_trees
        by_logit = _pooled(self.logit(features)[None], np.ones(1), available)
        return _pooled(_logs(np.stack([by_trees, by_logit])), self.exponents, available)

    def held_out(self, logs: Array, sample: Sample) -> Array:
        return _pooled(logs, self.exponents, sample.available)

    def arrays(self) -> dict[str, np.ndarray]:
        return self.trees.arrays() | self.logit.arrays() | {"exponents": self.exponents}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Habit:
        return cls(HonestTrees.from_arrays(arrays), Logit.from_arrays(arrays), arrays["exponents"])


def _classifier(n_actions: int) -> Any:
    if n_actions > _MOST_BOOSTED:
        return ExtraTreesClassifier(20, min_samples_leaf=15, max_features=0.3)
    return HistGradientBoostingClassifier(
        learning_rate=0.2,
        max_iter=40,
        max_leaf_nodes=8,
        l2_regularization=1.0,
        max_bins=63,
        early_stopping=False,
    )


def _frequencies(sample: Sample, groups: Codes, train: Flags) -> Array:
    """(row, action) of each row's group, with one row of the overall shares for each action."""
    counts = np.zeros((groups.max() + 1, sample.n_actions))
    np.add.at(counts, (groups[train], sample.actions[train]), sample.weights[train])
    counts += sample.n_actions * (counts.sum(0) + 0.5) / (counts.sum() + sample.n_actions / 2)
    return (counts / counts.sum(1, keepdims=True))[groups]


def held_out_propensities(
    sample: Sample, groups: Codes, classifiers: Sequence[Any], rng: np.random.Generator
) -> Array:
    """(row, action), from fits without the row's subject.

    Args:
        classifiers: The user's. Without any, a `Habit` joins each group's frequencies and a classifier.
    """
    logs, is_own, parts = [], bool(classifiers), sample.parts(_PARTS, rng)
    if not is_own:
        logs = list(Habit.learn(sample, rng)[1])
        classifiers = [_classifier(sample.n_actions)] * (len(parts) >= _FEWEST_ROWS)
    chances = np.zeros((len(classifiers) + 1, len(parts), sample.n_actions))
    for part in np.unique(parts):
        test, train = parts == part, sample.take(parts != part).at_most(_MOST_ROWS, rng)
        chances[:, test] = _frequencies(sample, groups, ~test)[test]
        for own, classifier in zip(chances, classifiers if len(set(train.actions)) > 1 else (), strict=False):
            model = fitted_copy(classifier, train.features, train.actions, train.weights, rng)
            own[test] = 0
            own[np.ix_(test, model.classes_)] = model.predict_proba(sample.features[test])
    stack = np.array([*logs, *_logs(chances[: len(chances) - is_own])])
    return _pooled(stack, _exponents(stack, sample), sample.available)
