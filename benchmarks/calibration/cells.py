"""Which models are fitted to which problems."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from sklearn.preprocessing import SplineTransformer

import nested_q as nq
from nested_q.approximators import BayesianNeural, GaussianProcess, HierarchicalLinear, RandomForest

from ..problems import (
    GAMMA,
    Dosing,
    HeavyTails,
    HiddenEffect,
    Interactions,
    Linear,
    NoiseColumns,
    NoOverlap,
    Problem,
    RareEvent,
    Tabular,
)

CLASSES = ("gp", "linear", "forest", "neural")
LEADS = (0, 0.1, 0.25, 0.5, 1)
DIFFERENCES = (0, 0.2, 0.5, 1)

SIZES = {"dosing, 10": Dosing((200, 10)), "dosing": Dosing(), "dosing, 200": Dosing((200, 200))}
OTHERS = {
    "linear Q*": Linear(),
    "noise columns": NoiseColumns(),
    "heavy tails": HeavyTails(),
    "three groups": Dosing((200, 40, 40), (0, 1, 0.5)),
    "hidden effect": HiddenEffect(),
    "interactions": Interactions(),
}
TIES = {f"lead {lead}": Tabular(lead=lead) for lead in LEADS}
SWEEP = {"dosing" if d == 1 else f"difference {d}": Dosing(differences=(0, d)) for d in DIFFERENCES}
RARE = {
    "rare event": RareEvent(),
    "rare event, unequal": RareEvent((200, 30), ((0.04, 0.02), (0.05, 0.1))),
}
WELL_POSED: dict[str, Problem] = SIZES | OTHERS | TIES | SWEEP | RARE
PROBLEMS = WELL_POSED | {"no overlap": NoOverlap()}

VARIANTS = {
    "default": {},
    "separate": {"scheme": "separate"},
    "pooled": {"scheme": "pooled"},
    "max": {"backup": "max"},
    "row": {"perturbation": "row"},
    "no basis": {"approximator": HierarchicalLinear()},
}


@dataclass(frozen=True)
class Cell:
    problem: str
    approximator: str
    variant: str = "default"

    @property
    def data_sets(self) -> int:
        """More where a single cell has a target of its own."""
        is_neural = self.approximator == "neural"
        if self.problem == "rare event":
            return 250 if is_neural else 500
        if self.problem in ("difference 0", "difference 0.2") and self.variant == "default" and not is_neural:
            return 250 if self.approximator == "gp" else 100
        return 15 if is_neural else 50

    def model(self, seed: int) -> nq.NFQI:
        curved = isinstance(PROBLEMS[self.problem], Dosing)
        approximator = {
            "gp": GaussianProcess(),
            "linear": HierarchicalLinear(SplineTransformer(n_knots=8) if curved else None),
            "forest": RandomForest(),
            "neural": BayesianNeural(),
        }[self.approximator]
        return nq.NFQI(approximator, gamma=GAMMA, seed=seed, device="cpu").set_params(
            **VARIANTS[self.variant]
        )


FAILURES = [Cell("dosing", "linear", "no basis"), Cell("no overlap", "gp"), Cell("no overlap", "forest")]
"""Cases that break an assumption. They are measured, and have no target."""

CELLS = [
    *FAILURES,
    *(Cell(problem, name) for problem in WELL_POSED for name in CLASSES),
    *(
        Cell(problem, name, scheme)
        for problem in SWEEP
        for name in CLASSES
        for scheme in ("separate", "pooled")
    ),
    *(Cell(problem, "linear", "max") for problem in TIES),
    *(Cell(problem, "linear", "row") for problem in ("dosing, 10", "dosing", "hidden effect")),
]


def tasks(first_seed: int, share: float) -> list[dict]:
    """All cells advance at the same pace, so that a run that is stopped early can still be read."""
    wanted = [(n / cell.data_sets, cell, first_seed + n) for cell in CELLS for n in range(cell.data_sets)]
    wanted.sort(key=lambda task: task[0])
    return [asdict(cell) | {"seed": seed} for part, cell, seed in wanted if part < share]
