"""Logged decisions as episodes, checked and ready to fit."""

from .._tables.actions import MAX_ACTIONS
from ._transitions import MAX_GROUPS, Transitions

__all__ = ["MAX_ACTIONS", "MAX_GROUPS", "Transitions"]
