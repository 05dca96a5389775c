"""`assess`: is a policy better than usual care, and by how much?"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone
from tqdm import tqdm

from .._utils.estimands import estimand
from .._utils.html import captioned, rounded
from .._utils.messages import without_numbers
from .._utils.seeds import drawn
from ..approximators._checks import check_gamma, check_level, require_number
from ..errors import FitWarning, NearTieWarning
from ..model import NFQI
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._time_effects import examined
from ..transitions._transitions import take
from . import _behavior, _verdict, _warnings
from ._crossing import Crossing, subject_folds
from ._drl import Terms
from ._gains import Gain
from ._log import choose_horizon
from ._markov import check_markov
from ._policies import PolicyLike, as_function, for_stages, gamma_of, is_unfitted, known_actions


@dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """What `assess` found. docs/verdict.md describes the columns."""

    verdict: pd.DataFrame
    """One line per group. `attrs["value"]` says what is estimated."""
    markov: pd.DataFrame
    """As `check_markov` gives it."""
    models: list[NFQI]
    """The policy's fit without each fold; none for a fixed policy."""
    level: float
    _gains: dict[Any, Gain]

    def bounds(self, odds_ratios: Sequence[float] | float = (1.1, 1.25, 1.5, 2)) -> pd.DataFrame:
        """The least and the greatest gain, and an interval around both, under hidden confounding.

        Args:
            odds_ratios: The most by which something unrecorded may change the odds of an action, in any
                state. It must be drawn afresh at each step; a lasting trait can bias the gain by more.
        """
        lines = []
        for odds_ratio in np.atleast_1d(odds_ratios).tolist():
            require_number("An odds ratio", odds_ratio, "a finite number from 1", 1, math.inf, closed="left")
            for group, gain in self._gains.items():
                least, most = (gain.bound(odds_ratio, sign, self.level) for sign in (1, -1))
                lines.append((group, odds_ratio, least.value, most.value, least.lower, most.upper))
        return pd.DataFrame(lines, columns=["group", "odds_ratio", "least", "most", "lower", "upper"])

    def _caption(self) -> str:
        return f"{self.verdict.attrs['value']}. The gain has a {100 * self.level:g}% interval"

    def __repr__(self) -> str:
        figures = rounded(self.verdict.set_index("group")[_verdict.SHOWN]).to_string(
            index_names=False, na_rep=""
        )
        reasons = [f"{line.group}: {line.verdict}. {line.reason}" for line in self.verdict.itertuples()]
        return "\n\n".join([f"{self._caption()}\n{figures}", *reasons])

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            shown = self.verdict.set_index("group")[[*_verdict.SHOWN, "reason"]]
            return captioned(self._caption(), shown, most_rows=None)


def assess(
    data: Transitions,
    policy: PolicyLike,
    *,
    against: PolicyLike | None = None,
    behavior: Any = None,
    gamma: float | None = None,
    horizon: int | None = None,
    folds: int | None = None,
    level: float = 0.9,
    seed: int | None = 0,
    progress: bool | None = None,
) -> Assessment:
    """Say for each group whether a policy is better than usual care, by double reinforcement learning.

    Args:
        policy: As for `evaluate`; or an unfitted model, or a `Policy` of one. That is fitted without each
            fold and valued on it, so the estimate is of the mean gain of those fits' policies.
        against: Another such policy, in place of usual care. The difference is paired by subject.
        behavior: As for `evaluate`.
        gamma: The discount; None takes the policy's model's, or else `NFQI`'s default for this table
            and horizon.
        horizon: The steps that count; None takes the model's stages, or else the longest episode. Episodes
            may be cut off earlier.
        folds: None takes 3 where a model is to be fitted, and otherwise 2.
        progress: Show a progress bar on stderr; None shows it on a terminal only.
    """
    require_transitions(data)
    policies = [as_function(one) for one in ((policy,) if against is None else (policy, against))]
    is_learned = is_unfitted(policies[0])
    data, seed = examined(data), drawn(seed)
    policies = [_with_discount(one, data, gamma) for one in policies]
    gamma = gamma_of(policies[0], data, horizon) if gamma is None else gamma
    if folds is None:
        folds = 3 if any(map(is_unfitted, policies)) else 2
    trial = Trial(data, policies, behavior, gamma, horizon, folds, level, seed)
    terms: list[list[Terms]] = []
    cautions: dict[str, warnings.WarningMessage] = {}
    models: list[NFQI] = []
    for number in tqdm(trial.numbers, leave=False, disable=None if progress is None else not progress):
        chosen = [_learned(one, trial.training_part(number), cautions) for one in policies]
        models += [chosen[0].model] if is_learned else []
        terms.append(trial.terms(number, chosen))
    for caution in cautions.values():
        warnings.warn(f"In a fold's fit: {caution.message}", caution.category, stacklevel=2)
    whose = f"the policies learned without each of {folds} folds" if is_learned else "the policy"
    return trial.conclude(terms, models, whose, against=None if against is None else 1)


class Trial:
    """An assessment's steps: its folds can be worked apart, and with policies that are chosen in any way."""

    def __init__(
        self,
        data: Transitions,
        policies: Sequence[Any],
        behavior: Any,
        gamma: float,
        horizon: int | None,
        folds: int,
        level: float,
        seed: int,
    ) -> None:
        """`policies` are functions, fitted or not, like those that will be valued."""
        check_gamma(gamma)
        check_level(level)
        require_number("folds", folds, "a whole number of at least 2", 2, kind=Integral)
        self._given, self._gamma, self._level, self._seed = data, float(gamma), level, seed
        self._data, horizon = for_stages(data, [*policies, behavior], horizon)
        self.steps = choose_horizon(self._data, horizon, extrapolate=True)
        fixed = [one for one in policies if not is_unfitted(one)]
        for one in fixed:
            _warnings.of_training_episodes(one, self._data)
        self._propensities = None
        if behavior is not None:
            log, logging = _behavior.logged_propensities(behavior, self._data)
            _warnings.of_wrong_propensities(log, logging)
            self._propensities = logging.propensities
        self._tests, actions = subject_folds(data, folds, seed), known_actions(self._data, fixed)
        self._crossing = Crossing(self._data, self._tests, actions, self._gamma, self.steps, seed)
        self.numbers = self._crossing.numbers

    @property
    def behavior_digest(self) -> str:
        return joblib.hash(self._propensities)

    def training_part(self, number: int) -> Transitions:
        return take(self._given, ~self._tests[number])

    def terms(self, number: int, policies: Sequence[PolicyLike]) -> list[Terms]:
        """Of each policy in one fold, and last of usual care."""
        fold = self._crossing.fold(number)
        return [self._crossing.terms(fold, one, self._propensities) for one in (*policies, None)]

    @cached_property
    def _markov(self) -> pd.DataFrame:
        return check_markov(self._data, seed=self._seed)

    def conclude(
        self,
        terms: Sequence[Sequence[Terms]],
        models: list[NFQI],
        whose: str,
        own: int = 0,
        against: int | None = None,
    ) -> Assessment:
        """From each fold's `terms`, for the policy at the place `own`."""
        places = (own, -1) if against is None else (own, -1, against)
        gains = self._crossing.gains(*([fold[place] for fold in terms] for place in places))
        baseline = "usual care" if against is None else "the other policy"
        verdict = _verdict.table(self._data, gains, self._markov, baseline, self._level)
        verdict.attrs = estimand(f"{whose}, less that of {baseline},", self._gamma, self.steps)
        by_label = {self._data.group_labels[code]: gain for code, gain in gains.items()}
        return Assessment(verdict, self._markov, models, self._level, by_label)


def _with_discount(policy: Any, data: Transitions, gamma: float | None) -> Any:
    """A model that has none learns with the verdict's, or with the whole table's default, in every fold."""
    if not is_unfitted(policy) or policy.model.gamma is not None:
        return policy
    gamma = gamma_of(policy, data, None) if gamma in (None, 1) else gamma
    return replace(policy, model=clone(policy.model).set_params(gamma=gamma))


def _learned(policy: Any, train: Transitions, cautions: dict[str, warnings.WarningMessage]) -> Any:
    """A fixed policy is left as it is. Of warnings that differ only in their numbers, the first is kept."""
    if not is_unfitted(policy):
        return policy
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        warnings.simplefilter("ignore", NearTieWarning)  # It is about the model's own intervals.
        model = clone(policy.model).fit(train, progress=False)
    for caution in caught:
        cautions.setdefault(without_numbers(caution.message), caution)
    return replace(policy, model=model)
