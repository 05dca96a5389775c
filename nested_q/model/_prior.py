"""What a model believes before it is fitted: in words, and as draws of Q."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from textwrap import indent
from typing import Any

import numpy as np
import pandas as pd

from .._fqi.loop import fitting_context
from .._fqi.qfunction import QFunction
from .._fqi.setup import Setup
from .._fqi.stages import as_decisions, of_stage
from ..approximators._backfitting import as_approximator
from ..transitions import Transitions
from ..transitions._clock import Clock
from ..transitions._fingerprints import fingerprints
from ._fitted import Fitted
from ._fitting import set_up
from ._settings import known_range


def describe(settings: Mapping[str, Any], fit: Fitted | None) -> list[str]:
    """Paragraphs on the terms, the priors and, once fitted, the columns behind them."""
    sections = {}
    # Settings are checked by a fit, which says what is wrong with them. Printing must work before that.
    with suppress(ValueError):
        sections = as_approximator(settings["approximator"]).describe()
    if fit is not None:
        sections["Fitted to"] = (
            {
                "state": ", ".join(str(column.name) for column in fit.schema.columns),
                "actions": str(len(fit.schema.actions)),
            }
            | ({"gamma": fit.discount} if fit.discount else {})
            | {
                "groups" if column.name is None else str(column.name): f"{len(column.levels)} levels, "
                + (f"background {column.levels[0]}" if column.has_background else "exchangeable")
                for column in fit.q.grouping.columns
                if len(column.levels) > 1
            }
            | ({"time": fit.use_of_time} if fit.use_of_time else {})
            | ({"history": fit.use_of_history} if fit.memory else {})
            | fit.schema.protocol.describe()
        )
    width = max((len(name) for lines in sections.values() for name in lines), default=0) + 2
    return [
        "\n".join(
            [
                heading,
                *(
                    f"  {name:<{width}}{indent(text, ' ' * (2 + width)).lstrip()}"
                    for name, text in lines.items()
                ),
            ]
        )
        for heading, lines in sections.items()
    ]


@fitting_context()
def draw_prior(data: Transitions, clock: Clock | None, settings: dict[str, Any]) -> Fitted:
    """The prior of the first regression, whose targets count a constant value for each next state."""
    setup, rngs = set_up(data, clock, settings | {"dynamics": None})
    q = setup.zero if setup.zero.stages else _prior(setup, rngs, settings)
    for stage in range(len(q.stages), 0, -1):
        own = of_stage(setup, stage)
        own = as_decisions(own, own.logged_rows(), q, stage, lambda q, _: q.mean((0, 2)).expand(len(q), -1))
        q.stages[stage - 1] = _prior(own, rngs, settings)
    trained_on, bounds = fingerprints(data.states, data), known_range(data, settings).bounds
    return Fitted(settings, data.schema, q, pd.DataFrame(), None, trained_on, clock=clock, bounds=bounds)


def _prior(setup: Setup, rngs: list[np.random.Generator], settings: Mapping[str, Any]) -> QFunction:
    logged, phases, kind = setup.logged_rows(), [], as_approximator(settings["approximator"])
    for phase, rng in zip(setup.phases, rngs, strict=False):
        rows, approximator = logged[logged.order(phase)], setup.approximator(kind, phase)
        rewards, discounts = rows.rewards[:, 0], rows.discounts(setup.gamma)[:, 0]
        targets = rewards + discounts * rewards.mean() / max(1 - discounts.mean(), 1 / setup.horizon)
        approximator.prepare(rows.design(phase, setup.zero), rng)
        approximator.draw_prior(setup.zero.tensor(targets - targets.mean() * (not phase.shared)))
        phases.append((phase, approximator))
    return replace(setup.zero, phases=phases)
