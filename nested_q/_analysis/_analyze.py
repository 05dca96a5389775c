"""`analyze`: its settings, and the order of its work."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import joblib

from .._utils import tasks
from .._utils.seeds import drawn
from ..approximators._checks import check_level
from ..comparison import Comparison
from ..comparison._choice import stacked
from ..comparison._rules import different_rules
from ..model._checkpoint import Checkpoint
from ..model._estimator import as_rule
from ..ope import Policy
from ..ope._assessment import conclude
from ..ope._crossfit import CrossFit, Valued, subject_folds
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._time_effects import examined
from ._candidates import Candidates
from ._findings import Findings
from ._result import Analysis


def _whole(
    candidates: Candidates, found: Comparison | str, crossfit: CrossFit, data: Transitions, level: float
) -> tuple[Any, ...]:
    choice = stacked(candidates.models, data, found, progress=False)
    try:
        groups: Any = different_rules(choice.model, data, level=level)
    except ValueError as error:
        groups = str(error)
    rule = as_rule(choice.model, data, candidates.rule_depth)
    return choice, rule, groups, [crossfit.shown(one) for one in (choice.model, rule)]


def _fold(
    candidates: Candidates, found: Comparison | str, crossfit: CrossFit, number: int
) -> tuple[Any, ...]:
    train = crossfit.training_part(number)
    model = stacked(candidates.models, train, found, crossfit.held_out_subjects(number), progress=False).model
    return model, [
        crossfit.terms(number, one) for one in (model, as_rule(model, train, candidates.rule_depth))
    ]


def analyze(
    data: Transitions,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    candidates: Mapping[str, Any] | None = None,
    rule_depth: int | None = None,
    behavior: Any = None,
    learners: Any = None,
    folds: int = 3,
    repeats: int | None = None,
    level: float = 0.9,
    seed: int | None = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Analysis:
    """Choose and fit a model, put its policy in words, and say whether each is better than usual care.

    The weights, the fit and the rule are all found again without each fold, and valued on that fold.

    Args:
        gamma, horizon, rule_depth: As for `NFQI`. None takes the candidates' own; if they have none, the
            default discount, no stages, and a depth of 3.
        candidates: Function classes or estimators by name, which are weighed and stacked as `choose_model`
            does with its own, the default. An estimator keeps its own settings, and a clash is refused.
        behavior, learners, folds, repeats, level: As for `ope.assess`.
        seed: Of the folds, and of each candidate that has none of its own. None draws one.
        n_jobs, progress: As for `compare`.
        checkpoint: A file to keep each finished part in. The same call then resumes from it.
        settings: For every candidate's `NFQI`, such as `forbid`. `support` and `find_history` are True unless
            they are given.
    """
    require_transitions(data)
    check_level(level)
    if seed is None and checkpoint is not None:
        raise ValueError("A run can resume from a checkpoint only with the same seed. Give seed a number.")
    data, seed = examined(data), drawn(seed)
    settings |= {"gamma": gamma, "horizon": horizon, "rule_depth": rule_depth, "seed": seed}
    pool = Candidates.of(candidates, data, settings)
    first, tests = next(iter(pool.models.values())), subject_folds(data, folds, repeats, seed)
    crossfit = CrossFit(data, tests, [Policy(first)], pool.settings["gamma"], None, seed, behavior, learners)
    asked = {
        "rule_depth": pool.rule_depth,
        "folds": folds,
        "repeats": len(tests),
        "level": level,
        "learners": learners,
    }
    described = asked | pool.settings | {"device": first.device, "models": pool.models}
    described["behavior"] = joblib.hash(crossfit.behavior.propensities if crossfit.behavior else behavior)
    saved = None if checkpoint is None else Checkpoint(checkpoint, described, data)
    comparing = {"comparison": partial(pool.compare, data, crossfit, level, n_jobs)}
    comparison = tasks.run(comparing, None, progress, saved)["comparison"].result
    work: dict[Any, Callable[[], Any]] = {
        "whole": partial(_whole, pool, comparison, crossfit, data, level),
        **{number: partial(_fold, pool, comparison, crossfit, number) for number in crossfit.numbers},
    }
    whole, *by_fold = map(tasks.run(work, n_jobs, progress, saved).__getitem__, work)

    choice, rule, groups, shown = whole.result
    models = [choice.model, *(one.result[0] for one in by_fold)]
    policy, of_rule = (
        conclude(
            crossfit, [Valued([one.result[1][place] for one in by_fold], shown[place])], models, level, kind
        )
        for place, kind in enumerate(("policies", "rules"))
    )
    notes = tasks.distinct(whole.notes, (note for one in by_fold for note in one.notes))
    if saved:
        saved.remove()
    for kind, text in notes:
        warnings.warn(text, kind, stacklevel=2)
    asked |= {
        "behavior": "given" if crossfit.behavior else "estimated",
        "candidates": candidates,
    } | pool.settings
    findings = Findings(data, choice, policy, comparison, groups, asked)
    return Analysis(
        choice.model, policy.verdict, rule, of_rule.verdict, [text for _, text in notes], findings
    )
