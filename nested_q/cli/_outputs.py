"""Files and text out. Paths are checked before the work, and no failure after it loses another result."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._utils.files import check_writable, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAGES = (".html", ".htm")
_PLOTS = (".png", ".pdf", ".svg", ".svgz", ".eps", ".ps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".feather", ".dta")
_CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)
"""Windows reports the second."""


def print_any_text() -> None:
    """Windows would redirect in a code page that has neither ≤ nor the user's labels."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


def say(text: object, err: bool = False) -> None:
    """The work goes on when the reader has left, as `head` does, or when stderr takes no more."""
    try:
        click.echo(text, err=err)
    except OSError as error:
        # Python would fail on the same text again as it exits.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())
        if not err and error.errno not in _CLOSED_PIPE:
            raise


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _is_same(one: Path, other: Path) -> bool:
    """macOS and Windows take names that differ only in case for one file."""
    if one.exists() and other.exists():
        return one.samefile(other)
    return os.path.realpath(one).casefold() == os.path.realpath(other).casefold()


def check_outputs(
    outputs: Sequence[Path | None],
    *inputs: Path,
    models: Sequence[Path | None] = (),
    page: Path | None = None,
    plot: Path | None = None,
) -> None:
    """The ending of a model, a page or a plot must not promise another format."""
    paths = [path for path in (*models, page, plot, *outputs) if path is not None]
    for path in paths:
        check_writable(path)
        if path.exists() and any(path.samefile(other) for other in inputs):
            raise click.UsageError(f"{path} is also an input, and would be overwritten.")
    for one, other in combinations(paths, 2):
        if _is_same(one, other):
            raise click.UsageError(f"Two outputs name the same file, {other}.")
    for path in paths:
        ending = path.suffix.lower()
        if path in models and ending in (*_PAGES, *_PLOTS, *_TABLES):
            raise click.UsageError(f"{path} would hold a model. End its name in .nq.")
        if path == page and ending not in ("", *_PAGES):
            raise click.UsageError(f"{path} would hold a web page. End its name in .html.")
        if path == plot and ending not in ("", *_PLOTS):
            raise click.UsageError(f"{path} would hold a plot. End its name in .png, .pdf or .svg.")


def deliver(
    *outputs: tuple[Path | None, Callable[[Path], Any]],
    text: Callable[[], object] | None = None,
    checkpoint: Path | None = None,
) -> None:
    """Write each output that has a path, then print the text, and only then raise for what failed."""
    written, failures = [], []
    for path, write in outputs:
        if path is not None:
            try:
                write(path)
                written.append(path)
            except Exception as error:
                problem = one_line(error).removeprefix(f"Cannot write {path}: ")
                failures.append(f"Cannot write {path}: {problem.rstrip('.')}.")
    try:
        if text is not None:
            say(text())
    finally:
        for path in written:
            say(f"Wrote {path}", err=True)
        if failures:
            if checkpoint is not None and checkpoint.exists():
                failures.append(f"The work is kept: run this again with --checkpoint {checkpoint}")
            raise click.ClickException(" ".join(failures))


def write_figure(path: Path, figure: Figure, dpi: int) -> None:
    with replacing(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower() or "png", dpi=dpi)
