"""The ways to share data between groups, each a list of phases for the one loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Phase:
    """One run of the loop, with its own copy of the approximator. Groups are codes; 0 is the background."""

    name: str
    fitted_as: dict[int, int]
    """The groups whose rows are fitted, each with its group in the regression (0: no g_k of its own)."""
    components_of: dict[int, tuple[int, ...]]
    """The components that this phase adds to each group's Q."""
    shared: bool = True
    """Whether it fits g_s. If not, it fits what the earlier phases, now frozen, leave over."""


def _one_function(name: str, fitted: range, served: range) -> Phase:
    return Phase(name, dict.fromkeys(fitted, 0), dict.fromkeys(served, (0,)))


def _joint(groups: range) -> list[Phase]:
    return [Phase("joint", {k: k for k in groups}, {k: (0, k) if k else (0,) for k in groups})]


def _pooled(groups: range) -> list[Phase]:
    return [_one_function("pooled", groups, groups)]


def _separate(groups: range) -> list[Phase]:
    return [_one_function(f"group {k}", groups[k : k + 1], groups[k : k + 1]) for k in groups]


def _foreground(groups: range) -> Phase:
    return Phase("foreground", {k: k for k in groups[1:]}, {k: (k,) for k in groups[1:]}, shared=False)


def _two_stage(groups: range) -> list[Phase]:
    return [_one_function("shared", groups, groups), _foreground(groups)]


def _background_first(groups: range) -> list[Phase]:
    return [_one_function("background", groups[:1], groups), _foreground(groups)]


def _transfer(groups: range) -> list[Phase]:
    # Predictions ignore the group, so all foreground groups tune one correction, which everyone gets.
    foreground = Phase("foreground", dict.fromkeys(groups[1:], 1), dict.fromkeys(groups, (1,)), shared=False)
    return [_one_function("background", groups[:1], groups), foreground]


SCHEMES: dict[str, Callable[[range], list[Phase]]] = {
    "joint": _joint,
    "two-stage": _two_stage,
    "background-first": _background_first,
    "pooled": _pooled,
    "separate": _separate,
    "transfer": _transfer,
}


def phases(scheme: str, n_groups: int) -> list[Phase]:
    return [phase for phase in SCHEMES[scheme](range(n_groups)) if phase.fitted_as]
