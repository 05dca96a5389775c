"""The report's last sections: whether it can be trusted, and how to repeat it."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from .._tables.columns import listed
from .._tables.labels import as_text
from ..model._estimator import fitted
from ..plots._html import picture
from ..transitions._arguments import arguments
from ..transitions._episodes import sampled_rows
from . import _pictures
from ._findings import Findings
from ._markup import answer, figures, items, percents, table, tag, terms

MOST_GROUPS_DRAWN = 6
_LIBRARIES = ("nested-q", "torch", "pyro-ppl", "gpytorch", "scikit-learn", "numpy", "pandas")
_REFERENCES = (
    "Nested fitted Q-iteration: Mandyam, Jones, Laudanski and Engelhardt (2021), Nested policy "
    "reinforcement learning.",
    "Double reinforcement learning: Kallus and Uehara (2022), Operations Research 70(6).",
    "Sequential regression: Díaz, Williams, Hoffman and Schenck (2021), doi:10.1080/01621459.2021.1955691.",
    "Policy trees: Sverdrup, Kanodia, Zhou, Athey and Wager (2020), Journal of Open Source Software 5(50).",
    "The Markov check: Shah and Peters (2020), Annals of Statistics 48(3).",
    "Sensitivity: Bruns-Smith and Zhou (2023), Robust fitted-Q-evaluation and iteration under sequentially "
    "exogenous unobserved confounders.",
)


def _markov(table: pd.DataFrame) -> str:
    helping, confounding = (table["column"][table[kind]] for kind in ("helps", "confounds"))
    if table.empty:
        return answer("Markov check: not done.", "There are too few later steps to test.")
    if helping.empty:
        return answer("Markov check: passed.", "No history that was tried says more than the state does.")
    reason = f"The history of {listed(helping)} predicts what follows, beyond the state."
    if len(confounding):
        reason += f" That of {listed(confounding)} also predicts the action, so it confounds the gain."
    return answer("Markov check: failed.", f"{reason} Add it with lags= (--lags).")


def trust(found: Findings, notes: Sequence[str]) -> Iterator[str]:
    model, verdict = found.choice.model, found.assessment.verdict
    fit, data = fitted(model), fitted(model).view(found.data)
    lacking = list(map(as_text, verdict["group"][~verdict["supported"].astype(bool)]))
    if lacking:
        yield answer(
            f"Overlap: too little for {', '.join(lacking)}.", "The log cannot support that estimate."
        )
    else:
        yield answer("Overlap: enough in every group.", "Enough logged decisions are like the policy's.")
    yield _markov(found.assessment.markov)
    tipping = verdict.dropna(subset="odds_ratio")
    ratios = ", ".join(f"{line.odds_ratio:.2f} for {as_text(line.group)}" for line in tipping.itertuples())
    yield answer(
        "Hidden confounding: no table can rule it out.",
        f"The interval would reach 0 at an odds ratio of {ratios}. "
        * bool(ratios)
        + "The bounds cover a cause of the decisions that is drawn afresh at each step. A lasting trait can "
        "bias the gain by more. If the actions were randomized, there is none.",
    )
    yield answer(
        f"Convergence: {'' if model.converged_ else 'NOT '}reached,",
        f"after {len(model.history_)} iterations.",
    )
    counts = data.summary()
    used, beyond = counts["rows_used"].sum(), len(found.data) - len(data)
    yield answer(
        f"Rows: {used:,} of {len(found.data):,} were fitted.",
        "The last row of an episode that was cut off has no next state, and is left out. "
        * bool(used < len(data))
        + f"{beyond:,} come after the last stage. " * bool(beyond)
        + f"{counts['imputed'].sum():,} values were imputed.",
    )
    counts = counts[counts["episodes"] > 0]
    yield table(
        {
            "Group": verdict["group"],
            "Episodes": verdict["episodes"],
            "Followed the policy to the end": figures(verdict["ess"]),
            "Cut off": counts["truncated"],
            "Rows left out": counts["rows_left_out"],
            "Decisions with few like rows": percents(verdict["modelled"]),
        }
    )
    rows, drawn = sampled_rows(data), np.argsort(-np.bincount(data.groups), kind="stable")[:MOST_GROUPS_DRAWN]
    states, groups = data.states[rows], data.groups[rows]
    chosen = fit.posterior(states, groups, data.index[rows]).recommend()
    propensities = fit.marks(states, groups, chosen)["propensity"].to_numpy()
    by_group = {
        data.group_labels[code]: propensities[groups == code] for code in np.sort(drawn) if code in groups
    }
    yield picture(partial(_pictures.overlap, by_group))
    bounds = found.assessment.bounds(np.linspace(1, 2, 11).tolist())
    if len(bounds := bounds[[group in by_group for group in bounds["group"]]]):
        yield picture(partial(_pictures.sensitivity, bounds))
    if notes:
        yield tag("h3", "Warnings") + items(notes)


def methods(found: Findings) -> Iterator[str]:
    model, schema, folds = (
        found.choice.model,
        found.data.schema,
        found.assessment.models[: found.settings["folds"]],
    )
    yield tag(
        "p",
        "Q, the expected total reward of an action, was fitted as a shared function plus a group's own, by "
        f"{'backward induction' if model.horizon else 'fitted Q-iteration'}. The rule is the tree "
        "that loses the least of it. The choice of class, the fit and the rule were repeated without each of "
        f"{found.settings['folds']} folds of patients, and valued on that fold by a doubly robust estimate: "
        "sequential regression, corrected by balanced inverse probability weights. "
        + f"The split was made {found.settings['repeats']} times. " * (found.settings["repeats"] > 1)
        + "The gain is the mean of those policies' gains, and its interval holds for the policy shown too.",
    )
    if folds:
        classes = [type(one.approximator).__name__ for one in (*folds, model)]
        yield picture(partial(_pictures.cross_fitting, classes), _pictures.height(len(classes)))

    def written(settings: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

    versions = [*(f"{name} {version(name)}" for name in _LIBRARIES), f"Python {platform.python_version()}"]
    yield terms(
        {
            "from_frame": written({name: value for name, value in arguments(schema).items() if value}),
            "analyze": written(found.settings),
            "NFQI": written(fitted(model).settings),
            "Versions": ", ".join(versions),
        }
    )
    yield items(_REFERENCES)
