"""Models fitted to lower an estimate's variance: SCOPE's potential, and MRDR's Q.

A fit takes one group's training episodes, and returns a function that gives (row, action) values for others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from sklearn.kernel_approximation import Nystroem

from .._tables.schema import Scaler
from .._utils.arrays import Array
from ._estimators import Episodes
from ._log import Log

Model = Callable[[Log], Array]

# All set by hand; `nested-q reproduce ope` measures the result.
_PENALTIES = (math.inf, 10, 1, 0.1, 0.01, 0.001)
_PENALTY_FOLDS = 5
_LANDMARKS = 40


def features(train: Log, rng: np.random.Generator) -> Model:
    """A constant, and the time left times: a constant, the state, and Gaussian bumps around logged states."""
    scaler = Scaler.learn(train.data.schema.columns, train.data.states)
    inputs = scaler(train.data.states)
    spread = math.sqrt(inputs.var(0).sum()) or 1.0
    landmarks = np.unique(inputs[rng.permutation(len(inputs))[: 4 * _LANDMARKS]], axis=0) / spread
    bumps = Nystroem(gamma=1.0, n_components=min(_LANDMARKS, len(landmarks)), random_state=0).fit(landmarks)

    def transform(log: Log) -> Array:
        inputs, ones = scaler(log.data.states) / spread, np.ones(len(log.data))
        return np.c_[ones, log.time_left()[:, None] * np.c_[ones, inputs, bumps.transform(inputs)]]

    return transform


class Quadratic(NamedTuple):
    """The loss βᵀ·gram·β − 2·βᵀ·score."""

    gram: Array
    score: Array


def _ridge_path(gram: Array, score: Array) -> Array:
    """(penalty, coefficient), with penalties in units of the mean diagonal."""
    values, vectors = np.linalg.eigh(gram)
    penalties = np.multiply.outer(_PENALTIES, max(gram.diagonal().mean(), 1e-300))
    return (score @ vectors / (values.clip(0) + penalties[:, None])) @ vectors.T


def ridge(parts: Sequence[Quadratic]) -> Array:
    """The minimum of the parts' sum, with the penalty that does best on each part when it is left out."""
    gram, score = (np.sum(terms, axis=0) for terms in zip(*parts, strict=True))
    if not np.isfinite(gram).all() or not np.isfinite(score).all():
        return np.zeros_like(score)
    losses = np.zeros(len(_PENALTIES))
    for left_out, part in enumerate(parts):
        # Summed afresh: one episode's weight can be so large that a subtraction would leave only rounding.
        others = [Quadratic(0 * gram, 0 * score), *parts[:left_out], *parts[left_out + 1 :]]
        path = _ridge_path(*(np.sum(terms, axis=0) for terms in zip(*others, strict=True)))
        losses += ((path @ part.gram - 2 * part.score) * path).sum(1)
    return _ridge_path(gram, score)[np.nanargmin(losses)]


def penalty_folds(log: Log) -> list[np.ndarray]:
    """Masks of episodes."""
    fold = np.unique(log.subjects, return_inverse=True)[1] % _PENALTY_FOLDS
    return [fold == number for number in np.unique(fold)]


def scaled_weights(episodes: Episodes) -> tuple[Array, Array]:
    """Discounted weights before and after each step, in a common unit that cannot overflow."""
    logs = np.c_[np.zeros(len(episodes.rewards)), episodes.log_weights]
    weights = np.exp(logs - logs.max())
    return weights[:, :-1] * episodes.discounts, weights[:, 1:] * episodes.discounts


def shaping_terms(log: Log, episodes: Episodes) -> tuple[Array, Array]:
    """Each episode's per-decision estimate, and the multiple of each row's potential that SCOPE adds.

    References:
        Parbhoo, Gottesman and Doshi-Velez (2020), Shaping control variates for off-policy evaluation.
    """
    before, after = scaled_weights(episodes)
    return (after * episodes.rewards).sum(1), (before - after)[log.cells]


def linear_potential(train: Log, episodes: Episodes, rng: np.random.Generator) -> Model:
    basis, (plain, multiples) = features(train, rng), shaping_terms(train, episodes)
    added = np.add.reduceat(multiples[:, None] * basis(train), np.flatnonzero(train.data.starts))
    added, plain = added - added.mean(0), plain - plain.mean()
    slopes = ridge([Quadratic(added[f].T @ added[f], -plain[f] @ added[f]) for f in penalty_folds(train)])
    return lambda log: np.broadcast_to((basis(log) @ slopes)[:, None], log.policy.shape)


def mrdr_losses(log: Log, episodes: Episodes, behavior: Array, basis: Array) -> list[Quadratic]:
    """DR's variance up to a constant, for each fold, in the (action, feature) coefficients of Q.

    References:
        Farajtabar, Chow and Ghavamzadeh (2018), More robust doubly robust off-policy evaluation, ICML.
    """
    before, after = scaled_weights(episodes)
    to_come = (after * episodes.rewards)[:, ::-1].cumsum(1)[:, ::-1]
    weight, weighted_return = (before * after)[log.cells], (before * to_come)[log.cells]
    ratios = np.divide(log.policy, behavior, out=np.zeros_like(behavior), where=behavior > 0)
    policy, is_taken = ratios * behavior, log.data.actions[:, None] == np.arange(behavior.shape[1])
    own, pull = weight[:, None] * policy * ratios, weighted_return[:, None] * (is_taken * ratios - policy)
    parts = []
    for fold in penalty_folds(log):
        rows = fold[log.cells[0]] & (weight > 0)
        x = basis[rows]
        mixed = (np.sqrt(weight[rows, None]) * policy[rows])[:, :, None] * x[:, None]
        mixed = mixed.reshape(len(x), policy.shape[1] * x.shape[1])
        gram = block_diag(*((x.T * column) @ x for column in own[rows].T)) - mixed.T @ mixed
        parts.append(Quadratic(gram, (pull[rows].T @ x).ravel()))
    return parts


def mrdr_q(train: Log, episodes: Episodes, behavior: Array, rng: np.random.Generator) -> Model:
    basis = features(train, rng)
    slopes = ridge(mrdr_losses(train, episodes, behavior, basis(train))).reshape(behavior.shape[1], -1)
    return lambda log: basis(log) @ slopes.T
