"""A simulated table for the notebooks. It is a toy, and says nothing about real dosing."""

import numpy as np
import pandas as pd

COLUMNS = {
    "episode": "patient",
    "time": "day",
    "state": ["potassium", "weight_kg", "ward"],
    "action": "dose",
    "reward": "reward",
    "group": "kidney",
    "background": "typical",
    "terminal": "discharged",
}
DOSES = pd.DataFrame({"effect": [0, 0.25, 0.6], "cost": [0, 0.3, 0.5]}, index=["none", "low", "high"])


def simulate(typical: int = 150, renal: int = 40, days: int = 10, seed: int = 0) -> pd.DataFrame:
    """Keep potassium near 4. Light patients respond more, renal ones clear it slowly, and wards are alike."""
    rng, n = np.random.default_rng(seed), typical + renal
    is_renal, weight = np.arange(n) >= typical, rng.uniform(50, 110, n).round()
    fixed = {
        "patient": np.arange(n),
        "kidney": np.where(is_renal, "renal", "typical"),
        "weight_kg": weight,
        "ward": rng.choice(["east", "west"], n),
    }
    potassium, present, rows = rng.normal(3.8, 0.6, n), np.full(n, True), []
    for day in range(days):
        dose = DOSES.iloc[rng.choice(3, n, p=[0.5, 0.3, 0.2])]
        drift = np.where(is_renal, 0.12 * (3.7 - potassium), 0.25 * (3.1 - potassium))
        response = dose["effect"].to_numpy() * (75 / weight) ** 1.5 * np.where(is_renal, 1.5, 1)
        following = rng.normal(potassium + drift + response, 0.25)
        reward = 3 * np.expm1(-((following - 4) ** 2) / 0.8) - dose["cost"].to_numpy()
        discharged = rng.random(n) < 0.04
        today = {"day": day, "potassium": potassium.round(2), "dose": dose.index, "reward": reward.round(2)}
        rows.append(pd.DataFrame(fixed | today | {"discharged": discharged})[present])
        potassium, present = following, present & ~discharged
    return pd.concat(rows).sort_values(["patient", "day"], ignore_index=True)
