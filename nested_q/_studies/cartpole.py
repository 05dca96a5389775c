"""The CartPole experiments of the NFQI paper: which fits each figure needs, and what one fit measures."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import pandas as pd

from .. import paper
from .._utils.classes import APPROXIMATORS, approximator
from ..envs import NestedCartPole, collect, score
from ..errors import FitWarning
from ..explanation import explain
from ..model import NFQI
from ..transitions import Transitions

GROUPS = ("background", "foreground")
STATE = ["cart position", "cart velocity", "pole angle", "pole velocity"]
CLASSES = ("paper network", "paper linear", *APPROXIMATORS)

_ENV = "nested_q/NestedCartPole-v0"
_LOGGED_START = 2.3
_EVALUATIONS = 50
_CHECK_EVERY = 5
_MAIN_FORCES = (0, 5, 10)
_QUICK_SHRINKING = 10


class Cell(NamedTuple):
    model: str = "paper network"
    scheme: str = "two-stage"
    force: int = 5
    background: int = 200
    foreground: int = 50
    """Episodes."""


def figure_cells(quick: bool) -> dict[int, list[Cell]]:
    """By the paper's figure numbers. A cell that serves several figures is fitted once."""
    forces, sizes = ((0, 5), (40, 200)) if quick else (range(11), range(40, 201, 40))
    cells = {
        1: [Cell(), Cell(scheme="separate")],
        2: [Cell(scheme=scheme, force=c) for scheme in ("two-stage", "pooled", "transfer") for c in forces],
        3: [Cell()],
        4: [Cell(scheme=s, background=400 - n, foreground=n) for s in ("two-stage", "pooled") for n in sizes],
        5: [Cell(force=0)],
        8: [Cell(model, "pooled", force=0) for model in CLASSES],
        9: [Cell(model, "joint" if model in APPROXIMATORS else "two-stage") for model in CLASSES],
    }
    shrinking = _QUICK_SHRINKING if quick else 1
    return {
        figure: [
            c._replace(background=c.background // shrinking, foreground=c.foreground // shrinking)
            for c in own
        ]
        for figure, own in cells.items()
    }


def tasks(seeds: int, quick: bool) -> Iterator[dict[str, Any]]:
    """Seed by seed, so that all cells advance together. The forces in between get half of the seeds."""
    cells = dict.fromkeys(cell for cells in figure_cells(quick).values() for cell in cells)
    for number in range(seeds):
        for cell in cells:
            if cell.force in _MAIN_FORCES or number < seeds / 2:
                yield cell._asdict() | {"seed": 1000 + number, "quick": quick}


def simulators(force: float, **settings: Any) -> dict[Any, Any]:
    return {
        group: gymnasium.make_vec(_ENV, _EVALUATIONS, force=push, **settings)
        for group, push in zip(GROUPS, (0, force), strict=True)
    }


def logged(force: float, background: int, foreground: int, seed: int) -> Transitions:
    """Episodes of random actions, from all along the track."""
    episodes = dict(zip(GROUPS, (background, foreground), strict=True))
    log = collect(simulators(force, start_position=_LOGGED_START), episodes, seed=seed)
    roles: dict[str, Any] = {
        name: name for name in ("episode", "time", "action", "reward", "terminal", "group")
    }
    return Transitions.from_frame(
        log.rename(columns={f"x{i}": name for i, name in enumerate(STATE)}),
        state=STATE,
        next_state=[f"next_x{i}" for i in range(len(STATE))],
        background=GROUPS[0],
        **roles,
    )


def fit_and_score(
    model: NFQI, data: Transitions, force: float, steps: int = 1000, **options: Any
) -> dict[str, Any]:
    """The fit's seconds, and the mean steps that its policy lasts in each group."""
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        model.fit(data, progress=False, **options)
    seconds = time.perf_counter() - start
    lasted = score(simulators(force), _EVALUATIONS, model, max_steps=steps, seed=1 + (model.seed or 0))
    return {
        "seconds": seconds,
        "converged": model.converged_,
        "steps": lasted.groupby("group")["steps"].mean().to_dict(),
    }


def model_free(name: str, **settings: Any) -> NFQI:
    """With the draws and iterations that `dynamics=` gets."""
    return NFQI(approximator(name), gamma=0.99, q_range=(-1, 0), draws=64, max_iter=140).set_params(
        **settings
    )


def trial(seed: int, quick: bool, **cell_fields: Any) -> dict[str, Any]:
    cell = Cell(**cell_fields)
    data = logged(cell.force, cell.background, cell.foreground, seed)
    settings = {"scheme": cell.scheme, "seed": seed, "device": "cpu", "q_range": (-1, 0)}
    if quick:
        settings |= {"max_iter": 10, "draws": 8}
    envs = dict(zip(GROUPS, (NestedCartPole(), NestedCartPole(cell.force)), strict=True))
    stop = paper.SimulatorStop(envs, steps=100 if quick else 1000, every=_CHECK_EVERY, seed=seed)
    if cell.model in APPROXIMATORS:
        model, callbacks = model_free(cell.model, **settings), []
    else:
        model, callbacks = getattr(paper, cell.model.split()[1])(**settings), [stop]
    result = fit_and_score(model, data, cell.force, stop.steps, callbacks=callbacks)
    result |= {"simulator_steps": stop.steps_taken, "shap": []}
    if any(cell in figure_cells(quick)[figure] for figure in (3, 5)):
        importance = explain(model, data, seed=seed).importance()["Q"].rename("shap")
        result["shap"] = importance.reset_index().to_dict("records")
    return result


def tidy(results: list[dict[str, Any]]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Steps, with a line per fit and group; and mean absolute SHAP values, with one per state column too."""
    keys = [*Cell._fields, "seed"]
    steps = pd.DataFrame(
        {name: result[name] for name in (*keys, "seconds", "converged", "simulator_steps")}
        | {"group": group, "steps": lasted}
        for result in results
        for group, lasted in result["steps"].items()
    )
    return steps, pd.json_normalize(results, "shap", keys)[[*keys, "group", "column", "shap"]].infer_objects()
