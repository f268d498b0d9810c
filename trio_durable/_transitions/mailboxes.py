"""Moved to `signals`."""

from .signals import unread  # noqa: F401  # MOVED
