"""Logged decisions as episodes, checked and ready to fit."""

from ._transitions import MAX_ACTIONS, MAX_GROUPS, Transitions

__all__ = ["MAX_ACTIONS", "MAX_GROUPS", "Transitions"]
