"""Do the groups need different rules?"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from .._tables.columns import listed
from .._tables.labels import find
from .._utils.estimands import estimand
from .._utils.html import captioned, rounded
from ..approximators._checks import check_level, require_number
from ..approximators.base import Parameter
from ..errors import DataError, EvaluationWarning
from ..model._estimator import NFQI, fitted
from ..model._fitted import Fitted
from ..posterior import Draws
from ..posterior._arviz import export
from ..transitions import Transitions
from ..transitions._checks import require_transitions
from ..transitions._transitions import take
from ._one_rule import Loss, OneRule

_MOST_ROWS = 10_000
"""Of a group, which keeps it to seconds. The intervals allow for the smaller sample."""
_ONE_RULE_SCHEMES = ("pooled", "transfer")


@dataclass(frozen=True, eq=False, repr=False)
class DifferentRules:
    """What `different_rules` finds. It prints as its table."""

    loss: Draws
    """(draw, group) the return that each group loses under the background's policy."""
    contrasts: dict[Any, Draws]
    """By group: Q(action) − Q(baseline) less the background's, indexed by row, action and baseline."""
    table: pd.DataFrame
    """One line per group. `attrs` says what the loss and its interval are."""
    notes: tuple[str, ...]

    def _caption(self) -> str:
        return "\n".join([self.table.attrs["value"], self.table.attrs["interval"], *self.notes])

    def __repr__(self) -> str:
        return f"{rounded(self.table).to_string()}\n{self._caption()}"

    def _repr_html_(self) -> str:
        return captioned(self._caption(), self.table)

    def to_arviz(self) -> Any:
        """The variables `loss` and `contrast_difference`, of one chain."""
        contrasts = np.hstack([own.draws for own in self.contrasts.values()])
        labels = [(group, *label) for group, own in self.contrasts.items() for label in own.index]
        variables = {
            "loss": Parameter(self.loss.draws[None], {"group": list(self.contrasts)}),
            "contrast_difference": Parameter(contrasts[None], {"contrast": labels}),
        }
        return export({"posterior": variables}, {"method": self.loss.method})


def check_question(settings: Mapping[str, Any], level: float, margin: float) -> None:
    """All that can be refused before a fit."""
    check_level(level)
    require_number("margin", margin, "a loss of at least 0, in the reward's units", 0, closed="left")
    if settings["scheme"] in _ONE_RULE_SCHEMES:
        raise ValueError(
            f"scheme={settings['scheme']!r} forces one rule on all groups, so it cannot tell whether they "
            "need different ones. Fit with scheme='joint'."
        )
    if settings["rule_depth"]:
        raise ValueError("This question is about the groups' best policies, not trees. Use rule_depth=None.")
    if settings["pessimism"]:
        raise ValueError(
            "With pessimism, Q is a cautious value that is lower where data are few, so it differs between "
            "groups that do not. Fit with pessimism=0."
        )


def _in_model_codes(fit: Fitted, data: Transitions) -> tuple[Fitted, Transitions]:
    require_transitions(data)
    serving, now = fit.locate_logged(data := fit.view(data))
    continues = (data.usable & ~data.terminals)[:, None]
    _, then = fit.locate_logged(replace(data, states=np.where(continues, data.next_states, data.states)))
    actions = [find(label, fit.schema.actions) for label in data.action_labels]
    if unknown := [data.action_labels[own] for own in np.unique(data.actions) if actions[own] is None]:
        raise DataError(f"The model knows no action {listed(unknown)}, only {listed(fit.schema.actions)}.")
    return serving, replace(
        data,
        schema=serving.schema,
        states=now.values,
        next_states=np.where(continues, then.values, np.nan),
        actions=np.array([code or 0 for code in actions])[data.actions],
        groups=now.groups,
    )


def _episodes(data: Transitions, group: int, gamma: float, rng: np.random.Generator) -> Transitions:
    """The group's, or a sample if they are many."""
    own = take(data, data.groups == group)
    episodes = rng.permutation(own.episodes[own.starts])
    own = take(own, np.isin(own.episodes, episodes[: math.ceil(len(episodes) * _MOST_ROWS / len(own))]))
    if gamma and not (own.terminals if gamma == 1 else own.usable).any():
        raise DataError(
            f"No row of group {data.group_labels[group]!r} is terminal{' or has a next state' * (gamma < 1)}"
            f", so its episodes cannot be followed at gamma = {gamma:g}. Give more of them, or leave it out."
        )
    return own


def _line(loss: Draws, contrasts: Draws, level: float, margin: float, is_held: bool) -> dict[str, Any]:
    """Policies that are held close to usual care agree whether or not the best ones do."""
    lower, upper = loss.interval(level)
    is_small = upper <= margin and not is_held
    below, above = contrasts.interval(level, simultaneous=True)
    return {
        "loss": loss.mean,
        "lower": lower,
        "upper": upper,
        "prob_loss": np.mean(loss.draws > margin),
        "verdict": "different rules" if lower > margin else "one rule" if is_small else "undecided",
        "contrasts_differ": bool(np.any((below > 0) | (above < 0))),
    }


def _cautions(losses: Mapping[Any, Loss], converged: bool) -> Iterator[str]:
    if not converged:
        yield "The model has not converged, so these figures are unreliable. Refit with a higher max_iter."
    if groups := [group for group, loss in losses.items() if loss.lacks_an_action]:
        yield (
            f"The background's policy takes an action that group {listed(groups)} never took. Episodes go on "
            "from there as they did under other actions, so the size of the loss is a guess. Log that action."
        )
    if cut := {group: loss.cut_at for group, loss in losses.items() if loss.cut_at}:
        yield (
            f"Under the background's policy some episodes of group {listed(cut)} do not end, so the loss "
            f"counts at most {max(cut.values()):,} steps. Lower gamma, or put the time in the state."
        )


def different_rules(
    model: NFQI, data: Transitions, *, level: float = 0.9, margin: float = 0.0
) -> DifferentRules:
    """Test, for each foreground group, whether it needs a rule of its own.

    The loss is the return of the group's best policy less that of the background's fitted one, over whole
    episodes. The verdict is "different rules" if its interval lies above `margin`, "one rule" if it reaches
    no higher, and else "undecided". Apart from that, a simultaneous band tests whether any action contrast
    differs from the background's. Without a background, a typical level takes its place.

    Args:
        data: Where each group's episodes start and lead: those that the model was fitted on, or others.
        level: Of the interval and the band. The verdict looks at one end, so 0.9 is a 5% test.
        margin: The largest loss that would not matter, in the reward's units.
    """
    if not isinstance(model, NFQI):
        raise ValueError(f"model must be a fitted NFQI, not {type(model).__name__}.")
    check_question(fitted(model).settings, level, margin)
    fit, data = _in_model_codes(fitted(model), data)
    grouping, gamma = fit.schema.grouping, float(fit.settings["gamma"])
    groups = np.array(
        [code for code in np.unique(data.groups) if grouping.labels[code] != grouping.background]
    )
    if not len(groups):
        raise DataError(
            f"The data have no foreground group, only {grouping.background!r}, so there is no other rule to "
            "compare. Name the group column, and give rows of another group."
        )
    fit = fit.with_background()
    asked, losses, contrasts = {}, {}, {}
    for code in groups:
        label, rng = grouping.labels[code], np.random.default_rng([fit.settings["seed"] or 0, code])
        asked[label] = one = OneRule(fit, code, _episodes(data, code, gamma, rng))
        losses[label], contrasts[label] = one.loss(rng), one.contrasts(rng)

    method = f"{fit.method}; visits by a Bayesian bootstrap of matched transitions"
    loss = Draws(np.column_stack([own.draws for own in losses.values()]), grouping.index(groups), method)
    is_held = bool(fit.deferring.any())
    lines = [
        {"episodes": one.data.starts.sum()}
        | _line(replace(loss, draws=losses[label].draws), contrasts[label], level, margin, is_held)
        | {"disagreement": losses[label].disagreement}
        for label, one in asked.items()
    ]
    table = pd.DataFrame(lines, loss.index)
    has_background = all(column.has_background for column in grouping.columns)
    reference = f"group {grouping.background!r}" if has_background else "a typical level"
    whose = f"the optimal policy less that of the fitted policy of {reference},"
    table.attrs = estimand(whose, gamma, fit.settings["horizon"] or math.inf, fit.schema.protocol.is_single)
    table.attrs |= {"interval": loss.interval(level).description, "margin": margin}

    notes = [f"The verdict and prob_loss are about a loss of more than {margin:g}."]
    if is_held:
        notes.append(
            "The log shows no clear gain, so the policies keep close to usual care. That they agree is no "
            "evidence that one rule will do."
        )
    if overruled := [label for label, own in losses.items() if own.is_overruled]:
        notes.append(
            f"Where group {listed(overruled)} may not take that policy's action, it takes the next best."
        )
    if thinned := [label for label, one in asked.items() if len(one.data) < np.sum(data.groups == one.group)]:
        notes.append(f"Group {listed(thinned)} is followed through a sample of about {_MOST_ROWS:,} rows.")
    for caution in _cautions(losses, model.converged_):
        warnings.warn(caution, EvaluationWarning, stacklevel=2)
        notes.append(caution)
    return DifferentRules(loss, contrasts, table, tuple(notes))
