"""From logged steps to a model that can be solved."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from .._fqi.resources import require_memory
from .._tables.schema import Scaler
from .._usual_care.support import centres_of
from .._utils.arrays import Array, Codes
from .._utils.clustering import nearest
from ..approximators._actions import ActionColumn
from ..transitions import Transitions
from ..transitions._episodes import filled_next_states
from ..transitions._transitions import take
from . import anchors as anchoring
from . import representation as representing
from .anchors import Anchors
from .features import Features
from .landing import Landing
from .planning import Planner
from .representation import Representation, Steps
from .transitions import TransitionModel

_BYTES_PER_ROW, _BYTES_PER_DRAW = 2000, 40
"""The least that a row's scenarios take, and its copies of the rewards."""


class View(NamedTuple):
    """How the model sees a log's states."""

    steps: Steps
    representation: Representation
    anchors: Anchors

    def locate(self, states: Array) -> Codes:
        """The anchors of any states."""
        points, centres = (
            self.representation.inputs(own) @ self.anchors.metric for own in (states, self.anchors.states)
        )
        return nearest(points, centres)


class Sizes(NamedTuple):
    groups: int
    actions: int
    draws: int
    iterations: int


def view(steps: Steps, scaler: Scaler, centres: Array, rng: np.random.Generator) -> View:
    """`centres` are those of the inputs' clusters, if there are any."""
    representation = representing.learn(steps, scaler)
    return View(steps, representation, anchoring.choose(steps, representation, centres, rng))


def survey(data: Transitions, rng: np.random.Generator) -> View:
    """Of a log as it stands, outside any fit. Some row must have a next state."""
    scaler = Scaler.learn(data.schema.columns, data.states)
    centres, used = centres_of(rng.permutation(scaler(data.states)), rng), take(data, data.usable)
    following = filled_next_states(used)
    steps = Steps(
        used.states, used.actions, used.groups, following, used.rewards, ~used.terminals, used.subjects
    )
    return view(steps, scaler, centres, rng)


def planner(
    seen: View, action_columns: tuple[ActionColumn, ...], sizes: Sizes, gamma: float, rng: np.random.Generator
) -> Planner:
    steps, representation, anchors = seen
    shape = sizes.groups, len(anchors.states), sizes.actions
    require_memory(
        int(np.prod(shape)) * (_BYTES_PER_ROW + _BYTES_PER_DRAW * sizes.draws),
        torch.device("cpu"),
        "A factored model of {} groups, {} states and {} actions".format(*shape),
        "Merge some groups.",
    )
    now, following = anchors.of_steps(steps, representation)
    features = Features(representation, now, action_columns, shape[::2], rng)
    model = TransitionModel(steps, now, following, features, rng)
    landing = Landing(anchors, representation, sizes.groups)
    return Planner(model, steps, anchors, shape, landing, gamma, sizes.iterations)
