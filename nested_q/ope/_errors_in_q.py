"""What held-out residuals say of Q's errors, and so of what the weights have to balance.

The constants were set on generated problems with seeds below 300.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._utils import products
from .._utils.arrays import Array
from .._utils.products import Factors, Table
from ._gains import kish
from ._panel import PAST, STATE, Panel, standardized

_UNSEEN_ERRORS = (200.0, 1.5, 0.15)
"""Along V, the state and the past: the variance of an unseen error, in squared standard errors."""
_BORROWED_ROWS = 30
"""What the noise of all groups counts for in one group's, in which a rare outcome may never occur."""
_ROWS_PER_KURTOSIS = 5.0
"""That it takes to show that the noise is smaller, or larger, where the policy is followed."""
_BY_CHANCE = 2.0
"""The squared score of a fading that is not believed at all."""
_MARGIN = 8.0
"""Of an imbalance's squared score, beyond the largest that chance would give."""
_MOST_SEARCHED = 20_000


class Fit(NamedTuple):
    """Each (row,), from regressions without the row's subject."""

    values: Array
    advantages: Array
    """Q of the logged action, less V."""
    residuals: Array
    noise: Array
    """The standard deviation of the residuals at the row's step."""
    reach: float
    """The standard deviation of a value anywhere in the outcome's range, over the noise."""

    @classmethod
    def of(cls, panel: Panel, q: Array, v: Array) -> Fit:
        targets = panel.targets(v)
        residuals = (targets - q) * (panel.completions > 0)
        noise = _noise(panel, residuals, float(np.mean(residuals**2)), 1)
        reach = max(np.ptp(targets[rows]) for rows in panel.by_step) / 12**0.5 / noise.max()
        return cls(v, q - v, residuals, noise, reach)

    def in_group(self, own: Panel, rows: np.ndarray) -> Fit:
        noise = _noise(own, self.residuals[rows], self.noise[rows] ** 2, _BORROWED_ROWS)
        return Fit(self.values[rows], self.advantages[rows], self.residuals[rows], noise, self.reach)


def _noise(panel: Panel, residuals: Array, prior: Array | float, prior_rows: float) -> Array:
    """(row,) the root mean square of each step's residuals, shrunk towards a prior variance."""
    counts, squares = (np.bincount(panel.steps, own) for own in (1.0 * (panel.completions > 0), residuals**2))
    variances = (squares[panel.steps] + prior_rows * prior) / (counts[panel.steps] + prior_rows)
    return np.sqrt(np.maximum(variances, 0.01 * variances.max() + 1e-200))


def followers_noise(fit: Fit, ratios: Array, weights: Array) -> Array:
    """(row,) scaled to the rows that follow the policy, and then to those with the largest weights."""
    squares, share = (fit.residuals / fit.noise) ** 2, 1.0
    prior_rows = _ROWS_PER_KURTOSIS * np.mean(squares**2) / (np.mean(squares) ** 2 + 1e-300) + 1e-9
    for own in (np.minimum(ratios, 1) * fit.noise**2, (weights * fit.noise) ** 2):
        count = kish(own)
        share = (count * (own @ squares) / (own.sum() + 1e-300) + prior_rows * share) / (count + prior_rows)
    return fit.noise * share**0.5


def balanced_inputs(panel: Panel, fit: Fit, ratios: Array, persistence: float) -> Table:
    """A constant, and inputs that are standardized in each step, times the prior deviation of V's error."""
    blocks: list[Table] = [
        fit.values[:, None],
        *(panel.inputs[:, panel.kinds == kind] for kind in (STATE, PAST)),
    ]
    # Q learns from the rows that follow the policy, and borrows from the others.
    informative = (kish(np.minimum(ratios, 1) * fit.noise**2) * kish(fit.noise**2)) ** 0.5
    scaled = [np.ones((len(ratios), 1))]
    for block, unseen in zip(blocks, _UNSEEN_ERRORS, strict=True):
        values = np.zeros(block.shape, np.float32)
        for rows in panel.by_step:
            values[rows] = standardized(block[rows].astype(float))
        variance = (
            _seen_error(panel, fit, values) + unseen / (1 + informative) / max(1, block.shape[1]) ** 0.5
        )
        scaled.append(values * (persistence * variance) ** 0.5)
    return np.hstack(scaled, dtype=np.float32)


def _seen_error(panel: Panel, fit: Fit, inputs: Table) -> float:
    """The variance of the residuals' slopes over that of the noise, by the method of moments."""
    covariances, grams, chance = [], [], 0.0
    for step in panel.by_step:
        if len(rows := step[panel.completions[step] > 0]):
            own, errors = inputs[rows].astype(float), fit.residuals[rows] - fit.residuals[rows].mean()
            covariances.append(errors @ own)
            grams.append(fit.noise[rows[0]] * own.T @ own)
            chance += errors**2 @ (own**2).sum(1)
    # Each step may have slopes of its own, or all the same ones.
    pairs = (covariances, grams), (np.sum(covariances, 0), np.sum(grams, 0))
    return max(0, *((np.sum(np.square(c)) - chance) / (np.sum(np.square(g)) + 1e-300) for c, g in pairs))


def fading(panel: Panel, fit: Fit, weights: Array) -> Array:
    """(row,) further weights, if later residuals take back the advantage that Q gave an earlier action.

    They do where the state is not Markov, as when Q takes a treatment's passing effect for a lasting trait.
    Under the policy, earlier advantages average 0, so the weights should make them.
    """
    earlier, (owed, centred) = np.zeros(len(weights) + 1), np.zeros((2, len(weights)))
    for left, rows in zip(range(len(panel.by_step), 0, -1), panel.by_step, strict=True):
        owed[rows] = earlier[rows] / left
        known = np.c_[np.ones(len(rows)), standardized(fit.values[rows, None])]
        earlier[rows + 1] += (earlier[rows] - owed[rows] + fit.advantages[rows]) * panel.has_next[rows]
        centred[rows] = owed[rows] - known @ np.linalg.lstsq(known, owed[rows])[0]
    shares = centred * panel.sizes * (panel.completions > 0) / fit.noise**2
    scores = panel.totals(shares * fit.residuals)
    if not scores.sum() ** 2 > (chance := _BY_CHANCE * scores @ scores):
        return np.zeros(len(weights))
    return -(1 - chance / scores.sum() ** 2) * (weights @ owed) * shares / (shares @ centred)


def unbalanced_terms(panel: Panel, ratios: Array) -> Table:
    """(row, term) functions of the inputs that the ratios fail to balance."""
    every = slice(None, None, 1 + len(ratios) // _MOST_SEARCHED)
    excess = (panel.sizes * (ratios / (ratios.mean() or 1) - 1))[every, None]
    factors = Factors.learn(panel.inputs[every], excess)
    parents = products.crossed([0, *factors.lines(factors.column)])
    found = products.search(factors(panel.inputs[every]), parents, parents[:0], excess, margin=_MARGIN)
    return standardized(products.design(factors(panel.inputs), found)) if len(found) else panel.inputs[:, :0]
