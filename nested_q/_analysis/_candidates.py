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
from ..approximators._checks import require_counts
from ..comparison import Comparison, compare
from ..comparison._choice import Choice, choose_model, obstacle_to_factoring
from ..comparison._compare import on_folds
from ..errors import DataError, FitWarning
from ..model import NFQI
from ..model._settings import check_settings, checked_data, with_discount
from ..ope._crossfit import CrossFit
from ..transitions import Transitions
from ..transitions._transitions import take

_MOST_ROWS = 20_000
"""That classes are compared on. It keeps the comparison to minutes. Set by hand."""
_DRAWS = 32
"""In a comparison, which reads means and not intervals."""
_RUNNERS_UP = ("gp", "linear")
"""Where a factored model does not suit. These two take every design, and are quick."""
_AIM = ("gamma", "horizon", "forbid", "rule_depth")
"""The settings that all candidates must share, or they would answer different questions."""
_RULE_DEPTH = 3


def sample(data: Transitions, seed: int) -> Transitions:
    """Whole subjects, taken from the largest groups first."""
    sizes = np.bincount(data.groups)
    caps = np.arange(_MOST_ROWS, 0, -max(1, _MOST_ROWS // 1000))
    cap = next((cap for cap in caps if np.minimum(sizes, cap).sum() <= _MOST_ROWS), caps[-1])
    chances = np.random.default_rng(seed).random(data.subjects.max() + 1)
    return take(data, chances[data.subjects] * sizes[data.groups] < cap) if len(data) > _MOST_ROWS else data


def _quietly() -> warnings.catch_warnings:
    """A comparison's warnings stay in its notes, since they are not about the model that is chosen."""
    return warnings.catch_warnings(action="ignore", category=FitWarning)


def _own_settings(candidate: Any) -> dict[str, Any]:
    """Those of an estimator that are not the defaults."""
    if not isinstance(candidate, NFQI):
        return {}
    defaults = NFQI(candidate.approximator).get_params(deep=False)
    given = candidate.get_params(deep=False)
    return {name: value for name, value in given.items() if repr(value) != repr(defaults[name])}


def _agreed(candidates: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of the analysis, with those of its aim that only a candidate gives."""
    agreed, sources = dict(settings), dict.fromkeys(settings, "the analysis")
    for name, candidate in candidates.items():
        for setting, value in _own_settings(candidate).items():
            if (shared := agreed.get(setting)) is None:
                if setting in _AIM:
                    agreed[setting], sources[setting] = value, f"candidate {name!r}"
            elif setting != "seed" and value != shared and repr(value) != repr(shared):
                raise ValueError(
                    f"Candidate {name!r} has {setting}={value!r}, but {sources[setting]} has {shared!r}. "
                    "Give it in one place, or the same in both."
                )
    return agreed


@dataclass(frozen=True)
class Candidates:
    models: dict[str, NFQI]
    """All that are compared."""
    eligible: tuple[str, ...]
    """Those that held-out error chooses from; none where `choose_model` decides."""
    settings: dict[str, Any]
    rule_depth: int

    @classmethod
    def of(cls, given: Mapping[str, Any] | None, data: Transitions, settings: dict[str, Any]) -> Candidates:
        if given is not None and not (isinstance(given, Mapping) and given):
            raise ValueError("candidates must map names to function classes or to NFQI estimators.")
        settings = _agreed(given or {}, settings)
        rule_depth = settings.pop("rule_depth")
        require_counts(rule_depth=(rule_depth := _RULE_DEPTH if rule_depth is None else rule_depth))
        settings, eligible = with_discount(settings, data), tuple(given or ())
        if given is None:
            classes = {name: approximator(name) for name in APPROXIMATORS}
            is_crossed = len(data.schema.grouping.columns) > 1
            given = {name: one for name, one in classes.items() if one.takes_factors or not is_crossed}
            if obstacle_to_factoring(NFQI(classes["gp"]).set_params(**settings), data):
                eligible = _RUNNERS_UP
            else:
                given = {"factored": FactoredModel(), **given}
        models = {}
        for name, one in given.items():
            own = _own_settings(one) | {"rule_depth": None}
            model = NFQI(one.approximator if isinstance(one, NFQI) else one, support=True)
            check_settings(model.set_params(**settings | own).get_params(deep=False))
            checked_data(data, model.get_params(deep=False))
            models[name] = clone(model)
        return cls(models, eligible, settings, rule_depth)

    def _quick(self, names: Any) -> dict[str, NFQI]:
        return {name: clone(self.models[name]).set_params(draws=_DRAWS) for name in names}

    def compare(self, data: Transitions, crossfit: CrossFit, level: float) -> Comparison:
        """On the verdict's folds, unless it takes a sample or those leave a group out."""
        models, tests = self._quick(self.models), crossfit.tests[: crossfit.folds]
        options: dict[str, Any] = {"level": level, "seed": crossfit.seed, "horizon": crossfit.horizon}
        with _quietly():
            if len(data) <= _MOST_ROWS and tests.any(0).all():
                return on_folds(models, data, tests, crossfit, **options)
            return compare(models, sample(data, crossfit.seed), folds=len(tests), progress=False, **options)

    def choose(self, data: Transitions, seed: int) -> Choice:
        """From these data alone, and fitted to all of them."""
        if not self.eligible:
            return choose_model(data, **self.settings)
        name, reason = self.eligible[0], "it was the only candidate"
        if len(self.eligible) > 1:
            try:
                with _quietly():
                    models, few = self._quick(self.eligible), sample(data, seed)
                    table = compare(models, few, folds=3, seed=seed, policy_value=False, progress=False).table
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
