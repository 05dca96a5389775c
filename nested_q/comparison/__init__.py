"""Cross-validated comparison of models."""

from ._compare import Comparison, compare

__all__ = ["Comparison", "compare"]
