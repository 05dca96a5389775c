"""Weights that make one group's logged rows stand for a policy's visits, and the scores that follow.

A product of step ratios is kept as far as the rows can bear its variance. The rest of each step's weight
goes to the rows that follow the policy, so that it balances their inputs. docs/method.md has the equations.
The constants were set on generated problems with seeds below 300, and on the ward.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._usual_care.support import is_rare
from .._utils.arrays import Array, Flags
from ._errors_in_q import Fit, balanced_inputs, fading, followers_noise, unbalanced_terms
from ._gains import Side, kish
from ._panel import Panel

_ROWS_PER_VARIANCE = 5.0
"""Times an episode's length squared: a step's effective rows, for each unit of variance that it keeps."""
_CAP, _LEAST_CAP = 0.5, 10.0
"""A step's ratio is at most the first times √rows, or the second if that is more."""
_STAND_INS = 3.0
"""What all of a step's rows count for beside those that follow the policy. They carry on where none does."""
_PERSISTENCE, _LASTING = 3.0, 0.6
"""By how much later steps' errors multiply the variance of V's, and the share that lasts through all."""
_RARITIES = np.array([0, 4, 16, 64, 256])
"""Of the policy's probability over usual care's. Beyond each, Q may be wrong by the outcome's range."""
_AVOIDED, _FEW_ROWS = 4, 15
"""An action is avoided where it has a quarter of an even chance. So many rows of a rarity speak for it."""
_MOST_SPREAD = 2.0
"""The sum of a step's absolute weights, over their sum."""
_STRENGTHS = 4.0 ** np.arange(12)
"""Of a ridge, tried in turn until the weights keep to that."""
_MOST_LEVERAGE = 0.9


class Choices(NamedTuple):
    policy: Array
    usual: Array
    """Both (row, action) probabilities."""
    propensities: Array
    """(row,) usual care's, of the logged action."""
    are_given: bool


class _Step(NamedTuple):
    """A ridge regression of one step, and the weights that it implies."""

    kept: Array
    """(row,) the ratios that multiply the weight that came in."""
    shares: Array
    """(row,) the regression's weights."""
    inverse: Array
    balancing: Array
    """(row,)"""
    leftover: Array
    """(input,) the imbalance that stays."""


def _step(inputs: Array, flow: Array, ratios: Array, sizes: Array, known: Array, length: float) -> _Step:
    followers = kish(weights := sizes * ratios)
    variance = (flow**2 / sizes.clip(1e-300)).sum() * sizes.sum() / (flow.sum() ** 2 + 1e-300) - 1
    kept = ratios * min(1, followers / (_ROWS_PER_VARIANCE * length**2 * max(variance, 1e-9))) ** 0.5
    shares = followers * weights / (weights.sum() or 1) + _STAND_INS * known / (known.sum() or 1)
    gram, imbalance = (inputs.T * shares) @ inputs, (flow - flow * kept) @ inputs
    # Balance beyond the followers' range takes negative weights, which would multiply from step to step.
    for strength in _STRENGTHS:
        penalties = np.r_[1e-9, np.full(inputs.shape[1] - 1, strength)]
        slopes = (inverse := np.linalg.inv(gram + np.diag(penalties))) @ imbalance
        balancing = shares * (inputs @ slopes)
        if np.abs(flow * kept + balancing).sum() <= _MOST_SPREAD * abs(flow.sum()):
            break
    return _Step(kept, shares, inverse, balancing, penalties * slopes)


def _forwards(panel: Panel, inputs: Array, ratios: Array) -> tuple[Array, Array, list[_Step]]:
    """The (row,) weight that comes in, and that which the row's residual gets and its next row inherits."""
    sizes, known = panel.sizes, panel.sizes * panel.completions
    flow, weights, steps = np.r_[sizes * panel.data.starts, 0], np.zeros(len(ratios)), []
    for rows in panel.by_step:
        step = _step(
            inputs[rows].astype(float), flow[rows], ratios[rows], sizes[rows], known[rows], panel.length
        )
        weights[rows] = flow[rows] * step.kept + step.balancing
        flow[rows + 1] += weights[rows] * panel.discounts[rows]
        steps.append(step)
    return flow[:-1], weights, steps


def _backwards(panel: Panel, inputs: Array, steps: list[_Step], residuals: Array) -> Array:
    """(row,) influences on the weighted residuals' sum, which allow for the weights' being estimated."""
    influences, ahead = np.zeros(len(residuals)), np.zeros(len(residuals) + 1)
    for rows, step in zip(reversed(panel.by_step), reversed(steps), strict=True):
        own, errors = inputs[rows].astype(float), residuals[rows] + panel.discounts[rows] * ahead[rows + 1]
        smooth = own @ (step.inverse @ ((step.shares * errors) @ own))
        leverages = (step.shares * ((own @ step.inverse) * own).sum(1)).clip(max=_MOST_LEVERAGE)
        ahead[rows] = smooth + step.kept * (errors - smooth)
        influences[rows] = step.balancing * (errors - smooth) / np.sqrt(1 - leverages)
    return influences + panel.data.starts * panel.sizes * ahead[:-1]


def _followers(panel: Panel, ratios: Array) -> float:
    """Kish's count, for the products of whole episodes."""
    with np.errstate(divide="ignore"):
        logs = panel.totals(np.log(ratios)) + np.log(panel.sizes[panel.data.starts])
    return kish(np.exp(logs - logs.max())) if np.isfinite(logs.max()) else 0.0


class _Rarities(NamedTuple):
    """Each (row, rarity)."""

    wanted: Array
    """The policy's chance of so rare an action."""
    found: Flags
    """Whether the logged one is."""
    unseen: Array
    """That chance, where usual care avoids such actions and a handful of rows cannot vouch for them."""

    @classmethod
    def of(cls, panel: Panel, choices: Choices) -> _Rarities:
        rarities = choices.policy / choices.usual.clip(1e-12)
        wanted = np.column_stack([(choices.policy * (rarities > least)).sum(1) for least in _RARITIES])
        found = panel.taken(rarities)[:, None] > _RARITIES
        is_avoided = _AVOIDED * rarities.shape[1] <= _RARITIES
        return cls(wanted, found, wanted * (1 - found.sum(0) / _FEW_ROWS).clip(0) * is_avoided)


def _pooled(
    fit: Fit, rarities: _Rarities, inputs: Array, flow: Array, weights: Array, shares: Array
) -> tuple[Array, Array]:
    """(row,) further weights from one regression over all steps, and the imbalance that stays.

    It makes up for what no single step had the rows to balance.
    """
    wanted, found = (np.c_[fit.reach * own, inputs] for own in (rarities.wanted, rarities.found))
    imbalance = (fit.noise * flow) @ wanted - (fit.noise * weights * (shares > 0)) @ found
    gram = (found.T * shares) @ found
    for strength in _STRENGTHS:
        slopes = np.linalg.solve(gram + strength * np.eye(len(gram)), imbalance)
        if np.abs(further := shares * (found @ slopes) / fit.noise).sum() <= _MOST_SPREAD * abs(flow.sum()):
            break
    return further, strength * slopes


def _scores_without_q(
    panel: Panel, inputs: Array, steps: list[_Step], weights: Array, further: Array, outcomes: Array
) -> Array:
    """(episode,) for other (row,) outcomes than the rewards. The weights' own regression stands in for Q."""
    firsts, outcomes = panel.sizes * panel.data.starts, outcomes.astype(float)
    known = panel.sizes * panel.completions
    by_step = np.bincount(panel.steps, known * outcomes) / np.bincount(panel.steps, known).clip(1e-300)
    centred = (outcomes - by_step[panel.steps]) * (known > 0)
    scores = _backwards(panel, inputs, steps, outcomes) + further * centred
    total = (weights - further) @ outcomes + further @ centred
    return panel.totals(scores + firsts * (total - scores.sum()) / firsts.sum())


def weigh(panel: Panel, choices: Choices, fit: Fit) -> Side:
    """For the rows of one group."""
    firsts, noise, persistence = panel.sizes * panel.data.starts, fit.noise, min(panel.length, _PERSISTENCE)
    exact = panel.taken(choices.policy) / choices.propensities.clip(1e-12) * panel.completions
    ratios = exact.clip(max=max(_CAP * len(exact) ** 0.5, _LEAST_CAP))
    inputs, rarities = balanced_inputs(panel, fit, ratios, persistence), _Rarities.of(panel, choices)
    flow, by_steps, steps = _forwards(panel, inputs, ratios)
    unbalanced = inputs[:, :0] if choices.are_given else unbalanced_terms(panel, ratios)
    common = np.c_[inputs[:, 1:] / persistence**0.5, unbalanced]
    shares = np.minimum(ratios, 1) * panel.sizes / panel.sizes.mean()
    further, leftover = _pooled(fit, rarities, common, flow, by_steps, shares)
    further += (faded := fading(panel, fit, by_steps + further))
    weights, decisions = by_steps + further, flow / (flow.sum() or 1)

    scores = firsts * fit.values + _backwards(panel, inputs, steps, fit.residuals) + further * fit.residuals
    scores += firsts * (firsts @ fit.values + weights @ fit.residuals - scores.sum()) / firsts.sum()
    curves: Array | float = 0.0
    if (events := panel.data.events) is not None:
        curves = np.column_stack(
            [_scores_without_q(panel, inputs, steps, weights, further, own) for own in events.T]
        )
    left_by_steps = noise[[rows[0] for rows in panel.by_step], None] * [step.leftover for step in steps]
    unseen = fit.reach * np.max((noise * flow) @ rarities.unseen)
    doubts = np.r_[leftover, _LASTING * left_by_steps.sum(0), unseen, faded @ fit.residuals]
    unknown = np.sum((noise * weights) ** 2) + np.sum(left_by_steps**2) + leftover @ leftover
    # A policy that takes a rare action about as often as usual care does asks for nothing new.
    is_new = is_rare(choices.usual) & (choices.policy > 2 * choices.usual)
    return Side(
        scores=panel.totals(scores),
        weights=weights,
        residuals=fit.residuals,
        noise=followers_noise(fit, ratios, weights),
        propensities=choices.propensities,
        doubt=float(np.linalg.norm(doubts) / firsts.sum()),
        followers=_followers(panel, exact),
        evidence=float((noise @ flow) ** 2 / (unknown + 1e-300)),
        unsupported=float(np.clip(decisions @ (choices.policy * is_new).sum(1), 0, 1)),
        modelled=float(np.max(decisions @ rarities.unseen).clip(0, 1)),
        unbalanced=float(unbalanced.size > 0),
        curves=curves,
    )
