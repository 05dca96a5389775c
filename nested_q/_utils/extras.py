"""Optional libraries."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType


def optional(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs the extra {extra!r}: pip install 'nested-q[{extra}]'") from error
