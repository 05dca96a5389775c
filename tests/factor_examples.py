"""Data with several group columns, and a function class that fits them by plain least squares."""

import itertools

import numpy as np
import pandas as pd
import torch

import nested_q as nq
from nested_q.approximators import Approximator

SITES = ("A", "B", "C")


class Ridge(Approximator):
    """A line for each component and action. The draws differ by their perturbation alone."""

    default_draws, tunings, takes_factors = 16, 1, True

    def __init__(self, noise=0.1):
        self.noise = noise

    def prepare(self, design, rng):
        groups = np.arange(design.n_groups).repeat(design.counts.sum(1))
        members = design.tensor(design.membership[groups])
        members[:, 0] = design.shared
        actions = torch.nn.functional.one_hot(design.actions, design.n_actions).double()
        terms = torch.einsum("rc,ra,rf->rcaf", members, actions, self._features(design.inputs))
        self._shape, terms = terms.shape[1:], terms.flatten(1)
        ridge = design.tensor(np.r_[1e-9, np.full(design.n_components - 1, 1e-5)])
        penalty = ridge.repeat_interleave(self._shape[1:].numel()).diag()
        self._solver = torch.linalg.solve(terms.T @ terms + penalty, terms.T).T
        self._noise = self.noise * design.perturbation()

    @staticmethod
    def _features(inputs):
        return torch.nn.functional.pad(inputs, (1, 0), value=1.0)

    def refit(self, targets):
        self._coefficients = ((targets + self._noise) @ self._solver).unflatten(1, self._shape)

    def predict(self, inputs, component):
        return torch.einsum("daf,sf->dsa", self._coefficients[:, component], self._features(inputs))

    def get_state(self):
        return {"coefficients": self._coefficients}

    def set_state(self, state):
        self._coefficients = state["coefficients"]


def shaped_process(gamma):
    """Transitions of all groups but ("renal", "C"), and every group's exact Q*.

    Shaping a reward by a potential adds that potential to Q* (Ng, Harada and Russell, 1999), so potentials
    that add up over the columns give a Q* that does.
    """
    rng = np.random.default_rng(0)
    rewards, moves, q = rng.random((3, 2)), rng.integers(3, size=(3, 2)), np.zeros((3, 2))
    for _ in range(300):
        q = rewards + gamma * q.max(1)[moves]
    own = {level: rng.normal(0, 0.1, 3) for level in ("renal", "typical", *SITES)}
    potentials = {(k, s): own[k] + own[s] for k in ("renal", "typical") for s in SITES}
    rows = [
        (*group, s, a, moves[s, a], rewards[s, a] + potential[s] - gamma * potential[moves[s, a]])
        for (group, potential), s, a, _ in itertools.product(potentials.items(), range(3), range(2), range(2))
        if group != ("renal", "C")
    ]
    frame = pd.DataFrame(rows, columns=["kidney", "site", "s", "a", "next", "r"])
    arrays = {"states": frame.s, "actions": frame.a, "rewards": frame.r, "next_states": frame.next}
    arrays |= {"groups": frame[["kidney", "site"]], "categorical": "x0"}
    return arrays, {group: q + potential[:, None] for group, potential in potentials.items()}


def clinics(patients=60, seed=0):
    """Three weeks each. "high" pays at low levels and in renal patients; site C has none of those."""
    rng, rows = np.random.default_rng(seed), []
    for patient, week in itertools.product(range(patients), range(3)):
        site, level, dose = patient % 3, rng.normal(), str(rng.choice(["low", "high"]))
        renal = patient % 2 == 0 and site < 2
        outcome = (dose == "high") * (renal - 2 * level) + 0.5 * site + rng.normal(0, 0.3)
        kidney = "renal" if renal else "typical"
        rows.append((patient, week, kidney, SITES[site], level, dose, outcome, week == 2))
    return pd.DataFrame(
        rows, columns=["patient", "week", "kidney", "site", "level", "dose", "outcome", "left"]
    )


ROLES = {"episode": "patient", "time": "week", "action": "dose", "reward": "outcome", "terminal": "left"}


def crossed(frame=None, **changes):
    roles = ROLES | {"state": ["level"], "group": ["kidney", "site"], "background": "typical"}
    return nq.Transitions.from_frame(clinics() if frame is None else frame, **(roles | changes))
