"""The `nested-q` command: options in, reports out."""

from ._commands import main

__all__ = ["main"]
