"""`analyze`: its settings, and the order of its work."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from joblib import Parallel, delayed
from tqdm import tqdm

from .._utils.messages import without_numbers
from .._utils.parallel import alone
from .._utils.seeds import drawn
from ..comparison._rules import different_rules
from ..errors import DataError, EvaluationWarning, FitWarning, NearTieWarning
from ..model._checkpoint import Checkpoint
from ..model._estimator import as_rule
from ..ope import Policy
from ..ope._assessment import Trial
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._time_effects import examined
from ._candidates import Candidates
from ._findings import Findings
from ._result import Analysis

Caught = list[tuple[type[Warning], str]]


def _whole(candidates: Candidates, data: Transitions, depth: int, level: float, seed: int) -> tuple[Any, ...]:
    choice = candidates.choose(data, seed)
    try:
        groups: Any = different_rules(choice.model, data, level=level)
    except ValueError as error:
        groups = str(error)
    return choice, as_rule(choice.model, data, depth), groups


def _fold(candidates: Candidates, trial: Trial, number: int, depth: int, seed: int) -> tuple[Any, ...]:
    model = candidates.choose(train := trial.training_part(number), seed).model
    return model, trial.terms(number, [model, as_rule(model, train, depth)])


def _comparison(candidates: Candidates, data: Transitions, **options: Any) -> Any:
    try:
        return candidates.compare(data, **options)
    except DataError as error:
        return str(error)


def _recorded(name: Any, task: Callable[[], Any]) -> tuple[Any, tuple[Any, Caught]]:
    """A worker's warnings would be lost, and a resumed run would not give them again."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", NearTieWarning)  # It is about the level of Q, which is not reported.
        result = task()
    ours = (FitWarning, EvaluationWarning)
    return name, (result, [(w.category, str(w.message)) for w in caught if issubclass(w.category, ours)])


def analyze(
    data: Transitions,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    candidates: Mapping[str, Any] | None = None,
    rule_depth: int | None = None,
    behavior: Any = None,
    folds: int = 3,
    level: float = 0.9,
    seed: int | None = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Analysis:
    """Choose and fit a model, put its policy in words, and say whether each is better than usual care.

    The choice, the fit and the rule are all repeated without each fold, and valued on that fold.

    Args:
        gamma, horizon, rule_depth: As for `NFQI`. None takes the candidates' own; if they have none, the
            default discount, no stages, and a depth of 3.
        candidates: Function classes or estimators by name, of which the one with the lowest held-out error
            is chosen. None follows `choose_model`; where a factored model does not suit, it takes the
            Gaussian process or the linear class. An estimator keeps its own settings, and a clash is refused.
        behavior, folds, level: As for `ope.assess`.
        seed: Of the folds, and of each candidate that has none of its own. None draws one.
        n_jobs, progress: As for `compare`.
        checkpoint: A file to keep each finished part in. The same call then resumes from it.
        settings: For every candidate's `NFQI`, such as `forbid`. `support` is True unless it is given.
    """
    require_transitions(data)
    if seed is None and checkpoint is not None:
        raise ValueError("A run can resume from a checkpoint only with the same seed. Give seed a number.")
    data, seed = examined(data), drawn(seed)
    settings |= {"gamma": gamma, "horizon": horizon, "rule_depth": rule_depth, "seed": seed}
    pool = Candidates.of(candidates, data, settings)
    first, rule_depth = next(iter(pool.models.values())), pool.rule_depth
    _, (trial, at_start) = _recorded(
        None,
        partial(Trial, data, [Policy(first)], behavior, pool.settings["gamma"], None, folds, level, seed),
    )
    asked = {"rule_depth": rule_depth, "folds": folds, "level": level, "behavior": trial.behavior_digest}
    described = (
        asked | pool.settings | {"device": first.device, "models": pool.models, "eligible": pool.eligible}
    )
    saved = None if checkpoint is None else Checkpoint(checkpoint, described, data)
    done: dict[Any, tuple[Any, Caught]] = (saved and saved.read()) or {}

    tasks: dict[Any, Callable[[], Any]] = {"whole": partial(_whole, pool, data, rule_depth, level, seed)}
    tasks |= {number: partial(_fold, pool, trial, number, rule_depth, seed) for number in trial.numbers}
    hidden = None if progress is None else not progress
    with tqdm(total=len(tasks) + 1, initial=len(done), desc="Fits", leave=False, disable=hidden) as bar:

        def keep(name: Any, outcome: tuple[Any, Caught]) -> None:
            done[name] = outcome
            if saved:
                saved.write(done)
            bar.update()

        calls = [delayed(alone)(_recorded, name, task) for name, task in tasks.items() if name not in done]
        with warnings.catch_warnings():
            # joblib replaces a worker whose memory has grown, which loses nothing.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs")
            for finished in Parallel(n_jobs, return_as="generator_unordered")(calls):
                keep(*finished)
        if "comparison" not in done:
            bar.set_description("Comparing classes")
            options = {"folds": folds, "level": level, "seed": seed, "n_jobs": n_jobs, "progress": progress}
            keep(*_recorded("comparison", partial(_comparison, pool, data, horizon=trial.steps, **options)))

    (choice, rule, groups), caught = done["whole"]
    models, terms = ([done[number][0][part] for number in trial.numbers] for part in (0, 1))
    policy, of_rule = (
        trial.conclude(terms, models, f"the {kind} learned without each of {folds} folds", own=place)
        for place, kind in enumerate(("policies", "rules"))
    )
    notes = {without_numbers(text): (kind, text) for kind, text in (*at_start, *caught)}
    for kind, text in (one for number in trial.numbers for one in done[number][1]):
        notes.setdefault(without_numbers(text), (kind, f"In a fold's fit: {text}"))
    if saved:
        saved.remove()
    for kind, text in notes.values():
        warnings.warn(text, kind, stacklevel=2)
    asked |= {
        "behavior": "estimated" if behavior is None else "given",
        "candidates": candidates,
    } | pool.settings
    findings = Findings(data, choice, policy, done["comparison"][0], groups, asked)
    return Analysis(
        choice.model, policy.verdict, rule, of_rule.verdict, [text for _, text in notes.values()], findings
    )
