"""Moved to `progress`."""

from .progress import read_state as read  # noqa: F401  # MOVED
