"""Between patients and the columns that a table shows of them."""

from __future__ import annotations

import numpy as np

from .._batched import Array
from .equations import Equations, Flags, Patients

_SKEW = 0.7


class Chart:
    """The columns that matter, then any that do not, and last the dose so far and the treatment under way."""

    def __init__(self, equations: Equations, rng: np.random.Generator) -> None:
        levels, n_core = equations.levels, equations.n_columns
        n_idle = int(rng.integers(3, 11)) * (levels["extras"] in ("idle", "correlated"))
        self._n_core, self._n_traits = n_core, 1 + equations.amounts.shape[1]
        self._mixing = rng.normal(0, 1.5 / np.sqrt(n_core), (n_core, n_idle)) * (levels["extras"] != "idle")
        self._is_skewed = (np.arange(n_core) % 2 == 0) & (levels["extras"] == "skewed")
        self._units = 10.0 ** rng.integers(0, 3, n_core)
        self._shows = np.array([levels["kinds"] == "cumulative dose", levels["habit"] == "started once"])
        self.names = [f"x{column}" for column in range(n_core + n_idle)]
        self.names += [name for name, shows in zip(("dose", "on"), self._shows, strict=True) if shows]

    def write(self, patients: Patients, rng: np.random.Generator) -> Array:
        core = patients.core
        idle = core @ self._mixing + rng.standard_normal((len(core), self._mixing.shape[1]))
        shown = np.where(self._is_skewed, np.exp(_SKEW * core.clip(-8, 8)), core + 5) * self._units
        return np.c_[shown, idle, np.c_[patients.dose, patients.last][:, self._shows]]

    def read(self, states: Array, foreground: Flags) -> Patients:
        """As typical patients, with no traits of their own. Columns after `names` are passed over."""
        shown, n = np.asarray(states[:, : len(self.names)], float), len(states)
        scaled, course = shown[:, : self._n_core] / self._units, np.zeros((n, 2))
        core = scaled - 5
        core[:, self._is_skewed] = np.log(scaled[:, self._is_skewed]) / _SKEW
        course[:, self._shows] = shown[:, shown.shape[1] - self._shows.sum() :]
        return Patients(
            core, course[:, 1].astype(np.int64), course[:, 0], foreground, np.zeros((n, self._n_traits))
        )
