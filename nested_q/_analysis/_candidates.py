"""The models that an analysis compares, with the settings that they share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sklearn.base import clone

from .._usual_care.support import without_deferral
from ..approximators._checks import require_counts
from ..comparison import Comparison, compare
from ..comparison._choice import MOST_ROWS, default_candidates, judged, sample
from ..comparison._compare import on_folds
from ..model import NFQI
from ..model._settings import check_settings, checked_data, takes_history, with_discount
from ..ope._crossfit import CrossFit
from ..transitions import Transitions

_AIM = ("gamma", "horizon", "forbid", "rule_depth")
"""The settings that all candidates must share, or they would answer different questions."""
_RULE_DEPTH = 3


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
    settings: dict[str, Any]
    rule_depth: int

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any] | None,
        data: Transitions,
        settings: dict[str, Any],
        *,
        defers: bool = True,
    ) -> Candidates:
        """With `defers`, a candidate that finds no clear gain keeps to usual care by default."""
        if given is not None and not (isinstance(given, Mapping) and given):
            raise ValueError("candidates must map names to function classes or to NFQI estimators.")
        settings = _agreed(given or {}, settings)
        rule_depth = settings.pop("rule_depth")
        require_counts(rule_depth=(rule_depth := _RULE_DEPTH if rule_depth is None else rule_depth))
        settings, models = with_discount(settings, data), {}
        for name, one in (given or default_candidates(data, settings)).items():
            own = _own_settings(one) | {"rule_depth": None}
            model = NFQI(
                one.approximator if isinstance(one, NFQI) else one, support=defers or without_deferral(True)
            )
            check_settings(model.set_params(**settings | own).get_params(deep=False))
            checked_data(data, model.get_params(deep=False))
            models[name] = clone(model)
        # Members of a stack share their columns, so all search for history or none does.
        if "find_history" not in settings and all(
            takes_history(m.get_params(deep=False)) for m in models.values()
        ):
            models = {name: model.set_params(find_history=True) for name, model in models.items()}
        return cls(models, settings, rule_depth)

    def compare(
        self, data: Transitions, crossfit: CrossFit, level: float, n_jobs: int | None, progress: bool | None
    ) -> Comparison | str:
        """On the verdict's folds, unless it takes a sample or those leave a group out."""
        tests, seed = crossfit.tests[: crossfit.folds], crossfit.seed
        options: dict[str, Any] = {
            "level": level,
            "seed": seed,
            "horizon": crossfit.horizon,
            "n_jobs": n_jobs,
            "progress": progress,
        }
        if len(data) <= MOST_ROWS and tests.any(0).all():
            return judged(self.models, lambda quick: on_folds(quick, data, tests, crossfit, **options))
        return judged(
            self.models, lambda quick: compare(quick, sample(data, seed), folds=len(tests), **options)
        )
