"""Moved to `signals`."""

from .signals import unread  # MOVED

__all__ = ["unread"]
