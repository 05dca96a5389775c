"""Logged decisions as episodes, checked and ready to fit."""

from ._transitions import Transitions

__all__ = ["Transitions"]
