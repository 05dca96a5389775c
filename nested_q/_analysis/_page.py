"""An analysis as one page, which answers a reader's questions in their order."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .. import plots
from .._rules.leaves import action_text, heading
from .._tables.labels import as_text, codes
from ..comparison._sections import failures
from ..model import NFQI
from ..model._estimator import fitted
from ..plots._html import picture, write_page
from ..transitions import Transitions
from . import _pictures
from ._checks import MOST_GROUPS_DRAWN, methods, trust
from ._findings import Findings
from ._markup import answer, figures, intervals, items, percents, table, tag

_VERDICTS = {
    "better": "Better than usual care",
    "worse": "Worse than usual care",
    "cannot tell": "Cannot tell",
}
_GROUP_VERDICTS = {
    "different rules": "Needs a rule of its own",
    "one rule": "Needs no rule of its own",
    "undecided": "Cannot tell",
}
_AGREEING = 0.8
"""The share of states. Set by hand."""


def _gain(found: Findings, of_rule: pd.DataFrame) -> Iterator[str]:
    verdict, level = found.assessment.verdict, found.assessment.level
    for line, advice in zip(verdict.itertuples(), found.recommendations(of_rule), strict=True):
        yield answer(f"{as_text(line.group)}: {_VERDICTS[line.verdict]}. We recommend {advice}.", line.reason)
    steps, gamma = verdict.attrs["horizon"], verdict.attrs["gamma"]
    design = "".join(
        f" {name.capitalize()}: {text}." for name, text in found.data.schema.protocol.describe().items()
    )
    yield tag(
        "p",
        f"A value is an episode's mean total reward over {steps} step{'s' * (steps > 1)}"
        + (f", discounted by {gamma:g}" if gamma < 1 else ", with no discount (gamma 1)")
        + f".{design} Intervals are at {100 * level:g}%. "
        "No patient judged a policy that they helped to choose.",
    )
    both = {"full policy": verdict, "rule": of_rule}
    yield picture(partial(_pictures.gains, both, level), _pictures.height(2 * len(verdict)))
    yield table(
        {
            "Group": verdict["group"],
            "Episodes": verdict["episodes"],
            "Usual care": figures(verdict["baseline"]),
            "Policy": figures(verdict["value"]),
            "Gain": intervals(verdict, "gain", "lower", "upper"),
        }
    )


def _departures(rule: NFQI, data: Transitions) -> dict[Any, tuple[float, float]]:
    """By group, the share of decisions and of patients. Few decisions can turn every patient's course."""
    fit, logged = fitted(rule).locate_logged(data := fitted(rule).view(data))
    chosen = np.concatenate([q.recommend() for _, q in fit.posterior_chunks(logged)])
    differs = pd.Series(codes(pd.Series(chosen), data.action_labels) != data.actions)
    decisions = differs.groupby(data.groups).mean()
    patients = differs.groupby([data.groups, data.subjects]).any().groupby(level=0).mean()
    return {data.group_labels[group]: (decisions[group], patients[group]) for group in decisions.index}


def _rule(found: Findings, rule: NFQI, of_rule: pd.DataFrame) -> Iterator[str]:
    leaves, schema = rule.leaves(found.assessment.level), fitted(rule).schema
    departures = _departures(rule, found.data)
    for line, gain in zip(of_rule.itertuples(), intervals(of_rule, "gain", "lower", "upper"), strict=True):
        decisions, patients = departures[line.group]
        lead = "The rule beats usual care" if line.verdict == "better" else "The rule is not recommended"
        evidence = f"{line.verdict}, with a gain of {gain}" if line.supported else line.verdict
        yield answer(
            f"{as_text(line.group)}: {lead}.",
            f"Its own verdict: {evidence}. It departs from {decisions:.0%} of the logged decisions, and so "
            f"from the course of {patients:.0%} of the patients.",
        )
    by_tree = leaves.groupby(np.array([heading(line) for line in leaves.itertuples()]), sort=False)
    for number, (name, own) in enumerate(by_tree):
        actions, usual = (
            [action_text(label, schema, "\N{NO-BREAK SPACE}") for label in own[column]]
            for column in ("action", "usual")
        )
        yield tag("h3", str(name))
        if own["pooled"].any():
            yield tag("p", "It has fewer than five subjects, so the tree and its figures are of all groups.")
        yield table(
            {
                "If": [f"{place}. {text}" for place, text in enumerate(own["condition"], 1)],
                "Then": actions,
                "Patients": percents(own["patients"]),
                "Done so": percents(own["followed"]),
                "Most often done": [
                    f"{a} ({b})" if b else ""
                    for a, b in zip(usual, percents(own["usual_share"]), strict=True)
                ],
                "Contrast": intervals(own, "contrast", "lower", "upper"),
                "Not allowed": percents(own["overruled"]),
            },
            "rules",
        )
        if number < MOST_GROUPS_DRAWN:
            labels = [f"{place}. {action}" for place, action in enumerate(actions, 1)]
            yield picture(partial(_pictures.departures, own, labels, name), _pictures.height(len(own)))
    yield items(
        [
            "Patients: the share who are ever in that line. Done so: how often clinicians took its action.",
            "Contrast: what the model expects that action to gain over what was done, for one decision. The "
            "same rows chose it, so it is optimistic: the evidence is the rule's verdict.",
            "Not allowed: where the action is ruled out, or too rare in like patients. There the rule takes "
            "usual care's likeliest allowed action.",
        ]
    )


def _groups(found: Findings) -> Iterator[str]:
    if isinstance(groups := found.groups, str):
        yield (
            answer("There is only one group.")
            if len(found.data.group_labels) == 1
            else answer("Not tested.", groups)
        )
        return
    lines = groups.table
    for line, loss in zip(lines.itertuples(), intervals(lines, "loss", "lower", "upper"), strict=True):
        yield answer(
            f"{as_text(line.Index)}: {_GROUP_VERDICTS[line.verdict]}.",
            f"By the model, it would lose {loss} under the background's policy, which differs from its own "
            f"in {line.disagreement:.0%} of its states.",
        )
    yield picture(partial(_pictures.losses, lines, found.assessment.level), _pictures.height(len(lines)))
    yield items([f"{lines.attrs['value']}.", *groups.notes[1:]])


def _classes(found: Findings) -> Iterator[str]:
    yield answer(
        f"The policy comes from {type(found.choice.model.approximator).__name__}:", f"{found.choice.reason}."
    )
    if use_of_time := fitted(found.choice.model).use_of_time:
        yield tag("p", f"{use_of_time}.")
    if isinstance(result := found.comparison, str):
        yield tag("p", f"The classes could not be compared. {result}")
        return
    yield from (tag("p", failure) for failure in failures(result))
    values = result.values.reset_index()
    for number, (group, best) in enumerate(result.best.items()):
        own = result.table[[one == group for one in result.table["group"]]].set_index("model")
        gains = values[[one == group for one in values["group"]]].set_index("model").reindex(own.index)
        gains = gains.reindex(columns=["difference", "difference_lower", "difference_upper"])
        close = own.index[own["excess"] <= 2 * own["excess_se"]].drop(best, errors="ignore")
        text = (
            f"{best} predicts held-out patients best"
            + f", but not clearly better than {', '.join(map(str, close))}" * bool(len(close))
        )
        if pd.notna(agreement := own["agreement"].mean()):
            text += f". The classes {'mostly agree' if agreement >= _AGREEING else 'often disagree'}: "
            text += f"two of them recommend the same in {agreement:.0%} of states"
        yield tag("h3", as_text(group)) + tag("p", f"{text}.")
        columns = {
            "Class": own.index,
            "Error": figures(own["error"]),
            "Agreement": percents(own["agreement"]),
        }
        yield table(columns | {"Gain of its policy": intervals(gains, *gains.columns)})
        if number < MOST_GROUPS_DRAWN:
            yield picture(partial(plots.comparison, result, group), _pictures.height(len(own)))
    yield tag(
        "p",
        "The choice came from a test of its own, so it need not have the lowest error here. These are "
        "quicker fits, and the best of their gains is too high by chance, so quote the gain in section 1.",
    )


def write(
    path: str | os.PathLike[str], found: Findings, rule: NFQI, of_rule: pd.DataFrame, notes: Sequence[str]
) -> None:
    sections = {
        "Is the learned policy better than usual care?": _gain(found, of_rule),
        "What is the rule?": _rule(found, rule, of_rule),
        "Do the groups need different rules?": _groups(found),
        "Which function class suits?": _classes(found),
        "Can it be trusted?": trust(found, notes),
        "Methods": methods(found),
    }
    parts = [tag("p", "From logged decisions, by nested-q. This is research, not medical advice.")]
    for number, (question, section) in enumerate(sections.items(), 1):
        parts += [tag("h2", f"{number}. {question}"), *section]
    write_page(path, "Study report", parts)
