"""A multinomial logit for usual care, on the columns and on such products and cuts as the log calls for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize

from .._utils import products
from .._utils.arrays import Array, Codes
from .._utils.products import Factors, Table
from .sample import Sample

_MOST_ROWS = 8000
_SEARCHES, _STEPS, _DIRECTIONS = 3, 30, 3
"""They bound its time: the searches for terms, the steps of each fit, and the contrasts that are searched."""
_FOUND_PENALTY = 4.0
"""A prior standard deviation of a half, for a term that has passed the search."""


def softmax(logits: Table) -> Array:
    """SciPy's takes three times as long."""
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def _fit(terms: Table, sample: Sample, penalties: Array, start: Array) -> tuple[Array, Array]:
    """The slopes, and the (row, action) weighted residuals."""
    weights, taken = sample.weights.astype(np.float32)[:, None], (range(len(terms)), sample.actions)
    barred = np.where(sample.available, 0, -50).astype(np.float32)
    # In these coordinates the loss is nearly round, so few steps are needed.
    root = cholesky(((terms * weights).T @ terms) / sample.n_actions + np.diag(penalties + 1e-4 * len(terms)))
    unwhiten = solve_triangular(root, np.eye(len(root)))

    def misfit(slopes: Array) -> tuple[float, Array]:
        chances = softmax(terms @ slopes.astype(np.float32) + barred)
        loss = -sample.weights @ np.log(chances[taken] + 1e-30)
        chances[taken] -= 1
        return float(loss), -chances * weights

    def objective(flat: Array) -> tuple[float, Array]:
        slopes = unwhiten @ flat.reshape(start.shape)
        (loss, residuals), pull = misfit(slopes), penalties[:, None] * slopes
        return loss + np.vdot(slopes, pull) / 2, (unwhiten.T @ (pull - terms.T @ residuals)).ravel()

    options = {"maxiter": _STEPS, "gtol": 0.03}
    found = minimize(objective, (root @ start).ravel(), jac=True, method="L-BFGS-B", options=options)
    slopes = unwhiten @ found.x.reshape(start.shape)
    return slopes, misfit(slopes)[1]


class Logit(NamedTuple):
    factors: Factors
    terms: Codes
    slopes: Array
    """(fit, term, action), each fitted without one part of the subjects."""

    @classmethod
    def learn(cls, sample: Sample, parts: Codes, rng: np.random.Generator) -> Logit:
        few = sample.at_most(_MOST_ROWS, rng)
        factors = Factors.learn(few.features, _surprises(few))
        fits = [
            _search(factors, sample.take(parts != part).at_most(_MOST_ROWS, rng))
            for part in range(parts.max() + 1)
        ]
        terms, places = np.unique(np.concatenate([own for own, _ in fits]), axis=0, return_inverse=True)
        slopes = np.zeros((len(fits), len(terms), sample.n_actions))
        ends = np.cumsum([len(t) for t, _ in fits])
        for fit, own, (_, values) in zip(slopes, np.split(places.ravel(), ends[:-1]), fits, strict=True):
            fit[own] = values
        return cls(factors, terms, slopes)

    def __call__(self, features: Array, part: int | None = None) -> Array:
        """(row, action) logits, of the fit without that part or of the mean fit."""
        slopes = self.slopes.mean(0) if part is None else self.slopes[part]
        return products.design(self.factors(features), self.terms) @ slopes

    def arrays(self) -> dict[str, np.ndarray]:
        return self.factors._asdict() | {"terms": self.terms, "slopes": self.slopes}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Logit:
        return cls(Factors(*(arrays[name] for name in Factors._fields)), arrays["terms"], arrays["slopes"])


def _surprises(sample: Sample) -> Array:
    """(row, action) indicators, less the actions' shares among those that were available."""
    taken = np.eye(sample.n_actions)[sample.actions]
    is_free = sample.available.sum(1) > 1
    shares = sample.available * (taken[is_free].sum(0) + 0.5)
    return taken - shares / shares.sum(1, keepdims=True)


def _search(factors: Factors, sample: Sample) -> tuple[Codes, Array]:
    sample = sample.take(sample.available.sum(1) > 1)
    terms = products.crossed([0, *factors.lines(factors.column)])
    if not len(sample.actions):
        return terms, np.zeros((len(terms), sample.n_actions))
    values, surprises = factors(sample.features), _surprises(sample)
    lines = products.design(values, terms).astype(float)
    blocks, squares = np.minimum(np.arange(len(terms)), 1), float(np.vdot(surprises, surprises))
    # A linear model of the probabilities sets the penalty, which the logit's slope at the mean converts.
    penalties = products.penalties(lines.T @ lines, lines.T @ surprises, squares, len(lines), blocks)
    penalties = np.r_[0.3, penalties[1:] * surprises.var(0).mean()]
    slopes = np.zeros((len(terms), sample.n_actions))
    for searches_left in reversed(range(_SEARCHES + 1)):
        slopes, residuals = _fit(products.design(values, terms), sample, penalties, slopes)
        if not searches_left:
            break
        # The contrasts of actions whose residuals go most with the factors.
        directions = np.linalg.svd(values.T @ residuals, full_matrices=False)[2]
        trend = np.linspace(-1, 1, sample.n_actions)
        contrasts = np.c_[trend, directions[: min(_DIRECTIONS, sample.n_actions - 1) - 1].T]
        if not len(found := products.search(values, terms, terms, residuals @ contrasts)):
            break
        terms, penalties = np.r_[terms, found], np.r_[penalties, np.full(len(found), _FOUND_PENALTY)]
        slopes = np.r_[slopes, np.zeros((len(found), sample.n_actions))]
    return terms, slopes
