"""A comparison as one HTML page."""

from __future__ import annotations

import os
from functools import partial
from html import escape

from .. import plots
from .._utils.html import captioned
from ..errors import NearTieWarning
from ..plots._html import picture, write_page
from ..plots._results import of_group
from ._sections import Findings, failures, first_notes, score_sections, value_sections

_INTRODUCTION = """<p>Every model was fitted on the same folds, and scored on the episodes held out.
A lower error means a more accurate Q. It does not show that a policy is better than current practice:
for that, see its value.</p>"""

_COLUMNS = {
    "value": "The policy's mean discounted return over the stated horizon, on the held-out episodes.",
    "logged": "The mean discounted return of the logged episodes, over the same horizon.",
    "error": "Mean squared error against Bellman targets that all the models share. Most of it is noise.",
    "excess": "The error above the lowest, paired by row.",
    "excess_se": "Its standard error, with the rows of an episode or subject counted as dependent.",
    "mean_q": "The mean of the endless-horizon Q at the logged actions. The error says little about it.",
    "coverage": "How often the predictive interval held the reward. It does not test the intervals on Q.",
    "width": "The mean width of the interval on Q at the logged action.",
    "agreement": "How often the model recommends what another does, averaged over the others.",
    "matching": "How often it recommends the logged action. A better policy may match less.",
    "majority": "The matching of always recommending the group's commonest action.",
    "seconds": "The mean time of one fit.",
}


def _warnings(result: Findings) -> list[str]:
    notes = first_notes(result)
    is_tie = notes["kind"] == NearTieWarning.__name__
    lines = [f"{note.model}, fold {note.fold}: {note.message}" for note in notes[~is_tie].itertuples()]
    if is_tie.any():
        names = ", ".join(map(str, notes["model"][is_tie].unique()))
        lines.append(
            f"Near-ties for {names}: in most states of a group, "
            "no action is best with probability 0.9. Low agreement between models may then matter little."
        )
    return (
        ["<h2>Warnings</h2><ul>", *(f"<li>{escape(line)}</li>" for line in lines), "</ul>"] if lines else []
    )


def write(result: Findings, path: str | os.PathLike[str]) -> None:
    parts = [_INTRODUCTION, *(f"<p><strong>{escape(failure)}</strong></p>" for failure in failures(result))]
    for (group, best), (caption, table) in zip(result.best.items(), score_sections(result), strict=True):
        close = table.index[table["excess"] <= 2 * table["excess_se"]].drop(best, errors="ignore")
        verdict = f"Lowest error: {best}."
        if len(close):
            verdict += f" Within two standard errors of it: {', '.join(map(str, close))}."
        parts += [
            f"<h2>{escape(str(group))}</h2><p><strong>{escape(verdict)}</strong></p>",
            captioned(caption, table, most_rows=None),
            *(picture(partial(plot, result, group)) for plot in (plots.comparison, plots.calibration)),
            captioned(
                "Share of held-out states where two models recommend the same action",
                of_group(result.agreement, group)[1],
                most_rows=None,
            ),
        ]
    if len(result.values):
        parts.append("<h2>Policy value</h2>")
        parts += [captioned(caption, table, most_rows=None) for caption, table in value_sections(result)]
    parts += _warnings(result)
    parts += [
        "<h2>Columns</h2><dl>",
        *(f"<dt>{name}</dt><dd>{text}</dd>" for name, text in _COLUMNS.items()),
        "</dl>",
    ]
    write_page(path, "Comparison of models", parts)
