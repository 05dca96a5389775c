"""A fit's whole working state on disk, so that it can go on after an interruption."""

from __future__ import annotations

import hashlib
import hmac
import os
import time
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import joblib
import torch

from .._utils.files import check_writable, replacing
from ..errors import ModelFileError
from ..transitions import Transitions
from ._fitting import Fitting
from ._settings_json import encode

_MAGIC = b"nested-q checkpoint\n"
_INTERVAL = 30.0
"""Seconds."""
_WORK_PER_WRITE = 10
"""So that writing takes at most a tenth of the time."""


class Checkpoint:
    """The state is pickled, so it is signed with a hash of the data, and nothing unsigned is unpickled."""

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, Any], data: Transitions) -> None:
        check_writable(path)
        self._path, self._signature = Path(path), hashlib.sha256().digest_size
        arrays = [value for name, value in vars(data).items() if name not in ("schema", "index")]
        described = repr(
            [
                version("nested-q"),
                torch.__version__,
                data.schema,
                encode({**settings, "device": str(settings["device"])}),
            ]
        )
        self._key = joblib.hash([described, arrays], "sha1").encode()
        self._due = time.monotonic()

    def _sign(self, stream: BinaryIO) -> bytes:
        return hashlib.file_digest(stream, lambda: hmac.new(self._key, digestmod="sha256")).digest()  # type: ignore[call-overload]

    def read(self) -> Fitting | None:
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
            return torch.load(stream, weights_only=False)

    def write_if_due(self, fitting: Fitting) -> None:
        if (start := time.monotonic()) < self._due:
            return
        with replacing(self._path) as stream:
            stream.write(_MAGIC + bytes(self._signature))
            torch.save(fitting, stream, cloudpickle, pickle_protocol=5)
            stream.seek(len(_MAGIC) + self._signature)
            signature = self._sign(stream)
            stream.seek(len(_MAGIC))
            stream.write(signature)
        end = time.monotonic()
        self._due = end + max(_INTERVAL, _WORK_PER_WRITE * (end - start))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
