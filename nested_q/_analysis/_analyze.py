"""`analyze`: its settings, and the order of its work."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import joblib
import numpy as np

from .._utils import tasks
from .._utils.seeds import drawn
from ..approximators._checks import check_level
from ..comparison import Comparison
from ..comparison._choice import stacked
from ..comparison._rules import different_rules
from ..model import NFQI
from ..model._checkpoint import Checkpoint
from ..model._estimator import as_rules, fitted
from ..ope import Policy
from ..ope._assessment import conclude
from ..ope._choosing import best, first_as_good
from ..ope._crossfit import CrossFit, Valued, subject_folds
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._time_effects import examined
from . import _comparators, _rule
from ._candidates import Candidates
from ._findings import Findings
from ._result import Analysis


def _whole(
    candidates: Candidates, found: Comparison | str, crossfit: CrossFit, data: Transitions, level: float
) -> tuple[Any, ...]:
    choice = stacked(candidates.models, data, found, progress=False)
    rules = as_rules(choice.model, data, range(candidates.rule_depth + 1))
    try:
        groups: Any = different_rules(choice.model, data, level=level)
    except ValueError as error:
        groups = str(error)
    return choice, rules, groups, crossfit.shown(choice.model)


def _fold(
    candidates: Candidates, found: Comparison | str, crossfit: CrossFit, number: int
) -> tuple[Any, ...]:
    """The model, its rule of each depth, and the terms of them all."""
    train = crossfit.training_part(number)
    model = stacked(candidates.models, train, found, crossfit.held_out_subjects(number), progress=False).model
    rules, terms = as_rules(model, train, range(candidates.rule_depth + 1)), [crossfit.terms(number, model)]
    for depth, rule in enumerate(rules):
        is_same = depth and _trees(rule) == _trees(rules[depth - 1])
        terms.append(terms[-1] if is_same else crossfit.terms(number, rule))
    return model, rules, terms


def _trees(rule: NFQI) -> list[tuple[Any, ...]]:
    return [(leaf.group, leaf.stage, leaf.path, leaf.action) for leaf in fitted(rule).leaves]


def _valued(
    crossfit: CrossFit, policies: Mapping[Any, Any], run: Callable[..., dict[Any, tasks.Done]]
) -> dict[Any, Valued]:
    """Of policies that are fixed."""
    done = run(
        {
            (name, number): partial(crossfit.terms, number, one)
            for name, one in policies.items()
            for number in crossfit.numbers
        }
    )
    return {name: Valued([done[name, number].result for number in crossfit.numbers]) for name in policies}


def _best_fixed(crossfit: CrossFit, fixed: Mapping[str, Valued]) -> tuple[str, Valued]:
    """Among those that the log supports, if any. Each fold has the one that the other folds choose."""
    supported = {
        name: one
        for name, one in fixed.items()
        if not all(gain.lack for gain in crossfit.gains(one).values())
    }
    names, options = zip(*(supported or fixed).items(), strict=True)
    terms, _, picks = crossfit.choose(options, best, by_group=False)
    place = next(iter(picks.values()), 0)
    is_settled = all(
        np.array_equal(one.policy, other.policy)
        for one, other in zip(terms, options[place].terms, strict=True)
    )
    return names[place], options[place] if is_settled else Valued(
        terms, options[place].terms[: crossfit.folds]
    )


def analyze(
    data: Transitions,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    candidates: Mapping[str, Any] | None = None,
    regimes: Mapping[str, Any] | None = None,
    randomized: bool | None = None,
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

    It is also set beside the best treatment that is the same for all. That choice, the weights, the fit and
    the rule are all found again without each fold, and valued on that fold.

    Args:
        gamma, horizon, rule_depth: As for `NFQI`. None takes the candidates' own; if they have none, the
            default discount, no stages, and a depth of at most 3.
        candidates: Function classes or estimators by name, which are weighed and stacked as `choose_model`
            does with its own, the default. An estimator keeps its own settings, and a clash is refused.
        regimes: Stated rules by name, each a `Regime` or what one takes, to value beside the learned policy.
        randomized, behavior, learners, folds, repeats, level: As for `ope.assess`.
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
    stated = _comparators.named(regimes)
    policies = [Policy(first), *stated.values()]
    built = tasks.recorded(
        partial(
            CrossFit,
            data,
            tests,
            policies,
            pool.settings["gamma"],
            None,
            seed,
            behavior,
            learners,
            randomized,
        )
    )
    if (crossfit := built.result).is_randomized:
        pool = Candidates.of(candidates, data, settings, defers=False)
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
    comparing = partial(pool.compare, data, crossfit, level, n_jobs, progress)
    comparison = tasks.once("comparison", comparing, saved).result
    work: dict[Any, Callable[[], Any]] = {
        "whole": partial(_whole, pool, comparison, crossfit, data, level),
        **{number: partial(_fold, pool, comparison, crossfit, number) for number in crossfit.numbers},
    }
    whole, *by_fold = map(tasks.run(work, n_jobs, progress, saved).__getitem__, work)

    choice, rules, groups, shown = whole.result
    models = [choice.model, *(one.result[0] for one in by_fold)]
    learned, *by_depth = (
        Valued([one.result[2][place] for one in by_fold]) for place in range(1 + len(rules))
    )
    fixed = _comparators.fixed_treatments(choice.model, data)
    valued = _valued(
        crossfit,
        fixed | {(name,): one for name, one in stated.items()},
        partial(tasks.run, n_jobs=n_jobs, progress=progress),
    )
    terms, fold_depths, depths = crossfit.choose(by_depth, first_as_good, by_group=True)
    rule, policy = _rule.simplest(rules, depths), Valued(learned.terms, shown)
    of_rule = Valued(terms, crossfit.shown(rule))
    best_name, best_fixed = _best_fixed(crossfit, {name: valued[name] for name in fixed})
    listed = {name: valued[name,] for name in stated} | {
        name: valued[name] for name in fixed if name not in stated
    }
    against = f"the best fixed treatment ({best_name})"

    notes = tasks.distinct(built.notes + whole.notes, (note for one in by_fold for note in one.notes))
    asked |= {
        "behavior": "given" if crossfit.behavior else "estimated",
        "candidates": candidates,
    } | pool.settings
    findings = Findings(
        data=data,
        choice=choice,
        assessment=conclude(crossfit, [policy], models, level),
        of_rule=conclude(crossfit, [of_rule], models, level, "rules"),
        over_fixed=conclude(crossfit, [policy, best_fixed], models, level, against=against),
        rule_over_fixed=conclude(crossfit, [of_rule, best_fixed], models, level, "rules", against),
        best_fixed=best_name,
        fixed_verdict=conclude(crossfit, [best_fixed], [], level).verdict,
        regimes=_comparators.table(crossfit, policy, listed, level),
        curves=_comparators.curves(crossfit, policy, listed, level),
        balance=crossfit.balance(),
        comparison=comparison,
        groups=groups,
        settings=asked | {"randomized": crossfit.is_randomized, "regimes": list(stated)},
    )
    of_folds = [
        _rule.simplest(one.result[1], dict(enumerate(own)))
        for one, own in zip(by_fold[:folds], fold_depths, strict=False)
    ]
    rule = _rule.with_held_out_effects(rule, of_folds, crossfit, of_rule)
    if saved:
        saved.remove()
    for kind, text in notes:
        warnings.warn(text, kind, stacklevel=2)
    verdicts = findings.assessment.verdict, findings.of_rule.verdict
    return Analysis(choice.model, verdicts[0], rule, verdicts[1], [text for _, text in notes], findings)
