"""The clinical experiment of the NFQI paper: what each fit measures, and the tables made from that."""

from __future__ import annotations

import base64
import io
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from .. import plots
from .._tables.labels import label_array
from .._utils.arrays import Array, Codes
from .._utils.classes import approximator
from ..approximators import HierarchicalLinear
from ..clinical import simulated_value
from ..errors import EvaluationWarning, FitWarning
from ..explanation import explain
from ..model import NFQI
from ..ope import evaluate
from ..transitions import Transitions

ALGORITHMS = {"NFQI": "joint", "FQI": "pooled"}
HORIZON = 4
"""One day. Few stays follow another policy for longer."""
_GAMMA = 0.9
_REPLICATES = 2000


def _heatmaps(model: NFQI, data: Transitions, title: str) -> str:
    """As text, since it is drawn where the model was fitted, which may be another machine."""
    figure, picture = Figure(figsize=(13, 4.5), layout="constrained"), io.BytesIO()
    figure.suptitle(title)
    for group, ax in zip(
        data.group_labels, figure.subplots(1, len(data.group_labels), squeeze=False).flat, strict=True
    ):
        plots.policy(model, data, "potassium", "creatinine", group, ax=ax)
        ax.set_title(f"{group}; other columns at the group's median")
    figure.savefig(picture, format="png", dpi=100)
    return base64.b64encode(picture.getvalue()).decode()


def trial(
    data: Transitions,
    source: str,
    is_simulated: bool,
    *,
    cohort: str,
    model: str,
    algorithm: str,
    fold: int | None,
    folds: int,
    quick: bool,
) -> dict[str, Any]:
    """A fold's model recommends for its held-out patients. That of all patients is drawn and explained."""
    train, test = (data, data) if fold is None else list(data.folds(folds))[fold]
    fitted = NFQI(approximator(model), gamma=_GAMMA, scheme=ALGORITHMS[algorithm], device="cpu")
    if quick:
        fitted.set_params(draws=8, max_iter=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        start = time.perf_counter()
        fitted.fit(train, progress=False)
    found: dict[str, Any] = {"seconds": time.perf_counter() - start, "converged": fitted.converged_}
    if is_simulated:
        steps: dict[str, Any] = {} if fold is None else {"horizon": HORIZON}
        truth = simulated_value(fitted, gamma=_GAMMA, patients=50 if quick else 5000, seed=1, **steps)
        found["truth"] = truth.reset_index().to_dict("records")
    if fold is not None:
        chosen = fitted.predict(test.states, label_array(data.group_labels)[test.groups])
        return found | {"positions": test.positions.tolist(), "recommended": chosen.tolist()}
    found["picture"] = _heatmaps(fitted, data, f"{source}: the policy of {algorithm}, {model} class")
    if algorithm == "NFQI":
        explained = explain(fitted, data, sample=2 if quick else 30, reference=2 if quick else 10)
        found["shap"] = explained.importance()["Q"].rename("shap").reset_index().to_dict("records")
    return found


def recommendations(data: Transitions, fits: pd.DataFrame) -> Codes:
    """For each row, the action's code from the fold that held it out."""
    labels = pd.Series(
        np.concatenate(fits["recommended"].tolist()), np.concatenate(fits["positions"].tolist())
    )
    return pd.Index(data.action_labels).get_indexer(labels[data.positions])


def _accuracy_and_f1(confusion: Array) -> Array:
    """From (..., logged, recommended) counts. An action that neither took is left out of the F1."""
    agreed, totals = np.einsum("...aa->...a", confusion), confusion.sum(-1) + confusion.sum(-2)
    f1 = np.divide(2 * agreed, totals, out=np.full(totals.shape, np.nan), where=totals > 0)
    return np.stack([agreed.sum(-1) / confusion.sum((-1, -2)), np.nanmean(f1, -1)], -1)


def agreement(data: Transitions, recommended: Codes) -> pd.DataFrame:
    """Accuracy and macro F1 by group, with 95% intervals from a Bayesian bootstrap of patients."""
    lines, n = [], len(data.action_labels)
    for code, group in enumerate(data.group_labels):
        rows = data.groups == code
        subjects, subject = np.unique(data.subjects[rows], return_inverse=True)
        confusion = np.zeros((len(subjects), n, n))
        np.add.at(confusion, (subject, data.actions[rows], recommended[rows]), 1)
        rng = np.random.default_rng(code)
        replicates = [
            np.tensordot(rng.exponential(size=len(subjects)), confusion, 1) for _ in range(_REPLICATES)
        ]
        bounds = np.quantile(_accuracy_and_f1(np.array(replicates)), [0.025, 0.975], axis=0)
        line = {"group": group}
        for name, *figures in zip(
            ("accuracy", "f1"), _accuracy_and_f1(confusion.sum(0)), *bounds, strict=True
        ):
            line |= dict(zip((name, f"{name}_lower", f"{name}_upper"), figures, strict=True))
        lines.append(line)
    return pd.DataFrame(lines)


def off_policy(data: Transitions, recommended: Codes, behavior: Any, quick: bool) -> pd.DataFrame:
    """The value of following, for each patient, the policy that was fitted without them."""
    groups = label_array(data.group_labels)[data.groups]
    chosen = {
        (group, state.tobytes()): action
        for group, state, action in zip(groups, data.states, recommended, strict=True)
    }

    def policy(states: Array, groups: NDArray[Any]) -> Array:
        actions = [chosen[group, state.tobytes()] for group, state in zip(groups, states, strict=True)]
        return np.eye(len(data.action_labels))[actions]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EvaluationWarning)  # The table shows the effective sample size.
        options: dict[str, Any] = {"approximator": HierarchicalLinear(), "draws": 8 if quick else None}
        return evaluate(data, policy, behavior, _GAMMA, HORIZON, "wdr", 0.95, device="cpu", **options)
