"""Cross-validated comparison of models."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import BaseEstimator, clone
from tqdm import tqdm

from .._tables.columns import listed
from .._tables.labels import stacked
from .._utils.arrays import Flags
from .._utils.estimands import estimand
from .._utils.html import captioned, rounded
from .._utils.parallel import alone
from .._utils.seeds import drawn
from ..approximators._checks import check_level
from ..approximators.base import Approximator
from ..errors import DataError, FitWarning, NearTieWarning, SupportWarning
from ..model import NFQI
from ..model._settings import with_discount
from ..ope._crossfit import CrossFit
from ..ope._fqe import Settings
from ..ope._log import choose_horizon
from ..ope._policies import for_stages
from ..transitions import Transitions
from ..transitions._checks import check_data, require_transitions
from ..transitions._stages import staged
from ..transitions._time_effects import examined
from ..transitions._transitions import splitter, take
from ._held_out import Outcome, Valuation, fit_and_predict
from ._policy_value import ByFQE, ByRatios, lines_by_fqe, lines_by_ratios
from ._scores import Fold, score
from ._sections import failures, first_notes, score_sections, value_sections
from ._weights import Evidence


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` found. docs/comparing.md describes every column."""

    table: pd.DataFrame
    """One line per group and model, the lowest error first. A model that failed has no figures."""
    agreement: pd.DataFrame
    """Per group and pair of models, the share of held-out states where they recommend the same."""
    calibration: pd.DataFrame
    """Per group and model, the observed coverage of predictive intervals at each nominal level."""
    values: pd.DataFrame
    """Per group and model, the policy's cross-fitted value with its interval, and the logged policy's."""
    notes: pd.DataFrame
    """Every failure and warning, by model and fold."""
    folds: int
    level: float
    evidence: Evidence

    @property
    def weights(self) -> pd.Series:
        """Each model's part in the stack that best predicts the actions' effects, in all groups together."""
        return self.table.groupby("model", sort=False)["weight"].first().sort_values(ascending=False)

    @property
    def best(self) -> dict[Any, str]:
        """For each group, the model with the lowest held-out error."""
        first = self.table.drop_duplicates("group")
        return dict(zip(first["group"], first["model"], strict=True))

    def __repr__(self) -> str:
        tables = [
            f"{caption}\n{rounded(table).to_string(index_names=False, na_rep='')}"
            for caption, table in score_sections(self) + value_sections(self)
        ]
        return "\n\n".join([*tables, *failures(self)])

    def _repr_html_(self) -> str:
        sections = score_sections(self) + value_sections(self)
        if failures(self):
            sections.append(("Failures", first_notes(self).query("kind == 'failure'")))
        return "".join(captioned(caption, table, most_rows=None) for caption, table in sections)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        from ._page import write

        write(self, path)


def compare(
    models: Mapping[str, NFQI],
    data: Transitions,
    *,
    folds: int = 5,
    level: float = 0.9,
    seed: int | None = 0,
    policy_value: bool | Approximator | BaseEstimator = True,
    horizon: int | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Fit clones of the models on the same folds, and score them on the episodes held out.

    A model that fails gets a warning and empty figures; the others keep theirs.

    Args:
        models: By name. They must share `gamma`, `horizon` and `forbid`, or they would differ in their aim.
        folds: Episodes (subjects, if given) stay whole, and each group is spread over the folds.
        level: Of the intervals whose width and coverage are reported.
        seed: Of the folds. Each model keeps its own.
        policy_value: Also value each fold's policy on its held-out episodes: with True as `ope.assess` does,
            or by FQE with the function class that is given.
        horizon: The steps that this value counts, by default the longest episode, or for FQE as in
            `ope.evaluate`. Episodes may be truncated earlier.
        n_jobs: Fits to run at once, through joblib. Under its Dask backend, −1 uses the cluster.
        progress: Show a progress bar on stderr; None shows it on a terminal only.
    """
    _check_models(models)
    check_level(level)
    require_transitions(data)
    data, seed = examined(data), drawn(seed)
    models, tests = sharing_discount(models, data), np.array(splitter(data).folds(folds, seed))
    return on_folds(models, data, tests, policy_value, level, seed, horizon, n_jobs, progress)


def on_folds(
    models: Mapping[str, NFQI],
    data: Transitions,
    tests: Flags,
    policy_value: Any,
    level: float,
    seed: int,
    horizon: int | None = None,
    n_jobs: int | None = None,
    progress: bool | None = False,
) -> Comparison:
    """`tests` has (fold, row) flags. `policy_value` may be a `CrossFit` whose first folds are those."""
    folds, by_fqe = len(tests), not isinstance(policy_value, bool | CrossFit)
    gamma, stages = (getattr(next(iter(models.values())), name) for name in ("gamma", "horizon"))
    check_data(data, 0 if stages else gamma)
    given, (data, horizon) = data, for_stages(data, list(models.values()), horizon)
    steps = (
        None if policy_value is False else choose_horizon(data, horizon, horizon is not None or not by_fqe)
    )
    whole = [(take(given, ~test), take(given, test)) for test in tests]
    seen = [(staged(train, stages), staged(test, stages)) for train, test in whole]
    parts = [(train, take(test, test.usable)) for train, test in seen]
    if not all(len(test) for _, test in parts):
        raise DataError("One fold has no row that is terminal or has a next state. Use fewer folds.")
    scored = _scored_groups(data, parts)
    valuations: Sequence[Valuation | None] = [None] * folds
    if steps is not None and by_fqe:
        valuations = [ByFQE(Settings.checked(policy_value, None), steps)] * folds
    elif steps is not None:
        crossfit = (
            CrossFit(data, tests[None], [], gamma, steps, seed) if policy_value is True else policy_value
        )
        valuations = [ByRatios(crossfit, number) for number in range(folds)]
    outcomes = _run(models, whole, level, valuations, n_jobs, progress)
    notes = _notes(outcomes)
    finished = {name: own for name, own in outcomes.items() if not any(o.failure for o in own)}
    if not finished:
        reasons = notes[notes["kind"] == "failure"].drop_duplicates("model")
        raise DataError(
            "Every model failed. " + " ".join(f"{n.model}: {n.message}" for n in reasons.itertuples())
        )

    failed = [name for name in models if name not in finished]
    tables, agreements, calibrations, by_rows = zip(
        *(score(finished, parts, group, gamma, level) for group in scored), strict=True
    )

    def by_group(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
        return stacked(frames, [data.group_labels[group] for group in scored], ["group", "model"])

    table = by_group([lines.reindex([*lines.index, *failed]) for lines in tables]).reset_index()
    evidence = Evidence.joined(list(by_rows))
    table.insert(2, "weight", evidence.weights().reindex(table["model"], fill_value=0.0).array)
    values = _values(finished, data, scored if steps else [], valuations, gamma, level).assign(horizon=steps)
    if steps is not None:
        table.insert(
            2, "value", values["value"].reindex(pd.MultiIndex.from_frame(table[["group", "model"]])).array
        )
        table.attrs = values.attrs = estimand(
            "each model's policy", gamma, steps, data.schema.protocol.is_single
        )
        values.attrs["method"] = "FQE" if by_fqe else "double reinforcement learning"
    result = Comparison(
        table, by_group(agreements), by_group(calibrations), values, notes, folds, level, evidence
    )
    for failure in failures(result):
        warnings.warn(failure, FitWarning, stacklevel=3)
    for note in first_notes(result).itertuples():
        if note.kind not in ("failure", NearTieWarning.__name__):
            kind = SupportWarning if note.kind == SupportWarning.__name__ else FitWarning
            warnings.warn(f"Model {note.model!r}, fold {note.fold}: {note.message}", kind, stacklevel=3)
    return result


def _check_models(models: Mapping[str, NFQI]) -> None:
    if not isinstance(models, Mapping) or not models or not all(isinstance(m, NFQI) for m in models.values()):
        raise ValueError("models must map names to estimators, such as {'gp': NFQI(GaussianProcess())}.")


def sharing_discount(models: Mapping[str, NFQI], data: Transitions) -> dict[str, NFQI]:
    """Clones with one aim. Those that have no discount take the others', or else the default."""
    given = next((model.gamma for model in models.values() if model.gamma is not None), None)
    shared = with_discount({"gamma": given, "horizon": next(iter(models.values())).horizon}, data)["gamma"]
    models = {
        name: clone(model).set_params(gamma=shared if model.gamma is None else model.gamma)
        for name, model in models.items()
    }
    (first_name, first), *others = models.items()
    for (name, model), setting in product(others, ("gamma", "horizon", "forbid")):
        if (getattr(model, setting) or None) != (getattr(first, setting) or None):
            raise ValueError(
                f"Models {first_name!r} and {name!r} differ in {setting}, so they estimate different things. "
                "Compare models that share it."
            )
    return models


def _scored_groups(data: Transitions, parts: Sequence[Fold]) -> list[int]:
    scored = np.unique(np.concatenate([test.groups for _, test in parts])).tolist()
    if others := [label for group, label in enumerate(data.group_labels) if group not in scored]:
        warnings.warn(
            f"Group {listed(others)} has too few episodes or subjects to hold one out, so it is fitted "
            "but not scored. To score it, merge it with another.",
            FitWarning,
            stacklevel=4,
        )
    return scored


def _values(
    outcomes: Mapping[str, Sequence[Outcome]],
    data: Transitions,
    groups: Sequence[int],
    valuations: Sequence[Any],
    gamma: float,
    level: float,
) -> pd.DataFrame:
    """A model has none if any of its folds could not be valued."""
    by_model: dict[str, dict[int, dict]] = {}
    for name, by_fold in outcomes.items():
        found = [outcome.values for outcome in by_fold]
        if any(values is None for values in found):
            by_model[name] = {}
        elif isinstance(valuations[0], ByFQE):
            by_model[name] = lines_by_fqe(found, data, valuations[0].horizon, gamma, level)
        else:
            by_model[name] = lines_by_ratios(valuations[0].crossfit, found, level)
    blank = dict.fromkeys(["group", "model", "value", "lower", "upper", "logged"], np.nan)
    lines = [
        blank | {"group": data.group_labels[group], "model": name} | by_model[name].get(group, {})
        for group, name in product(groups, outcomes)
    ]
    return pd.DataFrame(lines, columns=None if lines else list(blank)).set_index(["group", "model"])


def _run(
    models: Mapping[str, NFQI],
    parts: Sequence[Fold],
    level: float,
    valuations: Sequence[Valuation | None],
    n_jobs: int | None,
    progress: bool | None,
) -> dict[str, list[Outcome]]:
    done: dict[tuple[str, int], Outcome] = {}
    every_task = list(product(models, range(len(parts))))
    hidden = None if progress is None else not progress
    bar = tqdm(desc="Comparing", total=len(every_task), leave=False, disable=hidden)
    with bar, warnings.catch_warnings():
        # joblib replaces a worker whose memory has grown, which loses nothing.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        # A worker that dies, say for memory, takes its batch along. What is left then runs model by model.
        for names in (list(models), *([name] for name in models)):
            tasks = [task for task in every_task if task[0] in names and task not in done]
            results = Parallel(n_jobs, return_as="generator")
            calls = (
                delayed(alone)(fit_and_predict, models[name], *parts[fold], fold, level, valuations[fold])
                for name, fold in tasks
            )
            try:
                for task, outcome in zip(tasks, results(calls) if tasks else (), strict=True):
                    done[task] = outcome
                    bar.update()
            except Exception as error:
                if len(names) == 1:
                    done = dict.fromkeys(tasks, Outcome.failed(error)) | done
    return {name: [done[name, fold] for fold in range(len(parts))] for name in models}


def _notes(outcomes: Mapping[str, Sequence[Outcome]]) -> pd.DataFrame:
    lines = [
        (name, fold, kind, message)
        for name, own in outcomes.items()
        for fold, outcome in enumerate(own, 1)
        for kind, message in ([("failure", outcome.failure)] if outcome.failure else outcome.notes)
    ]
    return pd.DataFrame(lines, columns=["model", "fold", "kind", "message"])
