"""What an analysis's page shows. Its words are in `_report/templates/study.html`."""

from __future__ import annotations

import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .._report import MOST_GROUPS_DRAWN, write_page
from .._rules.leaves import effect_text, heading
from .._rules.wording import action_text
from .._tables.labels import as_text, codes
from .._tables.outcome import Outcome
from .._tables.writing import write_table
from .._utils.arrays import Array
from ..comparison import Comparison
from ..comparison._sections import failures
from ..model import NFQI
from ..model._estimator import fitted
from ..transitions import Transitions
from ..transitions._arguments import arguments
from ..transitions._episodes import sampled_rows
from . import _patients
from ._findings import Findings

_LIBRARIES = ("nested-q", "torch", "pyro-ppl", "gpytorch", "scikit-learn", "numpy", "pandas")


def _departures(rule: NFQI, data: Transitions) -> dict[Any, tuple[float, float]]:
    """By group, the share of decisions and of patients. Few decisions can turn every patient's course."""
    fit, logged = fitted(rule).locate_logged(data := fitted(rule).view(data))
    chosen = np.concatenate([q.recommend() for _, q in fit.posterior_chunks(logged)])
    differs = pd.Series(codes(pd.Series(chosen), data.action_labels) != data.actions)
    decisions = differs.groupby(data.groups).mean()
    patients = differs.groupby([data.groups, data.subjects]).any().groupby(level=0).mean()
    return {data.group_labels[group]: (decisions[group], patients[group]) for group in decisions.index}


def _trees(rule: NFQI, level: float, outcome: Outcome) -> list[tuple[str, pd.DataFrame]]:
    """Each tree's heading and leaves, with their actions in words."""
    leaves, schema = rule.leaves(level), fitted(rule).schema
    headings = np.array([heading(line) for line in leaves.itertuples()])
    actions, usual = (
        [action_text(label, schema, "\N{NO-BREAK SPACE}") for label in leaves[column]]
        for column in ("action", "usual")
    )
    usual = [
        "" if pd.isna(share) else f"{action} ({share:.0%})"
        for action, share in zip(usual, leaves["usual_share"], strict=True)
    ]
    effects = [effect_text(line, schema, outcome) for line in leaves.itertuples()]
    return list(leaves.assign(action=actions, usual=usual, effect=effects).groupby(headings, sort=False))


def _scores(result: Comparison, group: Any) -> pd.DataFrame:
    """By model, its errors in the group."""
    return result.table[[one == group for one in result.table["group"]]].set_index("model")


def _propensities(model: NFQI, data: Transitions) -> dict[Any, Array]:
    """In the largest groups, usual care's probability of the recommended actions."""
    rows, drawn = sampled_rows(data), np.argsort(-np.bincount(data.groups), kind="stable")[:MOST_GROUPS_DRAWN]
    fit, states, groups = fitted(model), data.states[rows], data.groups[rows]
    chosen = fit.posterior(states, groups, data.index[rows]).recommend()
    found = fit.marks(states, groups, chosen)["propensity"].to_numpy()
    return {data.group_labels[code]: found[groups == code] for code in np.sort(drawn) if code in groups}


def _provenance(found: Findings) -> dict[str, str]:
    def written(settings: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

    versions = [*(f"{name} {version(name)}" for name in _LIBRARIES), f"Python {platform.python_version()}"]
    return {
        "from_frame": written({name: value for name, value in arguments(found.data.schema).items() if value}),
        "analyze": written(found.settings),
        "NFQI": written(fitted(found.choice.model).settings),
        "Versions": ", ".join(versions),
    }


def _in_own_sign(table: pd.DataFrame, outcome: Outcome) -> pd.DataFrame:
    """Values and differences of the reward, as those of the outcome."""
    table = table.copy()
    for name in {"value", "baseline", "gain", "difference", "lead", "contrast"} & set(table.columns):
        names = [name, *(f"{name}_{end}" if f"{name}_{end}" in table else end for end in ("lower", "upper"))]
        table[names] = np.column_stack(outcome.own(*table[names].to_numpy(float).T))
    plain = "less_usual_care" if "difference" in table else "difference"
    return table.rename(columns=lambda name: name.replace("gain", plain))


def _tables(
    found: Findings, rule: NFQI, of_patients: Mapping[str, pd.DataFrame]
) -> dict[str, pd.DataFrame | None]:
    signed = {
        "policy": found.assessment.verdict,
        "policy-against-fixed": found.over_fixed.verdict,
        "rule": found.of_rule.verdict,
        "rule-against-fixed": found.rule_over_fixed.verdict,
        "regimes": found.regimes,
        "leaves": rule.leaves(found.assessment.level),
    }
    return {
        name: _in_own_sign(table, found.assessment.question.outcome) for name, table in signed.items()
    } | {
        **of_patients,
        "curves": found.curves,
        "risks": found.risks,
        "balance": found.balance,
        "classes": None if isinstance(found.comparison, str) else found.comparison.table,
    }


def write(
    path: str | os.PathLike[str],
    found: Findings,
    rule: NFQI,
    notes: Sequence[str],
    export: str | os.PathLike[str] | None,
) -> None:
    model, assessment, verdict = found.choice.model, found.assessment, found.leading[0].verdict
    data, folds = fitted(model).view(found.data), assessment.models[: found.settings["folds"]]
    propensities, bounds = _propensities(model, data), assessment.bounds(np.linspace(1, 2, 11).tolist())
    of_patients = {
        "patients": _patients.characteristics(found.data),
        "flow": _patients.flow(found.data, data),
    }
    if folder := None if export is None else Path(export):
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in _tables(found, rule, of_patients).items():
            if table is not None:
                write_table(folder / f"{name}.csv", [table])
    write_page(
        path,
        "study.html",
        folder,
        found=found,
        outcome=assessment.question.outcome,
        departures=_departures(rule, found.data),
        trees=_trees(rule, assessment.level, assessment.question.outcome),
        classes=[type(one.approximator).__name__ for one in (*folds, model)],
        use_of_time=fitted(model).use_of_time,
        failures=failures,
        scores=_scores,
        lacking=list(map(as_text, verdict["group"][~verdict["supported"].astype(bool)])),
        imputed=int(data.imputed.sum()),
        propensities=propensities,
        bounds=bounds[[group in propensities for group in bounds["group"]]],
        notes=notes,
        provenance=_provenance(found),
        **of_patients,
    )
