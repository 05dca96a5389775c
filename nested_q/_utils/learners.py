"""scikit-learn's estimators, as learners in a stack."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from .arrays import Array


class Learners(NamedTuple):
    """The user's own. A kind of which there are none keeps its defaults."""

    regressors: tuple[Any, ...] = ()
    classifiers: tuple[Any, ...] = ()

    @classmethod
    def of(cls, given: Any) -> Learners:
        if given is None:
            return cls()
        given = given.values() if isinstance(given, Mapping) else [given] if hasattr(given, "fit") else given
        if not np.iterable(given) or not (learners := list(given)):
            raise ValueError("learners must be a list of scikit-learn regressors and classifiers, or None.")
        for one in learners:
            if not (is_learner(one) and (is_regressor(one) or hasattr(one, "predict_proba"))):
                raise ValueError(
                    f"A learner is a scikit-learn regressor, or a classifier with predict_proba; not {one!r}."
                )
        return cls(tuple(filter(is_regressor, learners)), tuple(filter(is_classifier, learners)))


def is_learner(given: Any) -> bool:
    is_estimator = hasattr(given, "__sklearn_tags__") and not isinstance(given, type)
    return is_estimator and (is_regressor(given) or is_classifier(given))


def fitted_copy(learner: Any, inputs: Array, targets: Any, weights: Array, rng: np.random.Generator) -> Any:
    """Seeded where it is not. One that takes no weights gets rows that are drawn in proportion to them."""
    model = clone(learner)
    unseeded = [n for n, value in model.get_params().items() if n.endswith("random_state") and value is None]
    model.set_params(**dict.fromkeys(unseeded, int(rng.integers(2**31))))
    if not np.ptp(weights):
        return model.fit(inputs, targets)
    if not isinstance(model, Pipeline) and has_fit_parameter(model, "sample_weight"):
        return model.fit(inputs, targets, sample_weight=weights)
    copies = np.diff(np.floor(rng.random() + (weights / weights.mean()).cumsum()), prepend=0).astype(int)
    return model.fit(inputs.repeat(copies, axis=0), targets.repeat(copies))
