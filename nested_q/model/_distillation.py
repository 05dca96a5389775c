"""From a fitted Q to a small tree for each group and stage, which loses the least of its value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._fqi.qfunction import chunks
from .._fqi.setup import effective_horizon
from .._fqi.visits import Logged, places_of, visits
from .._rules.cuts import Values
from .._rules.leaves import Leaf, fallbacks
from .._rules.search import Log, Tree, best_tree
from .._utils.arrays import Array, Codes, Flags
from ..approximators._blocks import taken
from ..approximators._sharing import FEWEST_SUBJECTS, counted
from ..transitions import Transitions
from ..transitions._episodes import discounts_of, filled_next_states, weights_of
from ..transitions._transitions import take
from ._fitted import Fitted

_MOST_ROWS, _LEAST_KEPT = 8000, 50
"""The rows for one tree, whose smallest leaf then has 160, unless it takes more to keep 50 subjects."""
_ROUNDS, _NEW_SHARE, _HORIZONS = 6, 0.8, 3
"""The searches, the last tree's part in the next one's visits, and how long it is followed. All set
on the ward."""
_OVERRULING = 0.25
"""What it costs where a leaf's action is not allowed, in multiples of the mean loss of an allowed action.
Without it, a tree could name an action that is seldom its real one. Set on "two doses" and the ward."""


class _Options(NamedTuple):
    """At some states."""

    states: Array
    q: Array
    allowed: Flags
    otherwise: Codes
    """What stands in for an action that is not allowed."""

    @classmethod
    def at(cls, fit: Fitted, states: Array, group: int) -> _Options:
        groups = np.full(len(states), group)
        allowed = fit.q.allowed(states, groups)
        return cls(states, fit.mean(states, groups), allowed, fallbacks(fit.q, states, groups, allowed))

    @property
    def losses(self) -> Array:
        """(state, action) of a leaf that names it."""
        losses = np.where(self.allowed, self.q, -np.inf).max(1, keepdims=True) - self.q
        cost = _OVERRULING * losses[self.allowed].mean() or 1e-9
        return np.where(self.allowed, losses, losses[np.arange(len(losses)), self.otherwise, None] + cost)

    def taken(self, named: Codes | int) -> Codes:
        return np.where(self.allowed[np.arange(len(self.q)), named], named, self.otherwise)


def _trees_for_their_own_visits(
    fit: Fitted, data: Transitions, here: _Options, group: int, depths: Sequence[int], log: Log
) -> list[Tree]:
    """A tree's loss is that of its actions, summed over the states that it leads to. A small one that recurs
    can cost all the gain, so the search is repeated with the visits of the trees so far.

    References:
        Bastani, Pu and Solar-Lezama (2018), Verifiable reinforcement learning via policy extraction, NeurIPS.
    """
    gamma, weights, continues = fit.settings["gamma"], weights_of(data), data.usable & ~data.terminals
    there = _Options.at(fit, np.r_[data.states[data.starts], data.next_states[continues]], group)
    places, rows, losses = places_of(np.r_[here.q, there.q][:, None]), data.usable, there.losses
    logged = Logged(places[: len(data)][rows], data.actions[rows], continues[rows], weights[rows, None])
    start = (weights[data.starts] / weights[data.starts].sum())[:, None]
    steps = math.ceil(_HORIZONS * effective_horizon(data, gamma))
    discounts = discounts_of(data, gamma)[continues]
    first_shares = np.r_[weights[data.starts], weights[continues]]

    def searches(depth: int) -> Iterator[tuple[float, Tree]]:
        shares = first_shares / first_shares.sum()
        for _ in range(_ROUNDS):
            tree = best_tree(fit.schema.columns, there.states, -losses * shares[:, None], depth, log)
            named = np.zeros(len(shares), int)
            for path, action in tree:
                named[Leaf(group, 0, path, action).holds(there.states)] = action
            reached = visits(start, places[len(data) :], there.taken(named), logged, discounts, steps)
            counts = reached.counts[:, 0]
            yield float(counts @ losses[np.arange(len(named)), named]), tree
            shares = (1 - _NEW_SHARE) * shares + _NEW_SHARE * counts / counts.sum()

    return [min(searches(depth), key=lambda one: one[0])[1] for depth in depths]


def _leaves(
    fit: Fitted, data: Transitions, group: int, stage: int, depths: Sequence[int], log: Log
) -> list[list[Leaf]]:
    """For each depth. All share the predictions of Q, which cost more than the searches."""
    states, groups, weights = data.states, np.full(len(data), group), weights_of(data)
    here, gamma = _Options.at(fit, states, group), fit.settings["gamma"]
    looks_ahead = gamma and (data.usable & ~data.terminals).any()
    if stage or not looks_ahead or (gamma == 1 and not data.terminals.any()):
        scores = -here.losses * weights[:, None]
        trees = [best_tree(fit.schema.columns, states, scores, depth, log) for depth in depths]
    else:
        trees = _trees_for_their_own_visits(fit, data, here, group, depths, log)
    leaves = [Leaf(group, stage, path, action) for tree in trees for path, action in tree]
    members = np.array([leaf.holds(states) for leaf in leaves])
    shares = members * weights
    shares /= np.where(shares.any(1), shares.sum(1), 1)[:, None]
    contrasts, chosen = np.zeros((len(leaves), fit.q.n_draws)), [here.taken(leaf.action) for leaf in leaves]
    for part in chunks(len(data)):
        draws = fit.draws(states[part], groups[part])
        of_logged = taken(draws, fit.q.tensor(data.actions[part]))
        for contrast, actions, own in zip(contrasts, chosen, shares, strict=True):
            contrast += (taken(draws, fit.q.tensor(actions[part])) - of_logged).cpu().numpy() @ own[part]
    subjects, first = np.unique(data.subjects, return_index=True)

    def described(leaf: Leaf, own: Flags, share: Array, contrast: Array) -> Leaf:
        if len(np.unique(log.subjects[own])) < FEWEST_SUBJECTS:
            return leaf
        logged = np.bincount(data.actions, share, len(data.action_labels))
        return leaf._replace(
            share=float(weights[own].sum() / weights.sum()),
            patients=float(np.average(np.isin(subjects, data.subjects[own]), weights=weights[first])),
            followed=float(logged[leaf.action]),
            usual=int(logged.argmax()),
            usual_share=float(logged.max()),
            overruled=float(share @ ~here.allowed[:, leaf.action]),
            contrast=tuple(contrast.tolist()),
        )

    in_order = map(described, leaves, members, shares, contrasts)
    return [list(islice(in_order, len(tree))) for tree in trees]


def _as_if_in(fit: Fitted, data: Transitions, group: int) -> Transitions:
    """Other groups' rows, in this one's units."""
    units, groups = fit.q.units, np.full(len(data), group)
    states, next_states = (
        units.from_background(units.to_background(own, data.groups), groups)
        for own in (data.states, data.next_states)
    )
    return replace(data, states=states, next_states=next_states)


def distilled(fit: Fitted, data: Transitions, depths: Sequence[int]) -> list[Fitted]:
    """A rule of each depth. `data` is as the fit saw it.

    A group of under five subjects in a stage gets a tree for all groups' states.
    """
    rng, subjects = np.random.default_rng(fit.settings["seed"]), counted(data.subjects)
    values = [
        Values.of(np.r_[now, then], np.r_[subjects, subjects])
        for now, then in zip(data.states.T, filled_next_states(data).T, strict=True)
    ]
    by_depth: list[list[Leaf]] = [[] for _ in depths]
    stages = data.states[:, -1] if fit.q.stages else np.zeros(len(data))
    for group in range(len(data.group_labels)):
        for stage in np.unique(stages).astype(int).tolist():
            rows = np.flatnonzero((stages == stage) & (data.groups == group))
            if is_pooled := len(np.unique(subjects[rows])) < FEWEST_SUBJECTS:
                rows = np.flatnonzero(stages == stage)
            # Whole subjects, so that the share of those who ever reach a leaf stays right.
            ranks = rng.permutation(data.subjects.max() + 1)[data.subjects[rows]]
            rows = rows[ranks <= max(np.sort(ranks)[:_MOST_ROWS][-1], np.unique(ranks)[:_LEAST_KEPT][-1])]
            own = _as_if_in(fit, take(data, rows), group) if is_pooled else take(data, rows)
            log = Log(own.states, np.unique(subjects[rows], return_inverse=True)[1], values)
            for leaves, found in zip(by_depth, _leaves(fit, own, group, stage, depths, log), strict=True):
                leaves += (one._replace(pooled=is_pooled) for one in found)
    return [
        replace(fit, settings=fit.settings | {"rule_depth": depth}, leaves=tuple(leaves))
        for depth, leaves in zip(depths, by_depth, strict=True)
    ]
