"""The constants that shape a model of a step. Limits that only bound the time stand where they are used."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Set on generated problems.
    own_memory: float = 0.3
    """The slope of a column's next value on its own, given all others, below which it is mere measurement."""
    usual_bend: float = 0.5**2
    """The variance of a factor's bends in an ending's log odds. It shrinks as the factors grow in number."""
    steps: int = 3
    """That a simulated row spans. With fewer, the regression's errors in the best action added up to a
    posterior deviation on "two doses"."""

    # Set on the ward.
    concentration: float = 2.0
    """Rows that a tree's leaf borrows from its column's overall transitions."""
    usual_now: float = 0.05**2
    usual_next: float = 1.0
    """The variances of a block's log odds of ending before any data: the next state mostly decides."""

    # Set on "two doses" and "clusters".
    least_misfit: float = 0.03
    """1 − r² of a normal probability plot, from which a column is straightened."""
    usual_group: float = 0.3**2
    """A group's overall risk of ending often differs, and shrinking it hard biases all of its Q."""
    widening: float = 2.0
    """Of the cells' draws, where a table sees whole states through a few factors. Neighbours then err
    together, which independent effects leave out."""

    # Set by hand.
    most_levels: int = 8
    """A number with no more values than this is a score or a stage."""
    chance_margin: float = 1.15
    clear: float = 4.0
    """Over the largest canonical correlation that noise alone gives, and standard errors."""
    most_endings: int = 4
    """With more rewards than this at the end, they are a measurement and not kinds of ending."""
    unscheduled: float = 0.3
    """The share of the rewards' variance, below which they are mostly a matter of the visit."""
    variance_floor: float = 0.2
    """The least share of the mean variance that is added to a cell's."""
    borrowed_rows: int = 30
    """A rare action's Q rests mostly on other actions' rows, and not on its few subjects."""
    most_doubt: float = 0.5
    """The posterior's spread, as a share of a move's logged spread, beyond which a rollout is cut short."""


IN_USE = Tuning()
"""A study puts another in its place."""
