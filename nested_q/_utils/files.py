"""Writing a file so that a failure never damages the one that is there."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, must be written to and not replaced."""
    return path.exists() and not (path.is_file() or path.is_dir())


def _target(path: Path) -> Path:
    """The file behind any link."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Give a file name.")
    for folder in (path.parent, target.parent):
        if not folder.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: there is no folder {folder}.")
    return target


def check_writable(path: str | os.PathLike[str]) -> None:
    """By trying, since permissions show neither a lock nor what a network drive allows."""
    if is_stream(path := Path(path)):
        return
    target = _target(path)
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise PermissionError(f"Cannot write {path}: its folder takes no file ({error.strerror}).") from error
    if target.exists():
        try:
            target.open("rb+").close()
        except OSError as error:
            raise PermissionError(
                f"Cannot write {path}: it is read-only, or open in another program."
            ) from error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    if is_stream(path := Path(path)):
        with path.open("wb") as stream:
            yield stream
        return
    target, token = _target(path), secrets.token_hex(4)
    partial = target.with_name(f".{token}.partial")
    try:
        with partial.open("xb+") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        try:
            partial.replace(target)
        except PermissionError as error:
            # Windows does not replace a file that Excel has open.
            kept = partial.rename(target.with_name(f"{token}-{target.name}"))
            raise PermissionError(
                f"Cannot write {path}: it is read-only, or open in another program. The new file is {kept}."
            ) from error
    finally:
        partial.unlink(missing_ok=True)
