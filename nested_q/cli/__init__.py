"""The `nested-q` command: options in, reports out."""

from ._commands import compare, demo, fit, main, predict, wide_to_long

__all__ = ["compare", "demo", "fit", "main", "predict", "wide_to_long"]
