"""The ways to share data between groups, each a list of phases for the one loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._tables.columns import listed
from .._tables.groups import Grouping
from .._tables.labels import as_text
from .._utils.arrays import Array, Codes
from ..approximators.base import Approximator, Factor


@dataclass(frozen=True, eq=False)
class Phase:
    """One run of the loop, with its own copy of the approximator. Groups are codes."""

    name: str
    fitted_as: dict[int, int]
    """The groups whose rows are fitted, each with its group in the regression (0: no g_k of its own)."""
    components_of: dict[int, tuple[int, ...]]
    """The components that this phase adds to each group's Q."""
    shared: bool = True
    """Whether it fits g_s. If not, it fits what the earlier phases, now frozen, leave over."""
    level_components: tuple[Codes, ...] = ()
    """Where levels have components of their own: for each group column, each level's; 0 for a background."""
    factors: tuple[Factor, ...] = ()
    """Those, as its `Design` has them."""
    mixtures: dict[int, dict[int, Array]] = field(default_factory=dict)
    """For a group with a new level: further components, each with a weight in every draw."""

    def component_labels(self, grouping: Grouping) -> list[Any]:
        """Each component's level, or else the groups that it was fitted on."""
        if self.level_components:
            owners = [
                (component, grouping.describe(column, level))
                for column, components in enumerate(self.level_components)
                for level, component in enumerate(components)
            ]
            backgrounds = [label for component, label in owners if not component]
            first = "shared" if len(backgrounds) < len(grouping.columns) else _joined(backgrounds, ", ")
            return [first if self.shared else "none", *(label for component, label in owners if component)]
        return [
            _joined(
                [grouping.labels[group] for group, own in self.fitted_as.items() if own == component], " + "
            )
            for component in range(max(self.fitted_as.values()) + 1)
        ]


def _joined(labels: list[Any], separator: str) -> Any:
    if len(labels) == 1 and not isinstance(labels[0], tuple):
        return labels[0]
    return separator.join(map(as_text, labels)) or "none"


def _codes(grouping: Grouping) -> range:
    return range(len(grouping.labels))


def _one_function(name: str, fitted: range, served: range) -> Phase:
    return Phase(name, dict.fromkeys(fitted, 0), dict.fromkeys(served, (0,)))


def _by_level(name: str, grouping: Grouping, shared: bool) -> Phase:
    """A component for every level but the backgrounds, numbered from 1, column after column."""
    level_components, used = [], 0
    for column in grouping.columns:
        own = np.arange(len(column.levels)) + (not column.has_background)
        level_components.append(np.where(own, own + used, 0))
        used += own[-1]
    of_group = np.column_stack([own[at] for own, at in zip(level_components, grouping.levels.T, strict=True)])
    # The regression's group 0 has no component of its own, whether or not there is such a group.
    in_design, places = np.unique(np.r_[0 * of_group[:1], of_group], axis=0, return_inverse=True)
    fitted_as = {group: place for group, place in enumerate(places.ravel()[1:].tolist()) if place or shared}
    return Phase(
        name,
        fitted_as,
        {group: (0,) * shared + tuple(filter(None, of_group[group].tolist())) for group in fitted_as},
        shared,
        tuple(level_components),
        tuple(
            Factor(own, not c.has_background, "group" if c.name is None else str(c.name))
            for own, c in zip(in_design.T, grouping.columns, strict=True)
        ),
    )


def _joint(grouping: Grouping) -> list[Phase]:
    return [_by_level("joint", grouping, shared=True)]


def _pooled(grouping: Grouping) -> list[Phase]:
    return [_one_function("pooled", _codes(grouping), _codes(grouping))]


def _separate(grouping: Grouping) -> list[Phase]:
    return [_one_function(f"group {k}", range(k, k + 1), range(k, k + 1)) for k in _codes(grouping)]


def _two_stage(grouping: Grouping) -> list[Phase]:
    groups = _codes(grouping)
    return [_one_function("shared", groups, groups), _by_level("foreground", grouping, shared=False)]


def _background_first(grouping: Grouping) -> list[Phase]:
    groups = _codes(grouping)
    return [_one_function("background", groups[:1], groups), _by_level("foreground", grouping, shared=False)]


def _transfer(grouping: Grouping) -> list[Phase]:
    # Predictions ignore the group, so all foreground groups tune one correction, which everyone gets.
    groups = _codes(grouping)
    foreground = Phase("foreground", dict.fromkeys(groups[1:], 1), dict.fromkeys(groups, (1,)), shared=False)
    return [_one_function("background", groups[:1], groups), foreground]


SCHEMES: dict[str, Callable[[Grouping], list[Phase]]] = {
    "joint": _joint,
    "two-stage": _two_stage,
    "background-first": _background_first,
    "pooled": _pooled,
    "separate": _separate,
    "transfer": _transfer,
}
BORROWING = ("joint", "two-stage", "pooled")
"""Under these, a group with no rows of its own still has a Q."""
_FROM_BACKGROUND = ("background-first", "transfer")


def as_fitted(grouping: Grouping, scheme: str, ignores_background: bool) -> Grouping:
    """A scheme that starts from the background keeps it, whatever the approximator's settings."""
    return (
        grouping.without_backgrounds() if ignores_background and scheme not in _FROM_BACKGROUND else grouping
    )


def phases(scheme: str, grouping: Grouping) -> list[Phase]:
    if scheme in _FROM_BACKGROUND and grouping.labels[0] != grouping.background:
        raise ValueError(
            f"scheme={scheme!r} starts from the background group's rows, and there are none. Name a "
            f"background for {listed(grouping.names)}, or use scheme='joint' or 'two-stage'."
        )
    return [phase for phase in SCHEMES[scheme](grouping) if phase.fitted_as]


def require_factors(approximator: Approximator, plan: list[Phase]) -> None:
    if not approximator.takes_factors and any(len(phase.factors) > 1 for phase in plan):
        raise ValueError(
            f"{type(approximator).__name__} takes one group column only. Use HierarchicalLinear or "
            "GaussianProcess, or combine the columns into one, or move all but one to the state."
        )
