"""The rule of an analysis: no deeper than held-out patients bear out, with effects that they measure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .._rules.leaves import Leaf
from .._utils.arrays import Flags
from ..model import NFQI
from ..model._estimator import fitted, with_leaves
from ..ope._crossfit import CrossFit, Valued
from ..transitions import Transitions

_MOSTLY = 2 / 3
"""The share of a fold's leaf that must lie within the shown one, to stand for it. Set by hand."""


def simplest(rules: Sequence[NFQI], depths: Mapping[int, int]) -> NFQI:
    """From the rules of each depth from 0, each group's own. One that was not held out keeps the deepest."""
    leaves = [
        leaf
        for depth, rule in enumerate(rules)
        for leaf in fitted(rule).leaves
        if depths.get(leaf.group, len(rules) - 1) == depth
    ]
    return with_leaves(rules[-1], sorted(leaves, key=lambda leaf: leaf.group))


def _members(rule: NFQI, data: Transitions) -> list[tuple[Leaf, Flags]]:
    """Each leaf's rows."""
    data = (fit := fitted(rule)).recalling(data)
    groups = data.schema.grouping.decode(data.groups, data.index)
    states = fit.locate(data.schema.decode(data.states, data.index), groups)[1].values
    return [(leaf, (data.groups == leaf.group) & leaf.holds(states)) for leaf in fit.leaves]


def with_held_out_effects(rule: NFQI, of_folds: Sequence[NFQI], crossfit: CrossFit, valued: Valued) -> NFQI:
    """The rows that chose a leaf flatter it. So its effect comes from each fold's rows in the like leaf of
    the rule that was learned without that fold. A leaf that no such rule repeats gets none."""
    leaves = [leaf._replace(contrast=(np.nan,), is_held_out=True) for leaf in fitted(rule).leaves]
    if not crossfit.groups:
        return with_leaves(rule, leaves)
    by_fold, effect = [_members(one, crossfit.rows) for one in of_folds], crossfit.effects(valued)
    for place, (leaf, own) in enumerate(_members(rule, crossfit.rows)):
        rows = np.zeros_like(own)
        for members, test in zip(by_fold, crossfit.held_out, strict=False):
            for other, theirs in members:
                if other.action == leaf.action and (own & theirs).sum() > _MOSTLY * theirs.sum():
                    rows |= theirs & test
        if found := effect(rows, leaf.action):
            leaves[place] = leaves[place]._replace(alternative=found[0], contrast=tuple(found[1].tolist()))
    return with_leaves(rule, leaves)
