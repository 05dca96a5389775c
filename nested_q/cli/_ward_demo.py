"""`nested-q demo --report`: a whole analysis of a simulated sepsis ward, beside the exact values."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from .._analysis import Analysis, analyze
from .._dynamics.factored import FactoredModel
from ..envs import NestedWard, collect
from ..model import NFQI
from ..transitions import Transitions
from ._outputs import deliver, say

_WARDS = {"others": NestedWard(), "diabetic": NestedWard(diabetic=True)}
_EPISODES = {"others": 800, "diabetic": 200}
_HABIT = NestedWard().habit("mostly right")


def simulate(seed: int) -> Transitions:
    log = collect(_WARDS, _EPISODES, _HABIT, max_steps=NestedWard.STEPS, seed=seed)
    log = log.rename(columns={f"x{place}": name for place, name in enumerate(NestedWard.STATE)})
    treatments = list(NestedWard.TREATMENTS)
    log[treatments] = [[action >> 2, action >> 1 & 1, action & 1] for action in log["action"]]
    return Transitions.from_frame(
        log,
        episode="episode",
        time="time",
        state=NestedWard.STATE,
        next_state=[f"next_x{place}" for place in range(len(NestedWard.STATE))],
        action=treatments,
        reward="reward",
        terminal="terminal",
        group="group",
        background="others",
    )


def exact_gain(model: NFQI, group: str, steps: int) -> float:
    ward = _WARDS[group]
    actions = [4 * first + 2 * second + third for first, second, third in model.predict(ward.nodes, group)]
    return ward.value(actions, steps) - ward.value(_HABIT(ward.nodes), steps)


def _beside_exact_gains(result: Analysis) -> str:
    tables = {
        name: verdict.set_index("group")[["verdict", "gain", "lower", "upper"]].assign(
            exact=[exact_gain(model, group, verdict.attrs["horizon"]) for group in verdict["group"]]
        )
        for name, model, verdict in (
            ("policy", result.model, result.verdict),
            ("rule", result.rule, result.rule_verdict),
        )
    }
    return (
        f"{result.rule}\n\nThe gain over usual care: from the log alone, with a 90% interval, and exact\n"
        + pd.concat(tables).round(2).to_string(index_names=False)
    )


def run(seed: int, report: Path) -> None:
    say("A simulated sepsis ward: 1,000 stays, a fifth diabetic. Discharge pays 1, and death −1.\n")
    say("To save minutes, only the factored model is fitted. By default, five classes are compared.\n")
    candidates = {"factored": FactoredModel()}
    result = analyze(simulate(seed), gamma=NestedWard.GAMMA, candidates=candidates, seed=seed, n_jobs=-1)
    deliver((report, result.report), text=lambda: _beside_exact_gains(result))
