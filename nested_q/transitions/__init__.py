"""Logged decisions as episodes, checked and ready to fit."""

from .._tables.actions import MAX_ACTIONS
from .._tables.groups import MAX_GROUPS
from ._transitions import Transitions

__all__ = ["MAX_ACTIONS", "MAX_GROUPS", "Transitions"]
