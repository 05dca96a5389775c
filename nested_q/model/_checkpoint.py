"""The whole working state of a fit or an analysis on disk, so that it can go on after an interruption."""

from __future__ import annotations

import hashlib
import hmac
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import joblib
import torch

from .._fqi.resources import resolve_device
from .._utils.files import check_writable, is_stream, replacing
from ..errors import FitWarning, ModelFileError
from ..transitions import Transitions
from ._settings_json import fingerprint

_MAGIC = b"nested-q checkpoint\n"
_INTERVAL = 30.0
"""Seconds."""
_WORK_PER_WRITE = 10
"""So that writing takes at most a tenth of the time."""
_to_remove: ContextVar[list[Path] | None] = ContextVar("checkpoints to remove", default=None)


@contextmanager
def removing_checkpoints_last() -> Iterator[None]:
    """Work that is finished inside keeps its checkpoint until the block ends, and for good if that fails."""
    paths: list[Path] = []
    token = _to_remove.set(paths)
    try:
        yield
    finally:
        _to_remove.reset(token)
    for path in paths:
        path.unlink(missing_ok=True)


class Checkpoint:
    """The state is pickled, so it is signed with a hash of the data, and nothing unsigned is unpickled."""

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, Any], data: Transitions) -> None:
        check_writable(path)
        if is_stream(Path(path)):
            raise ValueError(f"A checkpoint must be a file, and {path} is a device or a pipe.")
        self._path, self._signature = Path(path), hashlib.sha256().digest_size
        arrays = [value for name, value in vars(data).items() if name not in ("schema", "index")]
        # "auto" differs between machines, so the file names the device that the work is really on.
        self._is_auto, self._device = settings["device"] == "auto", resolve_device(settings["device"])
        described = repr(
            [version("nested-q"), torch.__version__, data.schema, fingerprint({**settings, "device": None})]
        )
        self._key = joblib.hash([described, arrays], "sha1").encode()
        self._due = time.monotonic()

    def _sign(self, stream: BinaryIO) -> bytes:
        return hashlib.file_digest(stream, lambda: hmac.new(self._key, digestmod="sha256")).digest()  # type: ignore[call-overload]

    def read(self) -> Any:
        if not self._path.exists():
            return None
        with self._path.open("rb") as stream:
            header = stream.read(len(_MAGIC) + self._signature)
            if not hmac.compare_digest(header, _MAGIC + self._sign(stream)):
                raise ModelFileError(
                    f"Cannot resume from {self._path}: it is damaged, or is no checkpoint of these data, "
                    "settings and version. Delete it, or name another file."
                )
            stream.seek(len(header))
            self._keep_to(torch.device(stream.readline().decode().strip()))
            return torch.load(stream, weights_only=False)

    def _keep_to(self, begun: torch.device) -> None:
        """A fit cannot change its device midway: it would end in another result."""
        if (begun.type, begun.index or 0) == (self._device.type, self._device.index or 0):
            return
        if not (self._is_auto and begun.type == "cpu"):
            raise ModelFileError(
                f"Cannot resume from {self._path}: that fit was begun on {begun}, and this one would run on "
                f"{self._device}. Resume it with device='{begun}' on a machine that has it, or delete it."
            )
        warnings.warn(
            f"The fit in {self._path} was begun on the CPU, and goes on there. To use the GPU, delete it.",
            FitWarning,
            stacklevel=4,
        )
        self._device = begun

    def write_if_due(self, work: object) -> None:
        if time.monotonic() >= self._due:
            self.write(work)

    def write(self, work: object) -> None:
        start = time.monotonic()
        try:
            with replacing(self._path) as stream:
                stream.write(_MAGIC + bytes(self._signature) + f"{self._device}\n".encode())
                torch.save(work, stream, cloudpickle, pickle_protocol=5)
                stream.seek(len(_MAGIC) + self._signature)
                signature = self._sign(stream)
                stream.seek(len(_MAGIC))
                stream.write(signature)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second.
            warnings.warn(
                f"The checkpoint {self._path} could not be written ({error}). The work goes on, but an "
                "interruption would lose it. Check that folder and its free space.",
                FitWarning,
                stacklevel=4,
            )
        end = time.monotonic()
        self._due = end + max(_INTERVAL, _WORK_PER_WRITE * (end - start))

    def remove(self) -> None:
        if (later := _to_remove.get()) is None:
            self._path.unlink(missing_ok=True)
        else:
            later.append(self._path)
