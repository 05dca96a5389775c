"""`nested-q demo`: all four approximators on the dosing problem, against its Q*."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.preprocessing import SplineTransformer

from ..approximators import BayesianNeural, GaussianProcess, HierarchicalLinear, RandomForest
from ..envs import NestedDosing
from ..model import NFQI
from ..plots._style import palette
from ..posterior import Posterior
from ..transitions import Transitions
from ._outputs import deliver, say, write_figure

_GROUPS = {"background": (NestedDosing(0.0), 200), "foreground": (NestedDosing(1.0), 40)}
_DOSES = dict(zip(("no dose", "low dose", "high dose"), palette(3), strict=True))
_LEVELS = np.linspace(3, 5, 41)


def simulate(seed: int) -> Transitions:
    rng = np.random.default_rng(seed)
    frame = pd.concat(
        [env.log(n, rng).assign(group=group) for group, (env, n) in _GROUPS.items()], ignore_index=True
    )
    return Transitions.from_frame(
        frame.assign(episode=frame["group"] + frame["episode"].astype(str)),
        episode="episode",
        time="time",
        state="k",
        next_state="next_k",
        action="action",
        reward="reward",
        group="group",
        background="background",
    )


def run(seed: int, out: Path) -> None:
    data = simulate(seed)
    truth = {group: env.optimal_q(_LEVELS) for group, (env, _) in _GROUPS.items()}
    approximators = {
        "linear (splines)": HierarchicalLinear(SplineTransformer(n_knots=8)),
        "neural": BayesianNeural(),
        "gp": GaussianProcess(),
        "forest": RandomForest(),
    }
    say("Simulated dosing problem: 200 background and 40 foreground episodes, gamma 0.9.")
    say("Error against Q* at levels 3 to 5, on this one data set, with 90% pointwise intervals.\n")
    say(f"{'approximator':18}{'group':12}{'RMSE':>7}{'width':>7}{'covered':>9}{'fit (s)':>9}")
    fits: dict[str, dict[str, Posterior]] = {}
    for name, approximator in approximators.items():
        start = time.perf_counter()
        model = NFQI(approximator, gamma=0.9, seed=seed).fit(data)
        seconds = time.perf_counter() - start
        fits[name] = {group: model.posterior(_LEVELS, group) for group in _GROUPS}
        for group, q in fits[name].items():
            lower, upper = q.interval(0.9)
            rmse = np.sqrt(np.mean((q.mean - truth[group]) ** 2))
            covered = np.mean((lower <= truth[group]) & (truth[group] <= upper))
            say(f"{name:18}{group:12}{rmse:7.2f}{np.mean(upper - lower):7.2f}{covered:9.0%}{seconds:9.1f}")
    deliver((out, lambda path: write_figure(path, _plot(fits, truth), dpi=110)))


def _plot(fits: dict[str, dict[str, Posterior]], truth: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(12, 6), layout="constrained")
    panels = figure.subplots(len(truth), len(fits), sharex=True, sharey="row")
    for column, (name, by_group) in zip(panels.T, fits.items(), strict=True):
        column[0].set_title(name)
        column[-1].set_xlabel("level k")
        for axes, (group, q) in zip(column, by_group.items(), strict=True):
            lower, upper = q.interval(0.9)
            for action, colour in enumerate(_DOSES.values()):
                axes.fill_between(
                    _LEVELS, lower[:, action], upper[:, action], color=colour, alpha=0.2, linewidth=0
                )
                axes.plot(_LEVELS, q.mean[:, action], color=colour)
                axes.plot(_LEVELS, truth[group][:, action], color=colour, linestyle="--", linewidth=1)
    for axes, group in zip(panels[:, 0], truth, strict=True):
        axes.set_ylabel(f"Q, {group}")
    handles = [Line2D([], [], color=colour, label=dose) for dose, colour in _DOSES.items()]
    handles.append(Line2D([], [], color="grey", linestyle="--", label="true Q*"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("Posterior mean of Q with 90% pointwise bands (simulated dosing problem)")
    return figure
