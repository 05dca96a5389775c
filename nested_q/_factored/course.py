"""What the model expects of a given policy, over a finite horizon."""

from __future__ import annotations

from copy import copy
from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array
from .planning import CORRECTIONS, Planner

_MODEL_STEPS = 10
"""What the model counts for beside a cell's logged steps, in where a policy goes. So the visits come right
with enough rows, even where the model is wrong. Set on the gridworld and the ward."""


class Course(NamedTuple):
    q: Array
    """(step, group, anchor, action), and a last step of zeros."""
    next_values: Array
    """(step, group, anchor, action) given that the episode goes on."""
    visits: Array
    """(step, group, anchor) discounted chances of being there."""
    deviations: Array
    """(group, anchor, action, draw) the posterior's errors in a single step's expected return."""


def _backwards(planner: Planner, rewards: Array, policy: Array, horizon: int) -> tuple[Array, Array]:
    q, next_values = np.zeros((2, horizon + 1, *policy.shape), np.float32)
    for step in reversed(range(horizon)):
        expected = planner.look_ahead(rewards, (policy * q[step + 1]).sum(2).ravel())
        next_values[step] = expected.reshape(policy.shape)
        q[step] = (rewards + planner.discounts * expected).reshape(policy.shape)
    return q, next_values[:-1]


def follow(
    planner: Planner, policy: Array, starts: Array, horizon: int, n_draws: int, rng: np.random.Generator
) -> Course:
    """For (group, anchor, action) probabilities, and each group's (anchor,) chances at the start."""
    planner = copy(planner)  # The slopes that this policy levels must not change another's course.
    q, next_values = _backwards(planner, planner.smooth_rewards, policy, horizon)
    middle = (horizon - 1) // 2  # The cells' effects are the same at every step, so they are fitted to this.
    for _ in range(CORRECTIONS):
        values = (policy * q[middle + 1]).sum(2).ravel()
        q, next_values = _backwards(planner, planner.rewards(values), policy, horizon)
    visits, (moves, counts) = [starts], planner.logged_moves()
    for _ in range(horizon - 1):
        per_step = visits[-1][:, :, None] * policy / (counts.reshape(policy.shape) + _MODEL_STEPS)
        visits.append(
            planner.advance(_MODEL_STEPS * per_step) + (per_step.ravel() @ moves).reshape(starts.shape)
        )
    deviations = (
        planner.deviations(q[middle], values, n_draws, rng) if n_draws else np.zeros((policy.size, 0))
    )
    # Interpolation between anchors can leave a chance a little below 0.
    return Course(q, next_values, np.clip(visits, 0, None), deviations.reshape(*policy.shape, n_draws))
