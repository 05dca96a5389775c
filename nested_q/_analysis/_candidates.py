"""The models that an analysis compares, and its choice among them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from .._factored.model import FactoredModel
from .._utils.classes import APPROXIMATORS, approximator
from ..comparison import Comparison, compare
from ..comparison._choice import Choice, choose_model, obstacle_to_factoring
from ..errors import DataError, FitWarning
from ..model import NFQI
from ..model._settings import check_settings, checked_data
from ..transitions import Transitions
from ..transitions._transitions import take

_MOST_ROWS = 20_000
"""That classes are compared on. It keeps the comparison to minutes. Set by hand."""
_DRAWS = 32
"""In a comparison, which reads means and not intervals."""
_RUNNERS_UP = ("gp", "linear")
"""Where a factored model does not suit. These two take every design, and are quick."""


def sample(data: Transitions, seed: int) -> Transitions:
    """Whole subjects, taken from the largest groups first."""
    sizes = np.bincount(data.groups)
    caps = np.arange(_MOST_ROWS, 0, -max(1, _MOST_ROWS // 1000))
    cap = next((cap for cap in caps if np.minimum(sizes, cap).sum() <= _MOST_ROWS), caps[-1])
    chances = np.random.default_rng(seed).random(data.subjects.max() + 1)
    return take(data, chances[data.subjects] * sizes[data.groups] < cap) if len(data) > _MOST_ROWS else data


@dataclass(frozen=True)
class Candidates:
    models: dict[str, NFQI]
    """All that are compared."""
    eligible: tuple[str, ...]
    """Those that held-out error chooses from; none where `choose_model` decides."""
    settings: dict[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any] | None, data: Transitions, settings: dict[str, Any]) -> Candidates:
        eligible: tuple[str, ...] = ()
        if given is None:
            classes = {name: approximator(name) for name in APPROXIMATORS}
            is_crossed = len(data.schema.grouping.columns) > 1
            given = {name: one for name, one in classes.items() if one.takes_factors or not is_crossed}
            if obstacle_to_factoring(NFQI(classes["gp"]).set_params(**settings), data):
                eligible = _RUNNERS_UP
            else:
                given = {"factored": FactoredModel(), **given}
        elif not isinstance(given, Mapping) or not given:
            raise ValueError("candidates must map names to function classes or to NFQI estimators.")
        else:
            eligible = tuple(given)
        models = {name: clone(one) if isinstance(one, NFQI) else NFQI(one) for name, one in given.items()}
        for model in models.values():
            model.set_params(**({"support": True} if model.support is None else {}) | settings)
            check_settings(model.set_params(rule_depth=None).get_params(deep=False))
            checked_data(data, model.get_params(deep=False))
        return cls(models, eligible, settings)

    def compare(self, data: Transitions, names: Any = None, **options: Any) -> Comparison:
        """Its warnings stay in its notes, since they are not about the model that is chosen."""
        models = {name: clone(self.models[name]).set_params(draws=_DRAWS) for name in names or self.models}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FitWarning)
            return compare(models, sample(data, options["seed"]), **options)

    def choose(self, data: Transitions, seed: int) -> Choice:
        """From these data alone, and fitted to all of them."""
        if not self.eligible:
            return choose_model(data, **self.settings)
        name, reason = self.eligible[0], "it was the only candidate"
        if len(self.eligible) > 1:
            try:
                table = self.compare(
                    data, self.eligible, folds=3, seed=seed, policy_value=False, progress=False
                ).table
            except DataError as error:
                reason = f"the candidates could not be compared ({str(error).partition('. ')[0]})"
            else:
                rows = dict(zip(data.group_labels, np.bincount(data.groups), strict=False))
                totals = (table["error"] * [rows[group] for group in table["group"]]).groupby(
                    table["model"], sort=False
                )
                name = totals.sum(min_count=1).idxmin()
                reason = f"{name!r} has the lowest held-out error of {', '.join(map(repr, self.eligible))}"
        return Choice(clone(self.models[name]).fit(data, progress=False), reason)
