"""What a patient's own response adds to the doubt about a contrast.

Q is the mean over patients with the same past. This patient's response differs from that mean as the filter's
covariance says, and shifts the outcome as chance does. So it is worth what the outcome's noise is worth.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._patients.memory import Memory, given_columns
from .._utils.arrays import Array
from ..posterior import Posterior
from ..transitions import Transitions
from ..transitions._episodes import sampled_rows
from ..transitions._transitions import take
from ._bedside import logged_visits
from ._fitted import Fitted

_MOST_STEPS, _NEIGHBOURS = 50, 0.3
"""Later steps are taken for the last. A step's rows count for the next one too, by this share."""


def worth(fit: Fitted, memory: Memory, data: Transitions) -> Array:
    """(step, trait) the slopes of the Bellman residual in the traits' residuals. `data` is the fit's view."""
    visits, rows = logged_visits(data, fit.plain_schema), sampled_rows(data)
    surprises = np.column_stack([trait.residuals(visits, memory.coding) for trait in memory.traits])
    is_known = data.usable & ~np.isnan(surprises).any(1)
    if not len(rows := rows[is_known[rows]]):
        return np.zeros((1, len(memory.traits)))
    # What the surprise teaches about the patient is no effect of the action.
    following = np.where(given_columns(data.schema), data.next_states, data.states)
    residuals = fit.residuals(take(replace(data, next_states=following), rows))

    means = np.column_stack(
        [
            (trait(visits, memory.coding)[0].means * trait.loadings[data.actions]).sum(1)
            for trait in memory.traits
        ]
    )
    surprises, steps = (surprises - means)[rows], visits.steps[rows].clip(max=_MOST_STEPS)
    slopes = []
    for step in range(steps.max() + 1):
        weighted = surprises.T * _NEIGHBOURS ** (distances := np.abs(steps - step)).clip(
            max=distances.min() + 20
        )
        slopes.append(np.linalg.lstsq(weighted @ surprises, weighted @ residuals)[0])
    return np.array(slopes)


def with_own_responses(fit: Fitted, q: Posterior, rows: slice = slice(None)) -> Posterior:
    """Of those rows of the frame that `fit` has located. The mean stays as it is."""
    past, memory = fit.past, fit.memory
    if past is None or memory is None or fit.worth is None or (past.patients[rows] < 0).all():
        return q
    patients, rng = past.patients[rows], np.random.default_rng(0)
    worths = fit.worth.take(past.steps[rows], axis=0, mode="clip") * (patients >= 0)[:, None]
    draws, numbers = q.draws.copy(), np.unique(patients, return_inverse=True)[1]
    for trait, covariances, own in zip(memory.traits, past.covariances, worths.T, strict=True):
        values, axes = np.linalg.eigh(covariances[rows])
        roots = axes * np.sqrt(values.clip(0))[:, None] @ axes.mT * own[:, None, None]
        normal = rng.standard_normal((numbers.max() + 1, len(draws), roots.shape[1]))
        normal = (normal - normal.mean(1, keepdims=True)) / normal.std(1, keepdims=True)
        draws += (normal[numbers] @ roots @ (trait.loadings - trait.loadings.mean(0)).T).swapaxes(0, 1)
    return replace(q, draws=draws, method=f"{q.method}, with each patient's own response")
