"""What a comparison's page shows. Its words are in `_report/templates/comparison.html`."""

from __future__ import annotations

import os

from .._report import write_page
from ..errors import NearTieWarning
from ._sections import Findings, failures, first_notes, score_sections, value_sections


def write(result: Findings, path: str | os.PathLike[str]) -> None:
    notes = first_notes(result)
    is_tie = notes["kind"] == NearTieWarning.__name__
    write_page(
        path,
        "comparison.html",
        result=result,
        failures=failures(result),
        scores=score_sections(result),
        values=value_sections(result),
        notes=list(notes[~is_tie].itertuples()),
        tied=list(notes["model"][is_tie].unique()),
    )
