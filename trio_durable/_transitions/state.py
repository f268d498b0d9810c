"""Moved to `progress`."""

from .progress import read_state as read  # MOVED

__all__ = ["read"]
