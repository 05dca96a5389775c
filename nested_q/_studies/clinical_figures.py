"""`nested-q reproduce clinical`: runs the study, and writes its tables and figures."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .._utils.classes import APPROXIMATORS
from .._utils.extras import optional
from .._utils.files import replacing
from ..clinical import Cohort, simulated_value
from ..plots._style import COLOURS
from ..transitions import Transitions
from . import clinical as study
from .results import write
from .resumable import run

_KEYS = ["model", "algorithm"]
_MOST_COLUMNS = 10


def _importances(shap: pd.DataFrame, title: str) -> Figure:
    figure = Figure(figsize=(12, 8), layout="constrained")
    figure.suptitle(title)
    for (model, own), ax in zip(shap.groupby("model", sort=False), figure.subplots(2, 2).flat, strict=False):
        table = own.pivot(index="column", columns="group", values="shap")
        top = table.loc[table.max(axis=1).nlargest(_MOST_COLUMNS).index[::-1]]
        top.plot.barh(ax=ax, color=COLOURS, title=model, xlabel="mean absolute SHAP value", ylabel="")
    return figure


def _nested(results: list[dict], name: str, *keys: str) -> pd.DataFrame:
    return pd.json_normalize([line for line in results if name in line], name, [*_KEYS, *keys])


def _held_out_tables(
    cohort: Cohort, data: Transitions, fits: pd.DataFrame, quick: bool
) -> list[pd.DataFrame]:
    commonest = np.full(len(data), np.bincount(data.actions).argmax())
    agreements, values = {("majority", "none"): study.agreement(data, commonest)}, {}
    for key, own in fits.dropna(subset="fold").groupby(_KEYS, sort=False):
        recommended = study.recommendations(data, own)
        agreements[key] = study.agreement(data, recommended)
        values[key] = study.off_policy(data, recommended, cohort.table.get("propensity"), quick)
    return [pd.concat(parts, names=_KEYS).droplevel(-1).reset_index() for parts in (agreements, values)]


def reproduce(cohort: Cohort, folder: Path, quick: bool, jobs: int) -> Iterator[str]:
    """Yields what to tell the user."""
    optional("shap", "shap")  # If it is missing, say so before the first fit.
    data, folds, is_simulated = cohort.transitions(), 2 if quick else 5, "propensity" in cohort.table
    name = "simulated" if is_simulated else "mimic"
    # A run resumes only on the same table.
    stamp = f"{name}-{joblib.hash([data.states, data.actions, data.rewards, data.groups, quick])[:8]}"
    tasks = [
        {
            "cohort": stamp,
            "model": model,
            "algorithm": algorithm,
            "fold": fold,
            "folds": folds,
            "quick": quick,
        }
        for model in APPROXIMATORS
        for algorithm in study.ALGORITHMS
        for fold in (None, *range(folds))
    ]
    yield f"{str(cohort).splitlines()[0]}. {len(tasks)} fits; run this again to resume."
    results = run(partial(study.trial, data, cohort.source, is_simulated), tasks, folder / "fits.jsonl", jobs)
    fits = pd.DataFrame(results)
    agreement, values = _held_out_tables(cohort, data, fits, quick)
    tables = {
        "table-1": agreement,
        "off-policy": values,
        "shap": _nested(results, "shap"),
        "fits": fits[[*_KEYS, "fold", "seconds", "converged"]],
    }
    if is_simulated:
        truths = _nested(results, "truth", "fold")
        by_fold = truths.dropna(subset="fold").groupby([*_KEYS, "group"])["value"].mean()
        tables["off-policy"] = values.join(by_fold.rename("true_value"), on=[*_KEYS, "group"])
        logged = simulated_value(seed=1).reset_index().assign(model="clinician", algorithm="none")
        tables["true-value"] = pd.concat([logged, truths[truths["fold"].isna()].drop(columns="fold")])
    figures = {"figure-7": _importances(tables["shap"], f"{cohort.source}: what NFQI's Q depends on")}
    for fit in fits.dropna(subset="picture").itertuples():
        with replacing(folder / f"{name}-figure-6-{fit.model}-{fit.algorithm}.png") as stream:
            stream.write(base64.b64decode(fit.picture))
    yield f"{cohort.source}, agreement with the logged actions:\n{agreement.round(2).to_string(index=False)}"
    yield write(
        folder,
        {f"{name}-{key}": table for key, table in tables.items()},
        {f"{name}-{key}": figure for key, figure in figures.items()},
    )
