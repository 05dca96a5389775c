"""`assess`: is a policy better than usual care, and by how much?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from .._fqi.resources import resolve_device
from .._utils import tasks
from .._utils.estimands import estimand
from .._utils.html import captioned
from .._utils.seeds import drawn
from ..approximators._checks import check_level, require_number
from ..model import NFQI
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._time_effects import examined
from . import _curves, _verdict, _warnings
from ._crossfit import CrossFit, Terms, Valued, subject_folds
from ._gains import Gain
from ._policies import PolicyLike, as_function, gamma_of, is_unfitted


@dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """What `assess` found. docs/verdict.md describes the columns."""

    verdict: pd.DataFrame
    """One line per group. `attrs["value"]` says what is estimated."""
    markov: pd.DataFrame
    """As `check_markov` gives it."""
    models: list[NFQI]
    """The policy's fit without each fold, repeat after repeat; none for a fixed policy."""
    model: NFQI | None
    """Its fit to all the data, for which the interval holds too."""
    curves: pd.DataFrame | None
    """For a `Survival` outcome: the risk by each time under both policies, with pointwise intervals."""
    risks: pd.DataFrame | None
    """Likewise, the risks by `until`, with their difference and ratio."""
    question: _verdict.Question
    _gains: dict[Any, Gain]

    @property
    def level(self) -> float:
        return self.question.level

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
        outcome, baseline, level, _ = self.question
        whose = "the learned policy" if self.models else "the policy"
        return f"The {outcome.name} under {whose}, against {baseline}, with {100 * level:g}% intervals"

    def _shown(self) -> pd.DataFrame:
        """In the outcome's own sign."""
        outcome, lines = self.question.outcome, {}
        for line in self.verdict.dropna(subset="gain").itertuples():
            values = [outcome.level(one, line.upper - line.lower) for one in (line.value, line.baseline)]
            lines[line.Index] = (
                *values,
                outcome.difference(line.gain, line.lower, line.upper),
                f"{line.ess:,.0f}",
            )
        figures = pd.DataFrame.from_dict(lines, "index", columns=["value", "baseline", "difference", "ess"])
        return self.verdict[["group", "verdict", "episodes"]].join(figures).fillna("").set_index("group")

    def __repr__(self) -> str:
        reasons = [f"{line.group}: {line.verdict}. {line.reason}" for line in self.verdict.itertuples()]
        table = f"{self._caption()}\n{self._shown().to_string(index_names=False)}"
        return "\n\n".join(filter(None, [table, *reasons, self.question.outcome.caveat]))

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            shown = self._shown().assign(reason=self.verdict["reason"].to_numpy())
            return captioned(self._caption(), shown, most_rows=None)


def assess(
    data: Transitions,
    policy: PolicyLike,
    *,
    against: PolicyLike | None = None,
    behavior: Any = None,
    learners: Any = None,
    gamma: float | None = None,
    horizon: int | None = None,
    folds: int | None = None,
    repeats: int | None = None,
    level: float = 0.9,
    seed: int | None = 0,
    progress: bool | None = None,
    randomized: bool | None = None,
    device: str | None = None,
) -> Assessment:
    """Say for each group whether a policy is better than usual care, by a doubly robust estimate.

    Args:
        policy: As for `evaluate`, a `Regime` included; or an unfitted model, or a `Policy` of one. That is
            fitted to all the data, and again without each fold, on which that fit is valued. So is a model
            that has seen these data.
        against: Another such policy, in place of usual care. The difference is paired by subject.
        behavior: As for `evaluate`.
        learners: A list of scikit-learn estimators to stack in place of the default ones: regressors for Q,
            and classifiers for the propensities and for dropout.
        gamma: The discount; None takes the policy's model's, or else `NFQI`'s default for this table
            and horizon.
        horizon: The steps that count; None takes the model's stages, or else the longest episode. Episodes
            may be cut off earlier.
        folds: None takes 3.
        repeats: Of the split into folds. None takes 4 for up to 150 subjects, and 1 for more than 300.
        progress: Show a progress bar on stderr; None shows it on a terminal only.
        randomized: Whether the actions were assigned at random. None says so if `behavior` gives chances that
            do not depend on the state.
        device: Where a model is fitted; None takes its own. The verdict's regressions run on the CPU.
    """
    require_transitions(data)
    resolve_device(device or "cpu")
    check_level(level)
    data, seed = examined(data), drawn(seed)
    shown = [as_function(one) for one in ((policy,) if against is None else (policy, against))]
    shown = [_on_device(_with_discount(one, data, gamma), device) for one in shown]
    gamma = gamma_of(shown[0], data, horizon) if gamma is None else gamma
    tests = subject_folds(data, 3 if folds is None else folds, repeats, seed)
    crossfit = CrossFit(data, tests, shown, gamma, horizon, seed, behavior, learners, randomized)
    policies = [_on_device(_unseen(one, data), device) for one in shown]
    work: dict[Any, Any] = {"whole": partial(_whole, crossfit, shown, policies, data)}
    work |= {number: partial(_fold, crossfit, policies, number) for number in crossfit.numbers}
    whole, *by_fold = map(tasks.run(work, None, progress).__getitem__, work)
    for kind, text in tasks.distinct(whole.notes, (note for one in by_fold for note in one.notes)):
        _warnings.warn(text, kind)
    valued = [
        Valued([one.result[place][1] for one in by_fold], whole.result[place][1])
        for place in range(len(shown))
    ]
    models = [one.result[0][0].model for one in (whole, *by_fold)] if is_unfitted(policies[0]) else []
    return conclude(crossfit, valued, models, level)


def conclude(
    crossfit: CrossFit,
    valued: Sequence[Valued],
    models: list[NFQI],
    level: float,
    kind: str = "policies",
    against: str = "the other policy",
) -> Assessment:
    """Of one policy against usual care, or against a second. `models` has the fit to all the data first."""
    gains, data, protocol = crossfit.gains(*valued), crossfit.data, crossfit.data.schema.protocol
    whose = f"the {kind} learned without each of {crossfit.folds} folds" if models else "the policy"
    baseline = against if len(valued) > 1 else "random allocation" if crossfit.is_randomized else "usual care"
    outcome = protocol.outcome(crossfit.gamma, crossfit.horizon)
    question = _verdict.Question(outcome, baseline, level, crossfit.is_randomized)
    verdict = _verdict.table(data, gains, crossfit.markov, question)
    verdict.attrs = estimand(
        f"{whose}, less that of {baseline},", crossfit.gamma, crossfit.horizon, protocol.is_single
    )
    by_label, curves, risks = {data.group_labels[code]: gain for code, gain in gains.items()}, None, None
    if survival := protocol.follow_up:
        curves = _curves.curves(survival, by_label, ("the policy", baseline), level)
        risks = _curves.risks_at_end(survival, by_label, level)
    model = next(iter(models), None)
    return Assessment(verdict, crossfit.markov, models[1:], model, curves, risks, question, by_label)


def _whole(
    crossfit: CrossFit, shown: Sequence[Any], policies: Sequence[Any], data: Transitions
) -> list[tuple[Any, list[Terms]]]:
    learned = [_learned(one, data) for one in shown]
    return [
        (one, crossfit.shown(one) if is_unfitted(way) else [])
        for one, way in zip(learned, policies, strict=True)
    ]


def _fold(crossfit: CrossFit, policies: Sequence[Any], number: int) -> list[tuple[Any, Terms]]:
    learned = [_learned(one, crossfit.training_part(number)) for one in policies]
    return [(one, crossfit.terms(number, one)) for one in learned]


def _unseen(policy: Any, data: Transitions) -> Any:
    """A model's own episodes would flatter it, so it gives way to its fits without each fold."""
    if not (start := _warnings.training_episodes(policy, data)):
        return policy
    _warnings.warn(
        f"{start}, so it is fitted again without each fold, and those fits are valued. To value it as it is, "
        "fit it on one part of data.split() and assess it on the other."
    )
    return replace(policy, model=clone(policy.model).set_params(gamma=policy.model.gamma_))


def _with_discount(policy: Any, data: Transitions, gamma: float | None) -> Any:
    """A model that has none learns with the verdict's, or with the whole table's default, in every fold."""
    if not is_unfitted(policy) or policy.model.gamma is not None:
        return policy
    gamma = gamma_of(policy, data, None) if gamma in (None, 1) else gamma
    return replace(policy, model=clone(policy.model).set_params(gamma=gamma))


def _on_device(policy: Any, device: str | None) -> Any:
    if device is None or not is_unfitted(policy):
        return policy
    return replace(policy, model=clone(policy.model).set_params(device=device))


def _learned(policy: Any, train: Transitions) -> Any:
    """A fixed policy is left as it is."""
    return (
        replace(policy, model=clone(policy.model).fit(train, progress=False))
        if is_unfitted(policy)
        else policy
    )
