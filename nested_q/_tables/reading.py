"""The one reader behind every command: delimited text, sheets, and files of typed columns."""

from __future__ import annotations

import bz2
import csv
import gzip
import lzma
import re
import warnings
import zipfile
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal

import pandas as pd

from ..errors import DataError, DataWarning
from .cells import typed
from .columns import listed
from .formats import READERS, SHEETS, Request, is_text
from .labels import as_text, folded
from .spelling import blanked
from .value_labels import as_amounts, as_categories, declared, with_words
from .writing import GUARD

_SEPARATORS = ",;\t|"
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_HEAD = 50
"""Lines in which the header is looked for."""


@dataclass(frozen=True)
class Format:
    """What a file cannot always tell about itself."""

    encoding: str | None = None
    """None for the one that the file states, or else UTF-8."""
    decimal: str | None = None
    sheet: str | None = None


def _key(name: Any) -> str:
    """R writes dots for spaces, and people write underscores."""
    return re.sub(r"[\s._]+", " ", folded(re.sub(GUARD, r"\1", str(name)))).strip()


def _header(rows: Iterable[Sequence[Any]], wanted: Collection[Hashable]) -> tuple[tuple[int, int], int]:
    """How well the best row fits as the header, by the wanted names that it holds, and its position."""
    keys = set(map(_key, wanted))
    filled = [[cell for cell in row if isinstance(cell, str) and cell.strip()] for row in rows]
    fits = [(len(keys & set(map(_key, cells))), len(cells)) for cells in filled] or [(0, 0)]
    return max(fits), fits.index(max(fits))


def _notice_title(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    if above := [cell for row in rows for cell in row if isinstance(cell, str) and cell.strip()]:
        warnings.warn(
            f"{path} has text above its header, which was skipped: {listed(above, 3)}", DataWarning, 2
        )


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[IO[str]]:
    suffix = path.suffix.lower()
    if suffix != ".zip":
        _require_text(path.stem if suffix in _OPENERS else path.name)
        with _OPENERS.get(suffix, open)(path, "rt", encoding=encoding) as stream:
            yield stream
        return
    with zipfile.ZipFile(path) as archive:
        # macOS adds hidden files of its own.
        names = [one.filename for one in archive.infolist() if not one.is_dir()]
        if len(names := [name for name in names if not Path(name).name.startswith(".")]) != 1:
            raise ValueError(
                f"it holds {len(names)} files ({listed(names, 3)}). Unpack the one with the table."
            )
        _require_text(names[0])
        with zipfile.Path(archive, names[0]).open("r", encoding=encoding) as stream:
            yield stream


def _require_text(name: str) -> None:
    if (suffix := Path(name).suffix.lower()) in (*READERS, *SHEETS):
        raise ValueError(f"it holds a compressed {suffix} file. Unpack it first.")
    if not is_text(name):
        raise ValueError(f"{suffix} files are not read. Save it as CSV, xlsx or Parquet.")


def _read_text(path: Path, wanted: Collection[Hashable], encoding: str) -> pd.DataFrame:
    encoding = "utf-8-sig" if _key(encoding) in ("utf-8", "utf8") else encoding
    with _opened(path, encoding) as stream:
        head = list(islice(stream, _HEAD))
        by_separator = {
            one: list(csv.reader(head, delimiter=one, skipinitialspace=True)) for one in f"{_SEPARATORS} "
        }
        fits = {one: _header(rows, wanted)[0] for one, rows in by_separator.items()}
        separator = max(_SEPARATORS, key=fits.__getitem__)
        # R's write.table separates by spaces. So does any title, so they must find more of the names.
        separator = " " if fits[" "][0] > fits[separator][0] else separator
        rows, position = by_separator[separator], _header(by_separator[separator], wanted)[1]
        if not rows:
            raise ValueError("it is empty.")
        _notice_title(path, rows[:position])
        header, body = rows[position], [row for row in rows[position + 1 : -1] if any(row)]
        if body and all(len(row) == len(header) + 1 for row in body):
            # Each line ends in a separator, or starts with one of R's row names.
            header = ["", *header] if any(row[-1] for row in body) else [*header, ""]
        stream.seek(0)
        # The header is read as a row, so that pandas neither renames repeats nor takes a column as the index.
        cells = pd.read_csv(
            stream,
            sep=separator,
            skiprows=position,
            names=range(len(header)),
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
        )
    return cells.iloc[1:].set_axis(header, axis=1)


def _read_sheet(path: Path, wanted: Collection[Hashable], sheet: str | None) -> pd.DataFrame:
    with pd.ExcelFile(path, engine="openpyxl") as book:
        options: dict[str, Any] = {"header": None, "dtype": str, "na_filter": False}
        if sheet and sheet not in book.sheet_names:
            raise ValueError(f"it has no sheet {sheet!r}, only {listed(book.sheet_names)}.")
        heads = pd.read_excel(book, [sheet] if sheet else None, nrows=_HEAD, **options)
        found = {name: _header(head.to_numpy(), wanted) for name, head in heads.items()}
        most = max(fit[0] for fit, _ in found.values())
        name, *rivals = [name for name, (fit, _) in found.items() if fit[0] == most]
        if rivals and most:
            raise ValueError(
                f"its sheets {listed([name, *rivals])} all hold the columns. Name one with --sheet."
            )
        cells, position = pd.read_excel(book, name, **options), found[name][1]
    if not len(cells):
        raise ValueError("it is empty.")
    _notice_title(path, cells.to_numpy()[:position])
    return cells.iloc[position + 1 :].set_axis(cells.iloc[position].tolist(), axis=1)


def _renamed(frame: pd.DataFrame, wanted: Collection[Hashable]) -> pd.DataFrame:
    """A name that matches exactly wins; two that match loosely get the same name, which `pick` refuses."""
    names = [re.sub(GUARD, r"\1", name.strip()) if isinstance(name, str) else name for name in frame.columns]
    absent = {_key(name): name for name in wanted if name not in names}
    return frame.set_axis(
        [name if name in wanted else absent.get(_key(name), name) for name in names], axis=1
    )


@contextmanager
def _one_error(path: Path, encoding: str | None) -> Iterator[None]:
    """Given a damaged file, the libraries raise errors of every kind."""
    try:
        yield
    except (ImportError, MemoryError, Warning):
        raise
    except Exception as error:
        problem = " ".join(str(error).split())
        if isinstance(error, UnicodeError) or "encoding" in problem:
            remedy = "Save it as UTF-8, or give its --encoding, such as cp1252 or utf-16."
            problem = f"its text is not {(encoding or 'utf-8').upper()} ({problem}). {remedy}"
        elif not problem or isinstance(error, LookupError | TypeError | AttributeError):
            problem = f"it is damaged, or not what its name says ({error!r})."
        raise DataError(f"Cannot read {path}: {problem}") from error


def read_table(
    path: Path,
    columns: Iterable[Hashable],
    form: Format,
    *,
    text: Collection[Hashable] = (),
    labels: Collection[Hashable] = (),
    measured: Collection[Hashable] = (),
    codes: Collection[Hashable] = (),
    missing: Mapping[Hashable, Collection[Any]] | None = None,
    time: Hashable = None,
    others: Literal["unused", "labels", "numbers"] = "unused",
) -> pd.DataFrame:
    """Rows are labelled from 0, without the empty ones.

    Args:
        columns: Those that will be used. They locate the header, and get these spellings and their types.
        text: Those never to be read as numbers.
        labels: Those to be read as numbers only if that keeps their spelling.
        measured: Amounts. Where the file has value labels they keep their codes, unless one is in doubt.
        codes: Those that keep their codes whatever the labels say.
        missing: By column. A labelled code that it names becomes blank, and `attrs["missing"]` has both
            its spellings.
        time: The column that orders an episode.
        others: How the remaining columns are read.
    """
    wanted, suffix = [name for name in columns if name is not None], path.suffix.lower()
    keys = set(map(_key, wanted))
    with _one_error(path, form.encoding):
        if suffix in READERS:
            frame, value_labels = READERS[suffix](
                path,
                Request(
                    uses=lambda name: _key(name) in keys,
                    copies_others=others != "unused",
                    is_time=lambda name: time is not None and _key(name) == _key(time),
                    encoding=form.encoding,
                    table=form.sheet,
                ),
            )
        elif suffix in SHEETS:
            frame = _read_sheet(path, wanted, form.sheet)
        else:
            frame = _read_text(path, wanted, form.encoding or "utf-8")
    stored_names, frame = frame.columns, _renamed(frame, wanted)
    rest = [] if others == "unused" else [name for name in frame.columns if name not in wanted]
    if suffix not in READERS:
        converted = [name for name in (*wanted, *rest) if name not in text]
        labels = [*labels, *rest] if others == "labels" else labels
        return typed(frame, converted, labels, form.decimal, points_are_decimal=suffix in SHEETS)
    for place, (stored, name) in enumerate(zip(stored_names, frame.columns, strict=True)):
        if not (texts := value_labels.get(stored)):
            continue
        column = frame.iloc[:, place]
        if blank := declared(texts, (missing or {}).get(name, ())):
            frame.attrs.setdefault("missing", {})[name] = [*map(as_text, blank), *blank.values()]
            column, texts = blanked(column, blank), {c: t for c, t in texts.items() if c not in blank}
        is_labelled = column.dropna().isin(list(texts))
        if name not in codes and is_labelled.any():
            if name not in measured and (is_labelled.all() or name in (*text, *labels)):
                column = as_categories(column, texts)
            else:
                column = (with_words if name in rest else as_amounts)(column, texts)
        frame.isetitem(place, column)
    return frame
