"""The simulated cohort, as a table like MIMIC's."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ..envs import NestedElectrolyte, PotassiumReward, collect, electrolyte, score
from ..model import NFQI
from ._cohort import GROUPS, Cohort, Flow, with_roles

_IMPAIRMENTS = dict(zip(GROUPS, (0.0, 0.6), strict=True))
_STATE, _ACTIONS = list(NestedElectrolyte.STATE), np.array(NestedElectrolyte.ACTIONS)


def _wards(patients: dict[str, int], reward: PotassiumReward | None) -> dict[str, Any]:
    if min(patients.values()) < 1:
        raise ValueError(f"Each group needs at least one patient, not {patients}.")
    return {
        group: electrolyte.vector(size, impairment=_IMPAIRMENTS[group], reward=reward)
        for group, size in patients.items()
    }


def simulate(
    non_renal: int = 400, renal: int = 123, *, reward: PotassiumReward | None = None, seed: int = 0
) -> Cohort:
    """Simulated patients under a simulated clinician, whose chance of each logged action is `propensity`."""
    patients = dict(zip(GROUPS, (non_renal, renal), strict=True))
    log = collect(_wards(patients, reward), patients, NestedElectrolyte.clinician, seed=seed)
    states, following = (log.filter(regex=f"^{prefix}x").to_numpy() for prefix in ("", "next_"))
    table = pd.DataFrame(
        {
            "source": "simulated",
            "subject_id": log["episode"],
            "stay_id": log["episode"],
            "step": log["time"],
            "terminal": log["terminal"],
            "group": log["group"],
            "action": _ACTIONS[log["action"]],
            "propensity": NestedElectrolyte.clinician(states)[log.index, log["action"]],
            "next_potassium": following[:, 0],
            "reward": log["reward"],
        }
    ).join(pd.DataFrame(states, columns=_STATE))
    flow = Flow()
    flow.add_kept(table)
    return Cohort(with_roles(table, _STATE), flow.frame(), "Simulated cohort")


def simulated_value(
    model: NFQI | None = None,
    *,
    gamma: float = 0.9,
    horizon: int = NestedElectrolyte.STEPS,
    patients: int = 5000,
    reward: PotassiumReward | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """The true mean discounted return in each simulated group, with its Monte Carlo standard error.

    Args:
        model: Fitted on a simulated cohort; None values the simulated clinician.
    """

    def policy(states: Any, groups: Any) -> Any:
        if model is None:
            return NestedElectrolyte.clinician(states)
        return model.predict(pd.DataFrame(states, columns=_STATE), groups[0])[:, None] == _ACTIONS

    wards = _wards(dict.fromkeys(GROUPS, patients), reward)
    returns = score(wards, patients, policy, gamma=gamma, max_steps=horizon, seed=seed)
    return returns.groupby("group")["value"].agg(value="mean", standard_error="sem")
