"""One recipe for any log: a model of the transitions within the support, unless held-out rows refute it."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from .._factored.model import FactoredModel
from .._fqi.qfunction import chunks
from .._utils.arrays import Array
from .._utils.classes import approximator
from ..errors import DataError, FitWarning
from ..model import NFQI
from ..model._estimator import fitted
from ..model._fitted import Fitted
from ..model._settings import check_settings, with_discount
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._episodes import filled_next_states
from ..transitions._time_effects import examined
from ..transitions._transitions import take

_RIVAL_DRAWS = 16
_MOST_ROWS = 16_000
"""In the contest, so that it costs about as much as one fit. Set by hand."""
_REFUTING = 3.0
"""Standard errors. A false refutation is dear: on clinical logs the rival's policies are far worse."""
_MOST_CELLS = 400
"""Groups × actions, with which the model's time and memory grow. Set by hand."""


@dataclass(frozen=True, eq=False)
class Choice:
    """What `choose_model` gives.

    Attributes:
        model: Fitted to all the data.
        reason: Why it has its function class.
        lead: The Gaussian process's in held-out squared error, in standard errors; NaN without a contest.
    """

    model: NFQI
    reason: str
    lead: float = math.nan

    def __str__(self) -> str:
        return " ".join(filter(None, [self.account, fitted(self.model).deferral]))

    @property
    def account(self) -> str:
        """What was chosen and why, and how it treats time."""
        fit, name = fitted(self.model), type(self.model.approximator).__name__
        sentences = [
            f"Chose {name}: {self.reason}",
            f"The discount is {self.model.gamma_:g}",
            fit.use_of_time,
        ]
        return " ".join(f"{sentence}." for sentence in sentences if sentence)


def choose_model(data: Transitions, **settings: Any) -> Choice:
    """Choose between `FactoredModel` and `GaussianProcess` from the data alone, and fit within the support.

    The model is fitted to three quarters of the subjects, and gives each row a Bellman target. The Gaussian
    process is chosen if, regressed on those targets, it predicts the other quarter's clearly better.

    Args:
        settings: For `NFQI`, such as `gamma`, `forbid` and `seed`. `support` is True unless it is given.

    References:
        Model criticism by cross-validation: Gelfand, Dey and Chang (1992), Model determination using
        predictive distributions, Bayesian Statistics 4.
    """
    require_transitions(data)
    direct = NFQI(approximator("gp"), support=True).set_params(**settings)
    check_settings(direct.get_params(deep=False))
    direct.set_params(gamma=with_discount(direct.get_params(deep=False), data)["gamma"])
    data = data if direct.horizon else examined(data)
    if obstacle := obstacle_to_factoring(direct, data):
        return Choice(direct.fit(data), f"FactoredModel does not suit {obstacle}")
    factored = clone(direct).set_params(approximator=FactoredModel())
    try:
        lead = _lead(direct, factored, *_parts(data, direct.seed or 0))
    except DataError as error:
        cause = str(error).partition(". ")[0]
        return Choice(factored.fit(data), f"it could not be tested on held-out rows ({cause})")
    reason = (
        f"on held-out rows the Gaussian process is {abs(lead):.1f} standard errors "
        f"{'ahead' if lead > 0 else 'behind'}, and it takes a lead of {_REFUTING:g} to be chosen"
    )
    return Choice((direct if lead > _REFUTING else factored).fit(data), reason, lead)


def obstacle_to_factoring(model: NFQI, data: Transitions) -> str | None:
    obstacles = {
        "single decisions": model.gamma == 0 or data.terminals[data.usable].all(),
        "stages": model.horizon is not None,
        "survey or censoring weights": data.weights is not None,
        "a discount by elapsed time": data.elapsed is not None,
        "several group columns": len(data.schema.grouping.columns) > 1,
        "so many groups and actions": len(data.group_labels) * len(data.action_labels) > _MOST_CELLS,
        f"scheme={model.scheme!r}": model.scheme not in FactoredModel.SCHEMES,
        "dynamics=": model.dynamics is not None,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def _parts(data: Transitions, seed: int) -> tuple[Transitions, Transitions]:
    if len(data) > _MOST_ROWS:
        data = data.split(_MOST_ROWS / len(data), seed=seed)[1]
    return data.split(0.25, seed=seed)


def _targets(fit: Fitted, data: Transitions) -> Transitions:
    """The usable rows as single decisions, whose rewards are the Bellman targets of the model's `q`."""
    data, gamma = fit.view(take(data, data.usable)), fit.settings["gamma"]
    following = filled_next_states(data)
    values = [fit.values(following[rows], data.groups[rows]).mean(0) for rows in chunks(len(data))]
    targets = data.rewards + gamma * ~data.terminals * np.concatenate(values)
    if fit.clock:
        targets -= fit.clock(data.states)
    return replace(data, rewards=targets, terminals=np.ones(len(data), bool), next_states=following * np.nan)


def _squared_errors(fit: Fitted, data: Transitions) -> Array:
    return (data.rewards - fit.mean(data.states, data.groups)[np.arange(len(data)), data.actions]) ** 2


def _lead(direct: NFQI, factored: NFQI, train: Transitions, test: Transitions) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)  # The final fit says what matters of the whole table.
        model = fitted(clone(factored).fit(train, progress=False))
        train, test = _targets(model, train), _targets(model, test)
        rival = (
            clone(direct).set_params(gamma=0, draws=_RIVAL_DRAWS, support=False).fit(train, progress=False)
        )
    gains = _squared_errors(replace(model, clock=None), test) - _squared_errors(fitted(rival), test)
    by_subject = pd.Series(gains).groupby(test.subjects).sum()
    return float(by_subject.mean() / by_subject.sem()) if by_subject.std() > 0 else 0.0
