"""One recipe for any log: judge all candidates on held-out rows, and stack those that earn a weight."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from .._dynamics.factored import FactoredModel
from .._usual_care.support import without_deferral
from .._utils.classes import APPROXIMATORS, approximator
from .._utils.seeds import drawn
from ..approximators._backfitting import as_approximator
from ..errors import DataError, FitWarning
from ..model import NFQI, Stack
from ..model._estimator import fitted
from ..model._settings import check_settings, checked_data, takes_history, with_discount
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._time_effects import examined
from ..transitions._transitions import take
from ._compare import Comparison, compare

FOLDS, MOST_ROWS = 3, 12_000
"""That the candidates are judged on. They keep that to about a minute."""
_DRAWS = 32
"""There, since it reads means and not intervals."""


@dataclass(frozen=True, eq=False)
class Choice:
    """What `choose_model` gives.

    Attributes:
        model: Fitted to all the data. Its approximator is a `Stack`, unless one candidate has all the weight.
        reason: How it came to be chosen.
        weights: Each candidate's part in it.
    """

    model: NFQI
    reason: str
    weights: pd.Series

    def __str__(self) -> str:
        return " ".join(filter(None, [self.account, fitted(self.model).deferral]))

    @property
    def members(self) -> str:
        """In words."""
        kept = self.weights[self.weights > 0].sort_values(ascending=False, kind="stable")
        parts = ", ".join(f"{weight:.0%} {name}" for name, weight in kept.items())
        return f"a stack of {parts}" if len(kept) > 1 else str(kept.index[0])

    @property
    def account(self) -> str:
        """What was chosen and why, and how it treats time and history."""
        fit = fitted(self.model)
        sentences = f"Chose {self.members}: {self.reason}", fit.discount and f"The discount is {fit.discount}"
        return " ".join(f"{one}." for one in (*sentences, fit.use_of_time, fit.use_of_history) if one)


def default_candidates(data: Transitions, settings: Mapping[str, Any]) -> dict[str, Any]:
    classes = {"factored": FactoredModel()} if settings.get("dynamics") is None else {}
    classes |= {name: approximator(name) for name in APPROXIMATORS}
    is_crossed = len(data.schema.grouping.columns) > 1
    return {name: one for name, one in classes.items() if one.takes_factors or not is_crossed}


def sample(data: Transitions, seed: int) -> Transitions:
    """Whole subjects, taken from the largest groups first."""
    sizes = np.bincount(data.groups)
    caps = np.arange(MOST_ROWS, 0, -max(1, MOST_ROWS // 1000))
    cap = next((cap for cap in caps if np.minimum(sizes, cap).sum() <= MOST_ROWS), caps[-1])
    chances = np.random.default_rng(seed).random(data.subjects.max() + 1)
    return take(data, chances[data.subjects] * sizes[data.groups] < cap) if len(data) > MOST_ROWS else data


def judged(models: Mapping[str, NFQI], judge: Callable[[dict[str, NFQI]], Comparison]) -> Comparison | str:
    """The comparison of quicker fits, which never defer to usual care; or why there can be none.

    Its warnings stay in its notes, since they are not about the model that is chosen.
    """
    quick = {
        name: clone(model).set_params(draws=_DRAWS, rule_depth=None, support=without_deferral(model.support))
        for name, model in models.items()
    }
    try:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            return judge(quick)
    except DataError as error:
        return str(error)


def stacked(
    models: Mapping[str, NFQI], data: Transitions, found: Comparison | str, without: Any = None, **how: Any
) -> Choice:
    """Fitted with `how`. The held-out rows of the subjects in `without` have no say in the weights."""
    if isinstance(found, str):
        weights = pd.Series(1.0, pd.Index(list(models), name="model", tupleize_cols=False), name="weight")
        reason = f"the candidates could not be compared ({found.partition('. ')[0]})"
    else:
        weights = found.evidence.weights(without).reindex(list(models), fill_value=0.0)
        reason = "that best predicted the effects of the actions on held-out subjects"

    def kind(name: str) -> str:
        settings = models[name].get_params(deep=False)
        return repr(settings | {"approximator": as_approximator(settings["approximator"]).ignores_background})

    # One model has one set of settings, so the leader's decide who can join it.
    leader = weights.idxmax()
    weights = weights.where([kind(name) == kind(leader) for name in models], 0.0)
    weights /= weights.sum()
    model, kept = clone(models[leader]), weights[weights > 0].to_dict()
    if len(kept) > 1:
        model.set_params(approximator=clone(Stack({name: models[name].approximator for name in kept}, kept)))
    return Choice(model.fit(data, **how), reason if len(models) > 1 else "it was the only candidate", weights)


def choose_model(data: Transitions, **settings: Any) -> Choice:
    """Weigh `FactoredModel` and the four function classes on held-out rows, and fit their stack.

    The weights are those of `compare` with 3 folds and 32 draws, on at most 12,000 rows.

    Args:
        settings: For `NFQI`, such as `gamma`, `forbid` and `seed`. `support` and `find_history` are True
            unless they are given.
    """
    require_transitions(data)
    given = NFQI(approximator("linear"), support=True).set_params(**settings).get_params(deep=False)
    given["find_history"] = settings.get("find_history", takes_history(given))
    check_settings(given)
    data, given = examined(data), with_discount(given, data)
    checked_data(data, given)
    models = {
        name: NFQI(**given | {"approximator": one}) for name, one in default_candidates(data, given).items()
    }
    few = sample(data, seed := drawn(given["seed"]))
    return stacked(
        models,
        data,
        judged(models, lambda quick: compare(quick, few, folds=FOLDS, seed=seed, policy_value=False)),
    )
